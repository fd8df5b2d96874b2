"""The hand-written loops against NumPy, on both sides of every size at which the method changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.backend.algebra.factorisations import cholesky, eigenpairs
from rlhf_jax.backend.algebra.reductions import column_maxima, largest_magnitude, moments
from rlhf_jax.backend.one_kernel import one_kernel
from tests import oracles


@pytest.mark.parametrize("d", [1, 2, 5, 12, 13])
def test_factorisations(rng, d):
    roots = rng.normal(size=(50, d, d + 2))
    matrices, right = (roots @ roots.mT / d).astype(np.float32), rng.normal(size=d).astype(np.float32)
    solve = jax.jit(jax.vmap(lambda matrix: (cholesky(matrix).solve(right), cholesky(matrix).pivots)))
    solutions, pivots = solve(matrices)
    assert_allclose(np.einsum("nab,nb->na", matrices, solutions) - right, 0, atol=1e-6 * np.abs(solutions).max() * d)
    assert_allclose(pivots, np.linalg.cholesky(matrices.astype(float)).diagonal(0, 1, 2) ** 2, rtol=1e-4)
    assert np.isnan(solve(-matrices)[0]).all()

    # Definite, repeated, of rank one, and zero.
    matrices[1], matrices[2], matrices[3] = np.eye(d), 1, 0
    values, vectors = map(np.asarray, jax.vmap(eigenpairs)(matrices))
    assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices.astype(float)), atol=1e-6 * (d + 4))
    assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=1e-6 * (d + 4))
    assert_allclose(vectors.mT @ vectors - np.eye(d), 0, atol=5e-6)
    assert np.isnan(eigenpairs(matrices[0] * np.nan)[0]).all()


@pytest.mark.parametrize(
    ("d", "n"), [(0, 5), (1, 0), (3, 37), (2, 256), (2, 257), (2, 1001), (12, 100), (13, 100), (13, 2100), (390, 2100)]
)
def test_moments(x64, rng, d, n):
    columns, first, second = rng.normal(size=(d, n)), rng.normal(size=n), rng.random(n)
    total, gram = one_kernel(moments)(columns, first, second)
    assert_allclose(total, columns @ first, atol=1e-10)
    assert_allclose(gram, columns * second @ columns.T, atol=1e-10)


def test_the_largest_magnitude_keeps_a_nan(rng):
    values = rng.normal(size=10_000).astype(np.float32)
    assert largest_magnitude(values) == np.abs(values).max() and largest_magnitude(values[:0]) == 0
    values[17] = np.nan
    assert np.isnan(largest_magnitude(values))


def test_a_kernel_takes_constants_closures_and_inputs_that_are_empty_or_optimised_away():
    def outer(x, scale):
        def inner(x, constant, empty, cancelled):
            return jnp.sum(x * scale * constant) + jnp.sum(empty) + 0 * cancelled

        return one_kernel(inner)(x, jnp.full(1000, 2.0), x[:0], x[0].astype(int))

    # Batched or differentiated as a whole, the sum would be long enough to need a library.
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(outer, 1)))(jnp.ones((8, 1000)), jnp.arange(8.0))
    assert_allclose(values, 2000 * np.arange(8))
    assert_allclose(slopes, 2000)


def assert_derivatives_match_the_oracle(rng, n, K, d, likelihood):
    features, theta = oracles.ranked(rng, n, K, d), rng.normal(size=d) / np.sqrt(d)
    size, weight = rng.integers(2, K + 1, n), rng.random(n)
    choices = oracles.choices(features, size, weight=weight, split=isinstance(likelihood, rj.PairwiseSplit))
    data = rj.Rankings(features, size=size, weight=weight)
    found = jax.jit(lambda: (likelihood.gradient(theta, data), likelihood.hessian(theta, data)))()
    for part, expected in zip(found, oracles.loss_and_derivatives(theta, choices)[1:], strict=True):
        assert_allclose(part, expected, atol=1e-9)


@pytest.mark.parametrize("likelihood", [rj.PlackettLuce(), rj.PairwiseSplit()])
def test_derivatives_of_long_rows_that_are_laid_out_by_tiles(x64, rng, likelihood):
    assert_derivatives_match_the_oracle(rng, 37, 5, 14, likelihood)


@pytest.mark.parametrize("likelihood", [rj.PlackettLuce(), rj.PairwiseSplit()])
def test_derivatives_in_the_form_that_accelerators_get(x64, as_on_an_accelerator, rng, likelihood):
    assert_derivatives_match_the_oracle(rng, 37, 5, 3, likelihood)


@pytest.mark.parametrize("dtypes", [(np.float64, np.float32), (np.float32, np.float64)])
def test_theta_and_features_may_differ_in_precision(x64, rng, dtypes):
    theta, features = rng.normal(size=3), oracles.ranked(rng, 30, 2, 3)
    mixed = rj.sandwich_covariance(theta.astype(dtypes[0]), rj.Rankings(features.astype(dtypes[1])))
    assert_allclose(mixed, rj.sandwich_covariance(theta, rj.Rankings(features)), rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_column_maxima_of_any_number_of_rows(rng, rows):
    values = rng.normal(size=(rows, 5)).astype(np.float32)
    assert np.array_equal(jax.jit(column_maxima)(values), values.max(axis=0))
