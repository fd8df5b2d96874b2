"""The estimator."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, add_diagonal
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.specialising import specialised
from rlhf_jax.base.errors import SettingError, is_concrete
from rlhf_jax.base.status import HasStatus
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.firth import differentiable_firth_optimum, minimise_firth
from rlhf_jax.estimation.multistart import minimise_from_many_starts
from rlhf_jax.likelihoods.base import Likelihood, accepts_host_data, prepare_host_data
from rlhf_jax.likelihoods.rankings import PlackettLuce
from rlhf_jax.solver.closure import convert_closure, solve_without_derivatives
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import find_geometry
from rlhf_jax.solver.implicit import differentiable_optimum
from rlhf_jax.solver.newton import Optimum, minimise
from rlhf_jax.solver.quasi_newton import minimise_by_short_cut

_PLACKETT_LUCE = PlackettLuce()


class Fit(eqx.Module, HasStatus):
    """An estimate, how the solver ended, and the settings that produced it. Check `converged` before using it.

    Attributes:
        theta: `[d]`: the reward's parameters, then any of the likelihood's own. It is NaN after invalid input. After
            any other failure it is the last iterate, which is no estimate.
        status: a `Status` code.
        ball_active: whether theta lies on the sphere.
        steps: how many the solver took.
        likelihood: as given to `fit`.
        bound: as given to `fit`.
        ridge: as given to `fit`.
        sum_zero: as given to `fit`.
        normal: `[d]`, the vector that theta was kept orthogonal to: ones for `sum_zero`, or else ones on any item
            effects.
        firth: as given to `fit`.
    """

    theta: Vector
    status: Int[Array, ""]
    ball_active: Bool[Array, ""]
    steps: Int[Array, ""]
    likelihood: Likelihood
    bound: Scalar | None
    ridge: Scalar
    sum_zero: bool = eqx.field(static=True)
    normal: Vector | None
    firth: bool = eqx.field(default=False, static=True)

    @property
    def reward(self) -> Vector:
        """The entries of theta that define the reward: all of them, unless the likelihood has parameters of its own."""
        return self.theta[..., : self.theta.shape[-1] - self.likelihood.extra_count]

    def plus_ridge(self, matrix: Matrix) -> Matrix:
        """A `[d, d]` matrix plus the Hessian of this fit's penalty."""
        return add_diagonal(matrix, jnp.where(jnp.arange(len(matrix)) < len(self.reward), self.ridge, 0))


class _Static(NamedTuple):
    sum_zero: bool
    firth: bool
    max_steps: int


@functools.partial(one_kernel, static=4)
def _minimise_wide(data: Data, likelihood: Likelihood, domain: Domain, start: Vector | None, max_steps: int) -> Optimum:
    """Newton's objective is a copy of the data, so it is built only if the short cut fails."""

    def by_newton() -> Optimum:
        return minimise(likelihood.objective(data), domain, start, max_steps)

    sampled = likelihood.sampled(data)
    return by_newton() if sampled is None else minimise_by_short_cut(sampled, domain, start, max_steps, by_newton)


@specialised
def _solve(data: Data, likelihood: Likelihood, limits: tuple, start: Vector | None, static: _Static) -> tuple:
    objective = likelihood.objective(data)
    origin = objective.origin()
    ridge, bound, start = jax.tree.map(lambda value: jnp.asarray(value, origin.dtype), (*limits, start))
    domain = Domain(ridge, bound, objective.plane_normal(static.sum_zero), objective.reward_mask())
    chex.assert_rank(jax.tree.leaves((ridge, bound)), 0)
    chex.assert_equal_shape(jax.tree.leaves((start, origin)))
    needs_table = (static.firth or not likelihood.convex) and isinstance(data, Rankings)
    table = tabulate(data, likelihood.extra_count) if needs_table else None  # type: ignore[arg-type]
    if static.firth:
        optimum = solve_without_derivatives(minimise_firth, objective, table, domain, static.max_steps)
    elif table is not None:
        optimum = solve_without_derivatives(
            minimise_from_many_starts, objective, table, domain, start, static.max_steps
        )
    elif domain.normal is None and likelihood.sampled(data) is not None:
        optimum = _minimise_wide(*lax.stop_gradient((data, likelihood, domain, start)), static.max_steps)
    else:
        optimum = solve_without_derivatives(minimise, objective, domain, start, static.max_steps)
    differentiate = differentiable_firth_optimum if static.firth else differentiable_optimum
    theta = differentiate(convert_closure(objective), domain, optimum)
    return theta, optimum.status, optimum.ball_active, optimum.steps, domain


