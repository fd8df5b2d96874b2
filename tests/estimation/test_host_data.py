"""64-bit NumPy data keep their information in float32 kernels, or are refused by name."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlhf_jax as rj
from tests import oracles

ROW_COUNT = 240
THETA = np.array([0.02, -0.01], np.float32)


@pytest.fixture
def features(rng):
    return np.rint(30 * oracles.ranked(rng, ROW_COUNT, 2, 2)).astype(np.int64)


def test_int64_range_keeps_sign_of_coefficient(rng):
    features = np.rint(oracles.ranked(rng, ROW_COUNT, 2, 2) * [4e9, 3]).astype(np.int64)
    expected = oracles.logistic_fit((features[:, 0] - features[:, 1]).astype(float))[0]
    assert_allclose(rj.fit(rj.Rankings(features)).theta, expected, rtol=1e-5)


def test_difference_beyond_int64_range_is_exact():
    low, high = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    data = rj.Rankings(np.array([[[high], [low]], [[high], [low]], [[low], [high]]]))
    assert_allclose(rj.PlackettLuce().gradient(np.zeros(1), data), [-(2.0**63)], rtol=1e-6)


@pytest.mark.parametrize("rows_with_offset", [slice(None), slice(1, None), slice(3, None, 7)])
def test_offset_in_any_rows_changes_no_fit(features, rows_with_offset):
    shifted, weight = features.astype(float), np.ones(ROW_COUNT)
    shifted[rows_with_offset, :, 0] += 1.7e9
    shifted[0, 1, 0], weight[0] = 0, 0
    expected = oracles.logistic_fit((features[1:, 0] - features[1:, 1]).astype(float))[0]
    assert_allclose(rj.fit(rj.Rankings(shifted, weight=weight)).theta, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [
        rj.sigma_d,
        lambda data: rj.identification(data).rank,
        lambda data: rj.fisher_information(THETA, data),
        lambda data: rj.sandwich_covariance(THETA, data),
        lambda data: rj.PlackettLuce().loss(THETA, data),
        lambda data: rj.PlackettLuce().hessian(THETA, data=data),
        lambda data: rj.PlackettLuce().scores(THETA, data),
        lambda data: rj.PlackettLuce().summary(data).sigma,
        lambda data: rj.d_optimal(data.features, labelled=data).weights,
    ],
)
def test_offset_changes_no_kernel(features, kernel):
    assert_allclose(kernel(rj.Rankings(features + 2**60)), kernel(rj.Rankings(features)), rtol=1e-5)


def test_sampling_keeps_features_and_cluster_ids(features):
    key, cluster = jax.random.key(0), np.arange(ROW_COUNT) << 40
    expected = rj.sample_rankings(key, rj.Rankings(features), THETA)
    sampled = rj.sample_rankings(key, rj.Rankings(features + 2**60, cluster=cluster), THETA)
    assert_array_equal(sampled.features - 2**60, expected.features)
    assert_array_equal(sampled.cluster, cluster)


@pytest.mark.parametrize("relabel", [lambda ids: ids << 32 | ids % 2, lambda ids: ids + 1e9, lambda ids: -(ids << 50)])
def test_large_cluster_ids_stay_distinct(features, relabel):
    cluster, fit = np.arange(ROW_COUNT) // 6, rj.fit(rj.Rankings(features))
    expected = rj.covariance(fit, rj.Rankings(features, cluster=cluster))
    assert_allclose(rj.covariance(fit, rj.Rankings(features, cluster=relabel(cluster))), expected, rtol=1e-4)


def test_large_counts_and_indices_do_not_wrap():
    items = np.array([[0, 1], [1, 0]])
    fit = rj.fit(rj.Rankings(items=items, num_items=2, weight=np.array([3, 1]) * 2**32 + 1))
    assert_allclose(fit.theta[0] - fit.theta[1], np.log(3), rtol=1e-5)
    assert rj.fit(rj.Rankings(items=items + 2**32, num_items=2)).status == rj.Status.INVALID_INPUT
    assert rj.fit(rj.Rankings(items=items, num_items=2, size=np.full(2, 2**32 + 2))).status == rj.Status.INVALID_INPUT
    likelihood = rj.MaxEnt(rj.Bandit(np.ones((2, 2, 1)), np.full(2, 0.5)))
    with pytest.raises(rj.InputError, match="state is outside"):
        rj.fit(rj.Demonstrations(items[:, :1] + 2**32, items[:, :1]), likelihood)


@pytest.mark.parametrize("offset", [2**40, 1.7e9])
def test_features_narrowed_by_callers_jit_are_refused(features, offset):
    data = rj.Rankings(features + offset)
    with pytest.raises(rj.InputError, match=r"Rankings\.features has 64-bit values"):
        jax.jit(rj.fit)(data)
    with pytest.raises(rj.InputError, match=r"Rankings\.features has 64-bit values"):
        jax.vmap(rj.fit)(rj.Rankings(data.features[None]))
    assert_allclose(jax.jit(lambda: rj.fit(data))().theta, rj.fit(rj.Rankings(features)).theta, rtol=1e-6)


def test_ids_are_refused_only_by_kernels_that_read_them(features):
    ids = np.arange(ROW_COUNT) << 32
    data = rj.Rankings(features, cluster=ids, extras={"annotator": ids})
    fit = jax.jit(rj.fit)(data)
    assert fit.converged
    with pytest.raises(rj.InputError, match=r"Rankings\.cluster has 64-bit values"):
        jax.jit(rj.covariance)(fit, data)
    assert np.isfinite(rj.Loss(lambda rewards: rewards[1] ** 2).loss(THETA, data))
    with pytest.raises(rj.InputError, match=r"Rankings\.extras\['annotator'\]"):
        rj.Loss(lambda rewards, annotator: annotator * rewards[1] ** 2).loss(THETA, data)


def test_column_that_underflows_is_refused(features):
    with pytest.raises(rj.InputError, match=r"features\[..., 1\] .* underflow"):
        rj.fit(rj.Rankings(features * [1, 1e-60]))
