"""The sampling covariance of a fit: inverse Hessian, sandwich, or clustered sandwich."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, matmul
from rlhf_jax.backend.algebra.reductions import gram
from rlhf_jax.backend.algebra.subspace import generalised_inverse, inverse_root, spectrum
from rlhf_jax.backend.loops import varying_with
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings, refuse_lossy_fields, row_weights
from rlhf_jax.estimation.fit import Fit
from rlhf_jax.likelihoods.base import Likelihood, accepts_host_data, prepare_host_data
from rlhf_jax.likelihoods.query_summary import informative_weight
from rlhf_jax.likelihoods.rankings import PlackettLuce

_PLACKETT_LUCE = PlackettLuce()
_SCORES_PER_BLOCK = 2**22
_CLUSTERED_ROWS_PER_BLOCK = 2**10  # a cluster's scores are added one by one, which rounds too much in a long run
HEAVIEST_CLUSTERS, _LEVERAGE_STEPS = 64, 6


def _dense_labels(labels: Int[Array, " n"]) -> Int[Array, " n"]:
    """Sorted labels, renumbered from zero without gaps."""
    return jnp.cumsum(jnp.diff(labels, prepend=labels[:1]) != 0)


def _count_clusters(dense_labels: Int[Array, " n"], weight: Float[Array, " n"]) -> Scalar:
    return jnp.sum(jax.ops.segment_max(weight, dense_labels, len(weight)) > 0, dtype=weight.dtype)


def _with_dense_clusters(data: Any, dtype: DTypeLike) -> Any:
    """With weights, sorted by cluster, and the clusters numbered from zero."""
    refuse_lossy_fields(data, "cluster")
    order = jnp.argsort(data.cluster)
    data = jax.tree.map(lambda column: jnp.asarray(column)[order], data)
    return dataclasses.replace(data, cluster=_dense_labels(data.cluster), weight=row_weights(data, dtype))


def independent_units(data: Data) -> Scalar:
    """How many clusters, or else observations, a sandwich is estimated from."""
    if data.cluster is None:
        return jnp.sum(informative_weight(tabulate(data)) if isinstance(data, Rankings) else row_weights(data))
    data = _with_dense_clusters(data, float)
    return _count_clusters(data.cluster, data.weight)


def leverage_correction(fit: Fit, data: Data, hessian: Matrix, clusters: ArrayLike) -> Matrix:
    """What turns a `score_covariance` of so many clusters into one of leave-one-out scores.

    A cluster pulls the fit towards itself, which shrinks its score by I - H_g H^-1, and this undoes that.
    Each cluster takes passes of its own, so only the heaviest are looked at.
    """
    theta, data = fit.theta, _with_dense_clusters(data, fit.theta.dtype)
    inverse, count = generalised_inverse(hessian, spectrum(hessian, fit.normal)), jnp.asarray(clusters, theta.dtype)
    sizes = jax.ops.segment_sum(data.weight, data.cluster, len(data.weight))

    def both_scores(label: Array) -> Float[Array, "2 d"]:
        own = dataclasses.replace(data, weight=jnp.where(data.cluster == label, data.weight, 0))
        score, times_own_hessian = jax.linearize(lambda at: fit.likelihood.gradient(at, own), theta)

        def refine(_: Array, unshrunk: Vector) -> Vector:
            return score + times_own_hessian(matmul(inverse, unshrunk))

        return jnp.stack([score, lax.fori_loop(0, _LEVERAGE_STEPS, refine, score)])

    def if_present(label: Array) -> Float[Array, "2 d"]:
        return lax.cond(sizes[label] > 0, both_scores, lambda label: jnp.stack([theta * sizes[label]] * 2), label)

    heaviest = lax.top_k(lax.stop_gradient(sizes), min(len(sizes), HEAVIEST_CLUSTERS))[1]
    plain, unshrunk = jnp.moveaxis(lax.map(if_present, heaviest), 1, 0)
    return matmul(unshrunk.T, unshrunk) - matmul(plain.T, plain) * count / (count - 1)


def score_covariance(likelihood: Likelihood, theta: Vector, data: Any) -> Matrix:
    """The summed outer products of the rows' scores, or of each cluster's, times G/(G-1) for G clusters.

    Rows go in blocks, since a million dense scores among many items would not fit in memory.
    """
    rows = len(jax.tree.leaves(data)[0])
    clustered = data.cluster is not None
    if clustered:
        data = _with_dense_clusters(data, theta.dtype)
    else:
        data = dataclasses.replace(data, weight=row_weights(data, theta.dtype))

    count = max(-(-rows * len(theta) // _SCORES_PER_BLOCK), clustered * rows // _CLUSTERED_ROWS_PER_BLOCK)
    size = -(-rows // count)

    def in_blocks(column: Array, mode: str = "edge") -> Array:
        padding = [(0, count * size - rows)] + [(0, 0)] * (column.ndim - 1)
        return jnp.pad(column, padding, mode).reshape(count, size, *column.shape[1:])

    blocks = eqx.tree_at(lambda old: old.weight, jax.tree.map(in_blocks, data), in_blocks(data.weight, "constant"))

    def add(carry: tuple[Matrix, Vector, Array], block: Any) -> tuple[tuple[Matrix, Vector, Array], None]:
        outer, unfinished, label = carry
        scores = likelihood.scores(theta, block)
        if not clustered:
            return (outer + gram(scores.T, block.weight), unfinished, label), None
        # The block's last cluster may go on in the next, so it is carried instead of counted.
        local = (block.cluster - label).astype(label.dtype)
        sums = jax.ops.segment_sum(scores * block.weight[:, None], local, size + 1).at[0].add(unfinished)
        finished = (jnp.arange(size + 1) < local[-1]).astype(theta.dtype)
        return (outer + gram(sums.T, finished), sums[local[-1]], label + local[-1]), None

    first = jnp.zeros((len(theta),) * 2, theta.dtype), jnp.zeros_like(theta), jnp.int32(0)
    (outer, last, _), _ = lax.scan(add, varying_with(first, (theta, data, likelihood)), blocks)
    if not clustered:
        return outer
    clusters = _count_clusters(data.cluster, data.weight)
    return (outer + jnp.outer(last, last)) * clusters / (clusters - 1)


def needs_sandwich(fit: Fit, data: Data) -> ArrayLike:
    """A Python bool where that is known at trace time."""
    exact = data.cluster is None and fit.likelihood.is_exact(data)
    return not exact if isinstance(exact, bool) else jnp.logical_not(exact)


def covariance(fit: Fit, data: Data) -> Matrix:
    """The large-sample covariance of `fit.theta`.

    It is the inverse of Hessian + ridge for a true likelihood, and the sandwich for any other loss or for clustered
    data. The ball is ignored.

    Args:
        fit: a fit that has converged.
        data: the data that it was fitted to.

    Returns:
        A matrix `[d, d]`, the square roots of whose diagonal are standard errors. An entry that the data cannot
        identify has infinite variance.
    """
    with fit.likelihood.as_it_is_now(data):
        return _covariance(fit, prepare_host_data(data, fit.likelihood))


@jax.jit
def covariance_from(
    hessian: Matrix, normal: Vector | None, meat: Matrix | None, sandwich: ArrayLike = True, unseen: float = jnp.inf
) -> Matrix:
    """H^-1 on the plane, or H^-1 G H^-1 given the scores' covariance G. `unseen` marks unidentified entries."""
    found = spectrum(hessian, normal)
    inverse = generalised_inverse(hessian, found)
    if meat is not None:
        inverse = jnp.where(sandwich, matmul(inverse, matmul(meat, inverse)), inverse)
    return add_diagonal(inverse, jnp.where(jnp.any(found.null_vectors != 0, axis=1), unseen, 0))


