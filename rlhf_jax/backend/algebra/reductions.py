"""Sums and maxima over the rows of a data set, which come last in its arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from rlhf_jax.backend.accelerators.totals import reduced_together
from rlhf_jax.backend.algebra.linalg import MOST_WRITTEN_OUT, SMALL, Matrix, Scalar, Vector, einsum, inner, matmul
from rlhf_jax.backend.algebra.tiles import sums_in_tiles
from rlhf_jax.backend.loops import block_of_rows, varying_with
from rlhf_jax.backend.one_kernel import has_kernels
from rlhf_jax.backend.specialising import specialised
from rlhf_jax.backend.target import on_cpu

Columns = Float[Array, "d *rows"]
PerRow = Float[Array, "*rows"]

# Products, scatters and a CPU's joint reductions add one term after another, which in float32 loses a long sum. So each
# takes a run of terms, and `jnp.sum`, which adds in a tree, joins the runs.
_SHORTEST_RUN, _LONGEST_RUN = 2**7, 2**14  # of a scatter
_DENSE_RUN, _MOST_IN_ONE_RUN = 2**12, 2**15
_BLOCK = 512  # rows
_PANEL, _MOST_PANELS = 128, 4  # columns


def _flat(columns: Columns) -> Float[Array, "d n"]:
    return lax.collapse(columns, 1)


def _in_runs(sums_of: Callable[..., Any], columns: Columns, *weights: PerRow) -> Any:
    """`sums_of(columns, *weights)`, which is linear in the weights, without a long run of additions."""
    rows = weights[0].size
    if rows <= _MOST_IN_ONE_RUN or columns.dtype == jnp.float64 or not on_cpu():
        return sums_of(columns, *weights)
    count = -(-rows // _DENSE_RUN)
    run, arrays = -(-rows // count), [_flat(columns), *(one.ravel() for one in weights)]

    def of_run(number: Array) -> Any:
        start, new = block_of_rows(number, run, rows)
        part, *own = (lax.dynamic_slice_in_dim(array, start, run, -1) for array in arrays)
        return sums_of(part, *(jnp.where(new, one, 0) for one in own))

    return jax.tree.map(lambda parts: jnp.sum(parts, axis=0), lax.map(of_run, jnp.arange(count)))


def _total_by_product(columns: Columns, weights: PerRow) -> Vector:
    return matmul(_flat(columns), weights.ravel())


def _total_by_tree(columns: Columns, weights: PerRow) -> Vector:
    return inner(_flat(columns), weights.ravel())


def _total_in_tiles(columns: Columns, weights: PerRow) -> Vector:
    return sums_in_tiles(lambda columns, weights: [columns * weights], _flat(columns), weights.ravel())[0]


# Differentiated tile by tile or run by run, a loop would make a whole array of zeros for each.
@functools.partial(specialised, portable=_total_by_tree)
def total(columns: Columns, weights: PerRow) -> Vector:
    """The weighted sum of each column."""
    in_tiles = on_cpu() and 0 < len(columns) <= MOST_WRITTEN_OUT
    return _in_runs(_total_in_tiles if in_tiles else _total_by_product, columns, weights)


def gram(columns: Columns, weights: PerRow) -> Matrix:
    """The weighted sum of each row's outer product."""
    return einsum("an,bn->ab", _flat(columns * weights), _flat(columns))


def _moments_by_product(columns: Columns, first: PerRow, second: PerRow) -> tuple[Vector, Matrix]:
    return total(columns, first), gram(columns, second)


