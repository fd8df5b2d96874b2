"""From rankings to the objective that the solver minimises, laid out as the device prefers."""

import dataclasses
import math
from typing import ClassVar, Protocol

import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from rlhf_jax.backend.accelerators.passes import reads_rows_in_passes
from rlhf_jax.backend.algebra.linalg import SMALL, Matrix, Scalar, Vector, diagonal
from rlhf_jax.data.ranking_table import RankingTable, is_filling, tabulate, uncleaned_table
from rlhf_jax.data.rankings import Rankings, refuse_lossy_fields
from rlhf_jax.likelihoods.objectives.blocks import in_blocks
from rlhf_jax.likelihoods.objectives.choices import ChoiceObjective
from rlhf_jax.likelihoods.objectives.pairs import PairObjective
from rlhf_jax.likelihoods.objectives.sampled import sampled
from rlhf_jax.likelihoods.objectives.streamed import StreamedObjective
from rlhf_jax.likelihoods.objectives.table import Recipe, TableObjective
from rlhf_jax.likelihoods.query_summary import build_sigma_objective, informative_weight, table_sigma
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.quasi_newton import Sampled


class _HasRowLosses(Protocol):
    @property
    def extra_count(self) -> int: ...

    def row_losses(self, rewards: Array, table: RankingTable, *extra: Scalar) -> Array: ...


class _AutodiffObjective(TableObjective):
    likelihood: _HasRowLosses
    convex: ClassVar[bool] = False

    def loss(self, theta: Vector) -> Scalar:
        table = self.table
        return jnp.sum(table.weighted(self.likelihood.row_losses(table.rewards(theta), table, *table.extra_of(theta))))

    def information(self, hessian: Matrix) -> Matrix:
        # An unknown loss may have no curvature at zero, which says nothing about the data.
        sigma = table_sigma(self._get_reward_table())
        of_extra = jnp.diag(jnp.maximum(self.table.extra_of(diagonal(hessian)), self.least_weight()))
        return block_diag(sigma * jnp.sum(informative_weight(self.table)), of_extra)

    def multiply_information(self, direction: Vector) -> Vector:
        extra_count = self.table.extra_parameters
        reward_direction = direction[: len(direction) - extra_count]
        product = build_sigma_objective(self._get_reward_table()).multiply_information(reward_direction)
        return jnp.pad(product * jnp.sum(informative_weight(self.table)), (0, extra_count))

    def _get_reward_table(self) -> RankingTable:
        return dataclasses.replace(self.table, extra_parameters=0)


def laid_out(data: Rankings, recipe: Recipe, terms_per_row: int, blocked: bool, extra_parameters: int = 0) -> Objective:
    """The recipe on the data. `blocked` lets long data be cut into blocks that each fit in a cache."""
    if reads_rows_in_passes() or is_filling(data):
        return StreamedObjective.over(uncleaned_table(data, extra_parameters), recipe, terms_per_row)
    return in_blocks(recipe, data, terms_per_row) if blocked else recipe(tabulate(data, extra_parameters))


def autodiff_objective(data: Rankings, likelihood: _HasRowLosses) -> Objective:
    refuse_lossy_fields(data, "extras")
    return laid_out(data, Recipe(_AutodiffObjective, (likelihood,)), data.shape[1], False, likelihood.extra_count)


def choice_objective(data: Rankings) -> Objective:
    return laid_out(dataclasses.replace(data, extras=None), Recipe(ChoiceObjective), data.shape[1], blocked=True)


def pair_objective(data: Rankings, tilt: Scalar | None) -> Objective:
    narrow = data.features is None or data.features.shape[-1] <= SMALL  # otherwise `moments` takes blocks itself
    recipe, pairs = Recipe(PairObjective, (tilt,)), math.comb(data.shape[1], 2)
    return laid_out(dataclasses.replace(data, extras=None), recipe, pairs, blocked=narrow)


def sampled_choices(data: Rankings) -> Sampled | None:
    slots = data.shape[1]
    variances = sum(1 - 1 / left for left in range(2, slots + 1))  # of the stages, for items of unit variance
    return sampled(data, Recipe(ChoiceObjective), variances / max(2 * (slots - 1), 1))


def sampled_pairs(data: Rankings, tilt: Scalar | None) -> Sampled | None:
    return sampled(data, Recipe(PairObjective, (tilt,)), data.shape[1] / 8)
