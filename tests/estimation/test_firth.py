import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit

import rlhf_jax as rj
from tests import oracles

BOTH_ORDERS = np.array([[[1.0], [0]], [[0], [1]]])


@pytest.mark.parametrize(("double", "tolerance"), [(False, 1e-4), (True, 1e-9)])
def test_one_pair_gains_half_a_win_each_way(in_each_form, double, tolerance):
    counts = np.array([[1.0, 0], [0, 3], [2, 1], [50, 0], [7e5, 3e5], [1e6, 0]])
    with jax.enable_x64(double):
        fits = jax.vmap(lambda weight: rj.fit(rj.Rankings(BOTH_ORDERS, weight=weight), firth=True))(counts)
        assert fits.converged.all()
        assert_allclose(fits.theta[:, 0], np.log((counts[:, 0] + 0.5) / (counts[:, 1] + 0.5)), atol=tolerance)


def test_one_ranking_of_three_items():
    found = rj.fit(rj.Rankings(items=[[0, 1, 2]], num_items=3), firth=True)
    assert_allclose([*(found.theta - found.theta[2])[:2], found.theta.sum()], [2.28217, 1.09861, 0], atol=1e-4)


def test_it_minimises_the_penalised_loss_of_separated_and_ragged_data(x64, rng):
    for ridge in (0.0, 0.0, 0.0, 0.5):
        features, size = oracles.ranked(rng, 8, 3, 3, 20), rng.integers(2, 4, 8)
        choices, found = (
            list(oracles.choices(features, size)),
            rj.fit(rj.Rankings(features, size=size), ridge=ridge, firth=True),
        )

        def penalised(theta, choices=choices, ridge=ridge):
            loss, _, hessian = oracles.loss_and_derivatives(theta, choices)
            return loss - np.linalg.slogdet(hessian)[1] / 2 + ridge / 2 * theta @ theta

        assert found.converged
        assert_allclose(found.theta, minimize(penalised, np.zeros(3), tol=1e-9).x, atol=1e-4)


def test_the_units_and_a_repeated_column_do_not_matter(rng):
    features = oracles.ranked(rng, 6, 2, 2, 20)
    plain = rj.fit(rj.Rankings(features), firth=True).theta
    assert_allclose(
        rj.fit(rj.Rankings(features * [1e3, 1e-3]), firth=True).theta * np.array([1e3, 1e-3]), plain, rtol=1e-3
    )
    repeated = rj.fit(rj.Rankings(features[..., [0, 1, 1]] * [1, 1, 2]), firth=True).theta
    assert_allclose(repeated, plain[np.array([0, 1, 1])] * np.array([1, 0.2, 0.4]), rtol=1e-3)


def test_it_removes_the_first_order_bias_of_pairs_and_reduces_that_of_rankings(x64):
    """Exactly for pairs, by summing over the wins; for three items, by the second-order delta method."""
    n, wins = 4000, np.arange(2700.0, 3150)

    def estimate(weight, features, firth):
        return rj.fit(rj.Rankings(features, weight=weight), firth=firth).theta[0]

    orders = np.array([[2, 1, 0], [2, 0, 1], [1, 2, 0], [1, 0, 2], [0, 2, 1], [0, 1, 2]], float)
    chances = np.exp(orders[:, 0]) / np.exp(orders).sum(1) * expit(orders[:, 1] - orders[:, 2])
    for firth, of_pairs, of_rankings in ((False, 1.1752, 0.6960), (True, 0, 0.0689)):
        estimates = jax.vmap(estimate, (0, None, None))(np.stack([wins, n - wins], axis=1), BOTH_ORDERS, firth)
        assert_allclose(n * stats.binom.pmf(wins, n, expit(1)) @ (estimates - 1), of_pairs, atol=2e-3)
        # Points along both ends of each axis of the counts' covariance, placed to have that covariance.
        values, axes = np.linalg.eigh(np.diag(chances) - np.outer(chances, chances))
        spread = np.sqrt(6 * 1e5 * np.maximum(values, 0)) * axes
        counts = 1e5 * chances + np.concatenate([spread.T, -spread.T])
        estimates = jax.vmap(estimate, (0, None, None))(counts, orders[..., None], firth)
        assert_allclose(1e5 * (estimates.mean() - 1), of_rankings, atol=1e-3)


def test_what_it_cannot_take_is_refused_and_the_plain_fits_message_names_it(rng):
    data = rj.Rankings(oracles.ranked(rng, 3, 3, 5))
    assert "firth" in rj.fit(data).message
    for settings, words in (
        ({"bound": 1.0}, "takes no bound"),
        ({"likelihood": rj.PairwiseSplit()}, "true likelihood"),
    ):
        with pytest.raises(rj.InputError, match=words):
            rj.fit(data, firth=True, **settings)
    broken = rj.fit(rj.Rankings(jnp.asarray(data.features).at[0, 0, 0].set(jnp.nan)), firth=True)
    assert broken.status == rj.Status.INVALID_INPUT and np.isnan(broken.theta).all()


@pytest.mark.parametrize("outlier", [30, 300, 1e4, -300])
def test_outlying_pair_does_not_trap_estimate_near_zero(outlier):
    differences = np.array([1.0] * 150 + [-1.0] * 50 + [outlier])[:, None]
    grid = np.concatenate([np.linspace(-0.1, 0.1, 2001), np.linspace(0.1, 2, 1901)])[:, None]
    expected = grid[np.argmin([oracles.evaluate_firth(theta, differences)[0] for theta in grid])]
    fit = rj.fit(rj.Rankings(np.stack([differences, 0 * differences], axis=1)), firth=True)
    assert fit.converged
    assert_allclose(fit.theta, expected, atol=1e-3)