@jax.jit
def sandwich_precision(hessian: Matrix, normal: Vector | None, meat: Matrix) -> Matrix:
    """H G^-1 H on the plane. It has no precision along directions in which G has seen no variation."""
    half = matmul(hessian, inverse_root(meat, spectrum(meat, normal).whitening))
    return matmul(half, half.T)


@jax.jit
def _covariance(fit: Fit, data: Data) -> Matrix:
    hessian, sandwich = fit.plus_ridge(fit.likelihood.hessian(fit.theta, data)), needs_sandwich(fit, data)
    meat = None if sandwich is False else score_covariance(fit.likelihood, fit.theta, data)
    found = covariance_from(hessian, fit.normal, meat, sandwich)
    return add_diagonal(found, jnp.where(jnp.isinf(fit.theta), jnp.inf, 0))


@accepts_host_data
@jax.jit
def fisher_information(theta: Vector, data: Data, likelihood: Likelihood = _PLACKETT_LUCE) -> Matrix:
    """The information in one observation.

    Args:
        theta: `[d]`, the truth.
        data: a large sample that was drawn at theta.
        likelihood: the loss; by default Plackett-Luce.

    Returns:
        The mean Hessian of the loss, `[d, d]`.
    """
    return likelihood.hessian(theta, data) / jnp.sum(row_weights(data, theta.dtype))


@accepts_host_data
@functools.partial(jax.jit, static_argnames="sum_zero")
def sandwich_covariance(
    theta: Vector, data: Data, likelihood: Likelihood = _PLACKETT_LUCE, sum_zero: bool = False
) -> Matrix:
    """The limit of n Cov(theta_hat) for any loss. For a true likelihood it is the inverse Fisher information.

    Args:
        theta: `[d]`, the truth.
        data: a large sample that was drawn at theta.
        likelihood: the loss; by default Plackett-Luce.
        sum_zero: as in `fit`.

    Returns:
        H^-1 G H^-1 per observation, `[d, d]`, with H the Hessian and G the scores' covariance.
    """
    objective = likelihood.objective(data)
    theta = jnp.asarray(theta, jnp.result_type(theta, objective.origin()))
    hessian, meat = likelihood.hessian(theta, data), score_covariance(likelihood, theta, data)
    return covariance_from(hessian, objective.plane_normal(sum_zero), meat, unseen=0.0) * jnp.sum(
        row_weights(data, theta.dtype)
    )
