"""The KL-regularised return of a log-linear policy, as a function of its weights."""

from typing import NamedTuple

import jax.numpy as jnp

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, combine
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.dynamics import Dynamics


class PolicyObjective(NamedTuple):
    dynamics: Dynamics
    base: dp.Steps
    rewards: dp.PerAction  # divided by beta

    def policy(self, weights: Vector) -> dp.Steps:
        return dp.solve_soft(self.dynamics, combine(weights, self.dynamics.features), 1.0, self.base).policy

    def value(self, weights: Vector) -> Scalar:
        policy = self.policy(weights)
        flow = dp.flow_of(self.dynamics, policy)
        return jnp.sum(flow * self.rewards) - dp.divergence(flow, policy, self.base)
