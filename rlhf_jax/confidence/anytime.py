"""A confidence set that holds at every sample size at once, however the queries were chosen.

Let Z be the mean of exp(-loss) under the prior N(0, bound^2 / d). Z exp(loss at the truth) is a martingale of mean one,
so by Ville's inequality the truth's loss ever exceeds log(1 / delta) - log Z with chance at most delta. A Gaussian
around the posterior's mode bounds -log Z from above in closed form.
"""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Scalar, Vector, add_diagonal, diagonal, inner, sum_of_products
from rlhf_jax.backend.algebra.reductions import total
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import FailureRate
from rlhf_jax.confidence.likelihood_region import LikelihoodRegion
from rlhf_jax.confidence.region import Region, replace_infinite_bound
from rlhf_jax.confidence.rules import Rule, has_counts, require_counts, require_finite_bound
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.ranking_table import RankingTable, tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.fit import Fit, fit
from rlhf_jax.likelihoods.objectives.choices import choices_in, stage_chances
from rlhf_jax.likelihoods.objectives.excess import ExcessLoss
from rlhf_jax.likelihoods.query_summary import plackett_luce_on
from rlhf_jax.likelihoods.rankings import PairwiseSplit, PlackettLuce

_SPREADS = np.array([1, 1 / 2, 1 / 4, 1 / 8])  # multiples of the Laplace covariance that are tried
_WHOLE_BALL = 1e9  # a level that no loss reaches, and that the planner can still divide by


def _log_mean_exp(chances: Float[Array, "stages K n"], values: Float[Array, "stages K n"]) -> Float[Array, "stages n"]:
    """For values that are not negative. They are tiny in large samples, and can be huge in small ones."""
    values = jnp.where(chances > 0, values, 0)
    shift = jax.lax.stop_gradient(jnp.max(values, axis=1, keepdims=True))
    near = jnp.log1p(jnp.sum(chances * jnp.expm1(jnp.minimum(values, 30)), axis=1))
    far = shift[:, 0] + jnp.log(jnp.sum(chances * jnp.exp(values - shift), axis=1))
    return jnp.where(shift[:, 0] < 30, near, far)


def evidence_bound(table: RankingTable, mode: Vector, precision: Scalar, normal: Vector | None) -> Scalar:
    """An upper bound of -log Z less the loss at `mode`, for the prior N(0, I / precision) on the plane.

    It is the variational bound for N(mode, c S), with S the Laplace covariance, and Jensen's inequality in each choice.
    Any `mode` gives a true bound.
    """
    factor = cholesky(add_diagonal(plackett_luce_on(table).derivatives(mode)[1], precision) / precision)
    relative, log_det = factor.solve(jnp.eye(len(mode), dtype=mode.dtype)), -jnp.sum(jnp.log(factor.pivots))
    if normal is not None:
        along = inner(relative, normal)
        relative -= jnp.outer(along, along) / inner(along, normal)
        log_det -= jnp.log(inner(along, normal) / inner(normal, normal))
    free, choices = len(mode) - (normal is not None), choices_in(table, mode)
    # At each stage, the variance under S of each item's reward less the mean reward of the items left.
    products, chances = table.slot_products(relative / precision), stage_chances(choices)[:-1]
    with_mean = sum_of_products(jnp.moveaxis(chances, 1, 0)[:, :, None], products[:, None])
    variances = jnp.diagonal(products).T - 2 * with_mean + jnp.sum(chances * with_mean, axis=1, keepdims=True)

    def at(spread: Scalar) -> Scalar:
        expected = total(_log_mean_exp(chances, spread / 2 * jnp.maximum(variances, 0))[None], choices.made)[0]
        squares = spread * jnp.sum(diagonal(relative)) + precision * inner(mode, mode)
        return expected + (squares - free * (1 + jnp.log(spread)) - log_det) / 2

    return jnp.nanmin(jax.lax.map(at, jnp.asarray(_SPREADS, mode.dtype)))


class Anytime(Rule, accepts_padding=True):
    """The likelihood set that holds at every n at once, under any adaptive choice of queries and any stopping rule.

    It needs Plackett-Luce answers (pairs, or full, top-m or ragged rankings), a truth within the fit's `bound`, and
    weights that are counts. Other weights raise `InputError`, or under `jit` give the whole ball. The set does not
    depend on the fit's ridge.

    Attributes:
        delta: the chance that the set ever misses the truth.
        outer: give the set's outer `Ellipsoid` in place of the `LikelihoodRegion` itself.
    """

    needs_original_data: ClassVar[bool] = True
    needs_finite_bound: ClassVar[bool] = True
    reads_gaps: ClassVar[bool] = True

    delta: FailureRate = 0.05
    outer: bool = eqx.field(default=False, static=True)

    def check(self, data: Data) -> None:
        require_counts(data, "Anytime")

    def __call__(self, original: Fit, data: Data) -> Region:
        kind, normal = type(original.likelihood), original.normal
        if not isinstance(data, Rankings) or not (
            kind is PlackettLuce or (kind is PairwiseSplit and data.shape[1] == 2)
        ):
            raise InputError(f"Anytime holds only for the Plackett-Luce likelihood, and not for {kind.__name__}.")
        bound, is_infinite = replace_infinite_bound(require_finite_bound(original, self))
        precision = (len(original.theta) - (normal is not None)) / bound**2
        center = fit(data, bound=bound, sum_zero=original.sum_zero, start=original.theta).theta
        mode = fit(data, ridge=precision, sum_zero=original.sum_zero, start=center).theta
        table = tabulate(dataclasses.replace(data, extras=None))
        above_best = ExcessLoss.around(table, center)(mode - center) + evidence_bound(table, mode, precision, normal)
        level = jnp.where(
            has_counts(data) & ~is_infinite,
            jnp.maximum(above_best, 0) - jnp.log(self.delta),
            _WHOLE_BALL + 0 * above_best,
        )
        bound = jnp.where(is_infinite, jnp.inf, bound)
        region = LikelihoodRegion(center, table, level.astype(center.dtype), bound=bound, normal=normal)
        return region.outer_ellipsoid() if self.outer else region
