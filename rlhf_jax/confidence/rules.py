"""Rules that turn a fit into a confidence set."""

import abc
import dataclasses
import functools
from typing import ClassVar

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, add_diagonal, inner, matmul, norm, safe_sqrt
from rlhf_jax.backend.algebra.subspace import generalised_inverse, on_plane, spectrum
from rlhf_jax.backend.loops import choose
from rlhf_jax.base.errors import SettingError, is_concrete, refuse_faults
from rlhf_jax.base.settings import FailureRate, NonNegative, Stage
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.confidence.quantiles import chi_square_quantile, ratio_quantile
from rlhf_jax.confidence.region import Region, contains, is_infinite_bound, replace_infinite_bound
from rlhf_jax.confidence.theorems import hardness_of, log_hardness, radius_from
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.host_data import attach_host_differences
from rlhf_jax.data.ranking_table import known_gaps, with_gaps
from rlhf_jax.data.rankings import TIED, row_weights
from rlhf_jax.estimation.bootstrap import refit
from rlhf_jax.estimation.covariance import (
    independent_units,
    leverage_correction,
    needs_sandwich,
    sandwich_precision,
    score_covariance,
)
from rlhf_jax.estimation.fit import Fit
from rlhf_jax.likelihoods.base import QuerySummary, Theorem


class Rule(Stage):
    """A recipe that turns a fit into a confidence region.

    Attributes:
        needs_fixed_design: it holds only if no query depends on an earlier answer.
        needs_original_data: it does not hold for data that an estimator has reweighted or changed.
        needs_finite_bound: it holds only for a fit with a finite `bound`.
        reads_gaps: it takes the data as they are, and so may reuse the fit's copy of the feature differences.
    """

    needs_fixed_design: ClassVar[bool] = False
    needs_original_data: ClassVar[bool] = False
    needs_finite_bound: ClassVar[bool] = False
    reads_gaps: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, fit: Fit, data: Data) -> tuple[Matrix, Scalar] | Region:
        """The region for this fit to these data.

        Returns:
            A `Region`; or a metric `[d, d]` and a radius, for an ellipsoid around the fit within its ball and plane.
        """

    def check(self, data: Data) -> None:
        """Raise `InputError` for faults that can be named because the data are not traced."""

    def centred_on(self, fit: Fit, data: Data) -> Fit:
        """The fit that the set surrounds, given one whose ridge may not be zero."""
        return fit


def require_finite_bound(fit: Fit, rule: Rule) -> Scalar:
    """`fit.bound`, or `SettingError` if it is None, or is concrete and infinite. A rule must handle a traced one."""
    if fit.bound is None:
        raise SettingError("bound", f"{type(rule).__name__} needs a fit with a bound")
    if _has_concrete_infinite_bound(fit):
        raise SettingError(
            "bound",
            f"{type(rule).__name__} needs a bound whose square is finite in {fit.theta.dtype}, "
            f"but bound={np.max(fit.bound):g}",
        )
    return fit.bound


def _has_concrete_infinite_bound(fit: Fit) -> bool:
    return fit.bound is not None and is_concrete(fit.bound) and is_infinite_bound(np.asarray(fit.bound)).all()


class _FromGaps(Rule):
    reads_gaps: ClassVar[bool] = True


def _free_dimensions(fit: Fit) -> int:
    return len(fit.reward) - (fit.normal is not None)


def _precision(fit: Fit, data: Data, with_leverage: bool) -> Matrix:
    """H + ridge, or for a sandwich (H + ridge) (G + ridge)^-1 (H + ridge)."""
    precision, sandwich = fit.plus_ridge(fit.likelihood.hessian(fit.theta, data)), needs_sandwich(fit, data)
    if sandwich is False:
        return precision
    scores = fit.plus_ridge(score_covariance(fit.likelihood, fit.theta, data))
    if with_leverage and data.cluster is not None:
        scores = scores + leverage_correction(fit, data, precision, independent_units(data))
    return jnp.where(sandwich, sandwich_precision(precision, fit.normal, scores), precision)


