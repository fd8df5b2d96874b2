"""Dueling bandits: each round a context is drawn, a rule picks two of its arms, and one answer comes back."""

import abc
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.backend.algebra.linalg import Matrix, Vector, combine, sum_of_products
from rlhf_jax.backend.algebra.reductions import column_maxima
from rlhf_jax.backend.loops import when
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Positive, Stage
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.confidence.region import Region
from rlhf_jax.confidence.rules import Credible, Rule
from rlhf_jax.confidence.widths import (
    Arms,
    compute_damped_half_widths,
    compute_whitening,
    project_arms,
    project_on_null_space,
)
from rlhf_jax.estimation.fit import Fit
from rlhf_jax.simulation.guard import call, name_of, require_shape
from rlhf_jax.simulation.problems.base import Queries
from rlhf_jax.simulation.rounds import Round, StatefulQueryRule
from rlhf_jax.simulation.source import Source

Pair = Int[Array, " 2"] | tuple[Int[Array, ""], Int[Array, ""]]

# A rule that compares infinite widths would pick the same pair in every round. These finite substitutes keep an order.
_MAX_RADIUS = 1e6  # exceeds any reward difference in standard errors
_NULL_SPACE_SD = 1e20  # of Thompson's samples along an unbounded direction; exceeds any reward difference


class DuelRule(Stage):
    """Picks the two arms of a duel.

    Attributes:
        needs: the region that it is given: the method's own, the credible set under its ridge, or nothing at all.
    """

    needs: ClassVar[Literal["region", "credible", "nothing"]] = "region"

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        """Two indices among the features `[A, d]` of this context's arms. They may be equal."""


@one_kernel  # or else each would be computed again for every other arm
def _rewards(theta: Vector, candidates: Arms) -> Float[Array, " A"]:
    return combine(theta, candidates.T)


def _compute_ordered_widths(region: Region, candidates: Arms) -> Float[Array, "A A"]:
    """`pair_half_widths`, with finite values for unbounded pairs that exceed every bounded pair's score."""
    half_widths, is_unbounded, has_null_space = compute_damped_half_widths(region, candidates)

    def scale_unbounded(_: None, half_widths: Float[Array, "A A"]) -> Float[Array, "A A"]:
        largest_bounded = jnp.max(column_maxima(jnp.where(is_unbounded, 0, half_widths)))
        smallest_unbounded = -jnp.max(column_maxima(jnp.where(is_unbounded, -half_widths, -jnp.inf)))
        # A score adds at most two rewards to a width. The outer factor makes the inequality strict.
        required_width = 2 * (largest_bounded + 2 * jnp.ptp(_rewards(region.center, candidates)))
        return half_widths * jnp.where(is_unbounded, jnp.maximum(required_width / smallest_unbounded, 1), 1)

    return when(has_null_space, scale_unbounded, None, half_widths, half_widths)


def _limit_radius(region: Region) -> Region:
    """An ellipsoid with its radius at most `_MAX_RADIUS`; any other region unchanged."""
    if not isinstance(region, Ellipsoid):
        return region
    return eqx.tree_at(lambda ellipsoid: ellipsoid.radius, region, jnp.minimum(region.radius, _MAX_RADIUS))


def _best_pair(scores: Float[Array, "A A"]) -> Pair:
    """The first best entry of a symmetric matrix. Two short searches take less time than one long one."""
    first = jnp.argmax(column_maxima(scores))
    return first, jnp.argmax(scores[first])


class Uniform(DuelRule):
    """Any two different arms."""

    needs: ClassVar[Literal["region", "credible", "nothing"]] = "nothing"

    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        count = len(candidates)
        first, onward = (draws.uniform(key, (1, 2))[0] * jnp.array([count, count - 1])).astype(jnp.int32)
        return first, (first + 1 + onward) % count


class MaxInP(DuelRule):
    """Among the arms that could still beat every other, the pair whose gap is least certain."""

    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        rewards, widths = _rewards(region.center, candidates), _compute_ordered_widths(region, candidates)
        plausible = column_maxima(rewards[:, None] - rewards - widths) <= 0
        return _best_pair(jnp.where(plausible & plausible[:, None], widths, -1))


class PairUCB(DuelRule):
    """The pair with the largest sum of both rewards and their gap's half-width."""

    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        rewards = _rewards(region.center, candidates)
        return _best_pair(rewards + rewards[:, None] + _compute_ordered_widths(region, candidates))


