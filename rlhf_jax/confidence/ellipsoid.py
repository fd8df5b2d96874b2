"""The ellipsoidal confidence region, and exact minima of linear functions over it."""

from typing import Any, NamedTuple, cast

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, as_float, epsilon, inner, matmul, norm, seminorm
from rlhf_jax.confidence.quadrics import DiagonalEllipsoid, Pair, blended_support, exact_support, find_axes
from rlhf_jax.confidence.region import FIRST_ORDER_ONLY, Axes, Region, lower_bound
from rlhf_jax.solver.derivatives import never_differentiated


class Ellipsoid(Region):
    """The theta with |theta - center|_metric <= radius, |theta| <= bound and theta @ normal = 0.

    Attributes:
        center: `[d]`.
        metric: `[d, d]`, positive semidefinite. It may be singular.
        radius: a scalar. It may be infinite, and zero leaves the centre alone.
        bound: the radius of the ball; by default there is none.
        sum_zero: short for a normal of ones.
        normal: `[d]`; by default there is no plane.
    """

    metric: Matrix
    radius: Scalar
    sum_zero: bool = eqx.field(static=True)

    def __init__(
        self,
        center: ArrayLike,
        metric: ArrayLike,
        radius: ArrayLike,
        bound: ArrayLike | None = None,
        sum_zero: bool = False,
        normal: ArrayLike | None = None,
    ) -> None:
        self.center = as_float(center)
        self.metric = jnp.asarray(metric, self.center.dtype)
        self.radius = jnp.asarray(radius, self.center.dtype)
        self.bound = None if bound is None else jnp.asarray(bound, self.center.dtype)
        self.sum_zero = sum_zero
        normal = jnp.ones_like(self.center) if sum_zero else normal
        self.normal = None if normal is None else jnp.asarray(normal, self.center.dtype)

    def constraints(self, theta: Vector) -> Float[Array, " 1"]:
        return seminorm(theta - self.center, self.metric)[None] - self.radius

    def lower_bound(self, direction: Vector) -> Scalar:
        return lower_bound(self, direction)

    def relaxed(self) -> "Ellipsoid":
        return Ellipsoid(self.center, self.metric, self.radius)

    def axes(self) -> Axes:
        chex.assert_rank([self.center, self.radius], [1, 0])
        chex.assert_shape(self.metric, self.center.shape * 2)
        region = lax.stop_gradient(self)
        axes: Any = find_axes(region.center, region.metric, region.radius, region.bound, region.normal)
        valid = (self.radius >= 0) & jnp.all(jnp.isfinite(self.metric)) & (self.bound is None or self.bound > 0)
        if self.bound is not None or self.normal is not None:  # the centre may then lie outside
            deepest = exact_support(axes.constraints.quadrics, axes.interior).point
            axes = axes._replace(interior=jnp.where(jnp.any(axes.unlimited), 0, deepest))
        return axes._replace(origin=jnp.where(valid, axes.origin, jnp.nan))

    def minimum_on(self, axes: Axes, direction: Vector, magnitude: ArrayLike) -> Scalar:
        return _minimum_on_axes(self, axes, direction, magnitude)


def null_space_tolerance(like: Array) -> float:
    """The relative size below which a null-space component is rounding error in the computed null vectors."""
    return epsilon(like) ** 0.5


class Minimum(NamedTuple):
    value: Scalar
    point: Vector
    offset: Vector  # point - center, without the cancellation
    multipliers: Pair  # of (|theta - center|_metric / radius)^2 - 1 and of (|theta| / bound)^2 - 1


def minimum_at(region: Ellipsoid, axes: Axes, direction: Vector, magnitude: ArrayLike) -> Minimum:
    along, (quadrics, _, _, ball_size) = matmul(direction, axes.basis), cast(DiagonalEllipsoid, axes.constraints)
    limited = jnp.where(axes.unlimited, 0, along)
    if region.bound is None:
        support = blended_support(quadrics, limited, jnp.array([1, 0], along.dtype))
    else:
        support = exact_support(quadrics, limited)
    noise = null_space_tolerance(along)
    exposed = jnp.where(jnp.any(axes.unlimited & (axes.basis != 0), axis=1), direction / axes.scales, 0)
    escapes = norm(along - limited) > noise * jnp.maximum(norm(exposed), magnitude)
    extra = jnp.where((support.room < -noise) & ~axes.is_point, jnp.inf, jnp.where(escapes, -jnp.inf, support.value))
    move = matmul(axes.basis, support.point)
    value = inner(direction, axes.origin) + extra
    return Minimum(
        value, axes.origin + move, axes.origin - region.center + move, support.multipliers.at[1].divide(ball_size)
    )


def unit_offset(region: Ellipsoid, direction: Vector) -> Vector:
    """How the minimiser leaves the centre as the radius grows from zero."""
    unit = Ellipsoid(jnp.zeros_like(region.center), region.metric, 1.0, normal=region.normal)
    return minimum_at(unit, unit.axes(), direction, 0).offset


@jax.custom_jvp
def _minimum_on_axes(region: Ellipsoid, axes: Axes, direction: Vector, magnitude: ArrayLike) -> Scalar:
    return minimum_at(region, axes, direction, magnitude).value


@_minimum_on_axes.defjvp
def _minimum_jvp(primals: tuple[Ellipsoid, Axes, Vector, Scalar], tangents: Any) -> tuple[Scalar, Scalar]:
    # By the envelope theorem only the explicit dependence of the Lagrangian counts.
    region, axes, direction, magnitude = never_differentiated(FIRST_ORDER_ONLY, primals)
    region_dot, _, direction_dot, _ = tangents
    found = minimum_at(region, axes, direction, magnitude)
    widening = lax.cond(axes.is_point, unit_offset, lambda *_: 0 * direction, region, direction)
    radius = jnp.where(axes.is_point, 1, region.radius)
    offset = found.offset / radius
    pull = 2 * found.multipliers[0] / radius * matmul(region.metric, offset)
    value_dot = (
        inner(found.point, direction_dot)
        + inner(jnp.where(axes.is_point, direction, -pull), region_dot.center)
        + found.multipliers[0] * inner(offset, matmul(region_dot.metric, offset))
        + (inner(direction, widening) - 2 * found.multipliers[0] / radius) * region_dot.radius
    )
    if region.bound is not None:
        value_dot = value_dot - 2 * found.multipliers[1] / region.bound * region_dot.bound
    if region.normal is not None:
        # The plane's multiplier takes what the other two constraints leave of the direction.
        outward = 0 if region.bound is None else 2 * found.multipliers[1] / region.bound**2
        left = inner(direction + pull + outward * found.point, region.normal) / inner(region.normal, region.normal)
        value_dot = value_dot - left * inner(found.point, region_dot.normal)
    return found.value, value_dot
