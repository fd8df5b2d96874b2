"""Fits with many features: the short cut must be taken where it can be, and never change an answer or a verdict."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.backend.one_kernel import runs_lane_by_lane
from rlhf_jax.base.status import RUNNING
from rlhf_jax.solver.domain import Domain
from rlhf_jax.solver.geometry import Geometry
from rlhf_jax.solver.newton import Optimum
from rlhf_jax.solver.quasi_newton import minimise_by_short_cut
from tests import oracles

pytestmark = pytest.mark.skipif(not runs_lane_by_lane(), reason="only a CPU takes the short cut")
N, D = 601, 14  # a prime number of rows, which no block size divides
WIDE = 260  # enough features for the Hessian to be formed in panels


@jax.jit
def is_proved(data, likelihood, ridge=0.0):
    ones, domain = jnp.ones(data.features.shape[2]), Domain(ridge, None, None)
    unfinished = Optimum(
        ones, jnp.int32(RUNNING), jnp.array(False), jnp.int32(0), Geometry.from_full_rank(ones, domain)
    )
    found = minimise_by_short_cut(likelihood.sampled(data), domain, None, 200, lambda: unfinished)
    return found.status == rj.Status.CONVERGED.value


def distance_to_optimum(theta, choices, ridge=0.0):
    """The length of the oracle's Newton step."""
    theta = np.asarray(theta, float)
    _, gradient, hessian = oracles.loss_and_derivatives(theta, choices)
    return np.abs(np.linalg.solve(hessian + ridge * np.eye(len(theta)), gradient + ridge * theta)).max()


@pytest.mark.parametrize(
    ("n", "K", "d", "split"),
    [
        (N, 2, D, False),
        (1009, 3, 40, False),
        pytest.param(4001, 2, 40, False, marks=pytest.mark.slow),
        pytest.param(1201, 4, WIDE, False, marks=pytest.mark.slow),
        pytest.param(1500, 3, WIDE, True, marks=pytest.mark.slow),
        pytest.param(N, 4, D, True, marks=pytest.mark.slow),
    ],
)
def test_uncorrelated_features_are_proved_and_fitted_to_rounding(rng, n, K, d, split):
    scales = np.exp(2 * rng.normal(size=d))
    features, likelihood = oracles.ranked(rng, n, K, d), rj.PairwiseSplit() if split else rj.PlackettLuce()
    data = rj.Rankings(features * scales)
    found = rj.fit(data, likelihood)
    assert is_proved(data, likelihood) and found.converged
    assert distance_to_optimum(found.theta * scales, oracles.choices(features, split=split)) < 5e-6


@pytest.mark.parametrize(("n", "d"), [(1009, 34), pytest.param(3001, WIDE, marks=pytest.mark.slow)])
def test_weights_short_lists_and_a_ridge_in_double_precision(x64, rng, n, d):
    features, size, weight = oracles.ranked(rng, n, 4, d), rng.integers(2, 5, n), rng.integers(0, 3, n) / 2
    depth = rng.integers(1, size)
    features[size < 4, 3] = np.nan
    data = rj.Rankings(features, size=size, depth=depth, weight=weight)
    found = rj.fit(data, ridge=3.0)
    assert is_proved(data, rj.PlackettLuce(), 3.0) and found.converged
    assert distance_to_optimum(found.theta, oracles.choices(features, size, depth, weight), 3.0) < 1e-10


def test_an_outlying_row_costs_no_accuracy(rng):
    features, proved = oracles.ranked(rng, 20_001, 2, 40, norm=1.5), False
    gaps = features[:, 0] - features[:, 1]
    for row in np.flatnonzero(gaps @ oracles.logistic_fit(gaps)[0] > 0)[1:9]:
        outlying = features.astype(np.float32)
        outlying[row] *= -200  # an upset, so that its loss is still curved at the optimum
        data, optimum = rj.Rankings(outlying), oracles.logistic_fit((outlying[:, 0] - outlying[:, 1]).astype(float))[0]
        proved |= is_proved(data, rj.PlackettLuce())
        assert_allclose(rj.fit(data).theta, optimum, atol=2e-5)
    assert proved


