"""Rankings with many features, prepared for the solver's short cut."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import MOST_WRITTEN_OUT, SMALL, einsum, matmul, norm
from rlhf_jax.backend.algebra.reductions import total
from rlhf_jax.backend.one_kernel import runs_lane_by_lane
from rlhf_jax.data.ranking_table import is_filling, masked, tabulate
from rlhf_jax.data.rankings import Rankings, row_weights
from rlhf_jax.likelihoods.objectives.table import Recipe
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.proof import SampleRows
from rlhf_jax.solver.quasi_newton import Sampled

_SPARE_TERMS = 128  # of the sample, beyond one for each feature
_PROBED_ROWS = 64
_MOST_CORRELATION = 0.5  # as the variance of the correlation matrix's eigenvalues


def _looks_uncorrelated(rows: Float[Array, "rows d"]) -> Bool[Array, ""]:
    """The mean squared cosine between rows is 1/d, times one plus the variance of the correlations' eigenvalues."""
    lengths = norm(rows)
    units, count = masked(rows / lengths[:, None], lengths[:, None] > 0), jnp.sum(lengths > 0)
    squared_cosine = (jnp.sum(einsum("ad,bd->ab", units, units) ** 2) - count) / (count * (count - 1))
    return rows.shape[1] * squared_cosine < 1 + _MOST_CORRELATION


def _sample_rows(data: Rankings, dim: int) -> tuple[int, float]:
    """Enough rows for full rank, or more while their Hessian costs only a few passes. Also their roughness."""
    rows, slots = data.shape
    terms = max(dim + max(_SPARE_TERMS, dim // 8), rows * (slots - 1) * 8 // max(dim, 32))
    # Weights often leave out rows, and the padding of a row adds nothing.
    full = data.weight is None and data.size is None
    needed = math.ceil(terms / (slots - 1)) if full else max(terms // (slots - 1), 2 * (dim + _SPARE_TERMS // 2))
    return max(needed, _PROBED_ROWS), math.sqrt(terms / (terms - dim))


def sampled(data: Rankings, recipe: Recipe, curvature_per_gap: float) -> Sampled | None:
    """None where the short cut cannot pay: with few features, or with few rows for each.

    Args:
        curvature_per_gap: a full ranking's Hessian at zero over the sum of its gaps' outer products, in expectation.
    """
    if data.features is None or data.items is not None or is_filling(data) or not runs_lane_by_lane():
        return None
    data = dataclasses.replace(data, extras=None, cluster=None)
    (rows, slots), dim = data.shape, data.features.shape[2]  # type: ignore[union-attr]
    if dim <= SMALL or slots < 2:
        return None
    count, roughness = _sample_rows(data, dim)
    if 3 * count > rows:
        return None
    # Spread evenly, in case the rows are sorted.
    part = jax.tree.map(lambda column: column[: count * (rows // count) : rows // count], data)
    wide = dim > MOST_WRITTEN_OUT
    table = tabulate(part, by_rows=wide)
    counted = table.gap_weights()
    squares = matmul(counted.T.ravel(), lax.collapse(table.gaps.T**2, 0, 2)) if wide else total(table.gaps**2, counted)
    scales = jnp.sqrt(squares / jnp.sum(counted))
    share = jnp.sum(row_weights(part, scales.dtype)) / jnp.sum(row_weights(data, scales.dtype))
    probed = np.linspace(0, count - 1, _PROBED_ROWS).astype(int)
    uncorrelated = jnp.all(scales > 0) & _looks_uncorrelated(table.gaps.T[probed, 0] / scales)

    def whole() -> Objective:
        return recipe(tabulate(data))

    sample = SampleRows(recipe(table), share, roughness)
    return Sampled(sample, scales, curvature_per_gap * jnp.sum(counted) / share, uncorrelated, whole)
