"""The objective on rankings for an accelerator, or for a buffer that is still filling: every value is one
pass over the rows that are in use.

Rows of weight zero at the end cost nothing, so one compiled fit serves every sample size.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from rlhf_jax.backend.accelerators.passes import RowPass, pass_by_rows, pass_by_tiles, reads_rows_in_passes
from rlhf_jax.backend.accelerators.totals import TileFunction, Totals
from rlhf_jax.backend.algebra.linalg import SMALL, Matrix, Scalar, Vector
from rlhf_jax.backend.algebra.reductions import from_lower_triangle, largest_integer
from rlhf_jax.backend.specialising import specialised
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.likelihoods.objectives.rows import row_look_ahead, row_margin
from rlhf_jax.likelihoods.objectives.table import Recipe, TableObjective, table_margin

# Beyond these an unrolled row no longer fits in a thread's registers, or takes long to compile.
_MOST_UNROLLED_GAPS = 64
_MOST_UNROLLED_PRODUCTS = 800


def _margin(table: RankingTable, step: Vector) -> Totals:
    return Totals(table_margin(table.cleaned(), step), jnp.zeros(0, step.dtype))


def _look_ahead(table: RankingTable, arguments: tuple[Recipe, Vector, Vector]) -> Totals:
    """What `row_look_ahead` adds up to."""
    recipe, theta, step = arguments
    gradient, hessian = recipe(table.cleaned()).derivatives(theta)
    return Totals(_margin(table, step).largest, jnp.concatenate([gradient, hessian[np.tril_indices(len(theta))]]))


@functools.cache
def _summed(method: str) -> TileFunction:
    def measure(table: RankingTable, arguments: tuple[Recipe, Vector]) -> Totals:
        recipe, theta = arguments
        return Totals(jnp.zeros((), theta.dtype), getattr(recipe(table.cleaned()), method)(theta))

    return measure


def _without(table: RankingTable, left_out: Bool[Array, " n"]) -> RankingTable:
    weight = table.weighted(jnp.ones(len(left_out), table.gaps.dtype))
    return dataclasses.replace(table, weight=jnp.where(left_out, 0, weight))


_BY_ROWS = {
    _margin: RowPass(row_margin, _margin, _without),
    _look_ahead: RowPass(row_look_ahead, _look_ahead, _without),
}


def _at_once(objective: "StreamedObjective", measure: TileFunction, arguments: Any) -> Totals:
    return measure(objective.table, arguments)


@functools.partial(specialised, portable=_at_once)
def _streamed(objective: "StreamedObjective", measure: TileFunction, arguments: Any) -> Totals:
    table = objective.table
    if objective.looks_ahead and measure in _BY_ROWS:
        return pass_by_rows(_BY_ROWS[measure], table, arguments, objective.in_use)
    row_values = objective.terms_per_row * (len(table.gaps) + 2)
    return pass_by_tiles(measure, _without, row_values, table, arguments, objective.in_use)


class StreamedObjective(TableObjective):
    """`recipe(table)`. The table has not been cleaned, since that would copy its padding too."""

    recipe: Recipe
    terms_per_row: int = eqx.field(static=True)
    in_use: Int[Array, ""]

    @classmethod
    def over(cls, table: RankingTable, recipe: Recipe, terms_per_row: int) -> "StreamedObjective":
        rows = table.shape[1]
        counts = jnp.arange(1, rows + 1, dtype=jnp.int32)
        in_use = jnp.int32(rows) if table.weight is None else largest_integer(counts * (table.weight != 0))
        return cls(table, recipe, terms_per_row, in_use)

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return self.recipe.kind.convex

    @property
    def is_wide(self) -> bool:
        return jax.eval_shape(lambda table, recipe: recipe(table), self.table, self.recipe).is_wide

    @property
    def looks_ahead(self) -> bool:
        """It does where its rows are short enough to unroll."""
        dim, gaps = self.table.gaps.shape[:2]
        short = (
            dim * gaps <= _MOST_UNROLLED_GAPS and self.terms_per_row * dim * (dim + 3) <= 2 * _MOST_UNROLLED_PRODUCTS
        )
        plain = (
            reads_rows_in_passes()
            and self.table.items is None
            and self.table.extras is None
            and not self.table.extra_parameters
        )
        return hasattr(self.recipe.kind, "terms") and plain and 0 < dim <= SMALL and short

    def information(self, hessian: Matrix) -> Matrix:
        return hessian if self.convex else self.recipe(self.get_table()).information(hessian)

    def multiply_information(self, direction: Vector) -> Vector:
        if self.convex:
            return super().multiply_information(direction)
        return self.recipe(self.get_table()).multiply_information(direction)

    def get_table(self) -> RankingTable:
        return self.table.cleaned()

    def only_if(self, needed: Bool[Array, ""]) -> "StreamedObjective":
        return dataclasses.replace(self, in_use=jnp.where(needed, self.in_use, 0))

    def look_ahead(self, theta: Vector, step: Vector) -> tuple[Scalar, tuple[Vector, Matrix]]:
        margin, sums = _streamed(self, _look_ahead, (self.recipe, theta, step))
        return margin, (sums[: len(theta)], from_lower_triangle(sums[len(theta) :], len(theta)))

    def margin(self, step: Vector) -> Scalar:
        return _streamed(self, _margin, step).largest

    def loss(self, theta: Vector) -> Scalar:
        return _streamed(self, _summed("loss"), (self.recipe, theta)).sums

    def gradient(self, theta: Vector) -> Vector:
        if self.looks_ahead:
            return self.derivatives(theta)[0]
        return _streamed(self, _summed("gradient"), (self.recipe, theta)).sums

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        if self.looks_ahead:
            return self.look_ahead(theta, jnp.zeros_like(theta))[1]
        return _streamed(self, _summed("derivatives"), (self.recipe, theta)).sums