def _without_ridge(fit: Fit) -> Fit:
    return dataclasses.replace(fit, ridge=jnp.zeros_like(fit.ridge))


def _posterior_precision(fit: Fit, data: Data) -> Matrix:
    return fit.plus_ridge(_precision(_without_ridge(fit), data, with_leverage=False))


def sandwich_quantile(free: int, delta: Scalar, units: ArrayLike, clustered: bool) -> Scalar:
    """Hotelling's squared radius, which allows for a sandwich that is estimated from only so many units."""
    if not free:
        return jnp.zeros_like(delta)
    count = jnp.asarray(units, delta.dtype)
    enough = count - free >= 0.999
    # A clustered sandwich already has the factor units / (units - 1).
    squared = (count - clustered) * ratio_quantile(free, jnp.where(enough, count - free, 1), delta)
    return jnp.where(enough, squared, jnp.inf)


class Wald(_FromGaps, accepts_padding=True):
    """The large-sample set of level 1 - delta, with the sandwich where the loss is no likelihood.

    A ridge biases the estimate. With a bound, the radius grows by the most that this can be. Without one nothing limits
    the bias, so the set is that of the fit without the ridge. `Credible` is the narrower, ridge-shaped set.

    Attributes:
        delta: the chance that the set misses the truth.
    """

    delta: FailureRate = 0.05

    def centred_on(self, fit: Fit, data: Data) -> Fit:
        if fit.bound is not None:
            return fit

        def unpenalised() -> Fit:
            plain = refit(_without_ridge(fit), data, data.weight)
            return choose(fit.converged & plain.converged, plain, fit)  # else the ridge stays: an infinite radius

        return lax.cond(fit.ridge > 0, unpenalised, lambda: fit)

    def __call__(self, fit: Fit, data: Data) -> tuple[Matrix, Scalar]:
        free, delta = _free_dimensions(fit), jnp.asarray(self.delta, fit.theta.dtype)
        squared, sandwich = chi_square_quantile(free, delta), needs_sandwich(fit, data)
        if sandwich is not False:
            widened = sandwich_quantile(free, delta, independent_units(data), data.cluster is not None)
            squared = jnp.where(sandwich, widened, squared)
        bias = safe_sqrt(fit.ridge) * jnp.where(fit.ridge > 0, jnp.inf if fit.bound is None else fit.bound, 0)
        return _precision(fit, data, with_leverage=True), jnp.sqrt(squared) + bias


class Credible(_FromGaps, accepts_padding=True):
    """The Laplace set of posterior mass 1 - delta under the ridge's prior, N(0, I / ridge).

    It holds the truth that often on average over the prior, and far less often for a theta that the prior finds large.

    Attributes:
        delta: the chance that the set misses the truth.
    """

    delta: FailureRate = 0.05

    def __call__(self, fit: Fit, data: Data) -> tuple[Matrix, Scalar]:
        squared = chi_square_quantile(_free_dimensions(fit), jnp.asarray(self.delta, fit.theta.dtype))
        return _posterior_precision(fit, data), jnp.sqrt(squared)


class StandardErrors(_FromGaps, accepts_padding=True):
    """`Credible`'s metric with a set radius: each lower bound is that many standard errors below the estimate.

    Attributes:
        count: how many standard errors.
    """

    count: NonNegative = 1.0

    def __call__(self, fit: Fit, data: Data) -> tuple[Matrix, Scalar]:
        return _posterior_precision(fit, data), jnp.asarray(self.count)


