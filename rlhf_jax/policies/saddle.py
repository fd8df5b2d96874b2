"""The planner's iteration: an interior-point method for min over theta of V*(theta) - theta . reference.

By minimax that minimum is the best pessimistic value. V* is smoothed to the soft value at a temperature, the region's
constraints become a log barrier with the same weight, and Newton steps follow the minimiser of their sum, the *merit*,
as the weight falls. Every iterate gives a theta in the region, hence an upper bound, and a soft policy, hence a lower
bound. Their difference is a certificate.

Where the region is unlimited along some direction, a policy has a finite bound only if its features match the
reference's along it. What is left of that difference is its *mismatch*.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import (
    Scalar,
    Vector,
    add_diagonal,
    combine,
    diagonal,
    epsilon,
    inner,
    matmul,
    norm,
    safe_sqrt,
)
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.confidence.region import Axes, Expansion
from rlhf_jax.data import dynamic_programming as dp
from rlhf_jax.data.dynamics import Dynamics, with_idle_states

_WEIGHT_FACTOR = 0.2  # by which the weight falls once the merit is nearly minimal

Probe = Float[Array, " 3"]  # a fraction of the step, with the merit and its slope there


class Anchor(NamedTuple):
    """A penalty of `beta` times the KL divergence from `policy`."""

    policy: dp.Steps
    beta: Scalar


class Game(NamedTuple):
    """The policy maximises its gain over the reference, and theta, within the axes' constraints, minimises it."""

    dynamics: Dynamics
    reference: Vector
    anchor: Anchor | None
    axes: Axes
    wanted_gap: Scalar
    tolerance: Scalar  # times the width that the policy meets, a gap that is enough once rounding stops progress
    allowed_mismatch: Scalar  # what counts as zero along an unlimited coordinate

    def respond(self, rewards: dp.PerAction) -> dp.Solved:
        """The best policy against one reward."""
        if self.anchor is None:
            return dp.solve_hard(self.dynamics, rewards)
        return dp.solve_soft(self.dynamics, rewards, self.anchor.beta, self.anchor.policy)


class Best(NamedTuple):
    """The best bounds so far, with the policy and the theta that gave them."""

    lower: Scalar
    policy: dp.Steps
    penalty: Scalar  # the KL term, and what a mismatch within rounding could be worth
    upper: Scalar
    rewards: dp.PerAction
    theta: Vector


class _Line(NamedTuple):
    """The last accepted point, and the search along its Newton direction."""

    y: Vector
    rewards: dp.PerAction  # updated by increments, so that their rounding shrinks with them
    direction: Vector
    fraction: Scalar
    weight: Scalar  # of the barrier
    decrement: Scalar  # Newton's; infinite just after the weight has fallen, when the direction is the path's tangent
    before: Probe
    beyond: Probe  # at a fraction of zero until a step overshoots


class Outcome(NamedTuple):
    best: Best
    line: _Line
    width: Scalar  # of the set, in reward, along the directions that the last policy uses
    unbounded: Bool[Array, ""]
    steps: Int[Array, ""]


def _longest_fraction(here: Expansion, direction: Vector, kept: Scalar) -> Scalar:
    """The part of a step that keeps the share `kept` of each constraint's slack, to second order."""
    curve, slope = here.curvatures(direction) / 2, inner(here.gradients, direction) / 2
    room = -(1 - kept) * here.values
    root = jnp.sqrt(slope**2 + curve * room)
    limits = jnp.where(slope >= 0, room / (slope + root), (root - slope) / jnp.abs(curve))
    return jnp.minimum(jnp.min(limits), 1)


def _search(line: _Line, probe: Probe, rounding: Scalar) -> tuple[Bool[Array, ""], _Line]:
    """Whether to accept the probed point, and where to look otherwise.

    At a low temperature the merit has kinks where a state switches action, and Newton's method sees one only
    from within it. Backtracking would step over it again and again, so aim where the bracket's tangents cross.
    """
    fraction, merit, slope = probe
    predicted = jnp.isinf(line.decrement)
    descended = (slope <= 0) & ~predicted | (merit <= line.before[1] + rounding) & (slope <= 0.8 * line.decrement)
    bracket = line.beyond[0] - line.before[0]
    too_short = (bracket > 0) & (slope < -0.8 * line.decrement)
    exhausted = jnp.where(predicted, fraction < 0.01, (bracket > 0) & (bracket < 1e-3 * fraction))

    before, beyond = choose((slope < 0) & ~predicted, (probe, line.beyond), (line.before, probe))
    width = beyond[0] - before[0]
    share = (beyond[2] - (beyond[1] - before[1]) / width) / (beyond[2] - before[2])
    share = jnp.where(jnp.isfinite(share) & ~predicted, jnp.clip(share, 0.02, 0.98), 0.4)
    searching = line._replace(fraction=before[0] + share * width, before=before, beyond=beyond)
    return descended & ~too_short | exhausted, searching


