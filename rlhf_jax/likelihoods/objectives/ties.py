"""Two losses on pairs that may be tied, with analytic derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal
from rlhf_jax.backend.algebra.reductions import total
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.data.rankings import TIED
from rlhf_jax.likelihoods.objectives.pairs import PairObjective
from rlhf_jax.likelihoods.objectives.table import RewardObjective
from rlhf_jax.solver.objective import Objective

PerPair = Float[Array, " n"]

_NEVER = -1e30  # stands for a log weight of -inf, which would make gradients NaN


def tied_in(table: RankingTable) -> PerPair:
    """One for each tie and zero for each win."""
    ties = (table.extras or {}).get(TIED)
    return jnp.zeros(table.shape[1], table.gaps.dtype) if ties is None else (ties != 0).astype(table.gaps.dtype)


def davidson_losses(margins: PerPair, log_tie_weight: Array, tied: PerPair) -> PerPair:
    """A win, a loss and a tie are a softmax of margin / 2, -margin / 2 and the log weight, which may be -inf."""
    log_tie_weight = jnp.maximum(log_tie_weight, _NEVER)
    decisive = jnp.logaddexp(margins / 2, -margins / 2)
    return jnp.where(
        tied != 0,
        jax.nn.softplus(decisive - log_tie_weight),
        jax.nn.softplus(-margins) + jax.nn.softplus(log_tie_weight - decisive),
    )


class HalfWinObjective(PairObjective):
    @classmethod
    def of(cls, table: RankingTable, *settings: Any) -> PairObjective:  # type: ignore[override]
        # (l(z) + l(-z)) / 2 = l(z) + z / 2.
        return PairObjective.of(table, -tied_in(table) / 2)


class DavidsonObjective(PairObjective):
    """The last entry of theta is the log weight of a tie."""

    @property
    def is_wide(self) -> bool:
        return False

    @property
    def tied(self) -> PerPair:
        return tied_in(self.get_table())

    def _chances(self, theta: Vector) -> tuple[PerPair, PerPair, PerPair]:
        """Of a tie, of none, and of the first item losing if there is none. 1 - chance could round to zero."""
        margins = self._margins(theta)
        log_odds = theta[-1] - jnp.logaddexp(margins / 2, -margins / 2)
        return jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds), jax.nn.sigmoid(-margins)

    def loss(self, theta: Vector) -> Scalar:
        return jnp.sum(self._weighted(davidson_losses(self._margins(theta), theta[-1], self.tied)))

    def margin(self, step: Vector) -> Scalar:
        return super().margin(step) + jnp.abs(step[-1])

    def _pull_and_curvature(self, theta: Vector) -> tuple[PerPair, PerPair]:
        tie, no_tie, upset = self._chances(theta)
        pull = no_tie * upset + jnp.where(self.tied != 0, -no_tie, tie) / 2
        return self._weighted(pull), self._weighted(no_tie * (tie / 4 + no_tie * upset * (1 - upset)))

    def gradient(self, theta: Vector) -> Vector:
        tie, no_tie, _ = self._chances(theta)
        return jnp.append(super().gradient(theta), jnp.sum(self._weighted(jnp.where(self.tied != 0, -no_tie, tie))))

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        hessian, (tie, no_tie, upset) = super().derivatives(theta)[1], self._chances(theta)
        variance = self._weighted(tie * no_tie)
        pull = variance * (0.5 - upset)  # minus the mixed second derivative, so that it enters as a pull does
        mixed = self._with_item_scores(-total(self.differences, pull), pull)
        return self.gradient(theta), jnp.block(
            [[hessian, mixed[:, None]], [mixed[None], jnp.sum(variance)[None, None]]]
        )


class WithoutTiesIf(RewardObjective):
    """Davidson's loss. Without ties the best log weight is -inf, where the model is Bradley-Terry's.

    The loss is then taken there, and a unit penalty holds the last entry of theta, which has no other effect, at zero.
    """

    inner: Objective
    no_ties: Bool[Array, ""]

    def _at(self, theta: Vector) -> Vector:
        return jnp.append(theta[:-1], jnp.where(self.no_ties, _NEVER, theta[-1]))

    def _idle(self, theta: Vector) -> Scalar:
        return jnp.where(self.no_ties & jnp.isfinite(theta[-1]), theta[-1], 0)

    def origin(self) -> Vector:
        return self.inner.origin()

    def loss(self, theta: Vector) -> Scalar:
        return self.inner.loss(self._at(theta)) + self._idle(theta) ** 2 / 2

    def margin(self, step: Vector) -> Scalar:
        return self.inner.margin(step)

    def gradient(self, theta: Vector) -> Vector:
        return self.inner.gradient(self._at(theta)).at[-1].add(self._idle(theta))

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        gradient, hessian = self.inner.derivatives(self._at(theta))
        is_last = (jnp.arange(len(theta)) == len(theta) - 1).astype(theta.dtype)
        return gradient + is_last * self._idle(theta), add_diagonal(hessian, is_last * self.no_ties)

    def least_weight(self) -> Scalar:
        return self.inner.least_weight()

    def is_invariant(self, direction: Vector) -> Bool[Array, ""]:
        return self.inner.is_invariant(direction)

    def compute_typical_curvatures(self) -> Vector:
        return self.inner.compute_typical_curvatures()

    def reward_mask(self) -> Vector | None:
        return self.inner.reward_mask()

    def invariant_direction(self) -> Vector | None:
        return self.inner.invariant_direction()
