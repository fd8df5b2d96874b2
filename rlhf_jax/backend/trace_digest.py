"""A digest of what a traced function computes. Names, source locations and memory addresses do not affect it."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_EXTERNAL_CALL = re.compile("callback|ffi_call")


class TraceDigest(NamedTuple):
    """The digest of a jaxpr.

    Attributes:
        digest: covers every equation, nested jaxpr and constant value.
        has_external_calls: whether a host callback or a foreign function returns values. `digest` does not cover the
            code that such a call runs.
    """

    digest: str
    has_external_calls: bool


def hash_array(array: Any) -> str:
    """A digest of the dtype, shape and values of an array, scalar or PRNG key."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return f"{array.dtype}:{hash_array(jax.random.key_data(array))}"
    values = np.asarray(array)
    return f"{values.dtype}{values.shape}:{hashlib.sha256(values.tobytes()).hexdigest()}"


class _JaxprHasher:
    def __init__(self) -> None:
        self.has_external_calls = False
        self._digest_by_id: dict[int, str] = {}  # a jitted function that is called many times is hashed once

    def hash_jaxpr(self, jaxpr: Any) -> str:
        """`jaxpr` is open or closed."""
        if id(jaxpr) not in self._digest_by_id:
            constants = [hash_array(constant) for constant in getattr(jaxpr, "consts", ())]
            equations = self._serialize_equations(getattr(jaxpr, "jaxpr", jaxpr))
            self._digest_by_id[id(jaxpr)] = hashlib.sha256(repr((constants, equations)).encode()).hexdigest()
        return self._digest_by_id[id(jaxpr)]

    def _serialize_equations(self, jaxpr: Any) -> list[Any]:
        index_by_variable: dict[Any, int] = {}

        def serialize_atom(atom: Any) -> tuple:
            if isinstance(atom, Literal):
                return str(atom.aval), hash_array(atom.val)
            if atom in index_by_variable:
                return (index_by_variable[atom],)
            index_by_variable[atom] = len(index_by_variable)
            return index_by_variable[atom], str(atom.aval)

        lines: list[Any] = [[serialize_atom(atom) for atom in (*jaxpr.constvars, *jaxpr.invars)]]
        for equation in jaxpr.eqns:
            if _EXTERNAL_CALL.search(equation.primitive.name) and equation.outvars:
                self.has_external_calls = True
            # The `name` of a call is the Python function's, and has no effect on its values.
            is_call = any(True for _ in jaxprs_in_params(equation.params))
            parameters = {key: value for key, value in equation.params.items() if not (is_call and key == "name")}
            atoms = [serialize_atom(atom) for atom in (*equation.invars, *equation.outvars)]
            lines.append((equation.primitive.name, self._serialize_parameter(parameters), atoms))
        return [*lines, [serialize_atom(atom) for atom in jaxpr.outvars]]

    def _serialize_parameter(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if hasattr(value, "eqns"):
            return self.hash_jaxpr(value)
        if isinstance(value, Mapping):
            return [(key, self._serialize_parameter(value[key])) for key in sorted(value, key=str)]
        if isinstance(value, tuple | list):
            return [self._serialize_parameter(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._serialize_parameter(item)) for item in value)
        if isinstance(value, np.ndarray | jax.Array):
            return hash_array(value)
        # A callable is a derivative or batching rule, which tracing has applied already, or an external call.
        if (callable(value) or hasattr(value, "call_wrapped")) and not isinstance(value, type):
            return None
        return _MEMORY_ADDRESS.sub("", repr(value))


def hash_trace(closed_jaxpr: Any) -> TraceDigest:
    """Equal digests mean equal computations, under one release of JAX and apart from external calls."""
    hasher = _JaxprHasher()
    return TraceDigest(hasher.hash_jaxpr(closed_jaxpr), hasher.has_external_calls)
