"""Closure conversion: a derivative rule sees only its arguments, and not the traced values that a loss closes over."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array

from rlhf_jax.backend.algebra.linalg import Scalar, Vector
from rlhf_jax.solver.objective import Objective

Result = TypeVar("Result")


class _ConvertedObjective(Objective):
    """What a derivative rule needs of `inner`, with the values that its loss closes over as leaves."""

    inner: Objective
    closed_over: list[Array]
    compute_loss: Callable[..., Scalar] = eqx.field(static=True)

    def origin(self) -> Vector:
        return self.inner.origin()

    def loss(self, theta: Vector) -> Scalar:
        return self.compute_loss(theta, self.inner, *self.closed_over)

    def margin(self, step: Vector) -> Scalar:
        return self.inner.margin(step)


def convert_closure(objective: Objective) -> Objective:
    """The same loss, such that derivatives in its leaves are all of its derivatives."""
    if objective.convex:  # only the built-in objectives are, and they call no user code
        return objective
    compute_loss, closed_over = jax.closure_convert(
        lambda theta, inner: inner.loss(theta), objective.origin(), objective
    )
    return _ConvertedObjective(objective, closed_over, compute_loss) if closed_over else objective


def solve_without_derivatives(solve: Callable[..., Result], objective: Objective, *arguments: object) -> Result:
    """`solve(objective, *arguments)`, which no derivative enters: not even by a value that the loss closes over."""
    if objective.convex:
        return solve(*lax.stop_gradient((objective, *arguments)))
    converted, closed_over = jax.closure_convert(lambda: solve(objective, *arguments))
    return converted(*lax.stop_gradient(closed_over))
