"""Initial weights for the multi-start maximisation of a `PolicyObjective`, whose features are whitened.

At a small beta a policy is nearly deterministic, so each assignment of actions to states is a separate local maximum.
Random search finds those with a wide basin. A narrow basin is found by imitating the optimal actions of some states.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Scalar, Vector, add_diagonal, combine, epsilon, inner, norm
from rlhf_jax.backend.loops import choose, varying_with
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.ranking_table import masked
from rlhf_jax.policies.log_linear_objective import PolicyObjective

_RANDOM_SEARCH_FRACTION = 0.4  # of the starts; the others are imitation starts
_SAMPLES_PER_START = 32  # evaluating them costs about as much as one ascent
_NORM_RANGE = (0.05, 3.0)  # relative to the reward scale: from nearly the reference to nearly deterministic

_LOG_STATE_WEIGHT_SD = 2.0  # large enough that a few states dominate each imitation problem
_MAX_REWARD_NOISE = 0.5  # relative to the reward scale, so that second-best actions are also imitated
_IMITATION_STEPS = 16  # each step can double the norm, and the ascent refines the result
_FISHER_DAMPING = 1e-5  # keeps the float32 factorisation positive definite for a saturated policy


def _sample_best_weights(
    objective: PolicyObjective, is_identified: Bool[Array, " d"], radius: Scalar, key: PRNGKeyArray
) -> Vector:
    """The best of `_SAMPLES_PER_START` random weight vectors of norm `radius`."""
    directions = masked(draws.normal(key, (_SAMPLES_PER_START, len(is_identified))).astype(radius.dtype), is_identified)
    samples = radius * directions / jnp.maximum(norm(directions), epsilon(directions))[:, None]
    return samples[jnp.argmax(jnp.nan_to_num(lax.map(objective.value, samples), nan=-jnp.inf))]


def _fit_imitation_weights(objective: PolicyObjective, noise_scale: Scalar, key: PRNGKeyArray) -> Vector:
    """Maximum-likelihood weights for the optimal policy under perturbed rewards and start probabilities.

    That likelihood is concave, and is maximised by damped Newton steps.
    """
    state_key, reward_key = jax.random.split(key)
    dynamics, base, rewards = objective
    start = dynamics.start * jnp.exp(_LOG_STATE_WEIGHT_SD * draws.normal(state_key, dynamics.start.shape))
    dynamics = dataclasses.replace(dynamics, start=(start / jnp.sum(start)).astype(rewards.dtype))
    rewards = rewards + noise_scale * draws.normal(reward_key, rewards.shape).astype(rewards.dtype)
    target_features = dp.features_of(dynamics, dp.solve_soft(dynamics, rewards, 1.0, base).policy)

    def take_newton_step(_: Array, state: tuple[Vector, Scalar, Vector]) -> tuple[Vector, Scalar, Vector]:
        weights, log_likelihood, step = state
        candidate = weights + step
        solved = dp.solve_soft(dynamics, combine(candidate, dynamics.features), 1.0, base)
        new_log_likelihood = inner(candidate, target_features) - dp.start_value(dynamics, solved)
        mean_features, fisher = dp.soft_moments(dynamics, solved.policy)
        new_step = cholesky(add_diagonal(fisher, _FISHER_DAMPING)).solve(target_features - mean_features)
        new_step = new_step / jnp.maximum(norm(new_step) / (1 + norm(candidate)), 1)
        accepted, rejected = (candidate, new_log_likelihood, new_step), (weights, log_likelihood, step / 4)
        return choose(new_log_likelihood > log_likelihood, accepted, rejected)

    zeros = jnp.zeros_like(target_features)
    initial = varying_with((zeros, jnp.full((), -jnp.inf, zeros.dtype), zeros), objective)
    return lax.fori_loop(0, _IMITATION_STEPS, take_newton_step, initial)[0]


def generate_starts(
    objective: PolicyObjective, is_identified: Bool[Array, " d"], count: int
) -> Float[Array, "count d"]:
    """Zero, which is the reference policy, followed by random-search starts and imitation starts. The seed is fixed."""
    dynamics, _, rewards = objective
    advantages = masked(rewards - jnp.mean(rewards, axis=0, where=dynamics.available), dynamics.available)
    reward_scale = jnp.max(jnp.abs(advantages))
    search_count = int(_RANDOM_SEARCH_FRACTION * count)
    keys = jax.random.split(jax.random.key(0, impl=draws.THREEFRY), count - 1)

    radii = dynamics.horizon * reward_scale * np.geomspace(*_NORM_RANGE, search_count).astype(np.float32)
    searched = lax.map(
        lambda inputs: _sample_best_weights(objective, is_identified, *inputs), (radii, keys[:search_count])
    )
    noise_scales = reward_scale * np.linspace(0, _MAX_REWARD_NOISE, count - 1 - search_count, dtype=np.float32)
    imitated = lax.map(lambda inputs: _fit_imitation_weights(objective, *inputs), (noise_scales, keys[search_count:]))
    return jnp.concatenate([jnp.zeros((1, len(is_identified)), rewards.dtype), searched, imitated])
