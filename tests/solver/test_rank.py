"""The rank test: singular designs get their minimum-norm optimum, and no direction that a row informs is lost."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import rlhf_jax as rj
from rlhf_jax.backend.algebra.factorisations import is_positive_definite
from rlhf_jax.backend.algebra.pivoting import select_pivot_columns
from tests import oracles


def create_counts_with_total(rng, row_count, scales):
    """Ranked pairs of integer counts. Column 0 is the sum of column 1 and the last two."""
    features = np.rint(oracles.ranked(rng, row_count, 2, len(scales)) * scales).astype(np.int32)
    features[..., 0] = features[..., 1] + features[..., -2] + features[..., -1]
    return features


def fit_in_row_space(features, null_vectors, ridge=0.0):
    basis = null_space(np.atleast_2d(null_vectors))
    return basis @ oracles.logistic_fit((features[:, 0] - features[:, 1]) @ basis, ridge)[0]


@pytest.mark.parametrize(("dim", "rank"), [(5, 3), (40, 39), (150, 70)])
def test_pivot_columns_span_matrix(rng, dim, rank):
    columns = rng.normal(size=(rank, dim))
    columns /= np.linalg.norm(columns, axis=0)
    is_pivot = np.asarray(select_pivot_columns(jax.numpy.asarray(columns.T @ columns), np.ones(dim, "f"), 1e-4))
    assert is_pivot.sum() == rank == np.linalg.matrix_rank(columns[:, is_pivot])


def test_shifted_cholesky_detects_eigenvalue_that_pivots_hide():
    triangle = np.eye(10) - np.triu(np.ones((10, 10)), 1)  # every pivot is one
    matrix = triangle.T @ triangle
    smallest = np.linalg.eigvalsh(matrix)[0]
    with jax.enable_x64(True):
        assert smallest < 1e-5 and is_positive_definite(matrix - 0.9 * smallest * np.eye(10))
        assert not is_positive_definite(matrix - 1.1 * smallest * np.eye(10))


@pytest.mark.parametrize("ridge", [0.0, 1e-3, 1.0])
def test_total_of_mixed_scale_columns_gives_minimum_norm_optimum(in_each_form, rng, ridge):
    for _ in range(8):
        features = create_counts_with_total(rng, 2000, [0, 2000, 80, 4])
        fit = rj.fit(rj.Rankings(features), ridge=ridge)
        assert fit.converged
        assert_allclose(fit.theta, fit_in_row_space(features, [1, -1, -1, -1], ridge), rtol=1e-3, atol=2e-6)


def test_small_term_of_dependency_is_unidentified(rng):
    features = create_counts_with_total(rng, 2000, [0, 10_000, 7, 300, 2])
    data = rj.Rankings(features)
    expected = [True, True, False, True, True]
    assert rj.identification(data).rank == 4 and rj.identification(data).unidentified.tolist() == expected
    assert np.isinf(np.diag(rj.covariance(rj.fit(data), data))).tolist() == expected


@pytest.mark.parametrize(("row_count", "dim", "design_count"), [(3000, 128, 20), (3000, 300, 2)])
def test_projected_out_direction_gives_minimum_norm_optimum(rng, row_count, dim, design_count):
    for _ in range(design_count):
        features, normal = oracles.ranked(rng, row_count, 2, dim), rng.normal(size=dim)
        features -= (features @ normal)[..., None] * normal / (normal @ normal)
        fit = rj.fit(rj.Rankings(features.astype(np.float32)))
        assert fit.converged
        assert_allclose(fit.theta, fit_in_row_space(features, normal), atol=2e-5)


def test_fewer_rows_than_columns_with_bound_matches_cvxpy(rng):
    features = oracles.ranked(rng, 40, 2, 130)
    fit = rj.fit(rj.Rankings(features), bound=1.0)
    assert fit.converged and rj.identification(rj.Rankings(features)).rank == 40
    assert_allclose(fit.theta, oracles.convex_fit(features, 1.0), atol=2e-5)


def test_one_separating_row_among_many_never_converges(rng):
    for _ in range(6):
        features = create_counts_with_total(rng, 300_000, [1500] * 14 + [90, 4])
        features[rng.integers(300_000), 0, 0] += rng.choice([1, 1500])
        assert rj.fit(rj.Rankings(features)).status in (rj.Status.ILL_CONDITIONED, rj.Status.NO_FINITE_ESTIMATE)


@pytest.mark.parametrize("outlier", [1e5, 1e6, 1e8, -1e7])
def test_outlier_is_never_reported_as_separation(rng, outlier):
    for _ in range(10):
        features = oracles.ranked(rng, 2000, 3, 16).astype(np.float32)
        features[5, 0, 0] = outlier
        fit = rj.fit(rj.Rankings(features))
        assert fit.status != rj.Status.NO_FINITE_ESTIMATE
        assert fit.status in (rj.Status.CONVERGED, rj.Status.ILL_CONDITIONED) or abs(outlier) > 1e6
        if fit.converged:
            with jax.enable_x64(True):
                expected = rj.fit(rj.Rankings(features.astype(float)))
            assert expected.converged
            assert_allclose(fit.theta, expected.theta, atol=1e-3)


def test_max_entropy_loss_that_falls_along_uncontrolled_feature_never_converges():
    # State 1 follows with probability 1/2 whatever the action. Feature 1 marks it, and feature 0 marks action 1.
    features = np.array([[[0, 0], [1, 0]], [[0, 1], [1, 1]]], np.float32)
    likelihood = rj.MaxEnt(rj.MDP(features, np.full((2, 2, 2), 0.5), np.array([1.0, 0]), horizon=2))
    actions = np.array([[1, 1], [1, 0], [0, 1], [1, 1]])
    balanced, unbalanced = (np.column_stack([[0] * 4, later]) for later in ([0, 0, 1, 1], [0, 1, 1, 1]))
    fit = rj.fit(rj.Demonstrations(balanced, actions), likelihood)
    assert fit.converged
    assert_allclose(fit.theta, [np.log(3), 0], atol=1e-5)
    assert not rj.fit(rj.Demonstrations(unbalanced, actions), likelihood).converged


@pytest.mark.parametrize("settings", [{}, {"ridge": 1e-7}, {"firth": True}, {"firth": True, "ridge": 0.5}])
def test_derivative_follows_rotating_null_space(x64, rng, settings):
    features, mixing, mixing_dot = oracles.ranked(rng, 40, 2, 2), rng.normal(size=(2, 3)), rng.normal(size=(2, 3))

    def fit_mixed(mixing):
        return rj.fit(rj.Rankings(features @ mixing), **settings).theta

    expected = oracles.finite_difference(fit_mixed, mixing, mixing_dot)
    assert_allclose(jax.jvp(fit_mixed, (mixing,), (mixing_dot,))[1], expected, atol=1e-4)
