"""Maximum-entropy inverse reinforcement learning: soft value less the demonstrated return."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, combine, inner, norm
from rlhf_jax.backend.algebra.reductions import sums_by_index, total
from rlhf_jax.backend.algebra.subspace import get_eigenvalue_tolerance
from rlhf_jax.base.errors import InputError, free_of_faults, is_concrete, refuse_faults
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.demonstrations import Demonstrations, demonstration_faults
from rlhf_jax.data.dynamics import Dynamics
from rlhf_jax.data.host_data import convert_host_data
from rlhf_jax.data.mdp import MDP
from rlhf_jax.data.ranking_table import masked
from rlhf_jax.data.rankings import row_weights
from rlhf_jax.likelihoods.base import Concentration, Likelihood, QuerySummary
from rlhf_jax.solver.objective import Objective

# In eigenvalue tolerances. Null vectors come from the Hessian alone here, and its condition number amplifies its error.
_NULL_VECTOR_ERROR = 16


class _SoftValueObjective(Objective):
    """The demonstrations enter only by their start states and mean features, so a step costs the same at any n."""

    dynamics: Dynamics  # `start` is that of the demonstrations
    demonstrated: Vector
    count: Scalar

    def origin(self) -> Vector:
        return jnp.zeros_like(self.demonstrated)

    def solve(self, theta: Vector) -> dp.Solved:
        return dp.solve_soft(self.dynamics, combine(theta, self.dynamics.features), 1.0)

    def loss(self, theta: Vector) -> Scalar:
        return self.count * (dp.start_value(self.dynamics, self.solve(theta)) - inner(theta, self.demonstrated))

    def gradient(self, theta: Vector) -> Vector:
        return self.count * (dp.features_of(self.dynamics, self.solve(theta).policy) - self.demonstrated)

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        expected, second = dp.soft_moments(self.dynamics, self.solve(theta).policy)
        return self.count * (expected - self.demonstrated), self.count * second

    def margin(self, step: Vector) -> Scalar:
        rewards = combine(step, self.dynamics.features)
        return self.dynamics.horizon * (jnp.max(rewards) - jnp.min(rewards))

    def is_invariant(self, direction: Vector) -> Bool[Array, ""]:
        # The loss is constant if the best policy, the worst policy and the demonstrations all have the same return.
        def compute_best_return(rewards: dp.PerAction) -> Scalar:
            return dp.start_value(self.dynamics, dp.solve_hard(self.dynamics, rewards))

        rewards, demonstrated = combine(direction, self.dynamics.features), inner(direction, self.demonstrated)
        best, negated_worst = jax.lax.map(compute_best_return, jnp.stack([rewards, -rewards]))
        largest_return = self.dynamics.horizon * jnp.max(combine(jnp.abs(direction), jnp.abs(self.dynamics.features)))
        tolerance = _NULL_VECTOR_ERROR * get_eigenvalue_tolerance(direction) * largest_return
        return (self.count == 0) | (best - demonstrated <= tolerance) & (demonstrated + negated_worst <= tolerance)


class MaxEnt(Likelihood[Demonstrations], accepts_padding=True):
    """Trajectories are chosen with probability proportional to exp(return).

    Under stochastic transitions this is the causal form. It then matches moments and is no likelihood, so standard
    errors and Wald sets use the sandwich.

    Attributes:
        env: the MDP that the demonstrations ran in. A config takes it from the problem.
    """

    accepts: ClassVar[type] = Demonstrations
    convex: ClassVar[bool] = True

    env: MDP = None  # type: ignore[assignment]  # left out only in configs

    def within(self, env: MDP | None) -> "MaxEnt":
        if env is None:
            raise InputError("The max_ent likelihood needs a problem with an environment.")
        return MaxEnt(env)

    def parameter_count(self, data: Demonstrations) -> int:
        return self.env.features.shape[-1]

    def _dynamics(self) -> Dynamics:
        """Features lose their mean, which changes no choice and keeps sums over long horizons small."""
        dynamics = Dynamics.of(self.env)
        first = (
            dynamics.features[:, 0, 0]
            if dynamics.available is None
            else dynamics.features[:, jnp.argmax(dynamics.available[:, 0]), 0]
        )
        features = masked(dynamics.features - first[:, None, None], dynamics.available)
        features = masked(
            features - jnp.mean(features, axis=(1, 2), keepdims=True, where=dynamics.available), dynamics.available
        )
        return dataclasses.replace(dynamics, features=features)

    def check(self, data: Demonstrations) -> None:
        super().check(data)
        data = convert_host_data(data)
        if is_concrete((self.env, data)):
            with jax.ensure_compile_time_eval():
                refuse_faults(demonstration_faults(self.env, data))

    def objective(self, data: Demonstrations) -> _SoftValueObjective:
        dynamics = self._dynamics()
        valid = free_of_faults(demonstration_faults(self.env, data)) & jnp.isfinite(jnp.sum(dynamics.start))
        weight = row_weights(data, dynamics.features.dtype)
        count = jnp.sum(weight)
        shape = dynamics.features.shape[1:]
        states, actions = (jnp.asarray(ids, int) for ids in (data.states, data.actions))
        places = jnp.ravel_multi_index((actions, states), shape, mode="clip")
        # Whole counts add exactly, so the division comes last.
        visits = sums_by_index(jnp.broadcast_to(weight[:, None], places.shape), places, math.prod(shape)).reshape(shape)
        starts = sums_by_index(weight, places[:, 0] % shape[1], shape[1])
        share = 1 / jnp.where(count > 0, count, 1)
        dynamics = dataclasses.replace(dynamics, start=starts * share)
        return _SoftValueObjective(dynamics, total(dynamics.features, visits) * share, jnp.where(valid, count, jnp.nan))

    def scores(self, theta: Vector, data: Demonstrations) -> Float[Array, "n d"]:
        objective = self.objective(data)
        expected = dp.successors_of(objective.dynamics, objective.solve(theta).policy)[0]
        demonstrated = jnp.sum(objective.dynamics.features[:, data.actions, data.states], axis=-1)
        return (expected[:, data.states[:, 0]] - demonstrated).T

    def is_exact(self, data: Demonstrations) -> Bool[Array, ""]:
        return Dynamics.of(self.env).is_deterministic()

    def summary(self, data: Demonstrations) -> QuerySummary:
        objective = self.objective(data)
        # At theta = 0 all trajectories are equally likely, and the soft value is the log of their number.
        uniform = objective.solve(objective.origin())
        sigma = 2 * dp.soft_moments(objective.dynamics, uniform.policy)[1]
        log_count = jnp.max(masked(uniform.values, objective.dynamics.start > 0))
        longest = self.env.horizon * jnp.max(masked(norm(self.env.features), self.env.available))
        return QuerySummary(sigma, objective.count, longest, log_count, "maxent")

    def concentration(self, data: Demonstrations, bound: Scalar) -> Concentration:
        reach = 2 * bound * self.env.horizon * jnp.max(norm(self._dynamics().features.T))
        # The argument needs a true likelihood; without one, only the ball is certain.
        log_noise = jnp.where(self.is_exact(data), self.summary(data).log_choices / 2, jnp.inf)
        return Concentration(-reach - math.log(2), log_noise - math.log(2))