class MaxMinLCB(DuelRule):
    """The leader whose worst lower bound against any arm is largest, and that arm."""

    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        rewards = _rewards(region.center, candidates)
        lower = (
            rewards - rewards[:, None] - _compute_ordered_widths(region, candidates)
        )  # of each column against each row
        leader = jnp.argmin(column_maxima(-lower))
        return leader, jnp.argmin(lower[:, leader])


class Thompson(DuelRule):
    """The best arm under each of two draws from the credible set's Gaussian."""

    needs: ClassVar[Literal["region", "credible", "nothing"]] = "credible"

    def __call__(self, key: PRNGKeyArray, fit: Fit, region: Region, candidates: Arms) -> Pair:
        assert isinstance(region, Ellipsoid)
        noise, whitening = draws.normal(key, (2, len(region.center))), compute_whitening(region.metric)
        arms = project_arms(whitening.root, candidates) + _NULL_SPACE_SD * project_on_null_space(whitening, candidates)
        return jnp.argmax(
            _rewards(region.center, candidates) + sum_of_products(noise.T[:, :, None], arms[:, None]), axis=1
        )


class Duel(StatefulQueryRule):
    """One pair a round, picked by `rule` in a context that is drawn by its chance.

    With a `width` w, the rule's region is the ellipsoid of radius w and metric ridge I + the sum of z z' over the
    gaps z asked about so far. Without one it is the method's own confidence region.
    """

    finite: ClassVar[bool] = True

    rule: DuelRule = eqx.field(default_factory=MaxInP)
    width: Positive | None = None

    @property
    def fixed_design(self) -> bool:  # type: ignore[override]
        return self.rule.needs == "nothing"

    def check(self, source: Source) -> None:
        learner = source.learner
        if source.K != 2 or self.batch != 1:
            raise SettingError("queries", "a duel asks about one pair a round, so it needs K = 2 and batch = 1")
        if self.width is not None and self.rule.needs != "region":
            raise SettingError("queries.width", f"it has no effect on the rule {name_of(self.rule)}; leave it out")
        if learner and self.rule.needs != "nothing" and not (learner.ridge or learner.bound or learner.firth):
            raise SettingError("ridge", "the first rounds have no estimate without a ridge (say 1), a bound or firth")

    def confidence_of(self, source: Source) -> Rule | None:
        return Credible() if self.rule.needs == "credible" else source.confidence

    def init(self, key: PRNGKeyArray, round: Round) -> Matrix:
        env = round.instance.known_env()
        if env.horizon > 1:
            raise SettingError("queries", "a duel needs a bandit problem")
        return round.learner.ridge * jnp.eye(env.features.shape[-1], dtype=env.features.dtype)

    def step(self, key: PRNGKeyArray, state: Matrix, round: Round) -> tuple[Matrix, Queries]:
        env, (context_key, rule_key) = round.instance.known_env(), jax.random.split(key)
        context = (
            draws.pick(draws.uniform(context_key, (1,)), env.start) if len(env.start) > 1 else jnp.zeros(1, jnp.int32)
        )
        arms = jnp.arange(env.features.shape[1])
        if env.available is not None:  # an arm that is not there stands in for the first that is
            arms = jnp.where(env.available[context[0]], arms, jnp.argmax(env.available[context[0]]))
        candidates = env.features[context[0]] if env.available is None else env.features[context[0], arms]
        fit = None if self.rule.needs == "nothing" else round.fit
        region = fit and (
            _limit_radius(round.region) if self.width is None else Ellipsoid(fit.reward, state, self.width)
        )
        pair = call(
            "duel rule",
            lambda *given: jnp.asarray(self.rule(*given)),
            rule_key,
            fit,
            region,
            candidates,
            name=self.rule,
        )
        require_shape("duel rule", self.rule, pair, (2,))
        pair = pair.astype(jnp.int32)
        if self.rule.needs == "nothing" and env.available is not None:
            pair = draws.distinct(rule_key, jnp.sum(env.available[context], axis=1), 2)[0]
            pair = jnp.argsort(~env.available[context[0]], stable=True)[jnp.maximum(pair, 0)]
        gap = candidates[pair[0]] - candidates[pair[1]]
        return state + jnp.outer(gap, gap), round.instance.queries_at(context, arms[pair][None])
