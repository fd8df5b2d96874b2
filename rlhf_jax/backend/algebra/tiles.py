"""A CPU's sums over rows, as elementwise additions of whole vectors.

Whether XLA vectorises a reduction or a product changes from release to release, and it gives large ones to libraries,
which a kernel cannot call. Every release vectorises an elementwise formula with one result. So a *tile* of rows is cut
into slices as long as a vector register, their terms are added one by one, and only the last short vector is reduced.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.target import on_cpu

PerRow = Float[Array, " n"]
Terms = Callable[..., Sequence[Array]]

VECTOR = 16  # float32 values in the widest registers
_MOST_SLICES = 16  # one operand of each then stays in a register


def in_whole_vectors(length: int) -> int:
    """The length to pad a short last axis to. A CPU takes a part of a vector one value at a time."""
    return -(-length // VECTOR) * VECTOR if on_cpu() and length > VECTOR // 2 else length


def _layout(rows: int, most_slices: int) -> tuple[int, int]:
    """How many tiles, and how many slices in each, cover the rows with the least work."""
    vectors = max(-(-rows // VECTOR), 1)
    options = [(-(-vectors // slices), slices) for slices in range(1, most_slices + 1)]
    return min(options, key=lambda option: option[0] * (option[1] + 2))  # a tile also reads and writes its sums


def sums_in_tiles(
    terms: Terms, columns: Float[Array, "... n"], *weights: PerRow, most_slices: int = _MOST_SLICES
) -> list[Array]:
    """The sum over the last axis of each of `terms(columns, *weights)`, which are linear in the weights."""
    rows = columns.shape[-1]
    if rows <= VECTOR:
        return [jnp.sum(term, axis=-1) for term in terms(columns, *weights)]
    tiles, slices = _layout(rows, most_slices)
    size = min(slices * VECTOR, rows)
    of_slice = jax.jit(terms, inline=True)  # traced once

    def of_tile(number: Array | int) -> list[Array]:
        # With both limits in sight, the compiler drops each slice's own, and reads them all from one address.
        start = 0 if tiles == 1 else jnp.clip(number * size, 0, rows - size)
        by_slice = []
        for first in range(0, size, VECTOR):
            offset = min(first, size - VECTOR)
            part, *own = (
                lax.dynamic_slice_in_dim(array, start + offset, VECTOR, -1, allow_negative_indices=False)
                for array in (columns, *weights)
            )
            # The last tile, or the last slice of an only tile, goes back over rows that have been added.
            if offset < first or first < tiles * size - rows:
                new = start + offset + np.arange(VECTOR, dtype=np.int32) >= number * size + (first if tiles == 1 else 0)
                own = [jnp.where(new, one, 0) for one in own]
            by_slice.append(of_slice(part, *own))
        return [functools.reduce(operator.add, term) for term in zip(*by_slice, strict=True)]

    def add_tile(number: Array, sums: list[Array]) -> list[Array]:
        return list(map(operator.add, sums, of_tile(number)))

    if tiles == 1:
        vectors = of_tile(0)
    else:
        shapes = jax.eval_shape(of_slice, *(array[..., :VECTOR] for array in (columns, *weights)))
        zeros = varying_with([jnp.zeros(one.shape, one.dtype) for one in shapes], (columns, weights))
        vectors = lax.fori_loop(jnp.int32(0), jnp.int32(tiles), add_tile, zeros)
    return [jnp.sum(vector, axis=-1) for vector in vectors]
