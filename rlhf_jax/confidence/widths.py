"""Half-widths of a confidence region along the feature differences of all pairs of arms."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import (
    Matrix,
    Vector,
    add_diagonal,
    as_float,
    diagonal,
    epsilon,
    norm,
    safe_sqrt,
    sum_of_products,
)
from rlhf_jax.backend.algebra.subspace import inverse_root
from rlhf_jax.backend.loops import when
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.confidence.ellipsoid import Ellipsoid, null_space_tolerance
from rlhf_jax.confidence.likelihood_region import LikelihoodRegion
from rlhf_jax.confidence.region import Region, lower_bound
from rlhf_jax.data.offsets import center_host_array

Arms = Float[Array, "A d"]
PerPair = Float[Array, "A A"]

# The Cholesky factor is used if it proves that the equilibrated metric has no eigenvalue below epsilon to this power.
# That is well above the threshold of the rank test, which decides every other case.
_WELL_CONDITIONED_EXPONENT = 0.55
_DAMPING_ULPS = 4  # of each diagonal entry: the rounding error of the factorisation
_EMPTY_DIAGONAL_DAMPING = 1e-12  # for a zero diagonal entry, which has no scale of its own


class Whitening(NamedTuple):
    """A damped inverse square root of a metric, and the metric's null space."""

    root: Matrix  # root @ root.T is the inverse on the range, and large on the null space; NaN for an invalid metric
    null_basis: Matrix  # columns that are zero or null vectors, orthonormal in equilibrated coordinates
    null_scaling: Vector  # equilibrates the coordinates that the null space involves, and is zero for the others


def _add_null_space(root: Matrix, metric: Matrix) -> Whitening:
    """Apply the rank test. Its eigenvectors also replace a `root` whose factorisation failed from rounding."""
    axes = Ellipsoid(jnp.zeros_like(metric[0]), metric, 1.0).axes()
    null_basis = jnp.where(axes.unlimited, axes.basis, 0)
    spectral_root = axes.basis * jnp.where(axes.unlimited, (_DAMPING_ULPS * epsilon(metric)) ** -0.5, 1)
    root = jnp.where(jnp.isnan(axes.origin), jnp.nan, jnp.where(jnp.all(jnp.isfinite(root)), root, spectral_root))
    return Whitening(root, null_basis, jnp.where(jnp.any(null_basis != 0, axis=1), 1 / axes.scales, 0))


@one_kernel
def compute_whitening(metric: Matrix) -> Whitening:
    """By Cholesky factorisation, followed by the rank test of `lower_bound` unless the metric is well conditioned."""
    constant = lax.stop_gradient(metric)
    squared_scales = diagonal(constant)
    damping = jnp.where(squared_scales > 0, _DAMPING_ULPS * epsilon(metric) * squared_scales, _EMPTY_DIAGONAL_DAMPING)
    root = cholesky(add_diagonal(constant, damping)).whiten(jnp.eye(len(metric), dtype=metric.dtype)).T
    # The trace of the equilibrated inverse is an upper bound of its largest eigenvalue.
    inverse_trace = jnp.sum(squared_scales[:, None] * root**2)
    is_well_conditioned = jnp.all(squared_scales > 0) & (inverse_trace < epsilon(metric) ** -_WELL_CONDITIONED_EXPONENT)
    full_rank = Whitening(root, jnp.zeros_like(root), jnp.zeros_like(root[0]))
    whitening = when(~is_well_conditioned, _add_null_space, root, constant, full_rank)
    return whitening._replace(root=inverse_root(metric, whitening.root))


@one_kernel
def project_arms(basis: Matrix, arms: Arms) -> Float[Array, "d A"]:
    """The product of each column of `basis` with each arm's features relative to the first arm."""
    return sum_of_products(basis[:, :, None], (arms - arms[0]).T[:, None])


@one_kernel
def _compute_distances(columns: Float[Array, "d A"]) -> PerPair:
    differences = [row[:, None] - row for row in columns]
    return safe_sqrt(functools.reduce(jnp.add, [difference * difference for difference in differences]))


def _is_unbounded(null_norms: Float[Array, "..."], scaled_norms: Float[Array, "..."]) -> Bool[Array, "..."]:
    return null_norms > null_space_tolerance(null_norms) * scaled_norms


def project_on_null_space(whitening: Whitening, arms: Arms) -> Float[Array, "d A"]:
    """`project_arms` on the null basis, with exact zeros for arms whose difference from the first is bounded."""
    coordinates = project_arms(whitening.null_basis, arms)
    return jnp.where(
        _is_unbounded(norm(coordinates.T), norm((arms - arms[0]) * whitening.null_scaling)), coordinates, 0
    )


def _find_unbounded_pairs(arms: Arms, whitening: Whitening) -> Bool[Array, "A A"]:
    null_distances = _compute_distances(project_arms(whitening.null_basis, arms))
    return _is_unbounded(null_distances, _compute_distances(((arms - arms[0]) * whitening.null_scaling).T))


class DampedWidths(NamedTuple):
    half_widths: PerPair  # finite and positive for an unbounded pair, which serves only to order such pairs
    is_unbounded: Bool[Array, "A A"]
    has_null_space: Bool[Array, ""]  # if False, no pair is unbounded


def compute_damped_half_widths(region: Region, arms: Arms) -> DampedWidths:
    """Each pair's half-width, and whether the region is unbounded along it."""
    region = region.outer_ellipsoid() if isinstance(region, LikelihoodRegion) else region
    if not isinstance(region, Ellipsoid):
        minima = lower_bound(region, arms[:, None] - arms)
        half_widths = -(minima + minima.T) / 2
        is_unbounded = half_widths == jnp.inf
        return DampedWidths(jnp.where(is_unbounded, 1, half_widths), is_unbounded, jnp.any(is_unbounded))
    # An infinite radius is equivalent to a metric of zero, and a radius of zero leaves only the centre.
    is_infinite = region.radius == jnp.inf
    whitening = compute_whitening(jnp.where(is_infinite, 0, region.metric))
    radius = jnp.where(is_infinite, 1, jnp.where(region.radius < 0, jnp.nan, region.radius))
    half_widths = _compute_distances(radius * project_arms(whitening.root, arms))
    has_null_space = jnp.any(whitening.null_scaling != 0) & (region.radius > 0)
    no_pairs = jnp.zeros(half_widths.shape, bool)
    arms, whitening = lax.stop_gradient((arms, whitening))
    is_unbounded = when(has_null_space, _find_unbounded_pairs, arms, whitening, no_pairs)
    return DampedWidths(half_widths, is_unbounded, has_null_space)


def pair_half_widths(region: Region, candidates: Arms) -> PerPair:
    """Half the range, over a confidence region, of the reward difference between every two arms.

    An ellipsoid's ignores the ball and the plane, and `Anytime`'s is that of its outer ellipsoid.

    Args:
        region: the confidence region of theta.
        candidates: `[A, d]`, the arms' features.

    Returns:
        A symmetric matrix `[A, A]` with zeros on its diagonal, and `inf` where the region is unbounded.
    """
    half_widths, is_unbounded, _ = compute_damped_half_widths(region, as_float(center_host_array(candidates)))
    return jnp.where(is_unbounded, jnp.inf, half_widths)
