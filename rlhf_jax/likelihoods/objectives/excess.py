"""How much the Plackett-Luce loss exceeds its value at a centre.

A summed loss grows with n while the differences that matter stay near one, so in float32 they are taken row by row.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector
from rlhf_jax.backend.algebra.reductions import total
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.slots import along_slots
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.likelihoods.objectives.choices import Choices, choices_in, discounted_sums, last_unless
from rlhf_jax.likelihoods.query_summary import plackett_luce_on


def _stage_losses(rewards: Float[Array, "K n"]) -> Float[Array, "K-1 n"]:
    return jax.nn.softplus(along_slots(jnp.logaddexp, rewards[1:], backward=True) - rewards[:-1])


class ExcessLoss(eqx.Module):
    """Its arguments are offsets from the centre, which keep digits that theta itself would round away."""

    table: RankingTable
    center: Vector
    rewards: Float[Array, "K n"]
    losses: Float[Array, "K-1 n"]
    choices: Choices

    @classmethod
    def around(cls, table: RankingTable, center: Vector) -> "ExcessLoss":
        rewards = last_unless(table.offered, table.rewards(center))
        return cls(table, center, rewards, _stage_losses(rewards), choices_in(table, center))

    @one_kernel
    def __call__(self, offset: Vector) -> Scalar:
        change = self.table.rewards(offset)
        changes = _stage_losses(self.rewards + change) - self.losses
        if self.table.weight is not None:
            # A row may stand for millions, which would multiply its rounding. A stage's normaliser grows by the mean of
            # exp(change) under the centre's chances, and for a small change that has no cancellation.
            small = along_slots(jnp.maximum, jnp.abs(change), backward=True)[0] < 1
            mean = discounted_sums(
                self.choices.chance * jnp.expm1(jnp.where(small, change, 0)), self.choices.rest, True
            )
            changes = jnp.where(small, jnp.log1p(mean[:-1]) - change[:-1], changes)
        return total(changes[None], self.choices.made)[0]

    def expand(self, offset: Vector) -> tuple[Scalar, Vector, Matrix]:
        """The excess, with its gradient and its Hessian."""
        return self(offset), *plackett_luce_on(self.table).derivatives(self.center + offset)
