"""Policies beside the certified one: deterministic, per-state, KL-regularised and best-of-m."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rlhf_jax.backend.algebra.linalg import Vector, inner
from rlhf_jax.base.errors import InputError, is_concrete
from rlhf_jax.base.narrowing import subtract_exactly
from rlhf_jax.confidence.region import Region, lower_bound
from rlhf_jax.data.dynamic_programming import get_reward_floor
from rlhf_jax.data.dynamics import Dynamics
from rlhf_jax.data.evaluation import (
    Reward,
    Solution,
    center_reward_table,
    reference_total,
    reward_table,
    solve,
    solve_soft,
    to_steps,
    zero_constant_features,
)
from rlhf_jax.data.mdp import MDP, Policy
from rlhf_jax.data.offsets import center_host_array

MAX_ENUMERATED_POLICIES = 2**17


def _first_best(scores: Float[Array, " A"], available: Bool[Array, " A"] | None) -> Int[Array, ""]:
    """The index of the best available score, even if that is -inf; -1 if there is none or one is NaN."""
    available = jnp.ones(len(scores), bool) if available is None else jnp.asarray(available)
    best = available & (scores == jnp.max(jnp.where(available, scores, -jnp.inf)))
    return jnp.where(jnp.any(best) & ~jnp.any(available & jnp.isnan(scores)), jnp.argmax(best), -1)


def greedy_choice(theta: Vector, features: Float[Array, "A d"], available: Array | None = None) -> Int[Array, ""]:
    """The action of highest estimated reward.

    Args:
        theta: `[d]`.
        features: `[A, d]`, those of one state's actions.
        available: `[A]`, which actions may be taken.

    Returns:
        Its index, or -1 after invalid input.
    """
    return _choose_greedily(theta, center_host_array(features, available), available)


@jax.jit
def _choose_greedily(theta: Vector, features: Float[Array, "A d"], available: Array | None) -> Int[Array, ""]:
    chex.assert_shape(features, (None, len(theta)))
    return _first_best(inner(features, theta), available)


def pessimistic_choice(
    region: Region, features: Float[Array, "A d"], reference: Vector, available: Array | None = None, exact: bool = True
) -> Int[Array, ""]:
    """The action whose gain over the reference has the highest lower bound.

    Args:
        region: the confidence region of theta.
        features: `[A, d]`, those of one state's actions.
        reference: `[d]`, the features to beat.
        available: `[A]`, which actions may be taken.
        exact: if False, use the paper's closed-form bound, which ignores the ball and the plane.

    Returns:
        Its index, or -1 after invalid input.
    """
    chex.assert_rank([features, reference], [2, 1])
    if isinstance(features, np.ndarray) and is_concrete(reference):
        return _choose_pessimistically(region, subtract_exactly(features, np.asarray(reference)), available, exact)
    return _choose_pessimistically(region, features - reference, available, exact)


@functools.partial(jax.jit, static_argnames="exact")
def _choose_pessimistically(
    region: Region, differences: Float[ArrayLike, "A d"], available: Array | None, exact: bool
) -> Int[Array, ""]:
    return _first_best(lower_bound(region, differences, exact), available)


def _require_one_step(env: MDP, name: str) -> None:
    if env.horizon != 1:
        raise InputError(f"{name} is defined for bandits, not for a horizon of {env.horizon}.")


@functools.partial(jax.jit, static_argnames="exact")
def deterministic_policy(env: MDP, region: Region, reference: Vector | Policy, exact: bool = True) -> Solution:
    """The best deterministic pessimistic policy of a small bandit, by enumerating at most 131,072.

    Args:
        env: a `Bandit`, with features `[S, A, d]`.
        region: the confidence region of theta.
        reference: what gains are measured from: a policy, or a feature total `[d]`.
        exact: if False, use the paper's closed-form bound, which ignores the ball and the plane.

    Returns:
        A `Solution`: the `policy` `[S, A]`, and as its `value` the lower bound of its gain.
    """
    _require_one_step(env, "deterministic_policy")
    states, actions, _ = env.features.shape
    if actions**states > MAX_ENUMERATED_POLICIES:
        raise InputError(
            f"{actions}^{states} deterministic policies are more than the {MAX_ENUMERATED_POLICIES} that can be "
            "enumerated. Use pessimistic_policy, whose stochastic optimum is at least as good."
        )
    env = zero_constant_features(env, reference)
    dynamics = Dynamics.of(env)
    totals, allowed = -reference_total(env, reference)[None], jnp.ones(1, bool)
    for state in range(states):
        totals = (totals[:, None] + dynamics.start[state] * dynamics.features[..., state].T).reshape(
            -1, totals.shape[1]
        )
        allowed = (
            allowed[:, None] & (np.ones(actions, bool) if env.available is None else env.available[state])
        ).ravel()
    values = lower_bound(region, totals, exact)
    best = _first_best(values, allowed)
    choices = best // actions ** np.arange(states)[::-1] % actions
    policy = jax.nn.one_hot(choices, actions, dtype=values.dtype).reshape(env.policy_shape)
    return Solution(jnp.where(best < 0, jnp.nan, policy), jnp.where(best < 0, jnp.nan, values[best]))


@functools.partial(jax.jit, static_argnames="exact")
def penalised_rewards(env: MDP, region: Region, reference: Vector | Policy, exact: bool = True) -> Float[Array, "S A"]:
    """The lower bound of each action's gain, one action at a time.

    In a bandit a reference policy is compared state by state. Otherwise its total is shared among the steps.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        region: the confidence region of theta.
        reference: what gains are measured from: a policy, or a feature total `[d]`.
        exact: if False, use the paper's closed-form bound, which ignores the ball and the plane.

    Returns:
        The bounds `[S, A]`. So that every state has a policy, -inf is replaced by -1.8e19, or in float64 by -1.3e154.
    """
    env = zero_constant_features(env, reference)
    features = Dynamics.of(env).features
    # Over several steps, a baseline that differs by state would change which states are worth reaching.
    if jnp.ndim(reference) == 1 or env.horizon > 1:
        baseline = reference_total(env, reference) / env.horizon
    else:
        baseline = jnp.sum(features * to_steps(env, reference), axis=1).T[:, None]
    bounds = lower_bound(region, features.T - baseline, exact)
    # Kept finite, so that a state whose actions are all unlimited still has a policy.
    return jnp.maximum(bounds, get_reward_floor(bounds))


def per_state_policy(env: MDP, region: Region, reference: Vector | Policy, exact: bool = True) -> Policy:
    """Greedy on `penalised_rewards`. It is cheap, but it is not the paper's policy, which couples the states.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        region: the confidence region of theta.
        reference: what gains are measured from: a policy, or a feature total `[d]`.
        exact: if False, use the paper's closed-form bound, which ignores the ball and the plane.

    Returns:
        Probabilities of 0 and 1, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP.
    """
    return solve(env, penalised_rewards(env, region, reference, exact)).policy


def kl_policy(env: MDP, reward: Reward, reference: Policy, beta: ArrayLike) -> Policy:
    """The maximiser of reward - beta KL(policy, reference); in a bandit, reference * exp(reward / beta).

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.
        reference: the reference policy, `[S, A]` or `[horizon, S, A]`.
        beta: a positive scalar.

    Returns:
        Probabilities, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP.
    """
    return solve_soft(env, reward, beta, reference).policy


@center_reward_table
@jax.jit
def best_of_m(env: MDP, reward: Reward, reference: Policy, m: ArrayLike) -> Policy:
    """The exact law of the best of m draws from the reference. Tied actions share in proportion to it.

    Args:
        env: a `Bandit`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.
        reference: the policy `[S, A]` that is drawn from.
        m: at least one. It is traced, and need not be whole.

    Returns:
        Probabilities `[S, A]`.
    """
    _require_one_step(env, "best_of_m")
    dynamics = Dynamics.of(env)
    rewards, base = reward_table(dynamics, reward).T, to_steps(env, reference)[0].T

    def in_state(rewards: Array, base: Array) -> Array:
        # Summed from the top, where a large m puts all the weight, small tails keep their accuracy.
        order = jnp.argsort(-rewards)
        tails = jnp.minimum(jnp.cumulative_sum(base[order], include_initial=True), 1)
        first, last = (jnp.searchsorted(-rewards[order], -rewards, side=side) for side in ("left", "right"))
        tied = jax.ops.segment_sum(base, first, len(base))[first]
        beaten = jnp.where(tails < 1, -jnp.expm1(m * jnp.log1p(-jnp.where(tails < 1, tails, 0))), 1)
        return jnp.where(base == 0, 0, (beaten[last] - beaten[first]) * base / tied)

    policy = jax.vmap(in_state)(rewards, base)
    valid = (jnp.asarray(m) >= 1) & jnp.isfinite(jnp.sum(dynamics.start)) & ~jnp.any(jnp.isnan(rewards))
    return jnp.where(valid, policy / jnp.sum(policy, axis=1, keepdims=True), jnp.nan).reshape(env.policy_shape)
