"""Sampling rankings and episodes."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.backend.algebra.linalg import as_float
from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.ordering import reordered
from rlhf_jax.base.errors import is_concrete
from rlhf_jax.data.demonstrations import Demonstrations
from rlhf_jax.data.dynamics import Dynamics
from rlhf_jax.data.evaluation import to_steps
from rlhf_jax.data.host_data import center_host_data, convert_host_data
from rlhf_jax.data.mdp import MDP, Policy
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import ACTION, Rankings, refuse_lossy_fields, row_weights


def luce_utilities(key: PRNGKeyArray, rewards: Float[Array, "n K"]) -> Float[Array, "n K"]:
    """Rewards plus the noise under which their order follows Plackett-Luce."""
    return rewards + draws.gumbel(key, rewards.shape).astype(rewards.dtype)


def order_by(utilities: Float[Array, "n K"], queries: Rankings) -> Rankings:
    """Each query's items, highest utility first and padding last. A NaN utility makes its row invalid."""
    chex.assert_shape(utilities, queries.shape)
    slots, utilities = queries.shape[1], utilities.T
    if queries.size is not None:
        utilities = jnp.where(jnp.arange(slots)[:, None] < queries.size, utilities, -jnp.inf)

    def ordered(values: Array | None, invalid: float) -> Array | None:
        return None if values is None else reordered(jnp.asarray(values).T, utilities, invalid).T

    features, weight = queries.features, queries.weight
    if features is not None and jnp.issubdtype(features.dtype, jnp.integer):
        # As floats, large integers would lose their differences. They cannot be NaN, so the weight is.
        features, weight = ordered(features, 0), row_weights(queries)
        weight = jnp.where(jnp.any(jnp.isnan(utilities), axis=0) & (weight != 0), jnp.nan, weight)
    elif features is not None:
        features = ordered(as_float(features), jnp.nan)
    if queries.extras and ACTION in queries.extras:
        queries = queries.with_extras(**{ACTION: ordered(queries.extras[ACTION], -1)})
    return dataclasses.replace(queries, features=features, items=ordered(queries.items, -1), weight=weight)


def order_with_coins(key: PRNGKeyArray, utilities: Float[Array, "n K"], queries: Rankings) -> Rankings:
    """`order_by`, with items of equal utility in random order."""
    coins = draws.uniform(key, queries.shape)
    shuffled = order_by(coins, Rankings(as_float(utilities)[..., None], size=queries.size)).features
    return order_by(jnp.squeeze(shuffled, -1), order_by(coins, queries))  # type: ignore[arg-type]


def _sample_utilities(key: PRNGKeyArray, queries: Rankings, reward: ArrayLike) -> Float[Array, "n K"]:
    reward = as_float(reward)
    if reward.ndim == 1:
        table = tabulate(queries)
        chex.assert_equal_shape([reward, table.origin()])
        reward = (table.rewards(reward) + 0 * table.weighted(jnp.ones_like(table.sizes()))).T
    return luce_utilities(key, reward)


@jax.jit
def _sample_on_device(key: PRNGKeyArray, queries: Rankings, reward: ArrayLike) -> Rankings:
    refuse_lossy_fields(queries, "features")
    return order_by(_sample_utilities(key, queries, reward), queries)


def _sample_on_host(key: PRNGKeyArray, queries: Rankings, reward: ArrayLike) -> Rankings:
    """For arrays that 32 bits cannot hold: they stay in NumPy, and only the order of the items is sampled by JAX."""
    centered = center_host_data(queries)
    utilities = _sample_utilities(key, centered, reward)
    positions = np.broadcast_to(np.arange(queries.shape[1], dtype=np.int32)[:, None], (*queries.shape, 1))
    # Integer features mark a row with an invalid utility by its weight.
    ordered = order_by(utilities, dataclasses.replace(centered, features=positions))
    features = jax.tree.map(lambda array: np.take_along_axis(array, np.asarray(ordered.features), 1), queries.features)
    return dataclasses.replace(ordered, features=features, cluster=queries.cluster)


def sample_rankings(key: PRNGKeyArray, queries: Rankings, reward: Float[Array, " d"] | Float[Array, "n K"]) -> Rankings:
    """Order each query's items by Plackett-Luce, which for K = 2 is Bradley-Terry-Luce.

    Args:
        key: a JAX random key.
        queries: n lists of K items, in any order.
        reward: theta `[d]`, or each item's reward `[n, K]`.

    Returns:
        The same lists, best first. Sizes, depths, weights and extras are kept.
    """
    if queries.lossy_fields and is_concrete((key, queries, reward, jnp.zeros(()))):  # jit traces the zeros
        return _sample_on_host(key, queries, reward)
    return _sample_on_device(key, convert_host_data(queries), reward)


@functools.partial(jax.jit, static_argnames="n")
def rollout(
    key: PRNGKeyArray, env: MDP, policy: Policy, n: int, starts: Int[Array, " n"] | None = None
) -> Demonstrations:
    """Sample episodes of a policy.

    Args:
        key: a JAX random key.
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        policy: probabilities `[S, A]`, or `[horizon, S, A]` if they differ by step.
        n: how many episodes; static.
        starts: `[n]`, their first states. By default they are drawn from `env.start`.

    Returns:
        `Demonstrations` with states and actions `[n, horizon]`. After invalid input every state is -1.
    """
    dynamics, steps = Dynamics.of(env), to_steps(env, policy)
    start_key, step_key = jax.random.split(key)
    states = (
        draws.pick(draws.uniform(start_key, (n,)), dynamics.start) if starts is None else jnp.asarray(starts, jnp.int32)
    )
    chex.assert_shape(states, (n,))
    valid = jnp.isfinite(jnp.sum(dynamics.start) + jnp.sum(steps)) & (states >= 0) & (states < len(dynamics.start))

    def act(states: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        step, policy = inputs
        chances = draws.uniform(jax.random.fold_in(step_key, step), (n, 2))
        actions = draws.pick(chances[:, 0], policy.T[states])
        successors, probs = dynamics.tables(step)
        if probs is None:
            return states, (states, actions)
        branch = draws.pick(chances[:, 1], probs[:, actions, states].T)
        following = branch if successors is None else successors[branch, actions, states]
        return following.astype(states.dtype), (states, actions)

    visited, taken = lax.scan(
        act, varying_with(states, (valid, jax.random.key_data(key))), (jnp.arange(env.horizon), steps)
    )[1]
    return Demonstrations(jnp.where(valid, visited, -1).T, taken.T)


def episode_totals(table: Float[Array, "S A ..."], episodes: Demonstrations) -> Float[Array, "n ..."]:
    """Sum features, or rewards, along each episode.

    Args:
        table: `[S, A, ...]`, a value for each state and action.
        episodes: n episodes.

    Returns:
        The sums `[n, ...]`, with NaN where an index is out of range.
    """
    table, episodes = map(convert_host_data, (table, episodes))
    steps = jnp.asarray(table).at[episodes.states, episodes.actions].get(mode="fill", wrap_negative_indices=False)
    return jnp.sum(steps, axis=1)
