"""Losses of the user's own: they may close over traced values, and may have several local minima."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit

import rlhf_jax as rj
from tests import oracles

FLIP_RATE = 0.02


def compute_scaled_loss(scale, rewards):
    return jax.nn.softplus(scale * (rewards[1] - rewards[0]))


def create_scaled_subclass(scale):
    class Scaled(rj.RankingLikelihood):
        def row_losses(self, rewards, table):
            return compute_scaled_loss(scale, rewards)

        def is_exact(self, data):
            return True

    return Scaled()


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@pytest.mark.parametrize(
    ("create_loss", "firth"),
    [
        (lambda scale: rj.Loss(functools.partial(compute_scaled_loss, scale)), False),
        pytest.param(
            lambda scale: rj.Loss(jax.tree_util.Partial(compute_scaled_loss, scale)), False, marks=pytest.mark.slow
        ),
        pytest.param(create_scaled_subclass, True, marks=pytest.mark.slow),
    ],
)
def test_derivative_reaches_closed_over_value(rng, create_loss, firth):
    data = rj.Rankings(oracles.ranked(rng, 100, 2, 2))
    unscaled = rj.fit(data, firth=firth).theta[0]  # theta is this over the scale
    slope = jax.grad(lambda scale: rj.fit(data, create_loss(scale), firth=firth).theta[0])
    assert_allclose(jax.jit(jax.value_and_grad(slope))(2.0), [-unscaled / 4, unscaled / 4], rtol=1e-3)


def compute_mixture_loss(rewards):
    return -jnp.log(FLIP_RATE + (1 - 2 * FLIP_RATE) * jax.nn.sigmoid(rewards[0] - rewards[1]))


def evaluate_mixture(thetas, differences):
    return -np.log(FLIP_RATE + (1 - 2 * FLIP_RATE) * expit(thetas @ differences.T)).sum(-1)


def test_nonconvex_loss_leaves_local_minimum_of_outliers(in_each_form):
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 61)] * 2), axis=-1).reshape(-1, 2)
    converged_count, design_count = 0, 100
    for seed in range(design_count):
        rng = np.random.default_rng(seed)
        features = oracles.ranked(rng, 200, 2, 2)
        features[: rng.integers(1, 4), 0] *= -(10 ** rng.uniform(1.5, 3))
        differences = features[:, 0] - features[:, 1]
        fit = rj.fit(rj.Rankings(features), rj.Loss(compute_mixture_loss))
        if fit.converged:
            converged_count += 1
            start = grid[evaluate_mixture(grid, differences).argmin()]
            expected = minimize(evaluate_mixture, start, (differences,), method="Nelder-Mead").fun
            assert evaluate_mixture(np.asarray(fit.theta, float), differences) < expected + 0.01, seed
    print("converged", converged_count)
    assert converged_count > 0.8 * design_count
