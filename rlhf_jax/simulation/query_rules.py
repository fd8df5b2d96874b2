"""Built-in ways to collect data."""

import dataclasses
import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import add_diagonal, diagonal, epsilon, inner
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Count, Positive, Range
from rlhf_jax.data.demonstrations import Demonstrations
from rlhf_jax.data.evaluation import greedy_policy, occupancy, solve_soft, successor_features
from rlhf_jax.data.offsets import center_host_array
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.data.sampling import rollout
from rlhf_jax.estimation.optimal_design import d_optimal, leverages, pair_roots
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.problems.base import Growth, Instance, Problem, Queries, SampleSize
from rlhf_jax.simulation.rounds import Round, StatefulQueryRule
from rlhf_jax.simulation.source import QueryRule, Source

_MOST_LIST_VALUES = 2**25
_MIN_RIDGE_ULPS = 4  # per dimension, of each diagonal entry: the rounding error of a Cholesky factorisation


class Default(QueryRule):
    """The problem's own queries."""

    fixed_design: ClassVar[bool] = True

    def growth(self, problem: Problem) -> Growth:
        return problem.growth

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: SampleSize) -> Rankings:
        query_key, answer_key = jax.random.split(key)
        return source.label(answer_key, instance, source.own_queries(query_key, instance, n))


class _OneAtATime(QueryRule):
    """A rule whose first rows do not depend on n."""

    fixed_design: ClassVar[bool] = True

    def growth(self, problem: Problem) -> Growth:
        return "nested" if problem.growth == "nested" else "fresh"


def _linear(instance: Instance, features: Float[Array, "n K d"]) -> Queries:
    return Queries(Rankings(features), inner(features, instance.known_theta()))


def _action_lists(key: PRNGKeyArray, instance: Instance, n: int) -> Float[Array, "n A d"]:
    """The features in which Q* is linear, at steps and states that the logging policy visits.

    They are the optimal policy's successor features. On the reward's own features the error would not fall.
    """
    env = instance.known_env()
    if env.available is not None:
        raise SettingError("queries", "comparing actions needs a problem where all of them are available")
    features = successor_features(env, greedy_policy(env, instance.known_theta())).reshape(-1, *env.features.shape[1:])
    visits = jnp.sum(occupancy(env, instance.logging_policy()), axis=-1).ravel()
    return features[draws.pick(draws.uniform(key, (n,)), visits)]


class ActionComparisons(_OneAtATime):
    """K different actions in one state, ranked by their optimal Q-values."""

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Rankings:
        state_key, action_key, answer_key = jax.random.split(key, 3)
        lists = _action_lists(state_key, instance, n)
        Range(2, lists.shape[1], "[]").check("K", source.K)
        actions = draws.distinct(action_key, jnp.full(n, lists.shape[1]), source.K)
        return source.label(
            answer_key, instance, _linear(instance, jnp.take_along_axis(lists, actions[..., None], axis=1))
        )


class ExpertActions(_OneAtATime):
    """One choice among all actions by an expert who is Boltzmann in the optimal Q-values."""

    ignores: ClassVar[tuple[str, ...]] = ("K",)

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Rankings:
        state_key, answer_key = jax.random.split(key)
        rankings = source.label(answer_key, instance, _linear(instance, _action_lists(state_key, instance, n)))
        return dataclasses.replace(rankings, depth=jnp.ones(n, int))


class ExpertEpisodes(_OneAtATime):
    """Episodes of the soft-optimal expert, for the max_ent likelihood."""

    ignores: ClassVar[tuple[str, ...]] = ("K", "annotator")

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Demonstrations:
        env = instance.known_env()
        return rollout(key, env, solve_soft(env, instance.true_rewards()).policy, n)