class _SigmaRule(_FromGaps):
    """The metric is Sigma_D + lam I, where lam defaults to 1/n."""

    delta: FailureRate = 0.05
    lam: NonNegative | None = None

    @abc.abstractmethod
    def radius(self, fit: Fit, data: Data, summary: QuerySummary, lam: Scalar) -> Scalar:
        """The radius in the metric Sigma_D + lam I."""

    def __call__(self, fit: Fit, data: Data) -> tuple[Matrix, Scalar]:
        summary = fit.likelihood.summary(data)
        lam = 1 / summary.n if self.lam is None else jnp.asarray(self.lam, fit.theta.dtype)
        return add_diagonal(summary.sigma, lam), self.radius(fit, data, summary, lam)


class Scaled(_SigmaRule, accepts_padding=True):
    """The radius constant * sqrt((d + log(1/delta)) / n): a tuning knob with no guarantee.

    Attributes:
        delta: the chance that the set misses the truth.
        lam: added to the diagonal of Sigma_D to make the metric; by default 1/n.
        constant: the factor on the radius.
    """

    constant: NonNegative = 1.0

    def radius(self, fit: Fit, data: Data, summary: QuerySummary, lam: Scalar) -> Scalar:
        return self.constant * radius_from(jnp.zeros_like(lam), summary.n, len(fit.reward), self.delta, 0)


class Paper(_SigmaRule, accepts_padding=True):
    """The radius as the paper prints it.

    Attributes:
        delta: the chance that the set misses the truth.
        lam: added to the diagonal of Sigma_D to make the metric; by default 1/n.
        constant: the paper's unspecified C.
        feature_bound: L; by default the length of the longest feature vector in the data.
        theorem: as in `estimation_bound`. By default it follows from the likelihood and the depth.
    """

    needs_finite_bound: ClassVar[bool] = True

    constant: NonNegative = 1.0
    feature_bound: NonNegative | None = None
    theorem: Theorem | None = eqx.field(default=None, static=True)

    def radius(self, fit: Fit, data: Data, summary: QuerySummary, lam: Scalar) -> Scalar:
        bound, is_infinite = replace_infinite_bound(require_finite_bound(fit, self))
        reach = bound * (summary.feature_bound if self.feature_bound is None else self.feature_bound)
        if self.theorem is None:
            log_factor = hardness_of(summary, reach)
        else:
            log_factor = log_hardness(self.theorem, reach, summary.log_choices)
        radius = radius_from(log_factor, summary.n, len(fit.reward), self.delta, jnp.sqrt(lam) * bound)
        return jnp.where(self.constant == 0, 0, jnp.where(is_infinite, jnp.inf, self.constant * radius))


def has_counts(data: Data) -> Bool[Array, ""]:
    return jnp.all(row_weights(data) % 1 == 0)


def require_counts(data: Data, who: str) -> None:
    """Refuse data that are not a number of independent answers with a winner, as far as that shows before tracing."""
    if data.cluster is not None:
        raise SettingError("confidence", f"{who} needs independent rows; use Wald on clusters")
    if TIED in (getattr(data, "extras", None) or ()):
        raise SettingError("confidence", f"{who} does not cover ties; use Wald")
    if data.weight is not None and is_concrete(data.weight):
        refuse_faults(
            {f"{who} needs weights that are counts, which half wins are not": np.asarray(data.weight) % 1 > 0}
        )


def _distance_from_optimal(fit: Fit, data: Data, bound: Scalar) -> Scalar:
    """The most that the objective's tangent falls within the domain: zero at the optimum, and infinite outside."""
    gradient = on_plane(fit.likelihood.gradient(fit.theta, data) + fit.ridge * fit.theta, fit.normal)
    domain = Ellipsoid(fit.theta, jnp.zeros(fit.theta.shape * 2), 0.0, bound, normal=fit.normal)
    gap = jnp.maximum(inner(gradient, fit.theta) + bound * norm(gradient), 0)
    return jnp.where(contains(domain, fit.theta), gap, jnp.inf)


