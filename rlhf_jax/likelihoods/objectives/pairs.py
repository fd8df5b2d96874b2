"""The Bradley-Terry-Luce loss on every pair of a ranking, with analytic derivatives."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, combine
from rlhf_jax.backend.algebra.reductions import moments, total
from rlhf_jax.backend.one_kernel import one_kernel, stage
from rlhf_jax.backend.unrolled import Unrolled
from rlhf_jax.data.ranking_table import RankingTable, both, masked
from rlhf_jax.likelihoods.objectives.item_effects import with_item_curvature, with_item_scores
from rlhf_jax.likelihoods.objectives.rows import Row, Term
from rlhf_jax.likelihoods.objectives.table import TableObjective, largest_change

_SHORT_LOOP = 64  # margins, up to which a stage of their own costs more than it saves


def pair_losses(margins: Float[Array, "..."], tilt: Scalar | None) -> Float[Array, "..."]:
    """The logistic loss of each winner's margin, less `tilt` times the margin."""
    losses = jax.nn.softplus(-margins)
    return losses if tilt is None else losses - tilt * margins


def split_pairs(table: RankingTable) -> tuple[np.ndarray, np.ndarray, Array | None]:
    """The winner's and loser's slot of every pair, and where [pairs, n] that order was observed."""
    winner, loser = np.triu_indices(table.shape[0], 1)
    observed = both(
        None if table.ranked is None else table.ranked[winner], None if table.offered is None else table.offered[loser]
    )
    return winner, loser, observed


@one_kernel
def _pair_differences(gaps: Float[Array, "d K-1 n"]) -> Float[Array, "d pairs n"]:
    """Each winner's features less its loser's. Joined by `concatenate`, they would be written one value at a time."""
    later = gaps.shape[1]
    differences = jnp.zeros((len(gaps), later * (later + 1) // 2, gaps.shape[2]), gaps.dtype)
    start = 0
    for part in (gaps, *(gaps[:, i + 1 :] - gaps[:, i : i + 1] for i in range(later - 1))):
        differences = lax.dynamic_update_slice_in_dim(differences, part, start, 1)
        start += part.shape[1]
    return differences


def _pull_and_curvature(margins: Float[Array, "..."], tilt: Scalar | None) -> tuple[Array, Array]:
    """Minus the first derivative of `pair_losses`, and its second."""
    upset = jax.nn.sigmoid(-margins)
    return upset if tilt is None else upset + tilt, upset * (1 - upset)


class PairObjective(TableObjective):
    """Logistic regression on feature differences, which are formed once for all of the solver's steps."""

    differences: Float[Array, "d m"]
    items: Int[Array, "2 m"] | None
    weight: Float[Array, " m"] | None
    tilt: Scalar | None

    @classmethod
    def of(cls, table: RankingTable, tilt: Scalar | None = None) -> "PairObjective":  # type: ignore[override]
        winner, loser, observed = split_pairs(table)
        gaps, slots = table.gaps, table.shape[0]
        differences = gaps if slots == 2 else _pair_differences(gaps)
        items = None if table.items is None else jnp.stack([table.items[winner].ravel(), table.items[loser].ravel()])
        weight = None
        if table.weight is not None:
            weight = table.weighted(masked(jnp.ones(differences.shape[1:], gaps.dtype), observed)).ravel()
        if slots == 2:  # the differences then hold all that the features did
            table = dataclasses.replace(table, gaps=gaps[..., :0])
        return cls(table, lax.collapse(differences, 1), items, weight, tilt)

    @staticmethod
    def terms(row: Row, theta: Unrolled, tilt: Scalar | None) -> Iterator[Term]:
        gaps, margins = [Unrolled(*slot) for slot in zip(*row.gaps, strict=True)], row.margins(theta)
        for winner, loser in itertools.combinations(range(len(gaps) + 1), 2):
            difference, margin = gaps[loser - 1], margins[loser - 1]
            if winner:
                difference, margin = difference - gaps[winner - 1], margin - margins[winner - 1]
            (pull, curvature), weight = _pull_and_curvature(margin, tilt), row.weight_of(winner, loser)
            yield Term(difference, -weight * pull, weight * curvature)

    def get_table(self) -> RankingTable:
        is_pair = self.table.shape[0] == 2
        return dataclasses.replace(self.table, gaps=self.differences[:, None]) if is_pair else self.table

    def _margins(self, theta: Vector) -> Float[Array, " m"]:
        margins = combine(theta[: len(self.differences)], self.differences)
        if self.items is None:
            return margins
        effects = theta[len(self.differences) :].at[self.items].get(mode="promise_in_bounds")
        return margins + (effects[0] - effects[1])

    def _weighted(self, values: Float[Array, " m"]) -> Float[Array, " m"]:
        return values if self.weight is None else values * self.weight

    def loss(self, theta: Vector) -> Scalar:
        return jnp.sum(self._weighted(pair_losses(self._margins(theta), self.tilt)))

    def margin(self, step: Vector) -> Scalar:
        if self.table.shape[0] > 2:
            return super().margin(step)
        return largest_change(self._margins(step), self.weight)

    def _pull_and_curvature(self, theta: Vector) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
        margins = self._margins(theta)
        pull, curvature = _pull_and_curvature(stage(margins) if len(margins) > _SHORT_LOOP else margins, self.tilt)
        return self._weighted(pull), self._weighted(curvature)

    def _with_item_scores(self, gradient: Vector, pull: Float[Array, " m"]) -> Vector:
        return with_item_scores(gradient, self.items, self.table.num_items, jnp.stack([-pull, pull]))

    def gradient(self, theta: Vector) -> Vector:
        pull = self._pull_and_curvature(theta)[0]
        return self._with_item_scores(-total(self.differences, pull), pull)

    @one_kernel
    def _in_features(self, theta: Vector) -> tuple[Vector, Matrix]:
        pull, curvature = self._pull_and_curvature(theta)
        gradient, hessian = moments(self.differences, pull, curvature)
        return -gradient, hessian

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        gradient, hessian = self._in_features(theta)
        if self.items is None:
            return gradient, hessian
        pull, curvature = self._pull_and_curvature(theta)
        cross = (self.differences * curvature).T
        return self._with_item_scores(gradient, pull), with_item_curvature(
            hessian, self.items, self.table.num_items, jnp.stack([cross, -cross]), curvature[None]
        )
