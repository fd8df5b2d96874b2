"""All that the solver may know about the data."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, epsilon

_SUM_EPSILONS = 8  # the relative rounding error of a loss that is summed in a tree


def get_loss_rounding(loss: Scalar) -> Scalar:
    """How far two computed losses of this size may differ by rounding alone. Their terms may also have cancelled."""
    return _SUM_EPSILONS * epsilon(loss) * jnp.abs(loss) + epsilon(loss) ** 0.5


class Objective(eqx.Module):
    """A summed loss as a function of theta. Invalid data must make its derivatives NaN."""

    convex: ClassVar[bool] = True

    @abc.abstractmethod
    def origin(self) -> Vector:
        """Zeros with the shape and dtype of theta."""

    @abc.abstractmethod
    def loss(self, theta: Vector) -> Scalar:
        """The summed loss at theta."""

    @abc.abstractmethod
    def margin(self, step: Vector) -> Scalar:
        """The largest change, within a factor of two, that `step` makes to a reward difference in the data."""

    def gradient(self, theta: Vector) -> Vector:
        """The gradient of `loss`, by autodiff unless a subclass knows better."""
        return jax.grad(self.loss)(theta)

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        """The gradient and the Hessian, by autodiff unless a subclass knows better."""
        hessian, gradient = jax.jacfwd(lambda at: (self.gradient(at),) * 2, has_aux=True)(theta)
        return gradient, hessian

    def information(self, hessian: Matrix) -> Matrix:
        """A matrix whose null space is what the data cannot identify, given one Hessian."""
        return hessian

    @property
    def is_wide(self) -> bool:
        """Whether the Hessian costs so many gradients that it is better reused than recomputed."""
        return False

    @property
    def looks_ahead(self) -> bool:
        """Whether `look_ahead` costs about as much as `margin` alone, as it does where reading the data dominates."""
        return False

    def look_ahead(self, theta: Vector, step: Vector) -> tuple[Scalar, tuple[Vector, Matrix]]:
        """The margin of `step`, and the derivatives at theta."""
        return self.margin(step), self.derivatives(theta)

    def only_if(self, needed: Bool[Array, ""]) -> "Objective":
        """This objective, free to skip its data and return anything unless needed. Under `vmap`, that saves passes."""
        return self

    def least_weight(self) -> Scalar:
        """What the lightest observation counts for."""
        return jnp.ones((), self.origin().dtype)

    def multiply_information(self, direction: Vector) -> Vector:
        """`information` at zero times an almost null `direction`, from the data and so without the matrix's rounding.

        By default it is zero, which leaves null vectors as the matrix gives them.
        """
        return jnp.zeros_like(direction)

    def is_invariant(self, direction: Vector) -> Bool[Array, ""]:
        """Whether the data show the loss to be constant along `direction`, up to their rounding."""
        return jnp.array(False)

    def compute_typical_curvatures(self) -> Vector:
        """About the Hessian's diagonal at zero if no feature had outliers; infinite where that is not known."""
        return jnp.full_like(self.origin(), jnp.inf)

    def reward_mask(self) -> Vector | None:
        """Ones on the entries of theta that belong to the reward, or None if they all do."""
        return None

    def invariant_direction(self) -> Vector | None:
        """A direction known in advance to leave the loss unchanged."""
        return None

    def plane_normal(self, sum_zero: bool) -> Vector | None:
        """The vector that a fit keeps theta orthogonal to."""
        mask = self.reward_mask()
        return (jnp.ones_like(self.origin()) if mask is None else mask) if sum_zero else self.invariant_direction()
