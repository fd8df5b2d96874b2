"""The minimum of a linear function g . theta over {excess loss <= level} within a ball, with a certificate.

For a tilt u > 0, let theta(u) minimise loss + u g . theta on the ball. Its loss rises with u, and where that meets the
level, theta(u) is the minimiser. Each pass over the data takes a Newton step in theta, and once that has nearly
settled, one in log u. By convexity every theta and u give a true lower bound, so stopping early only loosens it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, diagonal, epsilon, inner, matmul, norm
from rlhf_jax.backend.algebra.subspace import on_plane
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.likelihoods.objectives.excess import ExcessLoss
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import solver_on_plane
from rlhf_jax.solver.step import model_step

_MAX_PASSES = 100
_LONGEST_STRIDE = 2.0  # in log(tilt)


class Sublevel(NamedTuple):
    """The set. Every point of it is center + basis @ y for some y in the unit ball."""

    excess: ExcessLoss
    level: Scalar
    bound: Scalar
    normal: Vector | None
    basis: Matrix

    def certificate(
        self, direction: Vector, offset: Vector, excess: Scalar, gradient: Vector, tilt: Scalar, multiplier: Scalar
    ) -> Scalar:
        """A lower bound of `direction @ (theta - center)` from the loss's tangent at any offset, for any tilt > 0.

        The ball's multiplier, which may be any that is not negative, takes the part of the tilted gradient that points
        inwards. What is left is zero at the optimum, and otherwise can gain only so much within `basis`.
        """
        theta = self.excess.center + offset
        left = gradient + tilt * direction + multiplier * theta
        outward = multiplier * norm(theta) * (self.bound - norm(theta))
        worst = excess - self.level - outward - inner(left, offset) - norm(matmul(left, self.basis))
        return inner(direction, offset) + worst / tilt


class CertifiedBound(NamedTuple):
    """A lower bound with its certificate.

    Attributes:
        value: no theta in the set gives less.
        gap: some theta in the set gives at most `value + gap`.
        point: `[d]`, the minimiser to that accuracy.
        multipliers: `[2]`, how fast the value falls as the level rises, and as half the bound's square does.
        passes: over the data.
    """

    value: Scalar
    gap: Scalar
    point: Vector
    multipliers: Vector
    passes: Int[Array, ""]


class _Line(NamedTuple):
    """The last accepted point, and the step from it towards theta(tilt)."""

    offset: Vector
    excess: Scalar
    step: Vector
    tilt: Scalar
    multiplier: Scalar
    stride: Scalar  # the last change in log(tilt), whose sign shows when the next one turns back
    longest: Scalar  # the most that it may be


class _Search(NamedTuple):
    line: _Line
    best: CertifiedBound  # relative to the centre, and without its gap
    upper: Scalar


def _upper(within: Sublevel, direction: Vector, offset: Vector, excess: Scalar) -> Scalar:
    """The value at a point in the set. By convexity the excess falls at least in proportion towards the centre."""
    return inner(direction, offset) * within.level / jnp.maximum(excess, within.level)


def _advance(within: Sublevel, direction: Vector, state: _Search) -> _Search:
    line, level, bound, center = state.line, within.level, within.bound, within.excess.center
    eps, domain = epsilon(center), Domain(jnp.zeros_like(bound), bound, within.normal)
    offset = line.offset + line.step
    theta = center + offset
    excess, gradient, hessian = within.excess.expand(offset)
    tilted = gradient + line.tilt * direction
    rise = excess - line.excess + line.tilt * inner(direction, line.step)
    descended = (inner(tilted, line.step) <= 0) | (rise <= eps**0.5 * level)

    # The ball limits steps along any direction that the data do not see, given a trace of curvature there.
    curvature = add_diagonal(
        hessian, eps**0.75 * (diagonal(hessian) + jnp.minimum(level, line.tilt * bound * norm(direction)) / bound**2)
    )
    if within.normal is not None:
        curvature += (
            jnp.max(diagonal(curvature) * within.normal**2) * jnp.outer(within.normal, within.normal) / len(theta)
        )
    step, multiplier = model_step(theta, tilted, curvature, domain, line.multiplier)
    value = within.certificate(direction, offset, excess, gradient, line.tilt, multiplier)
    found = CertifiedBound(value, state.best.gap, offset, jnp.stack([1, multiplier]) / line.tilt, state.best.passes)
    best = choose(value > state.best.value, found, state.best)._replace(passes=state.best.passes + 1)
    outside = norm(theta) > bound * (1 + 4 * eps)
    upper = jnp.fmin(state.upper, jnp.where(outside, jnp.inf, _upper(within, direction, offset, excess)))

    # Along theta(u), the excess rises by u g' A^-1 g per unit of u, with A the curvature along the sphere if it is met.
    solve = solver_on_plane(cholesky(add_diagonal(curvature, multiplier)), within.normal)
    response, radial = solve(direction), solve(theta + step)
    blocked = jnp.where(multiplier > 0, inner(theta + step, response) ** 2 / inner(theta + step, radial), 0)
    predicted = jnp.maximum(excess + inner(gradient + matmul(hessian, step) / 2, step), eps * level)
    slope = jnp.maximum(line.tilt**2 * (inner(direction, response) - blocked) / predicted, eps)
    # The certificate also shows how far the tilted loss can still fall. Where the loss is flat, a Newton step does not.
    settled = excess - level + line.tilt * (inner(direction, offset) - value) <= level
    wanted = jnp.where(settled, jnp.log(level / predicted) / slope, 0)
    # After a turn, the root lies within the last stride.
    longest = jnp.where(
        wanted * line.stride < 0, 0.7 * jnp.abs(line.stride), jnp.minimum(1.2 * line.longest, _LONGEST_STRIDE)
    )
    stride = jnp.clip(wanted, -longest, longest)
    tilt = line.tilt * jnp.exp(stride)
    step, multiplier = model_step(theta, gradient + tilt * direction, curvature, domain, multiplier)
    step = step - (theta + step) * jnp.maximum(1 - bound / norm(theta + step), 0)
    onward = _Line(offset, excess, step, tilt, multiplier, jnp.where(stride == 0, line.stride, stride), longest)
    return _Search(choose(descended, onward, line._replace(step=0.3 * line.step)), best, upper)


@one_kernel
def minimise_linear(within: Sublevel, direction: Vector) -> CertifiedBound:
    center, bound, eps = within.excess.center, within.bound, epsilon(direction)
    direction = on_plane(direction, within.normal)
    length = norm(direction)
    unit, zero = direction / jnp.where(length > 0, length, 1), jnp.zeros_like(length)
    # The ball's own minimiser is the answer if the set holds it.
    corner = -bound * unit - center
    upper = _upper(within, unit, corner, within.excess(corner))
    best = CertifiedBound(inner(unit, corner), zero, corner, jnp.stack([zero, 1 / bound]), jnp.int32(1))
    tilt = 2 * within.level / norm(matmul(unit, within.basis))
    first = _Search(_Line(0 * center, zero, 0 * center, tilt, zero, zero, zero + _LONGEST_STRIDE), best, upper)

    def unfinished(state: _Search) -> Array:
        wanted = eps**0.6 * jnp.abs(state.best.value) + 4 * eps * (norm(center) + norm(state.best.point))
        return (state.upper - state.best.value > wanted) & (state.best.passes < _MAX_PASSES) & (length > 0)

    _, best, upper = iterate(unfinished, lambda state: _advance(within, unit, state), first, (within, unit))
    value, gap = length * (inner(unit, center) + best.value), length * jnp.maximum(upper - best.value, 0)
    return CertifiedBound(value + 0 * within.level, gap, center + best.point, length * best.multipliers, best.passes)
