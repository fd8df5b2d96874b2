"""One Newton step: the minimum of a quadratic model on a ball and a plane."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, epsilon, inner, matmul, safe_sqrt
from rlhf_jax.backend.loops import iterate
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import solver_on_plane

_MAX_MULTIPLIER_STEPS = 40


class Step(NamedTuple):
    direction: Vector
    multiplier: Scalar  # of the ball; zero when it is inactive


class _Search(NamedTuple):
    step: Step
    settled: Bool[Array, ""]
    rounds: Int[Array, ""]


@jax.jit  # traced once for all sample sizes
def model_step(
    theta: Vector, gradient: Vector, curvature: Matrix, domain: Domain, multiplier: Scalar, metric: Matrix | None = None
) -> Step:
    """The step to the model's minimum.

    `multiplier` is a first guess at the ball's, and `metric` gives the ball's norm, by default the Euclidean one.
    """
    bound = domain.bound
    metric = jnp.eye(len(theta), dtype=theta.dtype) if metric is None else metric
    if bound is None:
        return Step(-solver_on_plane(cholesky(curvature), domain.normal)(gradient), multiplier)

    def refine(search: _Search) -> _Search:
        # Newton's method on 1/|theta| - 1/bound, which is nearly linear in the multiplier.
        guess = search.step.multiplier
        solve = solver_on_plane(cholesky(curvature + guess * metric), domain.normal)
        direction = -solve(gradient + guess * matmul(theta, metric))
        reward = matmul(theta + direction, metric)
        length = safe_sqrt(inner(theta + direction, reward))
        outward = reward / jnp.where(length > 0, length, 1)
        response = solve(outward)
        excess = length / bound - 1
        improved = jnp.where(length > 0, jnp.maximum(guess + excess / inner(outward, response), 0), 0)
        inside = (guess == 0) & (excess <= 0)
        direction = direction - (improved - guess) * length * response
        settled = inside | ~(jnp.abs(excess) > epsilon(theta) ** 0.5)
        return _Search(Step(direction, improved), settled, search.rounds + 1)

    first = _Search(Step(theta, multiplier), jnp.array(False), jnp.int32(0))
    return iterate(
        lambda search: ~search.settled & (search.rounds < _MAX_MULTIPLIER_STEPS),
        refine,
        first,
        (gradient, curvature, domain, metric),
    ).step
