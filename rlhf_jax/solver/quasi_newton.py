"""A short cut for many features that are nearly uncorrelated: L-BFGS steps, and a proof from a sample of the rows.

On such data the steps need no Hessian. Only the verdict does, and a sample's is enough (`proof.py`). Whatever cannot be
proved in this way is left to Newton's method, which starts afresh.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, epsilon, inner, norm
from rlhf_jax.backend.loops import either, iterate
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.base.status import Status
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import Geometry
from rlhf_jax.solver.newton import Optimum
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.proof import SampleRows, is_optimal

_MEMORY = 5
_FREE_STEPS, _SLOWEST_RATE = 6, 0.7  # steps that then shrink more slowly would cost more than a Hessian
_LARGEST_TO_TYPICAL = 4  # among the changes that one step makes to reward differences


class Sampled(NamedTuple):
    """A convex loss, as far as a sample of its rows shows it."""

    rows: SampleRows
    scales: Vector  # the root mean square of each feature's differences
    curvature: Scalar  # of the whole loss at zero, with features of unit scale
    uncorrelated: Bool[Array, ""]
    whole: Callable[[], Objective]  # it copies the data, so it is called only if they are uncorrelated


class _State(NamedTuple):
    """In coordinates where the Hessian at zero is about the identity."""

    point: Vector
    gradient: Vector
    step: Vector  # the next one
    moves: Float[Array, "memory d"]  # the latest first
    changes: Float[Array, "memory d"]  # of the gradient
    length: Scalar  # of the step, or of a plain gradient step if that is longer
    allowed: Scalar
    steps: Int[Array, ""]


@one_kernel
def _next_step(state: _State, gradient: Vector) -> _State:
    """Nocedal's two loops. A pair without curvature, as all are at first, has no effect."""
    moves = jnp.vstack([state.step, state.moves[:-1]])
    changes = jnp.vstack([gradient - state.gradient, state.changes[:-1]])
    curvatures = inner(moves, changes)
    inverses = jnp.where(curvatures > 0, 1 / curvatures, 0)
    size = jnp.where(curvatures[0] > 0, curvatures[0] / inner(changes[0], changes[0]), 1)
    step, parts = -gradient, []
    for index in range(_MEMORY):
        parts.append(inverses[index] * inner(moves[index], step))
        step = step - parts[index] * changes[index]
    step = size * step
    for index in reversed(range(_MEMORY)):
        step = step + (parts[index] - inverses[index] * inner(changes[index], step)) * moves[index]
    length = jnp.maximum(norm(step), size * norm(gradient))
    allowed = jnp.where(state.steps == 0, length / _SLOWEST_RATE**_FREE_STEPS, state.allowed * _SLOWEST_RATE)
    return _State(state.point + state.step, gradient, step, moves, changes, length, allowed, state.steps + 1)


@one_kernel
def _descend(
    whole: Objective, ridge: Scalar, start: Vector, scales: Vector, curvature: Scalar, max_steps: int
) -> tuple[_State, Bool[Array, ""]]:
    """The last state, and whether its step is negligible."""
    enough = epsilon(start) ** (2 / 3) / _LARGEST_TO_TYPICAL

    def unfinished(state: _State) -> Bool[Array, ""]:
        return (state.length > enough) & (state.length <= state.allowed) & (state.steps < max_steps)

    def advance(state: _State) -> _State:
        theta = (state.point + state.step) / scales
        return _next_step(state, (whole.gradient(theta) + ridge * theta) / (curvature * scales))

    zeros, one = jnp.zeros((_MEMORY, len(start)), start.dtype), jnp.ones((), start.dtype)
    first = _State(start * scales, zeros[0], zeros[0], zeros, zeros, one, one, jnp.int32(0))
    last = iterate(unfinished, advance, first, (whole, ridge, curvature))
    return last, last.length <= enough


def minimise_by_short_cut(
    sampled: Sampled, domain: Domain, start: Vector | None, max_steps: int, by_newton: Callable[[], Optimum]
) -> Optimum:
    """The optimum on a domain without a plane. Call it in `one_kernel`, so that a batch takes only the paths needed."""
    ridge, no = domain.ridge, jnp.array(False)
    scales = jnp.sqrt(sampled.scales**2 + ridge / sampled.curvature)
    first = jnp.zeros_like(scales) if start is None else start

    def attempt() -> tuple[Vector, Array, Array]:
        last, settled = _descend(sampled.whole(), ridge, first, scales, sampled.curvature, max_steps)
        theta = (last.point + last.step) / scales
        inside = domain.bound is None or norm(theta) < domain.bound

        def prove() -> Bool[Array, ""]:
            at, gradient = last.point / scales, last.gradient * sampled.curvature * scales
            return is_optimal(sampled.rows, ridge, at, gradient, sampled.curvature * scales**2)

        return theta, last.steps, either(settled & inside, prove, lambda: no)

    theta, steps, proved = either(sampled.uncorrelated & (ridge >= 0), attempt, lambda: (first, jnp.int32(0), no))

    def as_proved() -> Optimum:
        return Optimum(theta, jnp.int32(Status.CONVERGED.value), no, steps, Geometry.from_full_rank(scales, domain))

    return either(proved, as_proved, by_newton)
