"""A local minimum of Firth's objective, loss - log det(Hessian) / 2, on the directions that the data identify.

The penalty need not be convex, and its own curvature is as large as the loss's in a tiny sample. So Newton's method
does not apply. Each step is one of Fisher scoring, scaled by the curvature that the previous step met.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, epsilon, inner, matmul
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.base.status import RUNNING, Status, first_status
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import Geometry
from rlhf_jax.solver.null_space import restrict_matrix
from rlhf_jax.solver.objective import Objective, get_loss_rounding

# The trust region limits a step's largest logit change. It grows fast, since an outlier's logit may move by millions.
_INITIAL_TRUST_RADIUS, _TRUST_RADIUS_GROWTH = 4.0, 8.0
_SAFE_LOGIT_CHANGE = 0.05  # such a step is taken without comparing objectives, whose rounding would hide its gain
_MIN_STEP_SCALE, _MAX_STEP_SCALE = 0.1, 10.0
_MAX_STALLED_STEPS = 4  # without a smaller decrement, after which rounding is what limits a small one


class FirthProblem(NamedTuple):
    objective: Objective
    ridge: Scalar
    metric: Matrix  # of the ridge
    basis: Matrix  # its columns span the identified directions of the plane; the other columns are zero

    @classmethod
    def from_geometry(cls, objective: Objective, domain: Domain, geometry: Geometry) -> "FirthProblem":
        basis = jnp.diag(jnp.where(geometry.is_independent, 1 / geometry.scales, 0))
        if domain.normal is not None:
            # The plane determines the coordinate on which it depends most.
            scaled_normal = matmul(domain.normal, basis)
            index = jnp.argmax(jnp.abs(scaled_normal))
            basis = basis - jnp.outer(basis[index], scaled_normal / scaled_normal[index])
            basis = jnp.where(jnp.arange(len(basis)) == index, 0, basis)
        return cls(objective, domain.ridge, geometry.get_metric(domain), basis)

    def restrict(self, matrix: Matrix) -> Matrix:
        """`matrix` in the coordinates of the basis, with ones on the diagonal for its columns of zeros."""
        return restrict_matrix(matmul(self.basis.T, matmul(matrix, self.basis)), jnp.any(self.basis != 0, axis=0))

    def evaluate(self, theta: Vector) -> tuple[Scalar, Vector, Matrix]:
        """Firth's objective, its gradient, and the restricted Hessian of the loss and the ridge."""

        def compute_penalty(theta: Vector) -> tuple[Scalar, tuple[Vector, Matrix]]:
            gradient, hessian = self.objective.derivatives(theta)
            return -jnp.sum(jnp.log(cholesky(self.restrict(hessian)).pivots)) / 2, (gradient, hessian)

        (penalty, (gradient, hessian)), penalty_gradient = jax.value_and_grad(compute_penalty, has_aux=True)(theta)
        ridge_gradient = self.ridge * matmul(self.metric, theta)
        value = self.objective.loss(theta) + penalty + inner(ridge_gradient, theta) / 2
        return value, gradient + penalty_gradient + ridge_gradient, self.restrict(hessian + self.ridge * self.metric)


class LocalMinimum(NamedTuple):
    theta: Vector
    value: Scalar  # infinite if no point could be evaluated
    hessian: Matrix  # restricted
    status: Int[Array, ""]
    steps: Int[Array, ""]


class _State(NamedTuple):
    point: LocalMinimum  # the last one accepted
    gradient: Vector
    step: Vector
    step_curvature: Scalar  # the step's squared length in the Hessian
    logit_change: Scalar  # the largest that the step makes
    trust_radius: Scalar
    min_decrement: Scalar
    stalled_steps: Int[Array, ""]


def _has_converged(logit_change: Scalar, decrement: Scalar, stalled_steps: Int[Array, ""]) -> Bool[Array, ""]:
    """From the unscaled step's largest logit change, and its squared length in standard errors."""
    eps = epsilon(decrement)
    # A saturated outlier's logit moves long after theta has stopped, so the decrement counts too.
    is_negligible = (logit_change <= eps ** (2 / 3)) | (decrement <= eps ** (4 / 3))
    # Rounding in a long sum, or in an ill-conditioned determinant, can stop progress earlier.
    is_short = (logit_change <= eps**0.45) & (stalled_steps > 0)
    return is_negligible | is_short | (decrement <= eps**0.5) & (stalled_steps >= _MAX_STALLED_STEPS)


def _advance(problem: FirthProblem, state: _State) -> _State:
    theta, steps = state.point.theta + state.step, state.point.steps + 1
    value, gradient, hessian = problem.evaluate(theta)
    direction = -matmul(problem.basis, cholesky(hessian).solve(matmul(gradient, problem.basis)))
    decrement = -inner(gradient, direction)
    logit_change = problem.objective.margin(direction)

    secant_curvature = inner(state.step, gradient - state.gradient)
    scale = jnp.clip(state.step_curvature / secant_curvature, _MIN_STEP_SCALE, _MAX_STEP_SCALE)
    scale = jnp.where((secant_curvature > 0) & (state.step_curvature > 0), scale, 1)
    trust_radius = jnp.maximum(state.trust_radius, _TRUST_RADIUS_GROWTH * state.logit_change)
    scale = jnp.minimum(scale, trust_radius / logit_change)

    stalled_steps = jnp.where(decrement < state.min_decrement, 0, state.stalled_steps + 1)
    status = first_status((_has_converged(logit_change, decrement, stalled_steps), Status.CONVERGED), otherwise=RUNNING)
    accepted = _State(
        LocalMinimum(theta, value, hessian, status, steps),
        gradient,
        scale * direction,
        scale**2 * decrement,
        scale * logit_change,
        trust_radius,
        jnp.minimum(decrement, state.min_decrement),
        stalled_steps,
    )
    rejected = state._replace(
        point=state.point._replace(steps=steps),
        step=state.step / 2,
        step_curvature=state.step_curvature / 4,
        logit_change=state.logit_change / 2,
        trust_radius=jnp.maximum(state.logit_change / 2, _INITIAL_TRUST_RADIUS),
    )
    has_descended = (value <= state.point.value + get_loss_rounding(value)) | (state.logit_change <= _SAFE_LOGIT_CHANGE)
    return choose(jnp.isfinite(value + decrement + logit_change) & has_descended, accepted, rejected)


def create_unevaluated_point(like: Vector) -> LocalMinimum:
    zeros, infinity = jnp.zeros_like(like), jnp.full((), jnp.inf, like.dtype)
    return LocalMinimum(zeros, infinity, jnp.outer(zeros, zeros), jnp.int32(RUNNING), jnp.int32(0))


def descend_firth(problem: FirthProblem, start: Vector, max_steps: Int[Array, ""]) -> LocalMinimum:
    """A start at which the determinant underflows is halved until it does not."""
    point = create_unevaluated_point(start)
    zero = point.theta[0]
    first = _State(point, point.theta, start, zero, zero, zero + _INITIAL_TRUST_RADIUS, point.value, jnp.int32(0))
    last = iterate(
        lambda state: (state.point.status == RUNNING) & (state.point.steps < max_steps),
        lambda state: _advance(problem, state),
        first,
        (problem, max_steps),
    ).point
    return last._replace(status=first_status((last.status == RUNNING, Status.STEP_LIMIT), otherwise=last.status))
