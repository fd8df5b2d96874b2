"""The losses on rankings."""

import abc
import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Annotated, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, as_float
from rlhf_jax.backend.retracing import following
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Range
from rlhf_jax.data.host_data import attach_host_differences
from rlhf_jax.data.ranking_table import RankingTable, count_coefficients, masked, tabulate, with_gaps
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.likelihoods.base import Concentration, Likelihood, QuerySummary, Theorem, accepts_host_data
from rlhf_jax.likelihoods.objectives.building import (
    autodiff_objective,
    choice_objective,
    pair_objective,
    sampled_choices,
    sampled_pairs,
)
from rlhf_jax.likelihoods.objectives.choices import choice_losses
from rlhf_jax.likelihoods.objectives.pairs import pair_losses, split_pairs
from rlhf_jax.likelihoods.query_summary import informative_weight, summarise_queries, widest_difference
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.quasi_newton import Sampled


class RankingLikelihood(Likelihood[Rankings]):
    """A loss that depends on theta through the rewards of each query's items, and through any parameters of its own.

    A subclass defines `row_losses`, and gets its derivatives by autodiff. `Loss` does that for a plain function.
    """

    accepts: ClassVar[type] = Rankings
    theorem: ClassVar[Theorem] = "full"

    @abc.abstractmethod
    def row_losses(self, rewards: Float[Array, "K n"], table: RankingTable, *extra: Scalar) -> Float[Array, " n"]:
        """Each ranking's loss, without its weight.

        Args:
            rewards: `[K, n]`, best first and relative to the first item of each ranking.
            table: the data, with the masks `offered` and `ranked`, and `extras`. Each has its rows on the last axis.
            extra: the `extra_count` parameters that are not part of the reward, each a scalar or one copy per row.

        Returns:
            The losses, `[n]`.
        """

    def parameter_count(self, data: Rankings) -> int:
        return count_coefficients(data) + self.extra_count

    def objective(self, data: Rankings) -> Objective:
        return autodiff_objective(data, self)

    def of_rewards(self, rewards: Float[Array, "n K"], data: Rankings | None = None) -> Scalar:
        """The summed loss of rewards that any model has given, for a training loop of your own.

        Args:
            rewards: `[n, K]`, each query's items best first.
            data: rankings whose sizes, depths, weights and extras apply. Their features and items are ignored.

        Returns:
            A scalar, which is differentiable in the rewards.
        """
        if self.extra_count:
            raise InputError(f"{type(self).__name__} has parameters of its own, which rewards alone do not give.")
        # Any model is a linear reward whose one feature is its own output.
        column = as_float(rewards)[..., None]
        if data is None:
            return self.loss(jnp.ones(1, column.dtype), Rankings(column))
        lossy_fields = tuple(name for name in data.lossy_fields if name != "features")
        own = dataclasses.replace(data, features=column, items=None, lossy_fields=lossy_fields)
        return self.loss(jnp.ones(1, column.dtype), with_gaps(own, None))

    @accepts_host_data
    def sparse_scores(self, theta: Vector, data: Rankings) -> tuple[Array, Float[Array, "K n"], Array]:
        """Each row's gradient in the features' coefficients, each slot's item effect and the extra parameters."""
        table = tabulate(data, self.extra_count)
        # Every row gets its own copy of the extra parameters, so that one gradient holds them all.
        copies = jnp.broadcast_to(table.extra_of(theta)[:, None], (self.extra_count, table.shape[1]))
        summed = jax.grad(lambda rewards, extra: jnp.sum(self.row_losses(rewards, table, *extra)), (0, 1))
        by_slot, by_extra = summed(table.rewards(theta), copies)
        # Rewards are relative to the first item.
        return -jnp.sum(table.gaps * by_slot[1:], axis=1).T, by_slot.at[0].add(-jnp.sum(by_slot, axis=0)), by_extra.T

    @accepts_host_data
    def scores(self, theta: Vector, data: Rankings) -> Float[Array, "n d"]:
        features, by_slot, extra = self.sparse_scores(theta, data)
        effects = jnp.zeros((len(features), 0 if data.items is None else data.num_items), features.dtype)
        if data.items is not None:  # padding may hold any id, and has no gradient
            effects = effects.at[jnp.arange(len(features)), jnp.asarray(data.items).T].add(by_slot, mode="drop")
        return jnp.hstack([features, effects, extra])

    def summary(self, data: Rankings) -> QuerySummary:
        return summarise_queries(attach_host_differences(data), self.theorem)


def _pair_concentration(table: RankingTable, bound: Scalar) -> Concentration:
    reach = bound * widest_difference(table)
    return Concentration(-jax.nn.softplus(reach) - jax.nn.softplus(-reach), jnp.full_like(reach, -math.log(2)))


class PlackettLuce(RankingLikelihood, accepts_padding=True):
    """The likelihood of full, top-m and ragged rankings. At K = 2 it is Bradley-Terry-Luce."""

    convex: ClassVar[bool] = True
    reads_round: ClassVar[bool] = False

    def row_losses(self, rewards: Float[Array, "K n"], table: RankingTable, *extra: Scalar) -> Float[Array, " n"]:
        return choice_losses(rewards, table)

    def objective(self, data: Rankings) -> Objective:
        return pair_objective(data, None) if data.shape[1] == 2 else choice_objective(data)

    def sampled(self, data: Rankings) -> Sampled | None:
        return sampled_pairs(data, None) if data.shape[1] == 2 else sampled_choices(data)

    def is_exact(self, data: Rankings) -> bool:
        return True

    def concentration(self, data: Rankings, bound: Scalar) -> Concentration:
        table = tabulate(data)
        if data.shape[1] == 2:
            return _pair_concentration(table, bound)
        used, stages = informative_weight(table) != 0, table.stages()
        rivals = table.sizes() - 1
        fewest = jnp.min(jnp.where(used, rivals, data.shape[1] - 1))
        choices = rivals if stages is None else jnp.sum(stages, axis=0)
        # The first choice alone gives the curvature; every choice adds to the noise.
        least_chance = -jax.nn.softplus(jnp.log(fewest) + bound * widest_difference(table))
        noise = jnp.max(masked(choices * rivals, used), initial=1) / 4
        return Concentration(jnp.log(fewest / 2) + least_chance, jnp.log(noise) / 2)


