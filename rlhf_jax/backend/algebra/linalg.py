"""Small linear algebra at full precision, with short loops written out."""

import contextlib
import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from rlhf_jax.backend.specialising import specialised, stored_on_gpu
from rlhf_jax.backend.target import chosen_target, on_cpu

Scalar = Float[Array, ""]
Vector = Float[Array, " d"]
Matrix = Float[Array, "d d"]

# By default float32 products run as TF32 on GPUs and as bfloat16 on TPUs.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

SMALL = 12  # up to this dimension, loops written out beat the libraries
MOST_WRITTEN_OUT = 32
_LONGEST_CHAIN = 12  # of additions that each wait for the one before


def as_float(values: ArrayLike) -> Float[Array, "..."]:
    """An array of at least float32; integers take the default float type."""
    array = jnp.asarray(values)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32) if floating else float)


def epsilon(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)


def inner(a: Float[Array, "... d"], b: Float[Array, "... d"]) -> Float[Array, "..."]:
    return jnp.sum(a * b, axis=-1)


_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.jit
@functools.partial(specialised, portable=_product)
def _product_with_vector(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """A CPU has full precision unasked, and the request makes some releases add one value at a time."""
    return jnp.matmul(a, b, precision=lax.Precision.DEFAULT) if on_cpu() else _product(a, b)


def full_precision() -> contextlib.AbstractContextManager:
    """A context for the user's own products. As above, they go without the request if they are sure to run on a CPU."""
    return jax.default_matmul_precision("default" if chosen_target() and on_cpu() else "highest")


def matmul(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    if max(a.ndim, b.ndim) <= 2 and max(*a.shape, *b.shape) <= SMALL:
        product = inner(a, b) if b.ndim == 1 else jnp.sum(a[..., None] * b, axis=-2)
        return stored_on_gpu(product) if product.ndim == 2 else product
    if (a.ndim, b.ndim) == (1, 2):
        return weighted_rows(a, b)
    if b.ndim == 1 and a.ndim <= 2 and len(b) <= MOST_WRITTEN_OUT and on_cpu():
        return inner(a, b)
    return (_product_with_vector if b.ndim == 1 else _product)(a, b)


def safe_sqrt(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """A square root that is zero, with a zero gradient, at and below zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def norm(x: Float[Array, "... d"]) -> Float[Array, "..."]:
    return safe_sqrt(inner(x, x))


def seminorm(x: Vector, metric: Matrix) -> Scalar:
    """sqrt(x' metric x)."""
    return safe_sqrt(inner(x, matmul(metric, x)))


def _in_chains(terms: list[Array]) -> Array:
    chains = -(-len(terms) // _LONGEST_CHAIN)
    sums = [functools.reduce(operator.add, terms[first::chains]) for first in range(chains)]
    return functools.reduce(operator.add, sums)


def sum_of_products(left: Float[Array, "terms ..."], right: Float[Array, "terms ..."]) -> Float[Array, "..."]:
    """Over a leading axis; the others broadcast. Written out, a short sum runs along the last axis in registers."""
    if len(left) > MOST_WRITTEN_OUT:
        return einsum("t...,t...->...", left, right)
    return _in_chains(list(map(operator.mul, jnp.unstack(left), jnp.unstack(right))))


def weighted_rows(weights: Float[Array, "*k rows"], rows: Float[Array, "rows n"]) -> Float[Array, "*k n"]:
    """`weights @ rows`, for few weights. A CPU has a short one written out, since a kernel cannot call a library."""
    if not (0 < len(rows) <= MOST_WRITTEN_OUT and on_cpu()):
        return (_product_with_vector if weights.ndim == 1 else _product)(weights, rows)
    return _in_chains([weights[..., index, None] * row for index, row in enumerate(jnp.unstack(rows))])


def combine(coefficients: Vector, columns: Float[Array, "d *rows"]) -> Float[Array, "*rows"]:
    """The sum of `columns` weighted by `coefficients`."""
    if 0 < len(columns) <= SMALL:
        return sum_of_products(coefficients, columns)
    return matmul(coefficients, lax.collapse(columns, 1)).reshape(columns.shape[1:])


def diagonal(matrix: Matrix) -> Vector:
    if len(matrix) > SMALL:
        return jnp.diagonal(matrix)
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=0)  # unlike a gather, this fuses


def add_diagonal(matrix: Matrix, values: ArrayLike) -> Matrix:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + values, matrix)
