"""Comparison data, as users give it."""

import dataclasses
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int, PyTree, Shaped

from rlhf_jax.base.errors import InputError, is_concrete
from rlhf_jax.base.narrowing import are_differences_altered, are_ids_altered, overflows_int32

TIED = "tied"  # the extra that marks a pair without a winner
ACTION = "action"  # the one extra with a value for each item, [n, K], which is kept in the items' order


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list | tuple) or hasattr(value, "to_numpy") else value


def array_field(**options: Any) -> Any:
    """Lists and pandas columns become arrays; `jit` would take a list for a tree of scalars."""
    return eqx.field(converter=_as_array, **options)


def _get_named_arrays(data: Any) -> dict[str, Any]:
    arrays = {name: getattr(data, name) for name in ("features", "items", "size", "depth", "weight", "cluster")}
    return arrays | {f"extras[{name!r}]": array for name, array in (data.extras or {}).items()}


def _find_lossy_fields(data: Any) -> tuple[str, ...]:
    def is_lossy(name: str, array: Any) -> bool:
        if name in data.lossy_fields and not is_concrete(array):
            return True  # a traced array has been narrowed already, and cannot be examined
        return {"features": are_differences_altered, "cluster": are_ids_altered}.get(name, overflows_int32)(array)

    return tuple(name for name, array in _get_named_arrays(data).items() if array is not None and is_lossy(name, array))


class _BuiltDirectly(type(eqx.Module)):  # type: ignore[misc]
    """Equinox's constructor takes longer than a small fit. It is left only subclasses, and calls that it refuses."""

    def __call__(cls, *values: Any, **named: Any) -> Any:
        given = dict(zip(_DEFAULTS, values, strict=False)) | named
        if cls is not Rankings or len(given) != len(values) + len(named) or not given.keys() <= _DEFAULTS.keys():
            return super().__call__(*values, **named)
        rankings: Rankings = object.__new__(cls)
        vars(rankings).update(_DEFAULTS | {name: _as_array(value) for name, value in given.items()})
        Rankings.__check_init__(rankings)
        vars(rankings)["lossy_fields"] = _find_lossy_fields(rankings)
        return rankings


_DIRECTLY: dict[str, Any] = {"metaclass": _BuiltDirectly}  # written in place, it would hide the fields from mypy


class Rankings(eqx.Module, **_DIRECTLY):
    """n queries of up to K items, each query's items best first.

    theta has one entry per feature, followed by one per item id. Give `features`, `items` or both.

    Attributes:
        features: `[n, K, d]`, the features of each item.
        items: `[n, K]`, integer ids below `num_items`, each with an effect of its own.
        num_items: how many ids there are; static.
        size: `[n]`, how many items were offered. The rest of the row is padding and may hold anything.
        depth: `[n]`, how many leading items are ranked. The others were offered and lost to them.
        weight: `[n]`, how many times the row counts.
        cluster: `[n]`, integer labels of rows that are not independent, for standard errors.
        extras: anything else about each row, as arrays `[n, ...]` by name, such as its state or who answered. Of the
            built-in losses, `Davidson` and `HalfWins` read `tied`, and the rest read none.
        lossy_fields: set by the constructor: the 64-bit NumPy fields that JAX's own conversion to 32 bits would
            corrupt. Kernels convert those exactly, and refuse them if a `jit` or `vmap` has converted them first.
    """

    features: Float[Array, "n K d"] | None = array_field(default=None)
    items: Int[Array, "n K"] | None = array_field(default=None)
    num_items: int | None = eqx.field(default=None, static=True)
    size: Int[Array, " n"] | None = array_field(default=None)
    depth: Int[Array, " n"] | None = array_field(default=None)
    weight: Float[Array, " n"] | None = array_field(default=None)
    cluster: Int[Array, " n"] | None = array_field(default=None)
    extras: dict[str, Shaped[Array, "n ..."]] | None = None
    lossy_fields: tuple[str, ...] = eqx.field(default=(), static=True, repr=False)

    def __check_init__(self) -> None:
        if self.features is None and self.items is None:
            raise InputError("Rankings needs features, items or both.")
        if self.items is not None and self.num_items is None:
            raise InputError("Rankings needs num_items beside items, since it fixes the shape of theta.")

    @property
    def shape(self) -> tuple[int, int]:
        """(n, K)."""
        if self.features is not None:
            chex.assert_rank(self.features, 3)
        rows, slots = jnp.shape(self.items if self.features is None else self.features)[:2]  # type: ignore[arg-type]
        return rows, slots

    def with_extras(self, **extras: Shaped[Any, "n ..."]) -> "Rankings":
        """These rankings, with more `extras`."""
        return dataclasses.replace(self, extras=(self.extras or {}) | extras)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Rankings)}


def refuse_lossy_fields(data: Any, *names: str) -> None:
    """Raise if one of these fields is about to be read in 32 bits, which cannot hold its values."""
    for name in getattr(data, "lossy_fields", ()):
        array = _get_named_arrays(data).get(name)
        if name.startswith(names) and array is not None and jax.dtypes.canonicalize_dtype(array.dtype).itemsize < 8:
            remedies = {"features": "subtract the offset and pass floats", "cluster": "number the ids from 0"}
            raise InputError(
                f"Rankings.{name} has 64-bit values that do not survive JAX's conversion to 32 bits. Enable "
                f"jax_enable_x64, or {remedies.get(name, 'use smaller integers')} before building Rankings."
            )


def row_weights(data: PyTree, dtype: DTypeLike = float) -> Float[Array, " n"]:
    """How many times each row of `Rankings` or `Demonstrations` counts."""
    return jnp.ones(len(jax.tree.leaves(data)[0]), dtype) if data.weight is None else jnp.asarray(data.weight, dtype)