class DOptimal(_OneAtATime):
    """Lists drawn from the D-optimal design on the problem's pool."""

    def prepare(self, problem: Problem, K: int) -> QueryRule:
        pool = center_host_array(problem.pool(K))
        design = d_optimal(pool)
        if not design.converged:
            raise SettingError("queries", f"the D-optimal design failed. {design.message}")
        return _Weighted(pool, design.weights)

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Rankings:
        pool = center_host_array(source.problem.pool(source.K))
        return _Weighted(pool, d_optimal(pool).weights)(key, source, instance, n)


class _Weighted(_OneAtATime):
    pool: Float[Array, "lists K d"]
    weights: Float[Array, " lists"]

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Rankings:
        query_key, answer_key = jax.random.split(key)
        chosen = draws.pick(draws.uniform(query_key, (n,)), self.weights)
        return source.label(answer_key, instance, _linear(instance, self.pool[chosen]))


class Adaptive(StatefulQueryRule):
    """Batches of the most uncertain lists under the method's own fit: of a pool, or any K actions in any context.

    A list's uncertainty is the summed variance of the reward differences in it. The first rounds need a ridge: it is
    `ridge` if given, else the method's, and 1 if the method has none.
    """

    finite: ClassVar[bool] = True

    batch: Count = eqx.field(default=20, kw_only=True)
    ridge: Positive | None = None

    def adapt(self, learner: Fitter) -> Fitter:
        ridge: Any = jnp.where(learner.ridge > 0, learner.ridge, 1) if self.ridge is None else self.ridge
        return dataclasses.replace(learner, ridge=ridge)

    def _lists(self, round: Round) -> tuple[Queries, Bool[Array, " lists"]]:
        """Every list that could be asked about, and whether it is available."""
        source, instance, env = round.source, round.instance, round.instance.env
        if source.problem.has_pool or env is None or env.horizon > 1:
            pool = jnp.asarray(center_host_array(source.problem.pool(source.K)))
            return _linear(instance, pool), jnp.ones(len(pool), bool)
        states, actions, dim = env.features.shape
        Range(2, actions, "[]").check("K", source.K)
        if states * math.comb(actions, source.K) * source.K * dim > _MOST_LIST_VALUES:
            raise SettingError(
                "queries", f"adaptive would search over {_MOST_LIST_VALUES:,} features; lower K or the bandit's size"
            )
        subsets = np.array(list(itertools.combinations(range(actions), source.K)), np.int32)
        state, chosen = np.repeat(np.arange(states, dtype=np.int32), len(subsets)), np.tile(subsets, (states, 1))
        usable = (
            jnp.ones(len(state), bool)
            if env.available is None
            else jnp.all(env.available[state[:, None], chosen], axis=1)
        )
        return instance.queries_at(state, chosen), usable & (env.start[state] > 0)

    def init(self, key: PRNGKeyArray, round: Round) -> tuple[Queries, Array, Array]:
        lists, usable = self._lists(round)
        Range(1, len(usable), "[]").check("queries.batch", self.batch)
        return lists, usable, pair_roots(lists.lists)

    def step(self, key: PRNGKeyArray, state: tuple[Queries, Array, Array], round: Round) -> tuple[tuple, Queries]:
        (lists, usable, roots), fit = state, round.fit
        precision = fit.plus_ridge(fit.likelihood.hessian(fit.theta, round.answer_counts))
        # A ridge below the Hessian's rounding error would leave a singular precision, and NaN uncertainties.
        min_ridge = _MIN_RIDGE_ULPS * len(precision) * epsilon(precision) * diagonal(precision)
        precision = add_diagonal(precision, jnp.maximum(min_ridge - fit.ridge, 0))
        roots = jnp.pad(roots, ((0, fit.likelihood.extra_count), (0, 0), (0, 0)))
        chosen = lax.top_k(jnp.where(usable, leverages(roots, cholesky(precision)), -1), self.batch)[1]
        chosen = jnp.where(usable[chosen], chosen, chosen[0])  # if fewer lists are available than the batch holds
        return state, jax.tree.map(lambda column: column[chosen], lists)
