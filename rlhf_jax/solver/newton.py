"""The solver: damped Newton steps on a convex loss plus a ridge, within a ball and a plane.

Each step takes the gradient and the Hessian at a trial point, minimises that quadratic model on the domain (`step.py`),
and makes the minimiser the next trial point. If the slope at a trial point shows that the loss did not fall, the step
is shortened instead. The loss itself is never compared, since in float32 its rounding hides small gains.

Steps are measured by their *margin*: the most that they change any reward difference in the data. It ignores the scale
of the features, and along a step the curvature of a choice model changes by at most exp(margin).

The verdicts:

- `CONVERGED`: the margin is so small that the error after the step, about its square, is rounding.
- `NO_FINITE_ESTIMATE`: steps stay long while the curvature along them sinks to rounding. The loss is then *flat*, as
  it is under separation. With a ridge or a ball an optimum exists, so there a flat loss counts as converged.
- `ILL_CONDITIONED`: the data do inform some direction, but rounding hides its curvature.
- `INVALID_INPUT`: the first derivatives are not finite.
- `NOT_CONVEX`: a loss that is not known to be convex gave no usable step, or never settled.
- `STEP_LIMIT`: none of these within the steps allowed.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from rlhf_jax.backend.algebra.linalg import (
    Matrix,
    Scalar,
    Vector,
    add_diagonal,
    diagonal,
    epsilon,
    inner,
    matmul,
    norm,
    safe_sqrt,
)
from rlhf_jax.backend.algebra.subspace import get_eigenvalue_tolerance, on_plane
from rlhf_jax.backend.loops import choose, iterate, when
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.base.status import RUNNING, Status, first_status
from rlhf_jax.solver.curvature import Memory, evaluate, first_memory, remember
from rlhf_jax.solver.domain import Domain, clip_to_ball
from rlhf_jax.solver.geometry import Geometry, find_geometry, get_full_rank_threshold, is_well_conditioned
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.step import Step, model_step

_MOST_SMOOTH_STEPS = 200
_LAST_STEP = 0.1  # standard errors
_NEGLIGIBLE_GAIN = 0.002  # in the loss, that of a twentieth of a standard error
# Curvature that was this many times above its rounding at zero, and is not at the end, has been lost to separation.
_MIN_CURVATURE_DECAY = 8
# A column that keeps this share of the curvature of its typical rows is not separated: that would leave about eps.
_MIN_RETAINED_CURVATURE = 1e-3


class Optimum(NamedTuple):
    theta: Vector
    status: Int[Array, ""]
    ball_active: Bool[Array, ""]
    steps: Int[Array, ""]
    geometry: Geometry


class _Line(NamedTuple):
    """The last accepted point, and how far along its Newton direction to look next."""

    theta: Vector
    direction: Vector
    multiplier: Scalar
    slope: Scalar
    margin: Scalar
    fraction: Scalar
    status: Int[Array, ""]


class _State(NamedTuple):
    line: _Line
    geometry: Geometry
    memory: Memory | None
    ahead: tuple[Vector, Matrix] | None  # the derivatives at the next point, if the last pass has found them
    curvatures: Vector  # the diagonal of the last exact Hessian
    hessian: Matrix  # the last one, with the geometry's penalties
    least_weight: Scalar
    steps: Int[Array, ""]


class _Stop(NamedTuple):
    """How an iteration ended."""

    line: _Line
    geometry: Geometry
    curvatures: Vector
    is_well_conditioned: Bool[Array, ""]  # whether the last curvature exceeded rounding; if not, no step is a proof
    could_still_gain: Bool[Array, ""]  # from the gradient that rounding in the curvature has left
    steps: Int[Array, ""]


def _is_descent(line: _Line, slope: Scalar) -> Bool[Array, ""]:
    """Whether the loss fell, judged without the loss, whose rounding hides small gains.

    A step of small margin always descends, and a longer one does if the slope at its end has not turned up by much.
    """
    travelled = line.fraction * line.margin
    return (travelled <= 0.5) | (slope <= -line.slope / (2 + travelled))


def _judge(
    state: _State,
    domain: Domain,
    theta: Vector,
    step: Step,
    hessian: Matrix,
    noise: Vector,
    geometry: Geometry,
    margin: Scalar,
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Whether the step is as small as it will get, and whether the loss is flat to rounding along it."""
    eps, direction, weight = epsilon(theta), step.direction, state.least_weight
    curvature = hessian + (domain.ridge + step.multiplier) * geometry.get_metric(domain)
    decrement = inner(direction, inner(curvature, direction))
    relative = inner(direction**2, geometry.scales**2) / inner(theta**2, geometry.scales**2)
    # While one outlying row still dominates the Hessian, it keeps steps short however far the optimum is.
    steady = jnp.all(jnp.abs(diagonal(hessian) - state.curvatures) <= 0.05 * state.curvatures)
    # The error left after a full step is about its margin squared. With one huge feature the margin stays large
    # after theta has stopped moving, so the relative step counts too.
    short = (margin <= eps ** (1 / 3)) | steady & (relative <= (32 * eps) ** 2)
    # Among millions of rows that error can be many standard errors, and Newton's decrement is the step's squared
    # length in those.
    exact = short & (decrement <= _LAST_STEP**2) | (margin <= eps ** (2 / 3))
    # Rounding in a long sum can stop progress earlier. Under separation the gain would still be falling.
    stalled = (decrement >= -state.line.slope) & (decrement <= eps ** (1 / 3) * weight) & (relative <= eps**0.75)
    # Below `floor` the gradient's rounding could pass for an optimum. A ball or a ridge is worth following further.
    floor = weight * jnp.where(domain.is_limited, eps**1.5, 4 * eps)
    negligible = (decrement <= floor * jnp.minimum(margin, 1) ** 2) & (relative > eps**1.2)
    flat = ~exact & (negligible | (decrement <= inner(direction**2, noise)))
    return exact | (stalled & steady & (state.steps > 0)), flat