@functools.partial(jax.jit, static_argnames="static")
def _fit(data: Data, likelihood: Likelihood, limits: tuple, start: Vector | None, static: _Static) -> Fit:
    theta, *found, domain = _solve(data, likelihood, limits, None if start is None else jnp.asarray(start), static)
    return Fit(
        likelihood.reported(theta, data),
        *found,
        likelihood,
        domain.bound,
        domain.ridge,
        static.sum_zero,
        domain.normal,
        static.firth,
    )  # type: ignore[call-arg]


def fit(
    data: Data,
    likelihood: Likelihood = _PLACKETT_LUCE,
    bound: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    sum_zero: bool = False,
    *,
    firth: bool = False,
    start: Vector | None = None,
    max_steps: int = 200,
) -> Fit:
    """Minimise the summed loss + ridge/2 |theta|^2 over |theta| <= bound.

    Where the data leave some direction free, the shortest optimum is returned: see `identification`. theta is
    differentiable in the features, the weights, the ridge, the bound and any value that the loss closes over.

    Args:
        data: `Rankings`, or `Demonstrations` for `MaxEnt`.
        likelihood: the loss; by default Plackett-Luce.
        bound: the radius of the ball, a positive scalar; by default there is none.
        ridge: a scalar that is not negative.
        sum_zero: keep the entries of theta summing to zero. This suits one-hot features only.
        firth: also subtract half the log-determinant of the loss's Hessian. The estimate is then finite even for
            separated data, and less biased, with no scale to choose. It needs a true likelihood, and no bound.
        start: `[d]`, a guess, such as a neighbouring fit. For a convex loss it changes only the time taken. For any
            other it is one more start.
        max_steps: the solver's limit; static.

    Returns:
        A `Fit`, with `theta` `[d]` and a `status` that says whether it is an estimate.
    """
    kind = type(likelihood)  # equinox takes a fifth of a small fit's time to bind each method
    kind.check(likelihood, data)
    if firth and (bound is not None or likelihood.is_exact(data) is False):
        cause = (
            "takes no bound, since its estimate is always finite"
            if bound is not None
            else f"needs a true likelihood, which {kind.__name__} is not on these data"
        )
        raise SettingError("firth", f"Firth's penalty {cause}")
    data = prepare_host_data(data, likelihood)
    with kind.as_it_is_now(likelihood, data):
        found = _fit(data, likelihood, (ridge, bound), start, _Static(sum_zero, firth, max_steps))
    if isinstance(ridge, int | float) and not is_concrete(found.ridge):
        # Under the caller's `jit`, a confidence set can then see that it has no ridge to allow for.
        return dataclasses.replace(found, ridge=np.asarray(ridge, found.theta.dtype))
    return found


@accepts_host_data
@jax.jit
def sigma_d(data: Data, likelihood: Likelihood = _PLACKETT_LUCE) -> Matrix:
    """The paper's Sigma_D: the mean outer product of the feature difference of two items of one query.

    Args:
        data: `Rankings`, or `Demonstrations` for `MaxEnt`.
        likelihood: the loss; by default Plackett-Luce.

    Returns:
        A matrix `[d, d]`.
    """
    return likelihood.summary(data).sigma


class Identification(NamedTuple):
    """How much of theta the queries can determine.

    Attributes:
        rank: the number of directions that they see.
        unidentified: `[d]`, the entries that can move without changing the loss.
    """

    rank: Int[Array, ""]
    unidentified: Bool[Array, " d"]  # entries that can move without changing the loss


@accepts_host_data
@functools.partial(jax.jit, static_argnames="sum_zero")
@specialised
def identification(data: Data, likelihood: Likelihood = _PLACKETT_LUCE, sum_zero: bool = False) -> Identification:
    """What the queries can and cannot determine, whatever their answers.

    Item effects are taken to sum to zero, so a connected comparison graph leaves none of them free.

    Args:
        data: `Rankings`, or `Demonstrations` for `MaxEnt`.
        likelihood: the loss; by default Plackett-Luce.
        sum_zero: as in `fit`.

    Returns:
        An `Identification`: the `rank`, and a mask `[d]` of the `unidentified` entries.
    """
    objective = likelihood.objective(lax.stop_gradient(data))
    origin = objective.origin()
    domain = Domain(origin[0], None, objective.plane_normal(sum_zero), objective.reward_mask())
    geometry = find_geometry(objective, objective.derivatives(origin)[1], domain, jnp.array(True))
    reward_count = len(origin) - likelihood.extra_count
    rank = jnp.sum(geometry.is_independent[:reward_count]) - int(domain.normal is not None)
    null_projector = add_diagonal(-geometry.projector, 1)
    return Identification(rank, jnp.any(null_projector != 0, axis=1)[:reward_count])