@pytest.mark.parametrize(("n", "d"), [(N, D), (3001, WIDE)])
def test_what_the_sample_cannot_prove_gets_newtons_verdict(rng, n, d):
    features = oracles.ranked(rng, n, 2, d)

    def fit(features, **options):
        return rj.fit(rj.Rankings(features), **options)

    assert is_proved(rj.Rankings(features), rj.PlackettLuce())
    assert_allclose(fit(features).theta, oracles.logistic_fit(features[:, 0] - features[:, 1])[0], atol=5e-6)

    repeated = np.concatenate([features[..., 1:], features[..., -1:]], axis=-1)
    assert not is_proved(rj.Rankings(repeated), rj.PlackettLuce())
    shortest = oracles.logistic_fit(features[:, 0, 1:] - features[:, 1, 1:])[0]
    assert_allclose(fit(repeated).theta, [*shortest[:-1], shortest[-1] / 2, shortest[-1] / 2], atol=1e-5)

    correlated = features + 3 * features[..., :1]
    assert not is_proved(rj.Rankings(correlated), rj.PlackettLuce()) and fit(correlated).converged
    assert distance_to_optimum(fit(correlated).theta, oracles.choices(correlated)) < 1e-5

    separated, one_sided, rare = oracles.ranked(rng, n, 2, d, norm=1e6), features.copy(), features.copy()
    one_sided[:, 0, 0] = one_sided[:, 1, 0] + np.abs(features[:, 0, 0]) * (rng.random(n) < 0.05)
    rare[..., 0] = 0
    rare[1, 0, 0] = 1
    for without_estimate in (separated, one_sided, rare):
        assert fit(without_estimate).status == rj.Status.NO_FINITE_ESTIMATE

    # Row 1 is not in the narrow sample.
    outlier, invalid = features.copy(), features.copy()
    outlier[1] *= 1000
    invalid[1, 0, 3] = np.inf
    assert_allclose(fit(outlier).theta, oracles.logistic_fit(outlier[:, 0] - outlier[:, 1])[0], atol=1e-5)
    assert jax.jit(fit)(invalid).status == rj.Status.INVALID_INPUT
    assert fit(features, ridge=-1.0).status == rj.Status.INVALID_INPUT


@pytest.mark.slow
def test_a_bound_a_start_and_a_step_limit_keep_their_meaning(rng):
    features = oracles.ranked(rng, N, 2, D)
    data = rj.Rankings(features)
    for bound, start in ((0.5, 0.0), (5.0, 0.1), (5.0, 100.0), (5.0, np.nan)):
        found = rj.fit(data, bound=bound, start=np.full(D, start))
        assert found.converged and found.ball_active == (bound < 1)
        assert_allclose(found.theta, oracles.convex_fit(features, bound), atol=2e-5)
    assert rj.fit(data, max_steps=2).status == rj.Status.STEP_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(N, D), (N, 33), (2000, WIDE)])
def test_batches_gradients_and_other_platforms(rng, n, d):
    batch = np.stack([oracles.ranked(rng, n, 2, d) for _ in range(2)])
    # One lane takes the short cut. The other is correlated, and the widest has about the condition number of d = 33.
    batch[1] += 3 * min(1, 33 / d) ** 0.5 * batch[1, ..., :1]
    optima = [oracles.logistic_fit(one[:, 0] - one[:, 1], 1.0) for one in batch]

    def fit(features, ridge=1.0):
        return rj.fit(rj.Rankings(features), ridge=ridge).theta

    mesh, lanes = jax.sharding.Mesh(jax.devices()[:1], "lanes"), PartitionSpec("lanes")
    for batched in (jax.vmap(fit), jax.shard_map(jax.vmap(fit), mesh=mesh, in_specs=lanes, out_specs=lanes)):
        assert_allclose(jax.jit(batched)(batch), [theta for theta, _ in optima], atol=1e-5)
    theta, root = optima[0]
    assert_allclose(jax.jacrev(fit, 1)(batch[0], 1.0), -np.linalg.solve(root.T @ root, theta), atol=1e-6)
    exported = jax.export.export(jax.jit(fit), platforms=["cuda"])(batch[0].astype(np.float32))
    assert "xla_cpu_small_call" not in exported.mlir_module()


def test_a_subclass_with_its_own_objective_is_fitted_by_that_objective(rng):
    class Reversed(rj.PlackettLuce):
        def objective(self, data):
            return super().objective(dataclasses.replace(data, features=-data.features))

    data = rj.Rankings(oracles.ranked(rng, N, 2, D))
    assert_allclose(rj.fit(data, Reversed()).theta, -rj.fit(data).theta, atol=1e-5)
