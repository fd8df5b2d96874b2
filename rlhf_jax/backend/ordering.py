"""Putting each query's items in order. For a few items, comparing every pair beats a sort on any device."""

import functools
import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.specialising import specialised, stored_on_gpu
from rlhf_jax.backend.target import on_cpu

_MOST_COMPARED_ON_CPU = 32
_MOST_UNROLLED = 12

BySlot = Shaped[Array, "... K n"]


@one_kernel
def _count_ranks(utilities: Float[Array, "K n"]) -> Int[Array, "K n"]:
    """How many items beat each, or -1 throughout a query that has a NaN. Unlike a sort, this vectorises."""
    slots = len(utilities)

    def count(i: Array, ranks: Array) -> Array:
        beaten = jnp.where(i < jnp.arange(slots)[:, None], utilities[i] >= utilities, utilities[i] > utilities)
        return jnp.where(jnp.isnan(utilities[i]) | (ranks < 0), -1, ranks + beaten)

    return lax.fori_loop(0, slots, count, varying_with(jnp.zeros(utilities.shape, jnp.int32), utilities), unroll=True)


@one_kernel
def _place(columns: Array, ranks: Int[Array, "K n"], invalid: float) -> Array:
    def place(i: Array, placed: Array) -> Array:
        item = lax.dynamic_index_in_dim(columns, i, columns.ndim - 2)
        return jnp.where(ranks[i] == jnp.arange(len(ranks))[:, None], item, placed)

    return lax.fori_loop(0, len(ranks), place, varying_with(jnp.full_like(columns, invalid), ranks), unroll=True)


def _swapped(columns: BySlot, rank: Int[Array, " n"], invalid: float) -> BySlot:
    """`_place` for pairs. Left out of a kernel, it fuses with what reads it, such as the difference of the two."""
    placed = jnp.where(rank == jnp.arange(2)[:, None], columns[..., :1, :], columns[..., 1:, :])
    return jnp.where(rank < 0, jnp.full_like(placed, invalid), placed)


def _placed_unrolled(columns: BySlot, utilities: Float[Array, "K n"]) -> BySlot:
    """Each thread of a GPU then moves all the items of a query, and so reads them only once."""
    items, worths = (jnp.unstack(array, axis=-2) for array in stored_on_gpu((columns, utilities)))
    ranks = [jnp.int32(0)] * len(items)
    for i, j in itertools.combinations(range(len(items)), 2):
        first_wins = (worths[i] >= worths[j]).astype(jnp.int32)
        ranks[i], ranks[j] = ranks[i] + (1 - first_wins), ranks[j] + first_wins

    def at(rank: int) -> Array:
        return functools.reduce(
            lambda found, i: jnp.where(ranks[i] == rank, items[i], found), range(1, len(items)), items[0]
        )

    return jnp.stack(stored_on_gpu([at(rank) for rank in range(len(items))]), axis=-2)


@specialised
def reordered(columns: BySlot, utilities: Float[Array, "K n"], invalid: float) -> BySlot:
    """Highest utility first, and equal ones as they were. A query with a NaN utility is filled with `invalid`."""
    if on_cpu() and len(utilities) == 2:
        return _swapped(columns, _count_ranks(utilities)[0], invalid)
    if on_cpu() and len(utilities) <= _MOST_COMPARED_ON_CPU:
        return _place(columns, _count_ranks(utilities), invalid)
    if len(utilities) <= _MOST_UNROLLED:
        placed = _placed_unrolled(columns, utilities)
    else:
        placed = jnp.take_along_axis(columns, jnp.broadcast_to(jnp.argsort(-utilities, axis=0), columns.shape), axis=-2)
    return jnp.where(jnp.any(jnp.isnan(utilities), axis=0), invalid, placed)