def _get_underflow_threshold(geometry: Geometry) -> Vector:
    """Curvature below this diagonal has decayed so far that its square is about to underflow."""
    return epsilon(geometry.scales) ** 2.5 * geometry.scales**2


def _estimate_noise(hessian: Matrix, geometry: Geometry) -> Vector:
    """The diagonal below which curvature is rounding noise: about ten machine epsilons of each entry in float32."""
    return epsilon(hessian) ** 0.85 * diagonal(hessian) + _get_underflow_threshold(geometry)


def _could_still_gain(domain: Domain, gradient: Vector, weight: Scalar) -> Bool[Array, ""]:
    """Whether a loss with this gradient and no curvature could fall noticeably before a ridge or ball stops it."""
    slope = norm(gradient)
    reach = jnp.fmin(slope / domain.ridge, jnp.inf if domain.bound is None else domain.bound)
    return slope * reach > _NEGLIGIBLE_GAIN * weight


def _step_back(line: _Line, slope: Scalar) -> _Line:
    """Where to look after a point at which the loss did not fall, and the slope along the line was this."""
    # A logistic slope levels off, so the secant's root lies too far out: hence its square. The lower limit keeps a
    # sudden rise in the slope from making the next step needlessly short.
    secant = jnp.where(slope > 0, jnp.clip((line.slope / (line.slope - slope)) ** 2, 0.4, 0.9), 0.1)
    return line._replace(fraction=line.fraction * secant)


def _advance(
    objective: Objective, domain: Domain, state: _State, running: Bool[Array, ""], tests_rank: ArrayLike
) -> _State:
    """One step. Under `vmap`, fits that have already ended take it too, and their result is discarded."""
    objective = objective.only_if(running)
    line, first = state.line, running & (state.steps == 0)
    move = line.fraction * line.direction
    theta = line.theta + move
    loss_gradient, hessian = state.ahead or evaluate(objective, theta, move, state.memory)
    find = functools.partial(find_geometry, domain=domain, needed=first & tests_rank)
    geometry = when(first, find, objective, hessian, state.geometry)
    metric = geometry.get_metric(domain)
    gradient = loss_gradient + domain.ridge * matmul(theta, metric)
    penalised_hessian = geometry.add_penalties(hessian)
    noise = _estimate_noise(penalised_hessian, geometry)
    curvature = add_diagonal(penalised_hessian + domain.ridge * metric, noise)
    step = model_step(theta, gradient, curvature, domain, line.multiplier, metric)
    direction, slope = step.direction, inner(gradient, line.direction)
    descended, back = _is_descent(line, slope) & (state.steps >= 0), _step_back(line, slope)
    if objective.looks_ahead:
        following = jnp.where(descended, theta + direction, back.theta + back.fraction * back.direction)
        margin, ahead = objective.look_ahead(following, direction)
    else:
        margin, ahead = objective.margin(direction), None
    # An objective's maximum may drop a NaN, or never read the entry that holds it.
    margin = margin + 0 * jnp.sum(direction)

    small, flat = _judge(state, domain, theta, step, hessian, noise, geometry, margin)
    status = first_status(
        (first & ~jnp.isfinite(jnp.sum(hessian + gradient)), Status.INVALID_INPUT),
        (~jnp.isfinite(margin), Status.NO_FINITE_ESTIMATE if objective.convex else Status.NOT_CONVEX),
        (not objective.convex and flat & jnp.all(hessian == 0) & jnp.any(gradient != 0), Status.NOT_CONVEX),
        (flat, Status.NO_FINITE_ESTIMATE),
        (small, Status.CONVERGED),
        otherwise=RUNNING,
    )
    memory, curvatures = state.memory, diagonal(hessian)
    if memory is not None:
        # Only an exact Hessian may give any other verdict.
        exact, (memory, settled) = (
            memory.refresh,
            remember(memory, loss_gradient, hessian, line.fraction * line.margin, margin),
        )
        curvatures = jnp.where(exact, curvatures, state.curvatures)
        status = jnp.where(exact | (settled & (status == Status.CONVERGED.value)), status, RUNNING)
        direction, margin = choose(exact | jnp.isfinite(margin), (direction, margin), (0 * theta, 0 * line.margin))
    onward = _Line(theta, direction, step.multiplier, inner(gradient, direction), margin, jnp.ones_like(margin), status)
    line, memory = choose(descended, (onward, memory), (back, state.memory))
    return _State(line, geometry, memory, ahead, curvatures, penalised_hessian, state.least_weight, state.steps + 1)


