"""Cholesky factors and eigenvectors. Small ones are plain loops, which cost less than a call to LAPACK."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import SMALL, Matrix, Vector, diagonal, epsilon, matmul
from rlhf_jax.backend.loops import iterate
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.specialising import stored_on_gpu

_MAX_SWEEPS = 30
_ALWAYS_UNROLLED = 4  # up to this dimension, a loop is no less code than its iterations


class Factor(NamedTuple):
    """L, where L L' is the matrix. It is NaN unless that is positive definite."""

    pivots: Vector  # the squared diagonal of L
    triangle: Matrix  # L, or its inverse if it is small

    def whiten(self, right: Float[Array, "d ..."]) -> Float[Array, "d ..."]:
        """L^-1 right."""
        if len(self.triangle) <= SMALL:
            return matmul(self.triangle, right)
        return jax.scipy.linalg.solve_triangular(self.triangle, right, lower=True)

    def solve(self, right: Float[Array, "d ..."]) -> Float[Array, "d ..."]:
        """(L L')^-1 right."""
        if len(self.triangle) <= SMALL:
            return matmul(self.triangle.T, self.whiten(right))
        return jax.scipy.linalg.cho_solve((self.triangle, True), right)


def _eliminate(rows: Float[Array, "d columns"], unroll: bool) -> Float[Array, "d columns"]:
    """Gaussian elimination of the leading square, which is symmetric."""
    dim = len(rows)

    def eliminate_column(index: Array, rows: Float[Array, "d columns"]) -> Float[Array, "d columns"]:
        row = lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)
        share = row[:dim] / lax.dynamic_index_in_dim(row, index, allow_negative_indices=False)
        return stored_on_gpu(rows - jnp.where(jnp.arange(dim) > index, share, 0)[:, None] * row)

    return lax.fori_loop(0, dim - 1, eliminate_column, rows, unroll=unroll or dim <= _ALWAYS_UNROLLED)


@functools.partial(jax.jit, static_argnames="unroll")
def cholesky(matrix: Matrix, unroll: bool = True) -> Factor:
    """Outside inner loops, `unroll=False` compiles a small factorisation in a fraction of the time."""
    dim = len(matrix)
    if dim > SMALL:
        # LAPACK wants columns first, which for a symmetric matrix is the transpose at no cost.
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        return Factor(diagonal(lower) ** 2, lower)

    # The row operations that make the matrix triangular turn the identity beside it into the inverse factor.
    rows = _eliminate(jnp.hstack([matrix, jnp.eye(dim, dtype=matrix.dtype)]), unroll)
    pivots = diagonal(rows[:, :dim])
    pivots = jnp.where(jnp.all(pivots > 0), pivots, jnp.nan)
    return Factor(pivots, rows[:, dim:] / jnp.sqrt(pivots)[:, None])


def _rotation(matrix: Matrix, paired: Bool[Array, "d d"]) -> Matrix:
    """Jacobi's rotations that clear the entries of some disjoint pairs of coordinates."""
    upper = jnp.triu(jnp.where(paired, matrix, 0), 1)
    gap = (diagonal(matrix) - diagonal(matrix)[:, None]) / 2
    run = gap + jnp.where(gap < 0, -1, 1) * jnp.sqrt(gap**2 + upper**2)
    tangent = jnp.where(jnp.abs(run) > 0, upper / run, 0)
    skew = tangent - tangent.T
    return (jnp.eye(len(matrix), dtype=matrix.dtype) + skew) / jnp.sqrt(1 + jnp.sum(skew**2, axis=0))


@one_kernel
def eigenpairs(matrix: Matrix) -> tuple[Vector, Matrix]:
    """Of a symmetric matrix with entries of at most about one, in no particular order. The vectors are columns."""
    dim = len(matrix)
    if dim > SMALL:
        return jnp.linalg.eigh(matrix)
    index, rounds = jnp.arange(dim), max(2 ** (dim - 1).bit_length() - 1, 1)

    def unfinished(state: tuple[Matrix, Matrix, Array]) -> Bool[Array, ""]:
        coupling, size = jnp.sum(jnp.triu(state[0], 1) ** 2), jnp.sum(state[0] ** 2)
        return (coupling > epsilon(matrix) ** 2 / 16 * size) & (state[2] < _MAX_SWEEPS * rounds)

    def rotate(state: tuple[Matrix, Matrix, Array]) -> tuple[Matrix, Matrix, Array]:
        rotated, vectors, turn = state
        rotation = _rotation(rotated, (index ^ index[:, None]) == turn % rounds + 1)
        return matmul(rotation.T, matmul(rotated, rotation)), matmul(vectors, rotation), turn + 1

    first = (matrix + matrix.T) / 2, jnp.eye(dim, dtype=matrix.dtype), jnp.int32(0)
    rotated, vectors, _ = iterate(unfinished, rotate, first, ())
    # Rounding in each cosine has stretched the vectors a little.
    lengths = jnp.sum(vectors**2, axis=0) + 0 * jnp.sum(matrix)
    return diagonal(rotated) / lengths, vectors / jnp.sqrt(lengths)


@jax.jit
def is_positive_definite(matrix: Matrix) -> Bool[Array, ""]:
    """Whether every eigenvalue is positive, up to the rounding of a Cholesky factorisation.

    To test against a threshold, subtract it from the diagonal first. The pivots themselves cannot show it: without
    pivoting, all of them can exceed the smallest eigenvalue by any factor.
    """
    pivots = cholesky(matrix).pivots if len(matrix) > SMALL else diagonal(_eliminate(matrix, unroll=False))
    return jnp.all(pivots > 0)
