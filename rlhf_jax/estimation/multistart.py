"""Fits of a loss that is not known to be convex, which must not trust the local minimum nearest to zero.

A bounded or mixture loss has a minimum for each set of outliers that it ignores. So the search also starts from a
robust estimate, which no outlier can turn. It then moves to any lower point that it finds by rescaling theta, or by
reversing the logit of one saturated comparison.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal, diagonal, epsilon, inner, matmul
from rlhf_jax.backend.algebra.reductions import compute_typical_magnitudes
from rlhf_jax.backend.algebra.subspace import coordinate_scales, on_plane
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.base.status import Status, first_status
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.estimation.logit_moves import SATURATED_LOGIT, compute_logit_variances, move_logit
from rlhf_jax.likelihoods.query_summary import plackett_luce_on
from rlhf_jax.solver.domain import Domain, clip_to_ball
from rlhf_jax.solver.geometry import Geometry, solver_on_plane
from rlhf_jax.solver.newton import Optimum, minimise_locally
from rlhf_jax.solver.objective import Objective, get_loss_rounding

# The root mean square of the typical reward differences at the points that are compared along a ray.
_RAY_LOGITS = np.array([sign * 2.0**exponent for sign in (1, -1) for exponent in range(-1, 5)])
_REVERSAL_COUNT = 8  # of comparisons, those nearest to changing sign
_MAX_START_COUNT = 16

Probes = Float[Array, "probes d"]


class _Search(NamedTuple):
    best: Optimum
    best_value: Scalar
    min_value: Scalar  # of all points evaluated, minima or not
    start: Vector  # of the next descent
    has_start: Bool[Array, ""]
    start_count: Int[Array, ""]


def _downweight_outliers(table: RankingTable) -> RankingTable:
    """The table with each row's weight divided by its mean squared feature, in typical units, where that is large."""
    table = dataclasses.replace(table, extras=None, extra_parameters=0)
    if not len(table.gaps):
        return table
    magnitudes, _ = compute_typical_magnitudes(table.gaps, table.gap_weights())
    mean_squares = jnp.mean((table.gaps / jnp.where(magnitudes > 0, magnitudes, 1)[:, None, None]) ** 2, axis=(0, 1))
    return dataclasses.replace(table, weight=table.weighted(1 / jnp.maximum(mean_squares, 1)))


def _take_scoring_step(table: RankingTable, domain: Domain, extra_count: int) -> tuple[Vector, Matrix]:
    """The first Newton step of Plackett-Luce, and the inverse of its Hessian."""
    gradient, hessian = plackett_luce_on(table).derivatives(table.origin())
    gradient, hessian = jnp.pad(gradient, (0, extra_count)), jnp.pad(hessian, (0, extra_count))
    geometry = Geometry.from_full_rank(coordinate_scales(hessian), domain)
    curvature = geometry.add_penalties(hessian)
    damping = jnp.where(diagonal(curvature) > 0, epsilon(hessian) ** 0.5 * diagonal(curvature), 1)
    solve = solver_on_plane(cholesky(add_diagonal(curvature, damping)), domain.normal)
    covariance = jax.vmap(solve)(jnp.eye(len(gradient), dtype=gradient.dtype))
    return -matmul(covariance, gradient), covariance


def _probe_ray(table: RankingTable, domain: Domain, direction: Vector, theta: Vector) -> Probes:
    """Multiples of the reward of `direction`, with the loss's own parameters as in theta."""
    weights, direction = table.gap_weights(), domain.on_reward(direction)
    typical_logit = jnp.sqrt(jnp.sum(weights * table.margins(direction) ** 2) / jnp.sum(weights))
    multiples = jnp.where(typical_logit > 0, _RAY_LOGITS.astype(theta.dtype) / typical_logit, 0)
    return jnp.outer(multiples, direction) + (theta - domain.on_reward(theta))[None]


