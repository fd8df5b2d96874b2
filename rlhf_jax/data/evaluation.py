"""Exact solution and evaluation of policies in a known environment."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, combine
from rlhf_jax.base.errors import free_of_faults
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.dynamics import Dynamics
from rlhf_jax.data.mdp import (
    MDP,
    Policy,
    center_env,
    drop_centering,
    policy_faults,
    replace_features,
    require_no_offset,
)
from rlhf_jax.data.offsets import remove_env_offsets
from rlhf_jax.data.ranking_table import masked

Reward = Float[Array, " d"] | Float[Array, "S A"]
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def reward_table(dynamics: Dynamics, reward: Reward) -> dp.PerAction:
    """Rewards from theta [d], or from a table [S, A]."""
    reward = jnp.asarray(reward, dynamics.features.dtype)
    dim, actions, states = dynamics.features.shape
    chex.assert_shape(reward, (dim,) if reward.ndim == 1 else (states, actions))
    return combine(reward, dynamics.features) if reward.ndim == 1 else masked(reward.T, dynamics.available)


def to_steps(env: MDP, policy: Policy) -> dp.Steps:
    """A stationary or per-step policy in the layout of `Dynamics`; NaN if it is no policy."""
    policy = jnp.asarray(policy, env.features.dtype)
    full = (env.horizon, *env.features.shape[:2])
    chex.assert_shape(policy, full[1:] if policy.ndim == 2 else full)
    policy = jnp.where(free_of_faults(policy_faults(env, policy)), policy, jnp.nan)
    return jnp.broadcast_to(policy, full).mT


def from_steps(env: MDP, steps: dp.Steps) -> Policy:
    return steps.mT.reshape(env.policy_shape)


class Solution(NamedTuple):
    """A policy with its value.

    Attributes:
        policy: probabilities, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP.
        value: a scalar, under the start distribution.
    """

    policy: Policy
    value: Scalar  # under the start distribution


def center_reward_table(kernel: Kernel) -> Kernel:
    """Decorate a kernel so that a large offset in a NumPy table given as `reward` is removed before conversion.

    The kernel's result must not depend on the offset, unless it is a `Solution`, whose value gets it back.
    """
    signature = inspect.signature(kernel)

    @functools.wraps(kernel)
    def call_centered(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        env, reward = arguments["env"], arguments["reward"]
        is_host_table = isinstance(reward, np.ndarray) and reward.shape == env.features.shape[:-1]
        if not is_host_table:
            return kernel(*args, **kwargs)
        centered = remove_env_offsets(reward[..., None], env.horizon, env.available, env.features.dtype)
        if centered is None:
            return kernel(**arguments | {"reward": reward.astype(float)})  # conversion to int32 would wrap
        result = kernel(**arguments | {"reward": centered[..., 0]})
        if not isinstance(result, Solution):
            return result
        return result._replace(value=result.value + policy_value(env, result.policy, reward - centered[..., 0]))

    vars(call_centered).update({name: getattr(kernel, name) for name in ("trace", "lower")})  # as on any `jit` function
    return cast(Kernel, call_centered)


def _build_solution(env: MDP, reward: Reward, dynamics: Dynamics, solved: dp.Solved) -> Solution:
    value = dp.start_value(dynamics, solved)
    if env.centered_features is not None and jnp.ndim(reward) == 1:
        offsets = Dynamics.of(drop_centering(env)).features - dynamics.features
        value = value + jnp.sum(dp.flow_of(dynamics, solved.policy) * combine(reward, offsets))
    return Solution(jnp.where(jnp.isnan(value), jnp.nan, from_steps(env, solved.policy)), value)


@center_reward_table
@jax.jit
def solve(env: MDP, reward: Reward) -> Solution:
    """The optimal deterministic policy, by dynamic programming.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.

    Returns:
        A `Solution`: the `policy`, which takes the first best action, and its `value`. Both are NaN after invalid
        input.
    """
    dynamics = Dynamics.of(env)
    return _build_solution(env, reward, dynamics, dp.solve_hard(dynamics, reward_table(dynamics, reward)))


@center_reward_table
@jax.jit
def solve_soft(env: MDP, reward: Reward, temperature: ArrayLike = 1.0, base: Policy | None = None) -> Solution:
    """The policy that maximises reward + temperature * entropy, or reward - temperature * KL(policy, base).

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.
        temperature: a positive scalar.
        base: a policy `[S, A]` or `[horizon, S, A]`, to use the KL divergence in place of the entropy.

    Returns:
        A `Solution`: the `policy`, and its `value`, which includes the entropy or the penalty.
    """
    dynamics = Dynamics.of(env)
    temperature = jnp.asarray(temperature, env.features.dtype)
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    steps = None if base is None else to_steps(env, base)
    solved = dp.solve_soft(dynamics, reward_table(dynamics, reward), temperature, steps, True)
    return _build_solution(env, reward, dynamics, solved)


def greedy_policy(env: MDP, reward: Reward) -> Policy:
    """The policy that trusts the reward completely.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.

    Returns:
        Probabilities of 0 and 1, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP.
    """
    return solve(env, reward).policy


def uniform_policy(env: MDP) -> Float[Array, "S A"]:
    """Equal chances for the available actions.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.

    Returns:
        Probabilities `[S, A]`.
    """
    usable = masked(jnp.ones_like(env.features[..., 0]), env.available)
    return usable / jnp.sum(usable, axis=-1, keepdims=True)


@jax.jit
def occupancy(env: MDP, policy: Policy) -> Policy:
    """How often a policy takes each action in each state.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.

    Returns:
        Probabilities, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP. Every step sums to one.
    """
    return from_steps(env, dp.flow_of(Dynamics.of(env), to_steps(env, policy)))


@jax.jit
def feature_total(env: MDP, policy: Policy) -> Vector:
    """The expected sum of features over an episode.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.

    Returns:
        A vector `[d]`, whose product with theta is the policy's value.
    """
    return dp.features_of(Dynamics.of(drop_centering(env)), to_steps(env, policy))


@jax.jit
def policy_value(env: MDP, policy: Policy, reward: Reward) -> Scalar:
    """The expected sum of rewards over an episode.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.
        reward: theta `[d]`, or a table `[S, A]`.

    Returns:
        A scalar.
    """
    dynamics = Dynamics.of(drop_centering(env))
    return jnp.sum(dp.flow_of(dynamics, to_steps(env, policy)) * reward_table(dynamics, reward))


@center_reward_table
@jax.jit
def suboptimality(env: MDP, policy: Policy, reward: Reward) -> Scalar:
    """How much less than the best policy this one earns.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.
        reward: theta `[d]`, or a table `[S, A]`.

    Returns:
        A scalar that is not negative.
    """
    env = drop_centering(center_env(env))
    return jnp.maximum(solve(env, reward).value - policy_value(env, policy, reward), 0)


@jax.jit
def successor_features(env: MDP, policy: Policy) -> Float[Array, "*horizon S A d"]:
    """The expected sum of features from each action on. The policy's Q-values are linear in them.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.

    Returns:
        `[S, A, d]` for a bandit, and `[horizon, S, A, d]` for an MDP.
    """
    dynamics = Dynamics.of(drop_centering(env))
    by_action = dp.successors_of(dynamics, to_steps(env, policy))[1] + 0 * dynamics.start
    return by_action.transpose(0, 3, 2, 1).reshape(*env.policy_shape, -1)


@jax.jit
def kl_divergence(env: MDP, policy: Policy, base: Policy) -> Scalar:
    """The KL divergence of one policy's episodes from another's.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.
        base: the other policy, in either shape.

    Returns:
        A scalar, which is infinite if the policy takes an action that `base` never does.
    """
    steps = to_steps(env, policy)
    return jnp.maximum(dp.divergence(dp.flow_of(Dynamics.of(env), steps), steps, to_steps(env, base)), 0)


def reference_total(env: MDP, reference: ArrayLike) -> Vector:
    """A reference, given as a vector or as a policy, as a feature total in the features of `Dynamics.of(env)`."""
    reference = jnp.asarray(reference, env.features.dtype)
    if reference.ndim > 1:
        return feature_total(center_env(env), reference)
    require_no_offset(env)
    chex.assert_shape(reference, env.features.shape[-1:])
    return reference


def zero_constant_features(env: MDP, reference: ArrayLike) -> MDP:
    """`env` with zeros for the features that no action changes, if the reference is a policy.

    They cancel in every gain over that policy. Their rounding error would otherwise lie along a direction that no data
    identify, and make the gain's lower bound -inf.
    """
    if jnp.ndim(reference) == 1:
        return env
    features = center_env(env).features
    axes = (1,) if env.horizon == 1 else (0, 1)
    usable = None if env.available is None else env.available[..., None]
    values = jax.lax.stop_gradient(features)
    highest = jnp.max(values, axis=axes, keepdims=True, where=usable, initial=-jnp.inf)
    lowest = jnp.min(values, axis=axes, keepdims=True, where=usable, initial=jnp.inf)
    return replace_features(env, features - jnp.where(highest == lowest, highest, 0))