class PairwiseSplit(RankingLikelihood, accepts_padding=True):
    """The Bradley-Terry-Luce loss summed over every pair whose order a ranking shows."""

    theorem: ClassVar[Theorem] = "split"
    convex: ClassVar[bool] = True
    reads_round: ClassVar[bool] = False

    def _tilt(self) -> Scalar | None:
        return None

    def row_losses(self, rewards: Float[Array, "K n"], table: RankingTable, *extra: Scalar) -> Float[Array, " n"]:
        winner, loser, observed = split_pairs(table)
        return jnp.sum(masked(pair_losses(rewards[winner] - rewards[loser], self._tilt()), observed), axis=0)

    def objective(self, data: Rankings) -> Objective:
        return pair_objective(data, self._tilt())

    def sampled(self, data: Rankings) -> Sampled | None:
        return sampled_pairs(data, self._tilt())

    def is_exact(self, data: Rankings) -> bool:
        return data.shape[1] == 2 and self._tilt() is None

    def concentration(self, data: Rankings, bound: Scalar) -> Concentration:
        table = tabulate(data)
        pair = _pair_concentration(table, bound)
        if self._tilt() is not None or (data.depth is not None and data.shape[1] > 2):
            raise InputError("Splitting has a certified radius only for full, unflipped rankings; use Wald.")
        sizes, used = table.sizes(), informative_weight(table) != 0
        log_pairs = jnp.log(jnp.maximum(sizes * (sizes - 1) / 2, 1))
        fewest, most = jnp.min(jnp.where(used, log_pairs, jnp.inf)), jnp.max(masked(log_pairs, used))
        return Concentration(pair.log_curvature + fewest, pair.log_noise + most)


class Debiased(PairwiseSplit, accepts_padding=True):
    """The pairwise loss that is unbiased when labels flip at a known rate. It needs a bound or a ridge.

    Attributes:
        flip_rate: the chance that an answer was reversed, below one half.
    """

    flip_rate: Annotated[float, Range(0, 0.5)]

    def _tilt(self) -> Scalar:
        # ((1 - e) l(z) - e l(-z)) / (1 - 2e), since l(-z) = l(z) + z.
        rate = jnp.asarray(self.flip_rate)
        return jnp.where((rate >= 0) & (rate < 0.5), rate / (1 - 2 * rate), jnp.nan)


class Loss(RankingLikelihood, accepts_padding=True):
    """Any smooth loss of one ranking, with derivatives by autodiff. It need not be convex, so fits take several starts.

    Attributes:
        function: takes the K rewards `[K]`, best first and relative to the first, then each extra parameter, and
            returns a scalar. On data that have a `size` or a `depth` it also receives those as keywords, and likewise
            each of the row's `extras` that its signature names.
        extra_parameters: how many scalars it has beside the reward. They come last in theta, start at zero, and are
            free of the ridge, the ball and the plane.
    """

    function: Callable[..., Scalar] = eqx.field(static=True)
    extra_parameters: Annotated[int, Range(0, 64, "[]")] = eqx.field(default=0, static=True)

    @property
    def extra_count(self) -> int:
        return self.extra_parameters

    @property
    def reads_round(self) -> bool:  # type: ignore[override]
        return "round" in inspect.signature(self.function).parameters

    def _named_extras(self, extras: dict[str, Array] | None) -> dict[str, Array]:
        return {name: extras[name] for name in extras or () if name in inspect.signature(self.function).parameters}  # type: ignore[index]

    def objective(self, data: Rankings) -> Objective:
        return super().objective(dataclasses.replace(data, extras=self._named_extras(data.extras) or None))

    def row_losses(self, rewards: Float[Array, "K n"], table: RankingTable, *extra: Scalar) -> Float[Array, " n"]:
        masks = {"size": table.offered, "depth": table.ranked}
        keywords = {name: jnp.sum(mask, axis=0) for name, mask in masks.items() if mask is not None}
        keywords |= jax.tree.map(jnp.transpose, self._named_extras(table.extras))
        copies = [jnp.broadcast_to(parameter, rewards.shape[1:]) for parameter in extra]
        losses = jax.vmap(self.function)(rewards.T, *copies, **keywords)
        if jnp.shape(losses) != rewards.shape[1:]:
            name = getattr(self.function, "__name__", repr(self.function))
            raise InputError(f"The loss {name} must return a scalar, but returned shape {jnp.shape(losses)[1:]}.")
        return losses

    def as_it_is_now(self, data: Rankings) -> contextlib.AbstractContextManager:
        keywords: dict = {name: np.int32(2) for name in ("size", "depth") if getattr(data, name) is not None}
        keywords |= {name: np.zeros(one.shape[1:], one.dtype) for name, one in self._named_extras(data.extras).items()}
        arguments = np.zeros(data.shape[1]), *np.zeros(self.extra_parameters)
        return following(lambda arguments, keywords: self.function(*arguments, **keywords), arguments, keywords)


# By the names that configs and commands give them. Those that need no setting are offered for files too.
RANKING_LIKELIHOODS: dict[str, type] = {
    "plackett_luce": PlackettLuce,
    "pairwise_split": PairwiseSplit,
    "debiased": Debiased,
}
