"""The Plackett-Luce loss, a sequence of softmax choices among the items left, with analytic derivatives."""

from collections.abc import Iterable
from typing import Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.linalg import SMALL, Matrix, Scalar, Vector, einsum
from rlhf_jax.backend.algebra.reductions import moments, total
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.slots import Slots, along_slots, each, previous, with_last
from rlhf_jax.backend.unrolled import Unrolled
from rlhf_jax.data.ranking_table import RankingTable, masked
from rlhf_jax.likelihoods.objectives.item_effects import with_item_curvature, with_item_scores
from rlhf_jax.likelihoods.objectives.rows import Row, Term
from rlhf_jax.likelihoods.objectives.table import TableObjective

PerItem = Float[Array, "K n"]


def last_unless(offered: Array | None, rewards: Array) -> Array:
    # Far below any reward yet finite, since -inf padding has NaN gradients.
    return rewards if offered is None else jnp.where(offered, rewards, jnp.finfo(rewards.dtype).min / 4)


def choice_losses(rewards: PerItem, table: RankingTable) -> Float[Array, " n"]:
    """Minus the log-probability of each ranking under Plackett-Luce."""
    rewards = last_unless(table.offered, rewards)
    rivals = lax.cumlogsumexp(rewards[1:], axis=0, reverse=True)
    return jnp.sum(masked(jax.nn.softplus(rivals - rewards[:-1]), table.stages()), axis=0)


def discounted_sums(values: Slots, discounts: Slots, backward: bool = False) -> Slots:
    return along_slots(lambda own, done, discount: own + discount * done, values, discounts, backward=backward)


class Choices(eqx.Module, Generic[Slots]):
    """Stage k chooses among item k and those after it. `chance` has K slots, and the others K - 1.

    An item's *lead* is its features less the mean, under the chances, of the items after it.
    """

    chance: Slots  # that item k is chosen
    rest: Slots  # 1 - chance, without the cancellation
    made: Slots  # the weight of the stage, or zero if it was not observed
    exposure: Slots  # the sum over stages up to k of their weight times their chance to choose item k or a later one

    def slopes(self) -> Slots:
        """The gradient is the sum of these times the leads. Unlike the scores, they do not cancel under separation."""
        return -self.made * self.rest

    def curvatures(self) -> Slots:
        """The Hessian is the sum of these times the leads' outer products, and so a sum of squares."""
        return self.exposure * self.chance[:-1] * self.rest

    def leads(self, gaps: Slots) -> Slots:
        """Each item's features less the mean of those after it."""
        return discounted_sums(gaps * self.chance[1:], self.rest[1:], backward=True) - previous(gaps)


def _worths(reward: Array, best_later: Array) -> tuple[Array, Array]:
    """Those of an item and of the best one after it, relative to the better of the two."""
    gap = reward - best_later
    ratio = jnp.exp(jnp.where(gap > 0, -gap, gap))
    return jnp.where(gap > 0, 1, ratio), jnp.where(gap > 0, ratio, 1)


def _choices_at(rewards: Slots, made: Slots) -> Choices[Slots]:
    # Each stage is measured from its own best item, so that no spread of rewards overflows.
    best = along_slots(lambda a, b: jnp.where(a > b, a, b), rewards[1:], backward=True)
    own, discount = each(_worths, rewards[:-1], best)
    own = with_last(own, 1.0)
    mass = discounted_sums(own, discount, backward=True)
    rest = discount * mass[1:] / mass[:-1]
    return Choices(own / mass, rest, made, discounted_sums(made, rest))


@one_kernel
def choices_in(table: RankingTable, theta: Vector) -> Choices[Array]:
    rewards = last_unless(table.offered, table.rewards(theta))
    return _choices_at(rewards, table.weighted(masked(jnp.ones_like(rewards[1:]), table.stages())))


def _scores(choices: Choices) -> PerItem:
    """The derivative of the loss in each item's reward."""
    lost = choices.chance[1:] * choices.rest * choices.exposure
    return jnp.pad(lost, ((1, 0), (0, 0))) - jnp.pad(choices.made * choices.rest, ((0, 1), (0, 0)))


_leads = one_kernel(Choices.leads)


def stage_chances(choices: Choices) -> Float[Array, "K K n"]:
    """By stage and then item, the chance that the item is chosen there. It is zero once the item has been."""
    own = jnp.eye(len(choices.chance), dtype=choices.chance.dtype)[..., None] * jnp.ones_like(choices.chance)
    return discounted_sums(own, choices.rest) * choices.chance


def _couplings(choices: Choices) -> Float[Array, "K K n"]:
    """Above the diagonal, minus the second derivative of the loss in the rewards of two items."""
    slots, chances = len(choices.chance), stage_chances(choices)
    shared = discounted_sums(choices.made, choices.rest**2) * choices.chance[:-1]
    return jnp.pad(shared, ((0, 1), (0, 0)))[:, None] * chances * np.tri(slots, k=-1, dtype=bool).T[..., None]


class ChoiceObjective(TableObjective):
    @property
    def is_wide(self) -> bool:
        # The Hessian takes running means of every feature, and the gradient none.
        return len(self.table.gaps) > SMALL

    @staticmethod
    def terms(row: Row, theta: Unrolled) -> Iterable[Term]:
        later = [last_unless(row.offers(slot), -margin) for slot, margin in enumerate(row.margins(theta), start=1)]
        choices = _choices_at(Unrolled(0.0, *later), Unrolled(*(row.weight_of(k, k + 1) for k in range(len(later)))))
        return map(Term, zip(*map(choices.leads, row.gaps), strict=True), choices.slopes(), choices.curvatures())

    def loss(self, theta: Vector) -> Scalar:
        return jnp.sum(self.table.weighted(choice_losses(self.table.rewards(theta), self.table)))

    def gradient(self, theta: Vector) -> Vector:
        table = self.table
        scores = _scores(choices_in(table, theta))
        return with_item_scores(-total(table.gaps, scores[1:]), table.items, table.num_items, scores)

    @one_kernel
    def _in_features(self, choices: Choices) -> tuple[Vector, Matrix]:
        return moments(_leads(choices, self.table.gaps), choices.slopes(), choices.curvatures())

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        table, choices = self.table, choices_in(self.table, theta)
        gradient, hessian = self._in_features(choices)
        if table.items is None:
            return gradient, hessian
        above = _couplings(choices)
        links = above + above.transpose(1, 0, 2)
        cross = table.features * jnp.sum(links, axis=0) - einsum("kin,din->dkn", links, table.features)
        coupling = above[np.triu_indices(len(above), 1)]
        return (
            with_item_scores(gradient, table.items, table.num_items, _scores(choices)),
            with_item_curvature(hessian, table.items, table.num_items, cross.transpose(1, 2, 0), coupling),
        )
