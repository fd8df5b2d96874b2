import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import rlhf_jax as rj
from rlhf_jax.backend import draws
from rlhf_jax.data.sampling import order_by
from rlhf_jax.simulation.problems.items import Items

KEY = jax.random.key(0)


def test_normal_draws_are_normal_independent_and_stable():
    draw = jax.jit(draws.normal, static_argnums=1)
    sample = np.asarray(draw(KEY, (200_000, 5)), float)
    by_seed = [stats.kstest(np.ravel(draw(jax.random.key(seed), (20_000, 5))), "norm").pvalue for seed in range(50)]
    assert stats.kstest(by_seed, "uniform").pvalue > 0.01
    assert_allclose(np.mean(np.abs(sample) > 3.5), 2 * stats.norm.sf(3.5), rtol=0.15)
    assert_allclose(np.corrcoef(np.hstack([sample, sample**2]).T), np.eye(10), atol=0.01)
    with jax.enable_x64(True):
        assert_allclose(draw(KEY, (7, 5)), sample[:7], atol=1e-6)


def test_binomial_variance_is_right_at_ten_million_trials():
    wins = np.asarray(jax.jit(draws.binomial)(KEY, jnp.full(40_000, 1e7), jnp.full(40_000, 0.5)), float)
    assert abs(wins.mean() - 5e6) < 30
    assert_allclose(wins.var(), 2.5e6, rtol=0.025)


def test_distinct_draws_are_uniform_over_ordered_subsets():
    drawn = np.asarray(jax.jit(draws.distinct, static_argnums=2)(KEY, jnp.full(24_000, 4), 3))
    orders, counts = np.unique(drawn, axis=0, return_counts=True)
    assert orders.tolist() == [list(order) for order in itertools.permutations(range(4), 3)]
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("worths", [[3, 1], [3, 2, 1]])
def test_sampled_orders_follow_plackett_luce(worths):
    queries = rj.Rankings(items=np.tile(np.arange(len(worths)), (30_000, 1)), num_items=len(worths))
    orders, counts = np.unique(rj.sample_rankings(KEY, queries, np.log(worths)).items, axis=0, return_counts=True)
    ordered = np.array(worths)[orders]
    chances = np.prod(ordered / np.cumsum(ordered[:, ::-1], axis=1)[:, ::-1], axis=1)
    assert stats.chisquare(counts, 30_000 * chances).pvalue > 0.01


@pytest.mark.parametrize("K", [2, 5, 40])
def test_ordering_is_a_stable_sort_with_padding_last_and_nan_noticed(rng, K):
    utilities, size, features = (
        rng.integers(3, size=(9, K)).astype(float),
        rng.integers(1, K + 1, 9),
        rng.normal(size=(9, K, 2)),
    )
    utilities[0, 0] = np.nan
    found = jax.jit(order_by)(utilities, rj.Rankings(features, size=size)).features
    order = np.argsort(-np.where(np.arange(K) < size[:, None], utilities, -np.inf), axis=1, kind="stable")
    assert_allclose(found[1:], np.take_along_axis(features, order[..., None], axis=1)[1:], rtol=1e-6)
    assert np.isnan(found[0]).all()


@pytest.mark.parametrize(("graph", "edges"), [("complete", 15), ("path", 5), ("cycle", 6), ("star", 5), ("barbell", 7)])
def test_comparison_graphs(graph, edges):
    assert len(Items(count=6, graph=graph).edges()) == edges


@pytest.mark.parametrize("generator", ["philox4x32", "rbg"])
def test_keys_of_other_generators_give_the_same_law(generator):
    queries = rj.Rankings(np.tile([[1.0], [0.0]], (20_000, 1, 1)))
    ranked = rj.sample_rankings(jax.random.key(0, impl=generator), queries, np.log([3.0]))
    assert abs(ranked.features[:, 0].mean() - 0.75) < 0.01
