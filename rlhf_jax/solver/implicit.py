"""Derivatives of an optimum, through its optimality conditions and never through the iteration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, inner, matmul
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import Geometry, solver_on_plane
from rlhf_jax.solver.newton import Optimum
from rlhf_jax.solver.objective import Objective


def _build_solver(hessian: Matrix, shift: Scalar, domain: Domain, geometry: Geometry) -> Callable[[Vector], Vector]:
    """The inverse of hessian + shift I within the plane; for a zero shift, the pseudo-inverse."""
    curvature = lax.stop_gradient(geometry.add_penalties(hessian) + shift * geometry.get_metric(domain))
    solve_independent = solver_on_plane(cholesky(curvature), domain.normal)
    inverse_shift = lax.stop_gradient(jnp.where(geometry.is_singular & (shift > 0), 1 / shift, 0))

    def multiply(vector: Vector) -> Vector:
        return matmul(hessian, vector) + shift * domain.on_reward(vector)

    def solve(_: Callable, right: Vector) -> Vector:
        # Only the shift acts in the null space, into which new features may move theta.
        projected = matmul(geometry.projector, right)
        return matmul(geometry.projector, solve_independent(projected)) + inverse_shift * (right - projected)

    return lambda right: lax.custom_linear_solve(multiply, right, solve, symmetric=True)


def _compute_null_space_rotation(
    objective: Objective, objective_dot: Objective, geometry: Geometry, theta: Vector, solve: Callable[[Vector], Vector]
) -> Vector:
    """The change that keeps a minimum-norm theta orthogonal to the null space, which turns as the features move."""

    def multiply_hessian(moved: Objective) -> Vector:
        return jax.jvp(moved.gradient, (theta,), (solve(theta),))[1]

    product_dot = jax.jvp(multiply_hessian, (objective,), (objective_dot,))[1]
    return product_dot - matmul(geometry.projector, product_dot)


@jax.custom_jvp
def follow_null_space(objective: Objective, domain: Domain, geometry: Geometry, theta: Vector) -> Vector:
    """A minimum-norm `theta`, whose derivative gains the rotation of the objective's null space."""
    return theta


@follow_null_space.defjvp
def _follow_null_space_jvp(primals: tuple[Objective, Domain, Geometry, Vector], tangents: tuple) -> tuple:
    objective, domain, geometry, _ = primals
    theta, theta_dot = follow_null_space(*primals), tangents[3]
    solve = _build_solver(objective.derivatives(theta)[1], jnp.zeros_like(domain.ridge), domain, geometry)
    return theta, theta_dot + _compute_null_space_rotation(objective, tangents[0], geometry, theta, solve)


@jax.custom_jvp
def differentiable_optimum(objective: Objective, domain: Domain, solution: Optimum) -> Vector:
    """`solution.theta`, as a function of the objective and the domain that it solves."""
    return solution.theta


@differentiable_optimum.defjvp
def _optimum_jvp(primals: tuple[Objective, Domain, Optimum], tangents: tuple) -> tuple[Vector, Vector]:
    objective, domain, solution = primals
    objective_dot, domain_dot, _ = tangents
    theta = differentiable_optimum(*primals)  # so that higher derivatives are right too
    active, reward, geometry = solution.ball_active, domain.on_reward(theta), solution.geometry
    gradient, hessian = objective.derivatives(theta)
    # On the sphere the gradient is not zero: the ball's multiplier balances it.
    length_squared = jnp.where(active, inner(reward, reward), 1)
    shift = jnp.where(active, -inner(reward, gradient) / length_squared, domain.ridge)
    solve = _build_solver(hessian, shift, domain, geometry)

    gradient_dot = jax.jvp(lambda moved: moved.gradient(theta), (objective,), (objective_dot,))[1]
    theta_dot = -solve(gradient_dot + domain_dot.ridge * reward)
    theta_dot = theta_dot + lax.cond(
        geometry.is_singular & ~(shift > 0),
        lambda: _compute_null_space_rotation(objective, objective_dot, geometry, theta, solve),
        lambda: 0 * gradient_dot,
    )
    if domain.bound is not None:
        response = solve(reward)
        response = jnp.where(active, response / jnp.where(active, inner(reward, response), 1), 0)
        radial = jnp.where(active, domain.bound, 0) * domain_dot.bound - inner(reward, theta_dot)
        theta_dot = theta_dot + response * radial
    return theta, theta_dot
