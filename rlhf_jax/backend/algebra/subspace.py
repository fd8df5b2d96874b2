"""Which directions a positive semidefinite matrix sees, whatever the scale of each coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from rlhf_jax.backend.algebra.factorisations import eigenpairs
from rlhf_jax.backend.algebra.linalg import Matrix, Vector, diagonal, epsilon, inner, matmul, norm


def get_eigenvalue_tolerance(like: Array) -> float:
    """The rounding error of an equilibrated sum of outer products, below which an eigenvalue may be zero."""
    return epsilon(like) ** 0.75


def coordinate_scales(matrix: Matrix) -> Vector:
    """Square roots of the diagonal. An empty column takes the smallest, so that a plane can still pin it."""
    squares = diagonal(matrix)
    smallest = jnp.min(jnp.where(squares > 0, squares, jnp.inf))
    return jnp.sqrt(jnp.where(squares > 0, squares, jnp.where(jnp.isinf(smallest), 1, smallest)))


def on_plane(vector: Vector, normal: Vector | None) -> Vector:
    """The nearest vector that is orthogonal to `normal`."""
    return vector if normal is None else vector - normal * (inner(vector, normal) / inner(normal, normal))


def unit_normal(normal: Vector | None, scales: Vector) -> Vector:
    """A plane's normal once coordinates are scaled; zero without a plane."""
    return jnp.zeros_like(scales) if normal is None else (normal / scales) / norm(normal / scales)


class Spectrum(NamedTuple):
    """The eigenpairs of an equilibrated matrix, restricted to a plane."""

    scales: Vector
    values: Vector
    vectors: Matrix  # columns, in scaled coordinates
    seen: Bool[Array, " d"]
    unseen: Bool[Array, " d"]  # the plane's normal is neither seen nor unseen

    @property
    def rank(self) -> Int[Array, ""]:
        return jnp.sum(self.seen)

    @property
    def whitening(self) -> Matrix:
        """Columns of unit length in the matrix where it sees them, and zero elsewhere."""
        lengths = jnp.sqrt(jnp.where(self.seen, self.values, 1))
        return jnp.where(self.seen, self.vectors / lengths, 0) / self.scales[:, None]

    @property
    def null_vectors(self) -> Matrix:
        """Orthonormal in scaled coordinates, with exact zeros for coordinates that take no part."""
        vectors = jnp.where(self.unseen, self.vectors, 0)
        # To first order, an error in the matrix turns a null vector by the pseudo-inverse times that error.
        amplification = norm(jnp.where(self.seen, self.vectors / self.values, 0))
        rounding = jnp.minimum(get_eigenvalue_tolerance(vectors) * amplification, epsilon(vectors) ** 0.5)
        return jnp.where((norm(vectors) > rounding)[:, None], vectors, 0)


@jax.jit
def spectrum(matrix: Matrix, normal: Vector | None = None) -> Spectrum:
    """Diagonalise `matrix` on the plane orthogonal to `normal`, or on the whole space."""
    matrix = lax.stop_gradient(matrix)
    scales = coordinate_scales(matrix)
    scaled = matrix / scales / scales[:, None]
    if normal is not None:
        unit = unit_normal(normal, scales)
        image = matmul(scaled, unit)
        # Project on the plane, and give the normal the eigenvalue -1 to tell it from a null direction.
        half = jnp.outer(image - (inner(image, unit) - 1) / 2 * unit, unit)
        scaled = scaled - half - half.T
    values, vectors = eigenpairs(scaled)
    noise = get_eigenvalue_tolerance(matrix) + 4 * epsilon(matrix) * jnp.max(values)
    return Spectrum(scales, values, vectors, values > noise, (values <= noise) & (values > -0.5))


@jax.custom_jvp
def inverse_root(matrix: Matrix, whitening: Matrix) -> Matrix:
    """`whitening`, such that W W' has the derivative of the inverse of `matrix`.

    Derivatives through an eigendecomposition are NaN at repeated eigenvalues.
    """
    return whitening


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Matrix, Matrix], tangents: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
    root = inverse_root(*primals)  # so that higher derivatives are right too
    return root, -matmul(root, matmul(root.T, matmul(tangents[0], root))) / 2


def generalised_inverse(matrix: Matrix, found: Spectrum) -> Matrix:
    """An inverse on the seen directions of the plane. Only vectors free of unseen directions may use it."""
    root = inverse_root(matrix, found.whitening)
    return matmul(root, root.T)
