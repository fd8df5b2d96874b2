"""The region of the theta whose Plackett-Luce loss is within a level of the best, and its outer ellipsoid."""

import dataclasses
import functools
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, inner, matmul, norm, safe_sqrt
from rlhf_jax.backend.algebra.subspace import generalised_inverse, on_plane, spectrum
from rlhf_jax.backend.loops import varying_with
from rlhf_jax.confidence.ellipsoid import Ellipsoid, null_space_tolerance
from rlhf_jax.confidence.likelihood_bound import CertifiedBound, Sublevel, minimise_linear
from rlhf_jax.confidence.region import (
    FIRST_ORDER_ONLY,
    Axes,
    Expansion,
    Region,
    is_infinite_bound,
    lower_bound,
    replace_infinite_bound,
)
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.likelihoods.objectives.excess import ExcessLoss
from rlhf_jax.likelihoods.query_summary import plackett_luce_on
from rlhf_jax.solver.derivatives import never_differentiated

_TIGHTENINGS = 5
_TIGHTENINGS_FOR_AXES = (
    2  # any ellipsoid that holds the set serves there, and the rest would take most of a bound's time
)


def _curvature_kept(reach: Float[Array, " n"]) -> Float[Array, " n"]:
    """2 (exp(-R) + R - 1) / R^2.

    A move that changes a row's reward differences by at most R raises its loss above the tangent by at least this share
    of what its Hessian predicts.
    """
    safe = jnp.maximum(reach, 0.02)
    return jnp.where(
        reach < 0.02, 1 - reach / 3 + reach**2 / 12 - reach**3 / 60, 2 * (jnp.expm1(-safe) + safe) / safe**2
    )


def _distances(table: RankingTable, matrix: Matrix) -> Float[Array, "K K n"]:
    """Between every two slots, in the norm of this matrix."""
    products = table.slot_products(matrix)
    own = jnp.diagonal(products).T
    return safe_sqrt(own + own[:, None] - 2 * products)


class LikelihoodRegion(Region):
    """`Anytime`'s set: the theta in the ball whose Plackett-Luce loss exceeds the centre's by at most a level.

    Attributes:
        table: the data, laid out for the kernels.
        level: the excess that is allowed.
        bound: the radius of the ball. If it is infinite, the region is the whole space or plane.
    """

    table: RankingTable
    level: Scalar
    bound: Scalar = eqx.field(kw_only=True)

    def constraints(self, theta: Vector) -> Float[Array, " 1"]:
        excess = ExcessLoss.around(self.table, self.center)(theta - self.center)[None]
        return jnp.where(is_infinite_bound(self.bound), 0, excess) - self.level

    def lower_bound(self, direction: Vector) -> Scalar:
        return lower_bound(self, direction)

    def certified_bound(self, direction: Vector) -> CertifiedBound:
        """`lower_bound` along one direction `[d]`, with how far it can be from the exact minimum."""
        return _certified_bound(self, jnp.asarray(direction, self.center.dtype))

    def outer_ellipsoid(self) -> Ellipsoid:
        """An ellipsoid around the same centre, cut by the same ball and plane, that holds the whole region."""
        return _outer_ellipsoid(self, _TIGHTENINGS)

    def relaxed(self) -> Ellipsoid:
        return self.outer_ellipsoid().relaxed()

    def axes(self) -> Axes:
        region = lax.stop_gradient(self)
        outer, center = _outer_ellipsoid(region, _TIGHTENINGS_FOR_AXES), region.center
        excess = ExcessLoss.around(region.table, center)
        # No two points of the ball are over 2 B apart. The mean of that constraint and the outer one is an ellipsoid.
        shape = add_diagonal(outer.metric / outer.radius**2, 0.25 / region.bound**2) / 2
        found = spectrum(shape, region.normal)
        basis = found.whitening + 2**1.5 * region.bound * _unit_columns(found.null_vectors / found.scales[:, None])
        # The centre can lie on the sphere. Towards zero, convexity says how far is safe, and often further is too.
        safe, bold = (
            region.level / jnp.maximum(2 * excess(-center), 2 * region.level),
            0.1 / jnp.maximum(safe_sqrt(inner(center, matmul(shape, center))), 0.2),
        )
        inwards = -center * jnp.where((bold > safe) & (excess(-bold * center) < region.level / 2), bold, safe)
        within, no = Sublevel(excess, region.level, region.bound, region.normal, basis), jnp.zeros(len(center), bool)
        interior = matmul(matmul(inwards, shape), found.whitening)
        return Axes(center + 0 * region.level, basis, _Constraints(within), interior, no, found.scales, no[0])

    def minimum_on(self, axes: Axes, direction: Vector, magnitude: ArrayLike) -> Scalar:
        minimum = _minimum(self, cast(_Constraints, axes.constraints).within, direction)
        return _replace_unbounded_minimum(self, direction, minimum)


def _replace_unbounded_minimum(region: LikelihoodRegion, direction: Vector, minimum: Scalar) -> Scalar:
    """`minimum`, or for an infinite `region.bound` zero along the plane's normal and -inf elsewhere."""
    is_normal = norm(on_plane(direction, region.normal)) <= null_space_tolerance(direction) * norm(direction)
    return jnp.where(is_infinite_bound(region.bound), jnp.where(is_normal, 0, -jnp.inf), minimum)


