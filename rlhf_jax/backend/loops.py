"""Loops that behave alike under `jit`, `vmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

State = TypeVar("State")


def varying_with(carry: State, reads: Any) -> State:
    """Mark a loop's first carry as varying over the mesh like the values that its body reads.

    `shard_map` rejects a constant carry that the body makes vary. XLA folds the selects away.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry
    leaves = [leaf for leaf in jax.tree.leaves((carry, reads)) if isinstance(leaf, jax.Array)]
    anchor = jnp.stack([jnp.any(leaf == leaf) for leaf in leaves]).any()
    # `jnp.where` would return an empty array as it is.
    return jax.tree.map(lambda leaf: lax.select_n(anchor, leaf, leaf), carry)


def iterate(
    unfinished: Callable[[State], Bool[Array, ""]], advance: Callable[[State], State], first: State, reads: Any
) -> State:
    """`lax.while_loop`, for functions that close over `reads`."""
    return lax.while_loop(unfinished, advance, varying_with(first, reads))


def when(
    needed: Bool[Array, ""], compute: Callable[[Any, Any], State], data: Any, point: Any, otherwise: State
) -> State:
    """`compute(data, point)` if needed. Unlike `lax.cond`, a batch skips the work when no lane needs it."""

    def once(state: tuple[Array, State]) -> tuple[Array, State]:
        # With the small `point` tied to the carry, the work cannot be hoisted out of the loop.
        result = compute(data, lax.optimization_barrier((state[0], point))[1])
        return jnp.zeros_like(state[0]), varying_with(result, state)

    return iterate(lambda state: state[0], once, (needed, otherwise), (data, point))[1]


def either(condition: Bool[Array, ""], if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """`lax.cond`, for branches of which one may be constant. The condition must vary as all that they read does."""
    return lax.cond(condition, lambda: varying_with(if_true(), condition), lambda: varying_with(if_false(), condition))


def choose(condition: Bool[Array, ""], if_true: State, if_false: State) -> State:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def block_of_rows(number: Int[Array, ""], size: int, rows: int) -> tuple[Int[Array, ""], Bool[Array, " size"]]:
    """Where a block starts, and which of its rows are new.

    Every block has one shape, so the last starts early and repeats rows of the one before. They must get no weight.
    """
    start = jnp.minimum(number * size, rows - size)
    return start, start + jnp.arange(size) >= number * size