def _advance(game: Game, state: Outcome) -> Outcome:
    line, best, dynamics, axes = state.line, state.best, game.dynamics, game.axes
    y = line.y + line.fraction * line.direction
    rewards = line.rewards + combine(matmul(axes.basis, line.fraction * line.direction), dynamics.features)
    here = axes.constraints.expand(y)
    theta, weight, slack = axes.origin + matmul(axes.basis, y), line.weight, -here.values
    inside = jnp.all(slack > 0)

    response = game.respond(rewards)
    # With an anchor, the temperature follows the barrier's weight only until it is down to beta.
    base, beta = (None, 0) if game.anchor is None else game.anchor
    temperature = jnp.maximum(weight, beta)
    soft = dp.solve_soft(dynamics, rewards, temperature, base)
    features, second = dp.soft_moments(dynamics, soft.policy)
    price, soft_value = inner(theta, game.reference), dp.start_value(dynamics, soft)
    barrier = -jnp.sum(jnp.log(slack))
    merit = soft_value - price + weight * barrier

    # The certificate.
    shift = features - game.reference
    along = matmul(shift, axes.basis)
    mismatch = jnp.where(axes.unlimited, along, 0)
    worst = axes.constraints.least(shift, y, here, weight)
    travelled = norm(jnp.where(axes.unlimited, y, 0))
    penalty = beta / temperature * (inner(theta, features) - soft_value) + norm(mismatch) * travelled
    lower = inner(axes.origin, shift) + worst - penalty
    lower = jnp.where(norm(mismatch) <= game.allowed_mismatch, lower, -jnp.inf)
    upper = dp.start_value(dynamics, response) - price
    best = Best(
        *choose(inside & (lower > best.lower), (lower, soft.policy, penalty), best[:3]),
        *choose(inside & (upper < best.upper), (upper, rewards, theta), best[3:]),
    )

    push, barrier_hessian = here.barrier_derivatives()
    curved = matmul(axes.basis.T, second / temperature)
    bent = matmul(curved, axes.basis)
    width = safe_sqrt(jnp.sum(jnp.where(axes.unlimited, 0, temperature * diagonal(bent) + along**2)))
    hessian = bent + weight * barrier_hessian
    factor = cholesky(add_diagonal(hessian, epsilon(y) ** 0.9 * diagonal(hessian)))
    gradient = along + weight * push
    drift = weight * push - jnp.where(_WEIGHT_FACTOR * weight > beta, matmul(curved, theta), 0)
    newton, tangent = factor.solve(jnp.stack([-gradient, drift], axis=1)).T
    decrement = -inner(gradient, newton)

    # The decrement alone misleads where the optimum matches the reference, so the gap must be small too.
    centred = (decrement < 0.1 * weight) & (inner(along - mismatch, y) - worst + norm(mismatch) < 3 * weight)
    direction = newton + jnp.where(centred, 1 - _WEIGHT_FACTOR, 0) * tangent
    fraction = _longest_fraction(here, direction, jnp.where(centred, _WEIGHT_FACTOR / 2, 0.3))
    # With no barrier near, an unlimited coordinate may at most double.
    stride = norm(jnp.where(axes.unlimited, direction, 0))
    # A lower weight moves the soft value towards the best response's, so the larger of the two limits the new merit.
    ceiling = jnp.where(centred, jnp.maximum(soft_value, upper + price), soft_value)
    next_weight = jnp.where(centred, _WEIGHT_FACTOR * weight, weight)
    onward = _Line(
        y,
        rewards,
        direction,
        jnp.minimum(fraction, (1 + travelled) / stride),
        next_weight,
        jnp.where(centred, jnp.inf, decrement),
        jnp.stack([0, ceiling - price + next_weight * barrier, -decrement]),
        jnp.zeros(3, y.dtype),
    )
    usable = inside & jnp.isfinite(decrement)
    slope = jnp.where(usable, inner(gradient, line.direction), jnp.inf)
    rounding = 4 * epsilon(y) * (jnp.abs(soft_value) + jnp.abs(price))
    accepted, searching = _search(line, jnp.stack([line.fraction, merit, slope]), rounding)
    accepted = accepted & usable
    runaway = (slack[-1] < 0.5) & (inner(mismatch, y) < -game.allowed_mismatch * travelled)
    line, width = choose(accepted, (onward, width), (searching, state.width))
    return Outcome(best, line, width, accepted & runaway, state.steps + 1)


@one_kernel
def follow_path(game: Game, y: Vector, weight: Scalar, best: Best, max_steps: int) -> Outcome:
    """Iterate from the interior point y until the gap is closed. `best` holds any bounds known beforehand."""
    states, dynamics = len(game.dynamics.start), game.dynamics.padded()
    pad = functools.partial(with_idle_states, states=len(dynamics.start), value=1)
    anchor = game.anchor and Anchor(pad(game.anchor.policy), game.anchor.beta)
    game = game._replace(dynamics=dynamics, anchor=anchor)
    best = best._replace(policy=pad(best.policy), rewards=pad(best.rewards))

    def unfinished(state: Outcome) -> Bool[Array, ""]:
        gap = state.best.upper - state.best.lower
        allowed_gap = game.tolerance * state.width
        spent = (gap <= allowed_gap) & (state.line.weight < 0.01 * allowed_gap)
        return (gap > game.wanted_gap) & ~spent & ~state.unbounded & (state.steps < max_steps)

    zero = jnp.zeros_like(weight)
    line = _Line(y, best.rewards, jnp.zeros_like(y), zero, weight, zero + jnp.inf, *jnp.zeros((2, 3), y.dtype))
    first = Outcome(best, line, zero, jnp.array(False), jnp.int32(0))
    found = iterate(unfinished, lambda state: _advance(game, state), first, game)
    best = found.best._replace(policy=found.best.policy[..., :states], rewards=found.best.rewards[..., :states])
    return found._replace(best=best)