def _unit_columns(matrix: Matrix) -> Matrix:
    return matrix / jnp.where(norm(matrix.T) > 0, norm(matrix.T), 1)


@functools.partial(jax.jit, static_argnums=1)
def _outer_ellipsoid(region: LikelihoodRegion, tightenings: int) -> Ellipsoid:
    table, center = region.table, region.center
    bound, is_infinite = replace_infinite_bound(region.bound)
    # On the sphere the gradient points inwards, and the ball's own curvature then adds to the loss's. What rounding or
    # an unfinished fit leaves of that balance raises the level.
    gradient = on_plane(plackett_luce_on(table).gradient(center), region.normal)
    on_sphere = norm(center) > 0.999 * bound
    multiplier = jnp.where(on_sphere, jnp.maximum(-inner(gradient, center), 0) / bound**2, 0)
    unbalanced = multiplier * jnp.maximum(bound**2 - inner(center, center), 0) / 2 + 2 * bound * norm(
        gradient + multiplier * center
    )
    radius = jnp.sqrt(2 * (region.level + lax.stop_gradient(unbalanced)))

    def metric_at(reach: Float[Array, " n"]) -> Matrix:
        weighted = dataclasses.replace(table, weight=table.weighted(_curvature_kept(reach)))
        return add_diagonal(plackett_luce_on(weighted).derivatives(center)[1], multiplier)

    def tighten(_: Array, reach: Float[Array, " n"]) -> Float[Array, " n"]:
        metric = metric_at(reach)
        found = spectrum(metric, region.normal)
        # Along a direction that the metric does not see, only the ball limits a move.
        unseen = _unit_columns(found.null_vectors / found.scales[:, None])
        spread = radius * _distances(table, generalised_inverse(metric, found)) + 2 * bound * _distances(
            table, matmul(unseen, unseen.T)
        )
        return jnp.minimum(reach, jnp.max(spread, axis=(0, 1)))

    rewards, identity = table.rewards(center), jnp.eye(len(center), dtype=center.dtype)
    reach = jnp.max(bound * _distances(table, identity) + jnp.abs(rewards - rewards[:, None]), axis=(0, 1))
    reach = lax.fori_loop(1, tightenings, tighten, varying_with(reach, region))
    return Ellipsoid(
        center, metric_at(reach), jnp.where(is_infinite, jnp.inf, radius), region.bound, normal=region.normal
    )


class _Constraints(NamedTuple):
    """The level and the ball, each scaled to be -1 at its least."""

    within: Sublevel

    def expand(self, y: Vector) -> Expansion:
        excess, level, bound, _, basis = self.within
        offset = matmul(basis, y)
        (value, gradient, hessian), theta = excess.expand(offset), excess.center + offset
        # A basis vector is zero where the plane has taken a dimension. The Newton system needs some curvature there.
        ball = add_diagonal(matmul(basis.T, basis) * (2 / bound**2), jnp.all(basis == 0, axis=0))
        room = (bound - norm(excess.center)) * (bound + norm(excess.center)) - inner(theta + excess.center, offset)
        return Expansion(
            jnp.stack([value / level - 1, -room / bound**2]),
            matmul(jnp.stack([gradient / level, 2 * theta / bound**2]), basis),
            jnp.stack([matmul(basis.T, matmul(hessian, basis)) / level, ball]),
        )

    def least(self, direction: Vector, y: Vector, here: Expansion, weight: Scalar) -> Scalar:
        # The tangents of both constraints, weighted by the barrier's multipliers, and then the unit ball in y.
        multipliers = weight / -here.values
        left = matmul(direction, self.within.basis) + matmul(multipliers, here.gradients)
        return inner(multipliers, here.values - inner(here.gradients, y)) - norm(left)


@jax.jit
def _certified_bound(region: LikelihoodRegion, direction: Vector) -> CertifiedBound:
    region, direction = never_differentiated(
        "Differentiate `lower_bound`, and not its certificate.", (region, direction)
    )
    result = minimise_linear(cast(_Constraints, region.axes().constraints).within, direction)
    return result._replace(value=_replace_unbounded_minimum(region, direction, result.value))


@jax.custom_jvp
def _minimum(region: LikelihoodRegion, within: Sublevel, direction: Vector) -> Scalar:
    return minimise_linear(within, direction).value


@_minimum.defjvp
def _minimum_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    # By the envelope theorem only the explicit dependence of the Lagrangian counts.
    region, within, direction = never_differentiated(FIRST_ORDER_ONLY, primals)
    found = minimise_linear(within, direction)

    def lagrangian(region: LikelihoodRegion, direction: Vector) -> Scalar:
        constraints = jnp.append(region.constraints(found.point), -(region.bound**2) / 2)
        return inner(direction, found.point) + inner(found.multipliers, constraints)

    return found.value, jax.jvp(lagrangian, (region, direction), (tangents[0], tangents[2]))[1]