def _first_line(start: Vector) -> _Line:
    zero = jnp.zeros((), start.dtype)
    return _Line(start, jnp.zeros_like(start), zero, zero, zero, zero, jnp.int32(RUNNING))


def _first_state(objective: Objective, domain: Domain, start: Vector) -> _State:
    line, blank = _first_line(start), jnp.zeros((len(start),) * 2, start.dtype)
    geometry = Geometry.from_full_rank(jnp.ones_like(start), domain)
    # Step -1 only looks ahead to the start. A pass of its own before the loop would be compiled a second time.
    ahead, steps = ((start * jnp.nan, blank * jnp.nan), -1) if objective.looks_ahead else (None, 0)
    return _State(
        line,
        geometry,
        first_memory(objective),
        ahead,
        line.direction,
        blank,
        objective.least_weight(),
        jnp.int32(steps),
    )


def _descend(
    objective: Objective,
    domain: Domain,
    start: Vector,
    max_steps: ArrayLike,
    wanted: ArrayLike = True,
    tests_rank: ArrayLike = True,
) -> _Stop:
    """Without `tests_rank` the design is taken to have full rank, and the last curvature must prove that instead."""

    def running(state: _State) -> Bool[Array, ""]:
        return (state.line.status == RUNNING) & (state.steps < max_steps) & wanted

    def advance(state: _State) -> _State:
        return _advance(objective, domain, state, running(state), tests_rank)

    last = iterate(running, advance, _first_state(objective, domain, start), (objective, domain))
    line, geometry = last.line, last.geometry
    curvature = last.hessian + (domain.ridge + line.multiplier) * geometry.get_metric(domain)
    # Large features can hide a direction's curvature in their rounding. The step then leaves a gradient behind.
    residual_gradient = _estimate_noise(last.hessian, geometry) * line.direction
    min_eigenvalue = jnp.where(tests_rank, get_eigenvalue_tolerance(start), get_full_rank_threshold(start))
    return _Stop(
        line,
        geometry,
        last.curvatures,
        is_well_conditioned(curvature, min_eigenvalue, 4 * _get_underflow_threshold(geometry)),
        _could_still_gain(domain, residual_gradient, last.least_weight),
        last.steps,
    )


def _descend_from_guess(objective: Objective, domain: Domain, guess: Vector, max_steps: int) -> _Stop:
    """Try the guess, and start again from zero unless all went well: a guess must not change the answer."""
    guess = clip_to_ball(on_plane(guess, domain.normal), domain)

    def attempt(carry: tuple[Vector, Array, _Stop]) -> tuple[Vector, Array, _Stop]:
        start, wanted, _ = carry
        # The Hessian at a guess may have lost curvature that the one at zero has, so it cannot show a null space.
        is_guess = jnp.any(start != 0)
        stop = _descend(objective, domain, start, max_steps, wanted, tests_rank=~is_guess)
        clean = (stop.line.status == Status.CONVERGED.value) & stop.is_well_conditioned
        return jnp.zeros_like(start), ~clean & is_guess, stop

    no, geometry = jnp.array(False), Geometry.from_full_rank(jnp.ones_like(guess), domain)
    first = guess, jnp.array(True), _Stop(_first_line(guess), geometry, guess, no, no, jnp.int32(0))
    return iterate(lambda carry: carry[1], attempt, first, (objective, domain))[2]


def _run_to_sphere(objective: Objective, ray: tuple[Vector, Vector, Scalar]) -> Vector:
    """Go out along theta, or along the last step, whichever keeps the loss down; or stay, if neither does."""
    theta, direction, bound = ray
    unit = direction / norm(direction)
    along = inner(theta, unit)
    onward = theta + (safe_sqrt(along**2 + bound**2 - inner(theta, theta)) - along) * unit
    points = jnp.stack([theta * (bound / norm(theta)), onward, theta])
    losses, eps = lax.map(objective.loss, points), epsilon(theta)
    return points[jnp.argmax(losses <= losses[2] + 32 * eps * jnp.abs(losses[2]))]