class Certified(_SigmaRule, accepts_padding=True):
    """A radius with explicit constants that holds at every n, for a fixed design and a truth in the domain.

    Weights must be counts: others raise `InputError`, or under `jit` give an infinite radius. For an estimate that is
    not the optimum of these data, the radius grows by as much as the proof needs.

    Attributes:
        delta: the chance that the set misses the truth.
        lam: added to the diagonal of Sigma_D to make the metric; by default 1/n.
    """

    needs_fixed_design: ClassVar[bool] = True
    needs_original_data: ClassVar[bool] = True
    needs_finite_bound: ClassVar[bool] = True

    def check(self, data: Data) -> None:
        require_counts(data, "The Certified radius")

    def radius(self, fit: Fit, data: Data, summary: QuerySummary, lam: Scalar) -> Scalar:
        bound, is_infinite = replace_infinite_bound(require_finite_bound(fit, self))
        log_curvature, log_noise = fit.likelihood.concentration(data, bound)
        rank, surprise = spectrum(summary.sigma).rank.astype(lam.dtype), -jnp.log(self.delta)
        chi = rank + 2 * jnp.sqrt(rank * surprise) + 2 * surprise
        noise = jnp.exp(log_noise - log_curvature + jnp.log(chi / summary.n) / 2)
        excess = fit.ridge * bound**2 + 4 * _distance_from_optimal(fit, data, bound)
        log_bias = (jnp.log(jnp.where(excess > 0, excess, 1) / summary.n) - log_curvature) / 2
        bias = jnp.where(excess > 0, jnp.exp(log_bias), 0)
        radius = jnp.hypot((noise + jnp.hypot(noise, bias)) / 2, 2 * jnp.sqrt(lam) * bound)
        return jnp.where(has_counts(data) & ~is_infinite, radius, jnp.inf)


_WALD = Wald()


def of_reward_alone(metric: Matrix, count: int) -> Matrix:
    """The metric of the first entries of theta, whatever values the others take: a Schur complement."""
    mixed, other = metric[:count, count:], metric[count:, count:]
    return metric[:count, :count] - matmul(mixed, matmul(generalised_inverse(other, spectrum(other)), mixed.T))


@functools.partial(jax.jit, static_argnames="unpenalised")
def _confidence_set(fit: Fit, data: Data, rule: Rule, unpenalised: bool) -> Region:
    gaps = getattr(data, "gaps", None)
    data = with_gaps(data, (known_gaps(data) if gaps is None else gaps) if rule.reads_gaps else None)
    fit = fit if unpenalised else rule.centred_on(fit, data)
    if isinstance(found := rule(fit, data), Region):
        return found
    (metric, radius), count = found, len(fit.reward)
    metric = of_reward_alone(metric, count) if jnp.shape(metric) == fit.theta.shape * 2 != (count,) * 2 else metric
    chex.assert_shape([metric, jnp.asarray(radius)], [(count,) * 2, ()])
    normal = None if fit.normal is None else fit.normal[:count]
    return Ellipsoid(fit.reward, metric, jnp.where(fit.converged, radius, jnp.inf), fit.bound, fit.sum_zero, normal)


def confidence_set(fit: Fit, data: Data, rule: Rule = _WALD) -> Region:
    """The confidence region of the reward's parameters, cut by the fit's own ball and plane.

    A failed fit supports no claim, so its ellipsoid has an infinite radius. `Paper`, `Certified` and `Anytime` need a
    finite `bound`: an infinite one raises `InputError`, or if it is traced gives an unbounded region.

    Args:
        fit: from `fit`.
        data: the data that it was fitted to.
        rule: by default the Wald set of level 0.95.

    Returns:
        An `Ellipsoid` in d dimensions, unless the rule makes another `Region`.
    """
    rule.check(data)
    if rule.needs_finite_bound:
        require_finite_bound(fit, rule)
    elif _has_concrete_infinite_bound(fit):
        fit = dataclasses.replace(fit, bound=None)
    unpenalised = is_concrete(fit.ridge) and not np.asarray(fit.ridge).any()
    with fit.likelihood.as_it_is_now(data):
        return _confidence_set(fit, attach_host_differences(data), rule, unpenalised)
