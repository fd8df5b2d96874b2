"""Firth's estimate: a multistart search for the minimiser of loss - log det(Hessian) / 2.

The determinant vanishes as theta runs away, so an estimate exists even for separated data. But a comparison with an
outlying feature difference multiplies the determinant wherever its logit is near zero, and so makes a local minimum of
its own. The search descends from zero, where every comparison counts, and from the plain estimate, where outliers are
saturated. It then moves single comparisons into or out of saturation, where that may give a lower minimum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, matmul
from rlhf_jax.backend.algebra.subspace import get_eigenvalue_tolerance
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.base.status import Status, first_status
from rlhf_jax.data.ranking_table import RankingTable
from rlhf_jax.estimation.logit_moves import SATURATED_LOGIT, compute_logit_variances, move_logit
from rlhf_jax.solver.derivatives import differentiable_root
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.firth_descent import FirthProblem, LocalMinimum, create_unevaluated_point, descend_firth
from rlhf_jax.solver.geometry import Geometry, is_well_conditioned
from rlhf_jax.solver.implicit import follow_null_space
from rlhf_jax.solver.newton import Optimum, minimise
from rlhf_jax.solver.objective import Objective, get_loss_rounding

# A comparison that dominates the determinant gains half a win each way, so its win probability is 3/4 at its minimum.
_TARGET_LOGIT, _TARGET_CURVATURE, _TARGET_LOSS = 1.1, 3 / 16, 0.29
_MIN_DETERMINANT_RATIO = 2.0  # a comparison that adds less to the determinant makes no minimum of its own
_PREDICTION_ERROR = 2.0  # of the quadratic model, in the objective
_MIN_LEVERAGE, _MAX_LEVERAGE = 0.25, 0.999  # of a dominant comparison; the cap keeps its target logit finite
_MAX_STARTS_PER_CENTER, _MAX_START_COUNT = 8, 64

PerLogit = Float[Array, "K-1 n"]


class _Search(NamedTuple):
    best: LocalMinimum
    center: LocalMinimum  # the minimum whose neighbours are being tried
    start: Vector  # of the next descent
    predicted_gain: Scalar  # of that start over the center; -inf when no start is left
    center_start_count: Int[Array, ""]
    start_count: Int[Array, ""]


def _is_better(candidate: LocalMinimum, incumbent: LocalMinimum) -> Bool[Array, ""]:
    """Where the values agree to rounding, only a converged candidate replaces an unconverged incumbent."""
    breaks_tie = (candidate.status == Status.CONVERGED.value) & (incumbent.status != Status.CONVERGED.value)
    return candidate.value + jnp.where(breaks_tie, -1, 1) * get_loss_rounding(candidate.value) < incumbent.value


def _predict_unsaturating(logits: PerLogit, variances: PerLogit, weights: PerLogit) -> PerLogit:
    """The gain from moving each saturated comparison to its own minimum, or -inf where that is not competitive."""
    determinant_ratios = 1 + _TARGET_CURVATURE * weights * variances
    costs = (logits - _TARGET_LOGIT) ** 2 / (2 * variances) + _TARGET_LOSS * weights
    gains = jnp.log(determinant_ratios) / 2 - costs
    has_minimum = (jnp.abs(logits) > SATURATED_LOGIT) & (determinant_ratios > _MIN_DETERMINANT_RATIO)
    return jnp.where(has_minimum & (gains > -_PREDICTION_ERROR), gains, -jnp.inf)


def _predict_saturating(logits: PerLogit, variances: PerLogit, weights: PerLogit) -> tuple[PerLogit, PerLogit]:
    """A priority for each comparison that dominates the determinant, and a logit at which it would no longer."""
    leverages = jnp.minimum(weights * variances * jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits), _MAX_LEVERAGE)
    determinant_ratios = 1 + _TARGET_CURVATURE * weights * variances / (1 - leverages)
    is_dominant = (leverages > _MIN_LEVERAGE) & (determinant_ratios > _MIN_DETERMINANT_RATIO)
    return jnp.where(is_dominant, leverages - 1, -jnp.inf), jnp.log(determinant_ratios) + 2 * SATURATED_LOGIT


def _propose_start(
    problem: FirthProblem, table: RankingTable, center: LocalMinimum, max_gain: Scalar
) -> tuple[Vector, Scalar]:
    """The start that moves one comparison with the largest predicted gain under `max_gain`, and that gain."""
    covariance = matmul(problem.basis, cholesky(center.hessian).solve(problem.basis.T))
    comparisons = table.margins(center.theta), compute_logit_variances(table, covariance), table.gap_weights()
    saturating_gains, saturated_logits = _predict_saturating(*comparisons)
    is_dominant = saturating_gains > -jnp.inf
    gains = jnp.where(is_dominant, saturating_gains, _predict_unsaturating(*comparisons)).ravel()
    targets = jnp.where(is_dominant, saturated_logits, _TARGET_LOGIT).ravel()

    gains = jnp.where(gains < max_gain, gains, -jnp.inf)
    index = jnp.argmax(gains)
    return move_logit(table, center.theta, covariance, index, targets[index]), gains[index]


def _search_minima(problem: FirthProblem, table: RankingTable | None, plain: Vector, max_steps: Array) -> LocalMinimum:
    infinity = jnp.full((), jnp.inf, plain.dtype)

    def has_next_start(search: _Search) -> Bool[Array, ""]:
        return (search.predicted_gain > -jnp.inf) & (search.start_count < _MAX_START_COUNT)

    def plan_next_start(search: _Search) -> _Search:
        """The center's next neighbour, or else the first one of a better center."""
        if table is None:
            return search._replace(predicted_gain=-infinity)

        def propose(center: LocalMinimum, max_gain: Scalar, count: Array) -> _Search:
            start, gain = _propose_start(problem, table, center, max_gain)
            gain = jnp.where(count < _MAX_STARTS_PER_CENTER, gain, -infinity)
            return search._replace(center=center, start=start, predicted_gain=gain, center_start_count=count + 1)

        def move_center(_: _Search) -> _Search:
            return propose(search.best, infinity, jnp.int32(0))

        planned = propose(search.center, search.predicted_gain, search.center_start_count)
        return iterate(
            lambda planned: (planned.predicted_gain == -jnp.inf) & _is_better(search.best, planned.center),
            move_center,
            planned,
            search,
        )

    def try_start(search: _Search) -> _Search:
        # Under `vmap`, a search that has ended would otherwise prolong the descents of the others.
        minimum = descend_firth(problem, search.start, jnp.where(has_next_start(search), max_steps, 0))
        is_first = search.start_count == 0
        best = choose(is_first | _is_better(minimum, search.best), minimum, search.best)
        search = search._replace(
            best=best._replace(steps=search.best.steps + minimum.steps),
            center=choose(search.start_count == 1, minimum, search.center),
            start_count=search.start_count + 1,
        )
        return choose(is_first, search._replace(start=plain), plan_next_start(search))

    origin = create_unevaluated_point(plain)
    first = _Search(origin, origin, origin.theta, infinity, jnp.int32(0), jnp.int32(0))
    return iterate(has_next_start, try_start, first, (problem, table, plain, max_steps)).best


