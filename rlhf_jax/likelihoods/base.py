"""What the fit and the confidence sets need from a loss."""

import abc
import contextlib
import functools
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast

import jax
from jaxtyping import Array, ArrayLike, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector
from rlhf_jax.backend.specialising import Function, specialised
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Stage
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.host_data import call_with_converted, center_host_data, convert_host_data
from rlhf_jax.data.mdp import MDP
from rlhf_jax.solver.objective import Objective
from rlhf_jax.solver.quasi_newton import Sampled

Accepted = TypeVar("Accepted", bound=Data)
Theorem = Literal["pairs", "full", "split", "trajectories", "choice", "maxent"]


class QuerySummary(NamedTuple):
    """The quantities of a data set that the paper's theorems are stated in."""

    sigma: Matrix  # Sigma_D
    n: Scalar
    feature_bound: Scalar  # L
    log_choices: Scalar  # log K, or the log of the number of trajectories
    theorem: Theorem
    single_choices: ArrayLike = False  # whether every query shows only its winner


class Concentration(NamedTuple):
    """Constants of one observation on the ball, in units of Sigma_D, from which certified radii follow."""

    log_curvature: Scalar  # a lower bound on the Hessian
    log_noise: Scalar  # the sub-Gaussian scale of the score


def prepare_host_data(data: Any, likelihood: "Likelihood | None") -> Any:
    """The data, such that this loss keeps its accuracy in 32 bits. A user's own `objective` may read raw features."""
    is_built_in = likelihood is None or type(likelihood).objective.__module__.startswith("rlhf_jax.")
    return center_host_data(data) if is_built_in else convert_host_data(data)


def accepts_host_data(kernel: Function) -> Function:
    """Apply `prepare_host_data` to a kernel's arguments, before JAX narrows them."""

    @functools.wraps(kernel)
    def call_kernel(*arguments: Any, **keywords: Any) -> Any:
        likelihood = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Likelihood)), None)
        return call_with_converted(kernel, lambda value: prepare_host_data(value, likelihood), arguments, keywords)

    return cast(Function, call_kernel)


class Likelihood(Stage, Generic[Accepted]):
    """A loss that is a weighted sum over the rows of a data set.

    Attributes:
        accepts: the class of its data, `Rankings` or `Demonstrations`.
        convex: whether it is known to be convex. If so a fit takes one start, which may be another fit's estimate.
        reads_round: whether it may read the extra `round`. If not, equal answers can share a row.
    """

    accepts: ClassVar[type]
    convex: ClassVar[bool] = False
    reads_round: ClassVar[bool] = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # The short cut restates one class's objective, so a subclass with another does not inherit it.
        if "objective" in vars(cls) and "sampled" not in vars(cls):
            cls.sampled = Likelihood.sampled  # type: ignore[method-assign]

    @property
    def extra_count(self) -> int:
        """How many entries theta has after those of the reward. No ridge, ball or plane acts on them."""
        return 0

    def parameter_count(self, data: Accepted) -> int:
        """The length of theta."""
        return len(jax.eval_shape(lambda data: self.objective(data).origin(), data))

    @abc.abstractmethod
    def objective(self, data: Accepted) -> Objective:
        """The summed loss on these data as a function of theta, as the solver sees it."""

    def sampled(self, data: Accepted) -> Sampled | None:
        """The same loss, prepared for the solver's short cut on many features. By default there is none."""
        return None

    @abc.abstractmethod
    def scores(self, theta: Vector, data: Accepted) -> Float[Array, "n d"]:
        """The gradient at theta `[d]` of each row's loss, without its weight, as `[n, d]`."""

    @abc.abstractmethod
    def summary(self, data: Accepted) -> QuerySummary:
        """Sigma_D and the other facts about the queries that the paper's theorems use."""

    def is_exact(self, data: Accepted) -> ArrayLike:
        """Whether this is a true log-likelihood, whose Hessian is also the covariance of its score."""
        return False

    def concentration(self, data: Accepted, bound: Scalar) -> Concentration:
        """The constants from which `Certified` finds its radius on a ball of this radius. By default there are none."""
        raise InputError(f"No certified radius is known for {type(self).__name__}; use Wald.")

    def reported(self, theta: Vector, data: Accepted) -> Vector:
        """The estimate `[d]` that a fit returns, given the objective's minimiser. By default they are the same."""
        return theta

    def within(self, env: MDP | None) -> "Likelihood":
        """This loss for a simulated environment, which a config cannot name in advance."""
        return self

    def check(self, data: Accepted) -> None:
        """Raise `InputError` for faults that can be named because the data are not traced."""
        if not isinstance(data, self.accepts):
            raise InputError(
                f"{type(self).__name__} needs {self.accepts.__name__}, not {type(data).__name__}. Episodes take "
                'MaxEnt; in a config, likelihood = "max_ent" goes with queries = "expert_episodes".'
            )

    def as_it_is_now(self, data: Accepted) -> contextlib.AbstractContextManager:
        """A context for jitted kernels, in which this loss is not taken for what it computed at an earlier call."""
        return contextlib.nullcontext()

    @accepts_host_data
    @specialised
    def loss(self, theta: Vector, data: Accepted) -> Scalar:
        """The weighted sum of the rows' losses at theta `[d]`, as a scalar."""
        return self.objective(data).loss(theta)

    @accepts_host_data
    @specialised
    def gradient(self, theta: Vector, data: Accepted) -> Vector:
        """The gradient of `loss`, `[d]`."""
        return self.objective(data).gradient(theta)

    @accepts_host_data
    @specialised
    def hessian(self, theta: Vector, data: Accepted) -> Matrix:
        """The Hessian of `loss`, `[d, d]`."""
        return self.objective(data).derivatives(theta)[1]
