"""JAX reuses a trace for the same function object, even after a value that the function reads has changed."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# Part of every `jit` cache key, those of the user's own jitted helpers included.
_GENERATION = jax.make_user_context()


def generation() -> Hashable:
    return _GENERATION.value


def in_generation(chosen: Hashable) -> contextlib.AbstractContextManager:
    """Within this context, and in this thread, only traces from the same generation are reused."""
    return _GENERATION(chosen)


def _constants(closed: Any) -> Iterator[Any]:
    """The arrays that a trace holds, of which its text shows only the shapes."""
    yield from getattr(closed, "consts", ())
    for equation in getattr(closed, "jaxpr", closed).eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal) and np.ndim(operand.val))
        for inner in jax.tree.leaves(equation.params):
            yield from _constants(inner) if hasattr(inner, "eqns") else ()


def constants_key(traced: Any) -> Hashable:
    """Equal only for traces that hold equal arrays."""

    def key(constant: Any) -> Hashable:
        if isinstance(constant, jax.core.Tracer):
            return object()
        is_random_key = isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        return hashlib.sha256(
            np.asarray(jax.random.key_data(constant) if is_random_key else constant).tobytes()
        ).digest()

    return tuple(map(key, _constants(traced)))


def following(function: Callable[..., Any], *arguments: Any) -> contextlib.AbstractContextManager:
    """A context in which traces are reused only from when the function computed just what it computes now."""
    if generation() is not None:
        return contextlib.nullcontext()
    # A new generation makes the user's own jitted helpers run again too.
    with in_generation(object()):
        traced = jax.make_jaxpr(function)(*arguments)
    return in_generation((str(traced), constants_key(traced)))