def _moments_by_blocks(columns: Columns, first: PerRow, second: PerRow) -> tuple[Vector, Matrix]:
    """No weighted copy of all the rows is made, and of the symmetric result little more than half is computed."""
    columns, roots = _flat(columns), jnp.sqrt(second).ravel()
    edges = np.linspace(0, len(columns), np.clip(len(columns) // _PANEL, 1, _MOST_PANELS) + 1).astype(int)
    blocks = -(-len(roots) // _BLOCK)
    size = -(-len(roots) // blocks)
    pairs = [(i, j) for i in range(len(edges) - 1) for j in range(i + 1)]

    def add(block: Array, sums: list[Matrix]) -> list[Matrix]:
        start, new = block_of_rows(block, size, len(roots))
        part, weight = (lax.dynamic_slice_in_dim(array, start, size, -1) for array in (columns, roots))
        panels = [part[low:high] * jnp.where(new, weight, 0) for low, high in itertools.pairwise(edges)]
        return [old + einsum("an,bn->ab", panels[i], panels[j]) for old, (i, j) in zip(sums, pairs, strict=True)]

    widths = np.diff(edges)
    zeros = varying_with([jnp.zeros((widths[i], widths[j]), roots.dtype) for i, j in pairs], (columns, roots))
    lower = dict(zip(pairs, lax.fori_loop(0, blocks, add, zeros), strict=True))
    panels = range(len(widths))
    return total(columns, first), jnp.block(
        [[lower[i, j] if j <= i else lower[j, i].T for j in panels] for i in panels]
    )


def from_lower_triangle(entries: Float[Array, " triangle"], dim: int) -> Matrix:
    """The symmetric matrix whose lower triangle has these entries, row by row."""
    low, high = np.sort(np.indices((dim, dim)), axis=0)
    return entries[high * (high + 1) // 2 + low]


def _moments_in_tiles(columns: Columns, first: PerRow, second: PerRow) -> tuple[Vector, Matrix]:
    half = len(columns) // 2  # a quarter of the matrix is left to symmetry

    def terms(columns: Columns, first: PerRow, second: PerRow) -> list[Array]:
        upper, lower = columns[:half], columns[half:]
        return [columns * first, (upper * second)[:, None] * upper, (lower * second)[:, None] * columns]

    gradient, upper, lower = sums_in_tiles(terms, _flat(columns), first.ravel(), second.ravel())
    return gradient, jnp.vstack([jnp.hstack([upper, lower[:, :half].T]), lower])


@functools.partial(specialised, portable=_moments_by_product)
def moments(columns: Columns, first: PerRow, second: PerRow) -> tuple[Vector, Matrix]:
    """`total(columns, first)` and `gram(columns, second)`, for a `second` that is not negative.

    Call it, together with what makes its weights, in `one_kernel`.
    """
    small = 0 < len(columns) <= SMALL
    if small and not on_cpu():
        columns = _flat(columns)
        return inner(columns, first.ravel()), inner(columns[:, None] * second.ravel(), columns)
    if small:
        return _in_runs(_moments_in_tiles, columns, first, second)
    if on_cpu() and len(columns) > SMALL and first.size >= (_BLOCK if len(columns) >= 2 * _PANEL else 4 * _BLOCK):
        return _moments_by_blocks(columns, first, second)
    return _in_runs(_moments_by_product, columns, first, second)


def sums_by_index(values: Float[Array, "*terms k"], index: Int[Array, "*terms"], size: int) -> Float[Array, "size k"]:
    """For each index below `size`, the sum of its values. These may have any number of trailing axes, or none."""
    values, index = values.reshape(index.size, *values.shape[index.ndim :]), index.ravel()
    zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)

    def of_run(values: Array, index: Array) -> Array:
        return zeros.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    run = int(np.clip(size // 4, _SHORTEST_RUN, _LONGEST_RUN))  # each run also fills `size` zeros
    if len(index) <= 4 * run or values.dtype == jnp.float64:
        return of_run(values, index)
    runs = [
        jnp.pad(array, [(0, -len(index) % run)] + [(0, 0)] * (array.ndim - 1)).reshape(
            -(-len(index) // run), run, *array.shape[1:]
        )
        for array in (values, index)
    ]
    if run < _LONGEST_RUN:
        return jnp.sum(jax.vmap(of_run)(*runs), axis=0)
    return lax.scan(lambda sums, one: (sums + of_run(*one), None), varying_with(zeros, runs), runs)[0]


def compute_typical_magnitudes(columns: Columns, weights: PerRow) -> tuple[Vector, Vector]:
    """The weighted geometric mean of each column's nonzero magnitudes, which outliers hardly move, and their weight."""
    nonzero_weights = jnp.where(columns != 0, weights[None], 0)
    logs = jnp.log(jnp.where(nonzero_weights != 0, jnp.abs(columns), 1))
    log_sums, weight_sums = reduced_together([nonzero_weights * logs, nonzero_weights], first_axis=1)
    return jnp.where(weight_sums > 0, jnp.exp(log_sums / weight_sums), 0), weight_sums


def largest_integer(values: Int[Array, "*rows"]) -> Int[Array, ""]:
    """The largest, or zero if that is more."""
    # XLA splits the reduction of a single array into slow pieces. A second operand, never the larger, prevents that.
    return jnp.maximum(*reduced_together([values.ravel(), values.ravel() >> 1], jnp.maximum))


def _bits(values: Array) -> Array:
    """Floats that are not negative have the order of their bits, which unlike them compare in vector registers."""
    return lax.bitcast_convert_type(values, jnp.dtype(f"int{8 * values.dtype.itemsize}"))


def floor_to_power_of_two(value: Scalar) -> Scalar:
    """The largest power of two that a positive normal number reaches."""
    mantissa_width = jnp.finfo(value.dtype).nmant
    return lax.bitcast_convert_type(_bits(value) >> mantissa_width << mantissa_width, value.dtype)


def largest_magnitude(values: PerRow) -> Scalar:
    """The largest absolute value, or NaN if there is one."""
    return lax.bitcast_convert_type(largest_integer(_bits(jnp.abs(values))), values.dtype)


def smallest_positive(values: PerRow) -> Scalar:
    """The smallest value above zero, or one if that is less."""
    one = _bits(jnp.ones((), values.dtype))
    return lax.bitcast_convert_type(one - largest_integer(one - _bits(jnp.where(values > 0, values, 1))), values.dtype)


@functools.partial(specialised, portable=lambda rows: jnp.max(rows, axis=0))
def column_maxima(rows: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """Within a CPU's kernel, XLA's own reduction goes down one column at a time, and this takes whole rows."""
    if not has_kernels():
        return jnp.max(rows, axis=0)
    while len(rows) > 1:
        half = -(-len(rows) // 2)
        rows = jnp.where(rows[-half:] > rows[:half], rows[-half:], rows[:half])
    return rows[0]