def _fit_without_penalty(objective: Objective, domain: Domain, max_steps: int) -> tuple[Vector, Geometry, Array]:
    """The plain estimate or last iterate, the design's geometry, and whether the input is valid."""
    # A ridge hides the null space from the rank test, so the geometry comes from a fit without it.
    has_ridge = domain.ridge > 0
    settings = jnp.stack([0 * domain.ridge, domain.ridge]), jnp.stack([max_steps, jnp.where(has_ridge, max_steps, 0)])
    optima = lax.map(lambda row: minimise(objective, domain._replace(ridge=row[0]), None, row[1]), settings)
    theta = jnp.where(has_ridge, optima.theta[1], optima.theta[0])
    geometry = jax.tree.map(lambda leaf: leaf[0], optima.geometry)
    return theta, geometry, jnp.all(optima.status != Status.INVALID_INPUT.value)


def _compute_residual(offset: Vector, parameters: tuple[FirthProblem, Vector, Matrix]) -> Vector:
    problem, theta, directions = parameters
    return matmul(problem.evaluate(theta + matmul(directions, offset))[1], directions)


def minimise_firth(objective: Objective, table: RankingTable | None, domain: Domain, max_steps: int) -> Optimum:
    """Firth's estimate. It takes no guess, so that none can change the answer.

    Args:
        objective: the loss.
        table: its data, if they are rankings.
        domain: without a bound.
        max_steps: of each descent.
    """
    plain, geometry, is_valid = _fit_without_penalty(objective, domain, max_steps)
    problem = FirthProblem.from_geometry(objective, domain, geometry)
    best = _search_minima(problem, table, plain, jnp.where(is_valid, max_steps, 0))

    theta, is_representable = geometry.project(best.theta)
    is_resolved = ~geometry.is_ill_conditioned & is_well_conditioned(best.hessian, get_eigenvalue_tolerance(theta))
    status = first_status(
        (~is_valid, Status.INVALID_INPUT),
        (~is_resolved | ~is_representable, Status.ILL_CONDITIONED),
        otherwise=best.status,
    )
    return Optimum(jnp.where(is_valid, theta, jnp.nan), status, jnp.array(False), best.steps, geometry)


def differentiable_firth_optimum(objective: Objective, domain: Domain, solution: Optimum) -> Vector:
    """`solution.theta`, as a function of the objective and the ridge."""
    geometry, theta = solution.geometry, solution.theta
    problem = FirthProblem.from_geometry(objective, domain, geometry)
    directions = matmul(geometry.projector, problem.basis)
    offset = differentiable_root(_compute_residual, jnp.zeros_like(theta), (problem, theta, directions))
    return follow_null_space(objective, domain, geometry, theta + matmul(directions, offset))
