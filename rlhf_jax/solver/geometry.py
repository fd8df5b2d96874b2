"""The rank test, and the coordinates in which a fit's linear systems are nonsingular.

On a singular design the solver holds one coordinate fixed for each null vector. The loss can reach all of its values
without them, and the iterate then stands for its minimum-norm equivalent, `projector @ iterate`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from rlhf_jax.backend.algebra.factorisations import Factor, is_positive_definite
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, diagonal, epsilon, inner, matmul, norm
from rlhf_jax.backend.algebra.subspace import coordinate_scales, get_eigenvalue_tolerance, unit_normal
from rlhf_jax.backend.loops import when
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.null_space import find_null_space
from rlhf_jax.solver.objective import Objective

# The rounding error, in standard errors, that cancellation between the entries of a minimum-norm theta may cost.
_MAX_CANCELLATION_ERROR = 0.02
# Any positive penalty holds a dependent coordinate still. One this far above its curvature also decouples it.
_DEPENDENT_PENALTY = 2.0**12


class Geometry(NamedTuple):
    """What a fit knows about its design. `NullSpace` describes three of the fields."""

    scales: Vector  # the square roots of the information's diagonal
    normal: Vector | None  # of the plane, with unit length in scaled coordinates
    is_independent: Bool[Array, " d"]
    projector: Matrix
    min_eigenvalue: Scalar

    @classmethod
    def from_full_rank(cls, scales: Vector, domain: Domain) -> "Geometry":
        identity = jnp.eye(len(scales), dtype=scales.dtype)
        normal = None if domain.normal is None else unit_normal(domain.normal, scales) * scales
        min_eigenvalue = get_full_rank_threshold(scales)
        return cls(scales, normal, jnp.ones(len(scales), bool), identity, jnp.asarray(min_eigenvalue, scales.dtype))

    @property
    def is_singular(self) -> Bool[Array, ""]:
        return ~jnp.all(self.is_independent)

    @property
    def is_ill_conditioned(self) -> Bool[Array, ""]:
        return ~(self.min_eigenvalue > get_eigenvalue_tolerance(self.scales))

    def get_metric(self, domain: Domain) -> Matrix:
        """The matrix of an iterate's squared norm, for the ridge and the ball."""
        return domain.on_reward(self.projector)

    def add_penalties(self, hessian: Matrix) -> Matrix:
        """A nonsingular Hessian, with the same Newton step within the plane and the independent coordinates."""
        if self.normal is not None:
            # This penalty shrinks with the curvature, so that its rounding never outweighs it.
            weight = jnp.maximum(jnp.mean(diagonal(hessian) / self.scales**2), 0)
            hessian = hessian + weight * jnp.outer(self.normal, self.normal)
        return add_diagonal(hessian, jnp.where(self.is_independent, 0, _DEPENDENT_PENALTY * self.scales**2))

    def project(self, iterate: Vector) -> tuple[Vector, Bool[Array, ""]]:
        """The minimum-norm equivalent of `iterate`, and whether this precision can represent it."""
        theta = jnp.where(self.is_singular, matmul(self.projector, iterate), iterate)
        rounding_error = epsilon(theta) * norm((theta - iterate) * self.scales)
        return theta, ~self.is_singular | (rounding_error <= _MAX_CANCELLATION_ERROR)


def get_full_rank_threshold(like: Array) -> float:
    """An equilibrated matrix whose eigenvalues exceed this has full rank beyond any doubt from rounding."""
    return epsilon(like) ** 0.5


def has_full_rank(information: Matrix, squared_scales: Vector) -> Bool[Array, ""]:
    """The first part of the rank test, which most designs pass at the cost of one Cholesky factorisation."""
    return is_positive_definite(add_diagonal(information, -get_full_rank_threshold(information) * squared_scales))


def is_well_conditioned(curvature: Matrix, min_eigenvalue: ArrayLike, underflow: ArrayLike = 0.0) -> Bool[Array, ""]:
    """Whether the equilibrated `curvature` exceeds `min_eigenvalue`, beside the diagonal `underflow`."""
    return is_positive_definite(add_diagonal(curvature, -(min_eigenvalue * diagonal(curvature) + underflow)))


def find_geometry(objective: Objective, hessian: Matrix, domain: Domain, needed: Bool[Array, ""]) -> Geometry:
    """The rank test if `needed`, given the Hessian at zero. A large enough ridge makes any design full rank."""
    information = objective.information(hessian)
    geometry = Geometry.from_full_rank(coordinate_scales(information), domain)
    if geometry.normal is not None:
        information = information + jnp.outer(geometry.normal, geometry.normal)

    def is_rank_in_doubt(domain: Domain, information: Matrix) -> Bool[Array, ""]:
        is_full_rank = has_full_rank(information + domain.ridge * geometry.get_metric(domain), geometry.scales**2)
        return ~is_full_rank & jnp.isfinite(jnp.sum(diagonal(information)))

    def remove_null_space(objective: Objective, information: Matrix) -> Geometry:
        return geometry._replace(**find_null_space(objective, information, geometry.normal)._asdict())

    needs_pivoting = when(needed, is_rank_in_doubt, domain, information, jnp.array(False))
    return when(needs_pivoting, remove_null_space, objective.only_if(needs_pivoting), information, geometry)


def solver_on_plane(factor: Factor, normal: Vector | None) -> Callable[[Vector], Vector]:
    """The inverse of a factorised matrix, restricted to the plane."""
    if normal is None:
        return factor.solve
    along_normal = factor.solve(normal)
    along_normal = along_normal / inner(along_normal, normal)

    def solve(right: Vector) -> Vector:
        solution = factor.solve(right - normal * inner(along_normal, right))
        return solution - along_normal * inner(solution, normal)

    return solve
