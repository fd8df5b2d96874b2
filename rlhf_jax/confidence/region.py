"""What a confidence region is, and the two questions that are asked of one."""

import abc
import functools
from typing import Any, NamedTuple, Protocol

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from rlhf_jax.backend.algebra.linalg import (
    Matrix,
    Scalar,
    Vector,
    add_diagonal,
    as_float,
    einsum,
    epsilon,
    inner,
    matmul,
    norm,
)
from rlhf_jax.backend.algebra.subspace import on_plane, spectrum
from rlhf_jax.base.errors import InputError

PerConstraint = Float[Array, " m"]

FIRST_ORDER_ONLY = "A lower bound, and the value of a plan without beta, have first derivatives only."


def is_infinite_bound(bound: Any) -> Any:
    """Whether the square of a NumPy or JAX `bound` overflows, so that the norm constraint has no effect."""
    return bound > float(jnp.finfo(jnp.result_type(bound, 1.0)).max) ** 0.5


def replace_infinite_bound(bound: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
    """`bound` with 1 substituted if it is infinite, which keeps intermediate values finite, and whether it was."""
    is_infinite = is_infinite_bound(bound)
    return jnp.where(is_infinite, 1, bound), is_infinite


class Expansion(NamedTuple):
    """Constraints to second order at one point. Where every Hessian is diagonal, only the diagonals are given."""

    values: PerConstraint
    gradients: Float[Array, "m d"]
    hessians: Float[Array, "m d d"] | Float[Array, "m d"]

    def curvatures(self, direction: Vector) -> PerConstraint:
        return inner(
            self.hessians * direction if self.hessians.ndim == 2 else inner(self.hessians, direction), direction
        )

    def barrier_derivatives(self) -> tuple[Vector, Matrix]:
        """The gradient and the Hessian of -sum(log(-values))."""
        normals, own = self.gradients / -self.values[:, None], jnp.sum((self.hessians.T / -self.values).T, axis=0)
        outer = jnp.sum(normals[:, None] * normals[:, :, None], axis=0)
        return jnp.sum(normals, axis=0), add_diagonal(outer, own) if own.ndim == 1 else outer + own


class Constraints(Protocol):
    """A region in the coordinates of its `Axes`, as the planner's interior-point method sees it."""

    def expand(self, y: Vector) -> Expansion: ...

    def least(self, direction: Vector, y: Vector, here: Expansion, weight: Scalar) -> Scalar:
        """A lower bound of `direction @ (theta - origin)`, given a point near the minimiser at this barrier weight."""


class Axes(NamedTuple):
    """A region as theta = origin + basis @ y, in which y is of about unit size. The origin is NaN if it is invalid."""

    origin: Vector
    basis: Matrix
    constraints: Constraints
    interior: Vector  # a y that is strictly inside
    unlimited: Bool[Array, " d"]  # coordinates that nothing bounds
    scales: Vector  # of theta's entries
    is_point: Bool[Array, ""]


class Region(eqx.Module):
    """A convex set of reward parameters, cut by a ball and a plane.

    A subclass defines `constraints` and `lower_bound`, and then works in every policy, the certified planner included.
    Its fields must be arrays or numbers, or else static.

    Attributes:
        center: `[d]`, a point that is strictly inside the constraints, usually the estimate.
        bound: the radius of the ball, if there is one.
        normal: `[d]`, the vector that theta is orthogonal to, if there is a plane.
    """

    center: Vector
    bound: Scalar | None = eqx.field(default=None, kw_only=True)
    normal: Vector | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def constraints(self, theta: Vector) -> PerConstraint:
        """`[m]` smooth convex functions of theta `[d]` that are at most zero inside, without the ball and the plane."""

    @abc.abstractmethod
    def lower_bound(self, direction: Vector) -> Scalar:
        """The minimum of `theta @ direction` over the set, with its ball and plane, for one direction `[d]`."""

    def contains(self, theta: Vector) -> Bool[Array, ""]:
        """Whether theta `[d]` is in the set, allowing for rounding on the sphere and the plane."""
        inside = jnp.all(self.constraints(theta) <= 0)
        # A float32 vector on the sphere or the plane stays so when it is widened to float64.
        rounding = 16 * float(jnp.finfo(jnp.float32).eps)
        if self.bound is not None:
            inside &= norm(theta) <= self.bound * (1 + rounding)
        if self.normal is not None:
            inside &= jnp.abs(inner(theta, self.normal)) <= rounding * jnp.sum(jnp.abs(theta * self.normal))
        return inside

    def relaxed(self) -> "Region":
        """A larger region whose bounds have a closed form, which `exact=False` asks for."""
        raise InputError(f"{type(self).__name__} has no closed-form bound, so `exact` must stay true.")

    def expand(self, theta: Vector) -> Expansion:
        """The constraints to second order at theta `[d]`. Override it if autodiff is too slow."""
        return Expansion(
            self.constraints(theta), jax.jacfwd(self.constraints)(theta), jax.hessian(self.constraints)(theta)
        )

    def axes(self) -> Axes:
        """Coordinates that suit the planner: by default, those in which the barrier is round at an inner point."""
        region, identity = lax.stop_gradient(self), jnp.eye(len(self.center), dtype=self.center.dtype)
        # A fit can lie on the sphere, so the best of some shorter vectors is taken.
        points = on_plane(region.center, region.normal) * (1 - jnp.append(0.25 ** jnp.arange(1, 10), 0))[:, None]
        values = lax.map(lambda theta: _with_ball(region, theta).values, points.astype(identity.dtype))
        origin = points[jnp.argmax(jnp.sum(jnp.log(jnp.maximum(-values, 0)), axis=1))].astype(identity.dtype)
        found = spectrum(_with_ball(region, origin).barrier_derivatives()[1] / 2, region.normal)
        basis, no = found.whitening + found.null_vectors / found.scales[:, None], jnp.zeros(len(origin), bool)
        return Axes(origin, basis, _Smooth(region, origin, basis), jnp.zeros_like(origin), no, found.scales, no[0])

    def minimum_on(self, axes: Axes, direction: Vector, magnitude: ArrayLike) -> Scalar:
        """`lower_bound`, for a caller that has the axes. Beside `magnitude`, a tiny unlimited component is rounding."""
        return self.lower_bound(direction)


def _with_ball(region: Region, theta: Vector) -> Expansion:
    here = region.expand(theta)
    if region.bound is None:
        return here
    ball = inner(theta, theta) - region.bound**2, 2 * theta, 2 * jnp.eye(len(theta), dtype=theta.dtype)
    return Expansion(
        *(jnp.concatenate([own, one[None] / region.bound**2]) for own, one in zip(here, ball, strict=True))
    )


class _Smooth(NamedTuple):
    region: Region
    origin: Vector
    basis: Matrix

    def expand(self, y: Vector) -> Expansion:
        values, gradients, hessians = _with_ball(self.region, self.origin + matmul(self.basis, y))
        hessians = einsum("ai,mab,bj->mij", self.basis, hessians, self.basis)
        # The plane takes one coordinate out of use, and a little curvature keeps the Newton system invertible there.
        floor = epsilon(y) * jnp.abs(values)[:, None, None] * jnp.eye(len(y), dtype=y.dtype)
        return Expansion(values, matmul(gradients, self.basis), hessians + floor)

    def least(self, direction: Vector, y: Vector, here: Expansion, weight: Scalar) -> Scalar:
        return self.region.lower_bound(direction) - inner(direction, self.origin)


@functools.partial(jax.jit, static_argnames="exact")
def lower_bound(region: Region, direction: Float[Array, "*many d"], exact: bool = True) -> Float[Array, "*many"]:
    """The minimum of `theta @ direction` over a confidence region.

    Over an ellipsoid it is -inf along a direction that nothing limits, +inf on an empty set and NaN on an invalid one.
    First derivatives are exact, in the direction and in every field of the set. Second ones raise `InputError`.

    Args:
        region: an `Ellipsoid`, or any other `Region`.
        direction: `[..., d]`, one direction or an array of them.
        exact: if False, the paper's closed form on an ellipsoid that holds the region. It ignores the ball and the
            plane, and so may be lower.

    Returns:
        The bound along each direction, `[...]`.
    """
    region = region if exact else region.relaxed()
    direction = jnp.asarray(direction, region.center.dtype)
    chex.assert_shape(direction, (..., len(region.center)))
    return lower_bounds_on_axes(region, region.axes(), direction)


@jax.jit
def lower_bounds_on_axes(region: Region, axes: Axes, direction: Float[Array, "*many d"]) -> Float[Array, "*many"]:
    """`lower_bound`, for a caller that finds the axes once and asks many times."""
    zero = jnp.zeros((), direction.dtype)
    return jnp.vectorize(lambda one: region.minimum_on(axes, one, zero), signature="(d)->()")(direction)


@jax.jit
def contains(region: Region, theta: Vector) -> Bool[Array, ""]:
    """Whether a parameter is in a confidence region, allowing for rounding on the sphere and the plane.

    Args:
        region: an `Ellipsoid`, or any other `Region`.
        theta: `[d]`.

    Returns:
        A boolean scalar.
    """
    chex.assert_equal_shape([theta := as_float(theta), region.center])
    return region.contains(theta)
