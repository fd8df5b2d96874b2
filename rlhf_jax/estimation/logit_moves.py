"""Starts for a non-convex fit: the points nearest to theta at which one comparison has another logit."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from rlhf_jax.backend.algebra.linalg import Matrix, Vector, inner, matmul
from rlhf_jax.data.ranking_table import RankingTable

SATURATED_LOGIT = 3.0  # beyond this a comparison has lost most of its curvature, so a descent no longer notices it


def compute_logit_variances(table: RankingTable, covariance: Matrix) -> Float[Array, "K-1 n"]:
    """The variance of each of `table.margins`, if theta has this covariance."""
    products = table.slot_products(covariance)
    return products[0, 0] + jnp.diagonal(products).T[1:] - 2 * products[0, 1:]


def move_logit(
    table: RankingTable, theta: Vector, covariance: Matrix, index: Int[Array, ""], target: ArrayLike
) -> Vector:
    """The point nearest to theta, in standard errors, at which `table.margins` has `target` at this flat index."""
    logit, difference = jax.value_and_grad(lambda point: table.margins(point).ravel()[index])(theta)
    direction = matmul(covariance, difference)
    return theta + direction * (target - logit) / inner(difference, direction)