def _classify_stop(objective: Objective, stop: _Stop, domain: Domain) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Whether the iteration ended on a flat loss, and whether rounding may have hidden progress from it."""
    line, geometry = stop.line, stop.geometry
    is_short = line.status == Status.CONVERGED.value
    is_long = (line.status == Status.NO_FINITE_ESTIMATE.value) & jnp.isfinite(line.margin)
    is_flat = is_long | is_short & ~stop.is_well_conditioned

    def retains_curvature(objective: Objective, curvatures: Vector) -> Bool[Array, ""]:
        typical = jnp.minimum(objective.compute_typical_curvatures(), geometry.scales**2)
        return jnp.all((curvatures >= _MIN_RETAINED_CURVATURE * typical) | ~geometry.is_independent)

    # Separation shows as curvature that has decayed, along a column or a combination of columns. Steps can also stay
    # long because they move an outlier whose curvature has vanished, while all other rows keep theirs.
    may_have_outlier = is_flat & stop.is_well_conditioned & ~domain.is_limited
    has_outlier = when(may_have_outlier, retains_curvature, objective, stop.curvatures, jnp.array(False))
    was_well_conditioned = geometry.min_eigenvalue > _MIN_CURVATURE_DECAY * get_eigenvalue_tolerance(line.theta)
    is_unexplained = has_outlier | is_flat & ~stop.is_well_conditioned & ~was_well_conditioned
    is_hidden = geometry.is_ill_conditioned & ~stop.is_well_conditioned
    return is_flat, is_hidden | jnp.where(domain.is_limited, is_flat & stop.could_still_gain, is_unexplained)


def _build_optimum(objective: Objective, domain: Domain, stop: _Stop) -> Optimum:
    line, bound, geometry = stop.line, domain.bound, stop.geometry
    # With a ridge or a ball an optimum exists, and a flat loss means that it is reached to rounding.
    flat, is_ill_conditioned = _classify_stop(objective, stop, domain)
    converged = (line.status == Status.CONVERGED.value) & ~flat
    theta, is_representable = geometry.project(jnp.where(converged, line.theta + line.direction, line.theta))
    is_valid = (domain.ridge >= 0) & (line.status != Status.INVALID_INPUT.value)
    limited, active = domain.is_limited, line.multiplier > 0
    if domain.reward_mask is not None:  # nothing limits a last step that is mostly in the other parameters
        last_step = line.direction * geometry.scales
        limited = limited & (norm(domain.on_reward(last_step)) >= norm(last_step) / 2)
    if bound is not None:
        runs_out = flat & limited & (domain.ridge == 0) & (line.margin > 0) & (domain.reward_mask is None)
        ray = theta, matmul(geometry.projector, line.direction), bound
        theta = clip_to_ball(when(runs_out, _run_to_sphere, objective.only_if(runs_out), ray, theta), domain)
        active = jnp.where(flat, norm(domain.on_reward(theta)) > 0.999 * bound, active)
        is_valid = is_valid & (bound > 0)
    status = first_status(
        (~is_valid, Status.INVALID_INPUT),
        (is_ill_conditioned | ~is_representable & (converged | flat & limited), Status.ILL_CONDITIONED),
        (flat & limited, Status.CONVERGED),
        (flat, Status.NO_FINITE_ESTIMATE),
        # Steps that go on for so long are crossing a kink back and forth.
        (not objective.convex and (line.status == RUNNING) & (stop.steps >= _MOST_SMOOTH_STEPS), Status.NOT_CONVEX),
        ((line.status == RUNNING) | (line.status == Status.NO_FINITE_ESTIMATE.value) & limited, Status.STEP_LIMIT),
        otherwise=line.status,
    )
    return Optimum(jnp.where(is_valid, theta, jnp.nan), status, active, stop.steps, geometry)


@one_kernel
def minimise(objective: Objective, domain: Domain, start: Vector | None, max_steps: int) -> Optimum:
    """Minimise a convex objective plus ridge/2 |theta|^2 on the domain; of many optima, take the shortest."""
    if start is None:
        stop = _descend(objective, domain, objective.origin(), max_steps)
    else:
        stop = _descend_from_guess(objective, domain, start, max_steps)
    return _build_optimum(objective, domain, stop)


@one_kernel
def minimise_locally(objective: Objective, domain: Domain, start: Vector, max_steps: ArrayLike) -> Optimum:
    """The local minimum that Newton's method reaches from `start`, which lies in the domain."""
    return _build_optimum(objective, domain, _descend(objective, domain, start, max_steps))
