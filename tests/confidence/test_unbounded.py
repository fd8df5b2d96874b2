"""Regions that are unbounded along some direction, or that come from a fit with an infinite bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.simulation import duels
from tests import oracles

# The metrics below identify the first two differences from arm 0, and not the last.
ARMS = np.array([[0, 0, 0], [1, 2, 0], [0, 1, 1], [2, -1, 1]], np.float32)
IS_UNBOUNDED = (np.arange(4) == 3) != (np.arange(4) == 3)[:, None]
METRIC = ARMS[1:3].T @ ARMS[1:3]


@pytest.mark.parametrize("weight", [1e-14, 1, 1e4, 1e12])
@pytest.mark.parametrize("scales", [np.ones(3), np.array([1e-4, 1, 1e4])], ids=["unit", "mixed"])
def test_half_widths_are_infinite_exactly_along_unbounded_directions(weight, scales):
    region, arms = rj.Ellipsoid(np.zeros(3), weight * METRIC * np.outer(scales, scales), 2.0), ARMS * scales
    differences = (ARMS[:, None] - ARMS).astype(float)
    variances = np.einsum("ijd,de,ije->ij", differences, np.linalg.pinv(METRIC.astype(float)), differences) / weight
    expected = 2 * np.sqrt(np.where(IS_UNBOUNDED, np.inf, variances))
    assert_allclose(rj.pair_half_widths(region, arms), expected, rtol=1e-4)
    assert_allclose([rj.suboptimality_bound(region, arm) for arm in arms], 2 * expected[0], rtol=1e-4)
    assert_allclose([rj.concentratability(region.metric, arm) for arm in arms], expected[0] / 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("metric", "radius", "expected"),
    [(np.eye(3), np.inf, np.inf), (0 * METRIC, 1, np.inf), (METRIC, 0, 0), (np.nan * METRIC, 1, np.nan)],
)
def test_half_widths_of_degenerate_ellipsoids(metric, radius, expected):
    half_widths = rj.pair_half_widths(rj.Ellipsoid(np.zeros(3), metric, radius), ARMS)
    assert_allclose(half_widths[~np.eye(4, dtype=bool)], expected)
    assert np.isnan(expected) or not np.diag(half_widths).any()


def test_bounded_half_width_has_a_gradient_beside_unbounded_ones():
    def compute_width(weight):
        return rj.pair_half_widths(rj.Ellipsoid(np.zeros(3), weight * METRIC, 2.0), ARMS)[0, 1]

    assert_allclose(jax.grad(compute_width)(4.0), -1 / 8, rtol=1e-4)


@pytest.mark.parametrize("rule", [duels.MaxInP(), duels.PairUCB(), duels.MaxMinLCB(), duels.Thompson()], ids=repr)
def test_duel_rules_explore_an_unbounded_arm_at_a_large_weight(rule):
    region = rj.Ellipsoid(np.array([-2.0, 4, 1]), 1e12 * METRIC, 2.0)  # arm 1 is best, and arm 3 is worst
    keys = jax.random.split(jax.random.key(0), 40)
    pairs = jax.vmap(lambda key: jnp.asarray(rule(key, None, region, jnp.asarray(ARMS))))(keys)
    assert np.mean(pairs == 3) > 0.3


BOUNDED_RULES = [rj.Anytime(), rj.Anytime(outer=True), rj.Certified(lam=0.0), rj.Paper(lam=0.0)]
RULE_IDS = ["anytime", "outer", "certified", "paper"]


@pytest.fixture
def data(rng):
    return rj.Rankings(oracles.ranked(rng, 30, 2, 3))


@pytest.mark.parametrize("rule", BOUNDED_RULES, ids=RULE_IDS)
@pytest.mark.parametrize("bound", [np.inf, 1e30])
def test_concrete_infinite_bound_is_rejected(data, rule, bound):
    with pytest.raises(rj.InputError, match=r"bound: .*finite"):
        rj.confidence_set(rj.fit(data, bound=bound), data, rule)


@pytest.mark.parametrize("rule", BOUNDED_RULES, ids=RULE_IDS)
def test_traced_infinite_bound_gives_an_unbounded_region(data, rule):
    @jax.jit
    def query_region(fit):
        region = rj.confidence_set(fit, data, rule)
        return rj.lower_bound(region, ARMS), rj.pair_half_widths(region, ARMS)[0], rj.contains(region, 1e6 * ARMS[3])

    minima, half_widths, is_inside = query_region(rj.fit(data, bound=np.inf))
    assert minima.tolist() == [0] + 3 * [-np.inf] and half_widths.tolist() == [0] + 3 * [np.inf] and is_inside


def test_wald_treats_an_infinite_bound_as_none(data):
    expected, actual = (rj.confidence_set(rj.fit(data, bound=bound, ridge=1.0), data) for bound in (None, np.inf))
    assert_allclose(rj.lower_bound(actual, ARMS), rj.lower_bound(expected, ARMS), atol=1e-4)
