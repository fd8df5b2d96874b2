"""What every objective on rankings has in common."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import Scalar, Vector
from rlhf_jax.backend.algebra.reductions import (
    compute_typical_magnitudes,
    floor_to_power_of_two,
    largest_magnitude,
    smallest_positive,
)
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.data.ranking_table import RankingTable, masked
from rlhf_jax.likelihoods.objectives.invariance import is_table_invariant
from rlhf_jax.solver.objective import Objective

_WIDE = 24
_SECANT_LOGIT_CHANGE = 1 / 16  # the curvature is then within 0.1% of its value at zero


@one_kernel  # fused into a reduction over all slots, the mask would cost a division for each value
def _in_used_rows(changes: Float[Array, "... n"], weight: Float[Array, " n"]) -> Float[Array, "... n"]:
    return masked(changes, weight != 0)


def largest_change(changes: Float[Array, "... n"], weight: Float[Array, " n"] | None) -> Scalar:
    return largest_magnitude(changes if weight is None else _in_used_rows(changes, weight))


def table_margin(table: RankingTable, step: Vector) -> Scalar:
    # Against each query's first item only: that is within a factor of two, and far cheaper than all pairs.
    change = largest_change(table.margins(step), table.weight)
    return change + jnp.max(jnp.abs(table.extra_of(step))) if table.extra_parameters else change


class RewardObjective(Objective):
    """A loss that changes along a direction exactly when some reward difference does."""

    def multiply_information(self, direction: Vector) -> Vector:
        # A central difference of the gradient. Along an almost null direction its step can be long, so that the
        # difference is far above the gradient's rounding. A power of two scales the direction without rounding it.
        change = self.margin(direction)
        step_size = jnp.where(change > 0, floor_to_power_of_two(_SECANT_LOGIT_CHANGE / change), 1)
        forward, backward = lax.map(self.gradient, step_size * jnp.stack([direction, -direction]))
        return (forward - backward) / (2 * step_size)


class TableObjective(RewardObjective):
    """A subclass may also define `terms(row, theta, *settings)`, the same loss on one unrolled `Row`."""

    table: RankingTable

    @classmethod
    def of(cls, table: RankingTable, *settings: Any) -> "TableObjective":
        return cls(table, *settings)

    def get_table(self) -> RankingTable:
        """The cleaned table with its features, which a subclass may store in another form."""
        return self.table

    def is_invariant(self, direction: Vector) -> Bool[Array, ""]:
        return is_table_invariant(self.get_table(), direction)

    def compute_typical_curvatures(self) -> Vector:
        table = self.get_table()
        magnitudes, weights = compute_typical_magnitudes(table.gaps, table.gap_weights())
        other_count = table.num_items + table.extra_parameters
        return jnp.pad(weights * magnitudes**2 / 4, (0, other_count), constant_values=jnp.inf)

    def origin(self) -> Vector:
        return self.table.origin()

    def invariant_direction(self) -> Vector | None:
        first, count = len(self.table.gaps), self.table.num_items
        return self.origin().at[first : first + count].set(1) if count else None

    def reward_mask(self) -> Vector | None:
        extra = self.table.extra_parameters
        return jnp.ones_like(self.origin()).at[-extra:].set(0) if extra else None

    def margin(self, step: Vector) -> Scalar:
        return table_margin(self.table, step)

    @property
    def is_wide(self) -> bool:
        return self.convex and len(self.table.gaps) >= _WIDE

    def least_weight(self) -> Scalar:
        weight = self.table.weight
        return super().least_weight() if weight is None else smallest_positive(weight)


class Recipe(eqx.Module):
    """An objective without its data, so that it can be built on any part of them."""

    kind: type[TableObjective] = eqx.field(static=True)
    settings: tuple = ()

    def __call__(self, table: RankingTable) -> TableObjective:
        return self.kind.of(table, *self.settings)