def _probe_reversals(table: RankingTable, covariance: Matrix, theta: Vector) -> Probes:
    logits = table.margins(theta).ravel()
    distances = logits**2 / compute_logit_variances(table, covariance).ravel()
    is_saturated = (jnp.abs(logits) > SATURATED_LOGIT) & (table.gap_weights().ravel() != 0)
    indices = lax.top_k(jnp.where(is_saturated, -distances, -jnp.inf), min(_REVERSAL_COUNT, logits.size))[1]
    targets = -SATURATED_LOGIT * jnp.sign(logits[indices])
    return jax.vmap(lambda index, target: move_logit(table, theta, covariance, index, target))(indices, targets)


def minimise_from_many_starts(
    objective: Objective, table: RankingTable, domain: Domain, guess: Vector | None, max_steps: int
) -> Optimum:
    """The lowest minimum found. It is `NOT_CONVEX` if a point that is no minimum was seen to be lower still."""
    robust_table = _downweight_outliers(table)
    robust_direction, covariance = _take_scoring_step(robust_table, domain, table.extra_parameters)
    origin, infinity = objective.origin(), jnp.full((), jnp.inf, covariance.dtype)
    fixed_starts = jnp.stack([origin] + ([] if guess is None else [on_plane(guess, domain.normal)]))

    def evaluate(theta: Vector) -> Scalar:
        value = objective.loss(theta) + domain.ridge * inner(domain.on_reward(theta), theta) / 2
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def is_lower(value: Scalar, other_value: Scalar) -> Bool[Array, ""]:
        return value + get_loss_rounding(value) < other_value

    def try_start(search: _Search) -> _Search:
        start_count = search.start_count + 1
        optimum = minimise_locally(objective, domain, search.start, jnp.where(search.has_start, max_steps, 0))
        value, had_minimum = evaluate(optimum.theta), search.best.status == Status.CONVERGED.value
        is_better = (optimum.status == Status.CONVERGED.value) & (~had_minimum | is_lower(value, search.best_value))
        best, best_value = choose(is_better | (start_count == 1), (optimum, value), (search.best, search.best_value))

        is_robust_next = start_count == len(fixed_starts)
        probes = _probe_ray(robust_table, domain, jnp.where(is_robust_next, robust_direction, best.theta), best.theta)
        reversals = jnp.where(is_robust_next, jnp.nan, _probe_reversals(table, covariance, best.theta))
        probes = jax.vmap(lambda probe: clip_to_ball(probe, domain))(jnp.vstack([probes, reversals]))
        values = lax.map(evaluate, probes)

        is_guess_next = start_count < len(fixed_starts)
        start = jnp.where(is_guess_next, clip_to_ball(fixed_starts[-1], domain), probes[jnp.argmin(values)])
        # A lower probe from which the descent failed would only be found again.
        is_new = is_better | (start_count == len(fixed_starts) + 1)
        has_lower_probe = is_new & (best.status == Status.CONVERGED.value) & is_lower(jnp.min(values), best_value)
        has_start = is_guess_next | is_robust_next | has_lower_probe
        min_value = jnp.minimum(search.min_value, jnp.minimum(value, jnp.min(values)))
        return _Search(best, best_value, min_value, start, has_start & (start_count < _MAX_START_COUNT), start_count)

    geometry = Geometry.from_full_rank(jnp.ones_like(origin), domain)
    unstarted = Optimum(origin, jnp.int32(Status.STEP_LIMIT.value), jnp.array(False), jnp.int32(0), geometry)
    first = _Search(unstarted, infinity, infinity, origin, jnp.array(True), jnp.int32(0))
    last = iterate(lambda search: search.has_start, try_start, first, (objective, domain, fixed_starts))
    is_local = (last.best.status == Status.CONVERGED.value) & is_lower(last.min_value, last.best_value)
    return last.best._replace(status=first_status((is_local, Status.NOT_CONVEX), otherwise=last.best.status))
