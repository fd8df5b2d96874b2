"""Whether a direction of theta changes any reward difference in the data, tested row by row."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import Vector, combine, norm
from rlhf_jax.backend.algebra.reductions import compute_typical_magnitudes, largest_integer
from rlhf_jax.backend.algebra.subspace import get_eigenvalue_tolerance
from rlhf_jax.data.ranking_table import RankingTable

# Huge columns can differ by little more than their rounding, and still by enough to decide the answers. So a change
# above this, along a direction of unit length, is never taken for rounding.
_MAX_NEGLIGIBLE_CHANGE = 0.03


def _compute_term_norms(table: RankingTable, direction: Vector) -> Float[Array, "K-1 n"]:
    """The norm of the terms that each reward difference sums, to which its rounding error is proportional."""
    feature_count, squares = len(table.gaps), direction**2
    squared_norms = combine(squares[:feature_count], table.gaps**2)
    if table.items is not None:
        squared_effects = squares[feature_count:][table.items]
        squared_norms = squared_norms + squared_effects[0] + squared_effects[1:]
    return jnp.sqrt(squared_norms)


def is_table_invariant(table: RankingTable, direction: Vector) -> Bool[Array, ""]:
    """Whether every reward difference along `direction` is zero, up to the rounding of its own row."""
    is_used, term_norms = table.gap_weights() != 0, _compute_term_norms(table, direction)
    # A difference that happens to be small still has the rounding of typical features. An outlier must not set that
    # scale, or it would hide a change in the other rows.
    typical_norm = compute_typical_magnitudes(term_norms[None], is_used.astype(direction.dtype))[0][0]
    rounding = get_eigenvalue_tolerance(direction) * (term_norms + typical_norm)
    tolerance = jnp.minimum(rounding, _MAX_NEGLIGIBLE_CHANGE * norm(direction))
    is_changed = is_used & ~(jnp.abs(table.margins(direction)) <= tolerance)
    return (largest_integer(is_changed.astype(jnp.int32)) == 0) & jnp.all(table.extra_of(direction) == 0)
