import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj


@pytest.mark.parametrize(
    ("K", "norm", "inverse_trace", "ratio"),
    [(4, 0, 1.044, 1.0649), (9, 0, 0.324, 1.1429), (4, 2, 4.24, 1.109), (9, 2, 1.062, 1.271)],
)
def test_asymptotic_covariances_match_the_reference_values(rng, K, norm, inverse_trace, ratio):
    theta, plane = norm * np.array([1.0, -1, 0]) / np.sqrt(2), np.eye(3) - 1 / 3
    data = rj.sample_rankings(jax.random.key(0), rj.Rankings(rng.normal(size=(5_000_000 // K, K, 3))), theta)
    full = np.trace(np.linalg.pinv(plane @ np.asarray(rj.fisher_information(theta, data), float) @ plane, 1e-6))
    split = np.trace(rj.sandwich_covariance(theta, data, rj.PairwiseSplit(), sum_zero=True))
    assert_allclose([full, split / full], [inverse_trace, ratio], rtol=0.01)


@pytest.mark.parametrize(
    ("theorem", "factor"),
    [
        ("pairs", 2 + 2 * np.cosh(1.5)),
        ("split", 2 + 2 * np.cosh(3)),
        ("trajectories", 2 + 2 * np.cosh(3)),
        ("full", 25 * 2 * np.exp(6)),
        ("choice", 5 * 2 * np.exp(6)),
        ("maxent", 5 * 2 * np.exp(6)),
    ],
)
def test_estimation_bounds_follow_the_theorems(theorem, factor):
    n = np.array([10, 1000])
    found = rj.estimation_bound(
        theorem, n=n, d=4, bound=3, feature_bound=0.25, horizon=2, choices=5, lam=0.1, constant=2
    )
    assert_allclose(found, 2 * np.sqrt(factor**2 * (4 + np.log(20)) / n + 0.9), rtol=1e-5)


def test_nonlinear_bound_and_minimax_rate():
    inverse_gamma = 2 + 2 * np.cosh(2)
    found = rj.nonlinear_bound(n=100, d=3, bound=2, value_bound=1, gradient_bound=3, hessian_bound=0.5)
    assert_allclose(found**2, inverse_gamma**2 * (3 + np.log(20)) / 100 + (0.5 * inverse_gamma + 3) * 4, rtol=1e-5)
    assert_allclose(rj.minimax_rate(8, 32, 3), 1.5)


def test_concentratability_on_the_four_action_design():
    sigma = np.diag([1, 9, 0]) / 10
    assert_allclose(rj.concentratability(sigma, np.array([0.0, 1, 0])), np.sqrt(10 / 9), rtol=1e-6)
    assert rj.concentratability(sigma, np.array([0.0, 0, 1])) == np.inf
