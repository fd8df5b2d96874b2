"""Policies of the form reference * exp(features @ w), fitted to comparisons (DPO) or to a reward."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, einsum, epsilon, inner, matmul, norm
from rlhf_jax.backend.algebra.subspace import spectrum
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.narrowing import subtract_exactly
from rlhf_jax.base.settings import Range
from rlhf_jax.base.status import HasStatus, Status, first_status
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.dynamics import Dynamics
from rlhf_jax.data.evaluation import Reward, center_reward_table, from_steps, reward_table, to_steps
from rlhf_jax.data.mdp import MDP, Policy
from rlhf_jax.data.offsets import get_device_dtype
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.fit import fit
from rlhf_jax.likelihoods.rankings import PairwiseSplit
from rlhf_jax.policies.log_linear_objective import PolicyObjective
from rlhf_jax.policies.log_linear_starts import generate_starts
from rlhf_jax.policies.simple import kl_policy
from rlhf_jax.solver.derivatives import differentiable_root

_NATURAL_STEPS = 200
DEFAULT_START_COUNT = 32
_VALUE_TOLERANCE_ULPS = 64  # rounding in the objective; values that differ by less are treated as equal


class LogLinearPolicy(eqx.Module, HasStatus):
    """A policy proportional to reference * exp(features @ weights).

    Attributes:
        policy: probabilities, `[S, A]` for a bandit and `[horizon, S, A]` for an MDP.
        weights: `[d]`.
        status: a `Status` code.
    """

    policy: Policy
    weights: Vector
    status: Int[Array, ""]


def dpo(
    env: MDP, data: Rankings, reference: Policy, beta: ArrayLike, bound: ArrayLike | None = None, ridge: ArrayLike = 0.0
) -> LogLinearPolicy:
    """Direct preference optimisation: fit a log-linear policy to comparisons, with no reward model in between.

    The policy's implicit reward is beta times features @ weights, and its loss is the pairwise one of that reward.

    Args:
        env: a `Bandit` or an `MDP` with the policy's features `[S, A, d]`.
        data: rankings with the same features `[n, K, d]`, and without items.
        reference: the reference policy, `[S, A]` or `[horizon, S, A]`.
        beta: the positive weight of the KL penalty.
        bound: the radius of a ball for the weights.
        ridge: a penalty on the weights, as in `fit`.

    Returns:
        A `LogLinearPolicy`: the `policy`, its `weights` `[d]` and the fit's `status`.
    """
    if data.features is None or data.items is not None:
        raise InputError("DPO needs Rankings with features and without items.")
    features: Any = data.features
    if isinstance(features, np.ndarray) and features.ndim == 3:
        features = subtract_exactly(features, features[:, :1]).astype(get_device_dtype(features))
    return _fit_dpo(env, dataclasses.replace(data, features=features), reference, beta, bound, ridge)


@jax.jit
def _fit_dpo(
    env: MDP, data: Rankings, reference: Policy, beta: ArrayLike, bound: ArrayLike | None, ridge: ArrayLike
) -> LogLinearPolicy:
    scale = jnp.where(jnp.asarray(beta) > 0, beta, jnp.nan)
    # Scaling before subtracting would lose the differences beside a large offset.
    differences = tabulate(data).features.T
    found = fit(dataclasses.replace(data, features=scale * differences), PairwiseSplit(), bound, ridge)
    return LogLinearPolicy(kl_policy(env, found.theta, reference, 1.0), found.theta, found.status)


def _gradient(weights: Vector, problem: PolicyObjective) -> Vector:
    return jax.grad(problem.value)(weights)


class _Ascent(NamedTuple):
    weights: Vector
    value: Scalar
    gradient: Vector
    inverse: Matrix  # stands for that of minus the Hessian
    direction: Vector
    promise: Scalar  # twice the gain that a full step expects
    steps: Int[Array, ""]


def _updated_inverse(inverse: Matrix, move: Vector, change: Vector) -> Matrix:
    """The BFGS update. After a move that met no curvature, the next may be twice as long."""
    bent, expected = inner(move, change), matmul(inverse, change)
    across = jnp.outer(move / bent, (1 + inner(change, expected) / bent) / 2 * move - expected)
    return jnp.where(bent > 0, inverse + across + across.T, 2 * inverse)


def _ascend(problem: PolicyObjective, start: Vector, max_steps: int) -> tuple[Vector, Scalar, Int[Array, ""]]:
    """The weights at a local maximum, the value there, and the status."""
    dynamics, eps = problem.dynamics, epsilon(problem.rewards)

    def advance(state: _Ascent) -> _Ascent:
        weights = state.weights + state.direction
        value, gradient = jax.value_and_grad(problem.value)(weights)
        move, change = state.direction, state.gradient - gradient
        bent = inner(move, change)
        fisher = add_diagonal(dp.soft_moments(dynamics, problem.policy(weights))[1], eps**0.75)
        natural = cholesky(fisher).solve(gradient)
        # Away from an exact fit the Fisher matrix misjudges the curvature, so the last step corrects its scale.
        stretched = natural * jnp.where(bent > 0, jnp.clip(inner(move, matmul(fisher, move)) / bent, 0.1, 1e3), 1)
        # These steps find better maxima than BFGS, but at a small beta they then zigzag along a narrow ridge.
        inverse = _updated_inverse(state.inverse, move, change)
        quasi_newton = matmul(inverse, gradient)
        direction, promised = choose(state.steps < _NATURAL_STEPS, (stretched, natural), (quasi_newton, quasi_newton))
        # A long step would saturate the policy, where no gradient leads back.
        limited = direction / jnp.maximum(norm(direction) / (1 + norm(weights) / 2), 1)
        onward = _Ascent(weights, value, gradient, inverse, limited, inner(gradient, promised), state.steps + 1)
        back = state._replace(direction=state.direction / 2, promise=state.promise / 2, steps=state.steps + 1)
        return choose(value > state.value, onward, back)

    zeros = jnp.zeros(len(dynamics.features), problem.rewards.dtype)
    size = 1 + dynamics.horizon * jnp.max(jnp.abs(problem.rewards))
    first = _Ascent(start, -jnp.inf * size, zeros, jnp.eye(len(zeros), dtype=zeros.dtype), zeros, size, jnp.int32(0))
    last = iterate(lambda state: (state.promise > eps * size) & (state.steps < max_steps), advance, first, problem)
    status = first_status(
        (~jnp.isfinite(last.value), Status.INVALID_INPUT),
        (last.promise > eps * size, Status.STEP_LIMIT),
        otherwise=Status.CONVERGED,
    )
    return last.weights, last.value, status


class _Search(NamedTuple):
    start_index: Int[Array, ""]
    weights: Vector
    value: Scalar
    status: Int[Array, ""]


def _maximize_from_starts(
    problem: PolicyObjective, is_identified: Bool[Array, " d"], start_count: int, max_steps: int
) -> tuple[Vector, Int[Array, ""]]:
    """The weights and status of the best local maximum, ascending from the reference and then from other starts.

    The search ends early if it attains the optimum over all policies, which is an upper bound.
    """
    dynamics = problem.dynamics
    starts = generate_starts(problem, is_identified, start_count)
    upper_bound = dp.start_value(dynamics, dp.solve_soft(dynamics, problem.rewards, 1.0, problem.base))
    tolerance = _VALUE_TOLERANCE_ULPS * epsilon(starts) * (1 + dynamics.horizon * jnp.max(jnp.abs(problem.rewards)))

    def can_improve(search: _Search) -> Bool[Array, ""]:
        return (search.start_index < start_count) & ~(search.value >= upper_bound - tolerance)

    def ascend_from_next_start(search: _Search) -> _Search:
        weights, value, status = _ascend(problem, starts[search.start_index], max_steps)
        next_index = search.start_index + 1
        is_better = (search.start_index == 0) | (value > search.value + tolerance)
        # At equal values, prefer an ascent that converged.
        is_better |= (
            (value >= search.value - tolerance) & (status == Status.CONVERGED.value) & (status != search.status)
        )
        return choose(is_better, _Search(next_index, weights, value, status), search._replace(start_index=next_index))

    initial = _Search(
        jnp.int32(0), starts[0], jnp.full_like(upper_bound, -jnp.inf), jnp.int32(Status.INVALID_INPUT.value)
    )
    best = iterate(can_improve, ascend_from_next_start, initial, problem)
    return best.weights, best.status


@center_reward_table
@functools.partial(jax.jit, static_argnames=("max_steps", "start_count"))
def log_linear_policy(
    env: MDP,
    reward: Reward,
    reference: Policy,
    beta: ArrayLike,
    max_steps: int = 500,
    start_count: int = DEFAULT_START_COUNT,
) -> LogLinearPolicy:
    """Maximise reward - beta KL(policy, reference) over the policies that are log-linear in `env.features`.

    It runs natural-gradient ascent, which is exact if the features can express the reward. Otherwise the objective is
    not concave, and the result is the best local maximum from `start_count` starts. `CONVERGED` then does not certify a
    global maximum; more starts make a miss less likely. The result is differentiable in every input.

    Args:
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        reward: theta `[d]`, or a table `[S, A]`.
        reference: the reference policy, `[S, A]` or `[horizon, S, A]`.
        beta: the positive weight of the KL penalty.
        max_steps: the limit of each ascent; static.
        start_count: the maximum number of ascents, of which the first starts from the reference; static.

    Returns:
        A `LogLinearPolicy`: the `policy`, its `weights` `[d]` and a `status`.
    """
    Range(1).check("start_count", start_count)
    dynamics, base = Dynamics.of(env), to_steps(env, reference)
    rewards = reward_table(dynamics, reward) / jnp.where(jnp.asarray(beta) > 0, beta, jnp.nan)
    # Whitened under the reference, features that no action affects drop out, and one damping suits the rest.
    found = spectrum(dp.soft_moments(*lax.stop_gradient((dynamics, base)))[1])
    whitening = found.whitening
    dynamics = dataclasses.replace(dynamics, features=einsum("de,das->eas", whitening, dynamics.features))
    problem = PolicyObjective(dynamics, base, rewards)
    weights, status = _maximize_from_starts(lax.stop_gradient(problem), found.seen, start_count, max_steps)
    weights = differentiable_root(_gradient, weights, problem)
    return LogLinearPolicy(from_steps(env, problem.policy(weights)), matmul(whitening, weights), status)
