"""The null space of a design: the directions of theta along which the loss is constant.

Rounding in the information matrix hides a direction that only a few rows inform, such as one separating row among
millions. So its pivoted factorisation only proposes null vectors. Each is refined against the data, and is accepted
only if no row changes along it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, diagonal, epsilon, inner, matmul, norm
from rlhf_jax.backend.algebra.pivoting import select_pivot_columns
from rlhf_jax.backend.algebra.subspace import coordinate_scales, get_eigenvalue_tolerance
from rlhf_jax.backend.loops import iterate, varying_with
from rlhf_jax.solver.objective import Objective

# Eliminating a column rounds each later residual by a few machine epsilons.
_EPSILONS_PER_ELIMINATION = 4
# Each refinement multiplies a null vector's error by about eps times the condition number of the pivot columns.
_REFINEMENT_COUNT = 2
# A refined entry within this many of its rounding errors is zero. Left in, it would couple columns of unrelated scales.
_ENTRY_ROUNDING_ERRORS = 4
# Wide designs refine several null vectors per pass over the data, so that the passes are matrix products.
_COLUMNS_PER_GROUP_MEMBER = 64
# CholeskyQR2: the second pass removes the loss of orthogonality that the first leaves.
_ORTHONORMALISATION_COUNT = 2


class NullSpace(NamedTuple):
    is_independent: Bool[Array, " d"]  # the coordinates that remain when one is removed for each null vector
    projector: Matrix  # orthogonal; it removes the null space from theta
    min_eigenvalue: Scalar  # a lower bound, for the equilibrated information of the independent coordinates


def restrict_matrix(matrix: Matrix, mask: Bool[Array, " d"]) -> Matrix:
    """`matrix`, with the identity in the rows and columns outside `mask`."""
    return jnp.where(mask & mask[:, None], matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


@jax.jit
def _build_projector(null_vectors: Matrix, is_null: Bool[Array, " d"]) -> Matrix:
    """I less the projector on the rows of `null_vectors` in `is_null`. Columns of zeros stay exactly zero."""

    def orthonormalise(_: Array, rows: Matrix) -> Matrix:
        return cholesky(restrict_matrix(matmul(rows, rows.T), is_null), unroll=False).whiten(rows)

    basis = lax.fori_loop(0, _ORTHONORMALISATION_COUNT, orthonormalise, jnp.where(is_null[:, None], null_vectors, 0))
    projector = add_diagonal(-matmul(basis.T, basis), 1)
    # Its square is the same matrix, with the diagonal entries that the subtraction has rounded away restored.
    return matmul(projector.T, projector)


def find_null_space(objective: Objective, information: Matrix, normal: Vector | None) -> NullSpace:
    """The null space of the objective, within the plane orthogonal to `normal`.

    Args:
        objective: the loss.
        information: `objective.information` at zero, plus the outer product of `normal`.
        normal: None if there is no plane.
    """
    dim, eps = len(information), epsilon(information)
    scales = coordinate_scales(information)
    equilibrated, identity = information / scales / scales[:, None], jnp.eye(dim, dtype=scales.dtype)
    tolerance = get_eigenvalue_tolerance(information) + _EPSILONS_PER_ELIMINATION * dim * eps
    is_pivot = select_pivot_columns(equilibrated, scales, tolerance)
    inverse = cholesky(restrict_matrix(equilibrated, is_pivot), unroll=False).solve(jnp.where(is_pivot, identity, 0))

    # Row j expresses column j by the pivot columns. Its own entry is one, so an integer dependency can become exact.
    coefficients = matmul(equilibrated, inverse) * scales[:, None] / scales
    candidates = jnp.where(is_pivot[:, None], 0, identity - coefficients)
    entry_errors = _ENTRY_ROUNDING_ERRORS * eps * jnp.sqrt(diagonal(inverse)) / scales

    def refine(_: Array, vector: Vector) -> Vector:
        residual = objective.multiply_information(vector)
        residual = residual if normal is None else residual + normal * inner(normal, vector)
        return vector - matmul(residual / scales, inverse) / scales

    def verify(vector: Vector) -> tuple[Vector, Bool[Array, ""]]:
        vector = lax.fori_loop(0, _REFINEMENT_COUNT, refine, varying_with(vector, objective))
        vector = jnp.where(jnp.abs(vector) <= entry_errors * norm(vector * scales), 0, vector)
        is_in_plane = normal is None or jnp.abs(inner(normal, vector)) <= tolerance * norm(normal * vector)
        return vector, is_in_plane & objective.is_invariant(vector)

    group_size = max(dim // _COLUMNS_PER_GROUP_MEMBER, 1)

    def verify_group(vectors: Float[Array, "group d"]) -> tuple[Array, Array]:
        if group_size > 1:
            return jax.vmap(verify)(vectors)
        vector, is_null = verify(vectors[0])
        return vector[None], is_null[None]

    def verify_next_group(state: tuple[Matrix, Array, Array]) -> tuple[Matrix, Array, Array]:
        start = jnp.argmax(state[2])
        vectors, is_null = verify_group(lax.dynamic_slice_in_dim(state[0], start, group_size))
        updates = vectors, is_null, jnp.zeros_like(is_null)
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), state, updates)

    # The state is the vectors, which of them are null, and which are still to be verified.
    first = candidates, jnp.zeros(dim, bool), ~is_pivot
    null_vectors, is_null, _ = iterate(lambda state: jnp.any(state[2]), verify_next_group, first, objective)
    is_null = is_null & ~is_pivot
    # A rejected candidate is a direction that the data inform by less than the matrix can show.
    min_eigenvalue = jnp.where(jnp.all(is_pivot | is_null), jnp.fmin(1 / norm(norm(inverse)), 1), 0)
    return NullSpace(~is_null, _build_projector(null_vectors, is_null), min_eigenvalue)
