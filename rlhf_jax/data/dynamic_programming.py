"""Backward and forward passes over `Dynamics`. Each is one scan, so time is linear in the horizon."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, diagonal, epsilon, inner, sum_of_products
from rlhf_jax.backend.algebra.reductions import largest_magnitude, moments, total
from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.data.dynamics import Dynamics

PerAction = Float[Array, "A S"]
Steps = Float[Array, "H A S"]


class Solved(NamedTuple):
    values: Float[Array, " S"]  # of each start state
    policy: Steps


def get_reward_floor(like: Array) -> float:
    """A finite substitute for a reward of -inf, whose sums over any horizon do not overflow."""
    return -(float(jnp.finfo(like.dtype).max) ** 0.5)


def _scan_steps(
    dynamics: Dynamics, visit: Callable, first: PyTree, inputs: PyTree, reads: PyTree, reverse: bool
) -> tuple:
    """Run `visit(carry, step, inputs[step])` over the horizon."""
    first = varying_with(first, (dynamics, inputs, reads))
    steps = jnp.arange(dynamics.horizon)
    return lax.scan(lambda carry, xs: visit(carry, *xs), first, (steps, inputs), reverse=reverse)


def _backward(
    dynamics: Dynamics, rewards: PerAction, backup: Callable, base: Steps | None, reads: PyTree, allows_floor: bool
) -> Solved:
    """`allows_floor` keeps other states accurate beside one at `get_reward_floor`, for one reduction per step."""

    def visit(later: Array, step: Array, base: PerAction | None) -> tuple[Array, tuple[Array, Array]]:
        values, policy = backup(rewards + dynamics.expect(later, step), base)
        # Carrying only differences keeps long horizons accurate in float32.
        level = lax.stop_gradient(values[0])
        if allows_floor and dynamics.horizon > 1:
            is_floored = level < get_reward_floor(level) * epsilon(level)
            level = jnp.where(is_floored, lax.stop_gradient(jnp.max(values)), level)
        return values - level, (level, policy)

    first = jnp.zeros_like(rewards[0])
    values, (levels, policy) = _scan_steps(dynamics, visit, first, base, (rewards, reads), reverse=True)
    # A maximum over a long array can drop a NaN, so it is put back.
    return Solved(jnp.where(jnp.any(jnp.isnan(rewards)), jnp.nan, values + jnp.sum(levels)), policy)


def _open_only(action_values: PerAction, available: Array | None) -> PerAction:
    return action_values if available is None else jnp.where(available, action_values, -jnp.inf)


def solve_hard(dynamics: Dynamics, rewards: PerAction) -> Solved:
    """The optimal values, and the deterministic policy that takes the first best action."""

    def backup(action_values: PerAction, _: None) -> tuple[Array, PerAction]:
        action_values = _open_only(action_values, dynamics.available)
        best = jnp.max(action_values, axis=0)
        index = jnp.arange(len(action_values))[:, None]
        chosen = jnp.min(jnp.where(action_values >= best, index, len(index)), axis=0)
        return best, (index == chosen).astype(best.dtype)

    return _backward(dynamics, rewards, backup, None, (), allows_floor=True)


@functools.partial(one_kernel, static=4)
def solve_soft(
    dynamics: Dynamics,
    rewards: PerAction,
    temperature: Scalar | float,
    base: Steps | None = None,
    allows_floor: bool = False,
) -> Solved:
    """The best reward plus temperature times entropy, or, given `base`, less temperature times KL from it."""

    def backup(action_values: PerAction, base: PerAction | None) -> tuple[Array, PerAction]:
        action_values = _open_only(action_values, dynamics.available if base is None else base > 0)
        peak = lax.stop_gradient(jnp.max(action_values, axis=0))
        possible = action_values > -jnp.inf
        worth = jnp.where(possible, jnp.exp(jnp.where(possible, action_values - peak, 0) * (1 / temperature)), 0)
        worth = worth if base is None else worth * base
        mass = jnp.sum(worth, axis=0)
        return peak + temperature * jnp.log(mass), worth * (1 / mass)

    return _backward(dynamics, rewards, backup, base, temperature, allows_floor)


def flow_of(dynamics: Dynamics, policy: Steps) -> Steps:
    """The probability of each state and action at each step."""

    def visit(states: Array, step: Array, policy: PerAction) -> tuple[Array, PerAction]:
        return dynamics.push(policy * states, step), policy * states

    return _scan_steps(dynamics, visit, dynamics.start, policy, (), reverse=False)[1]


def features_of(dynamics: Dynamics, policy: Steps) -> Vector:
    """The expected sum of features over an episode."""
    return total(dynamics.features, jnp.sum(flow_of(dynamics, policy), axis=0))


def divergence(flow: Steps, policy: Steps, base: Steps) -> Scalar:
    """The KL divergence of the policy's episodes, whose flow this is, from those of `base`."""
    taken = ~(flow < jnp.finfo(flow.dtype).tiny ** 0.5)  # the rest add nothing, and their gradients would overflow
    return jnp.sum(flow * (jnp.log(jnp.where(taken, policy, 1)) - jnp.log(jnp.where(taken, base, 1))))


def start_value(dynamics: Dynamics, solved: Solved) -> Scalar:
    return inner(dynamics.start, solved.values)


@one_kernel
def _mean_over_actions(by_action: Float[Array, "d A S"], policy: PerAction) -> Float[Array, "d S"]:
    return sum_of_products(policy, jnp.moveaxis(by_action, 1, 0))


def _successor_step(dynamics: Dynamics, later: Array, step: Array, policy: PerAction) -> tuple[Array, Array]:
    by_action = dynamics.features + dynamics.expect(later, step)
    return _mean_over_actions(by_action, policy), by_action


@one_kernel
def _deviations(by_action: Float[Array, "d A S"], by_state: Float[Array, "d S"]) -> Float[Array, "d A S"]:
    return by_action - by_state[:, None]


def successors_of(dynamics: Dynamics, policy: Steps) -> tuple[Float[Array, "d S"], Float[Array, "H d A S"]]:
    """The expected sum of features still to come: from each start, and from each step, action and state."""
    first = jnp.zeros_like(dynamics.features[:, 0])
    return _scan_steps(dynamics, lambda *args: _successor_step(dynamics, *args), first, policy, (), reverse=True)


@one_kernel
def _moments_along(dynamics: Dynamics, policy: Steps, flow: Steps) -> tuple[Vector, Matrix]:
    def visit(carry: tuple[Array, Matrix], step: Array, inputs: tuple[PerAction, PerAction]) -> tuple[tuple, None]:
        later, second = carry
        by_state, by_action = _successor_step(dynamics, later, step, inputs[0])
        return (by_state, second + moments(_deviations(by_action, by_state), inputs[1], inputs[1])[1]), None

    dim = len(dynamics.features)
    first = jnp.zeros_like(dynamics.features[:, 0]), jnp.zeros((dim, dim), policy.dtype)
    by_start, second = _scan_steps(dynamics, visit, first, (policy, flow), (), reverse=True)[0]
    # Rounding must not make a feature that no action affects look identified.
    size = jax.vmap(largest_magnitude)(by_start)
    real = ~(diagonal(second) <= dynamics.horizon * (8 * epsilon(size) * size) ** 2)
    return total(by_start, dynamics.start), jnp.where(real & real[:, None], second, 0)


def soft_moments(dynamics: Dynamics, policy: Steps) -> tuple[Vector, Matrix]:
    """The gradient in theta of the soft value whose policy this is, and its Hessian times the temperature."""
    return _moments_along(dynamics, policy, flow_of(dynamics, policy))
