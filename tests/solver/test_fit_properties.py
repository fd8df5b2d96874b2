"""Seeded hard designs against float64 oracles: no CONVERGED fit is wrong, and enough of them converge."""

import collections
from typing import NamedTuple

import numpy as np
import pytest
from scipy.linalg import null_space

import rlhf_jax as rj
from tests import oracles

MAX_STANDARD_ERRORS = 0.05  # between a converged estimate and the optimum, along any direction
MAX_NULL_SHARE = 0.01
MAX_RIDGE_ERROR = 1e-4  # standard errors, along null vectors: a ridge leaves the gradient's rounding there
MAX_FIRTH_EXCESS = 0.01  # of the objective over the oracle's minimum

SMALL, MEDIUM, WIDE = (200, 3), (1500, 7), (1500, 16)  # the last takes the L-BFGS path where it can


class Design(NamedTuple):
    features: np.ndarray
    differences: np.ndarray  # exact, winner less loser
    null_vectors: np.ndarray | None = None  # as rows
    has_optimum: bool = True


def order_pairs(rng, features, logits):
    first_wins = rng.logistic(size=len(logits)) < logits
    return np.where(first_wins[:, None, None], features, features[:, ::-1])


def subtract_pairs(features):
    return (features[:, 0] - features[:, 1]).astype(float)


def create_dependent_design(rng, row_count, column_count):
    """Integer columns of scales 3 to 10,000, some of them signed sums of others, times powers of two."""
    dependent_count = rng.integers(1, max(column_count // 3, 1) + 1)
    rank = column_count - dependent_count
    scales = 10 ** rng.uniform(0.5, 4, rank)
    independent = np.rint(rng.normal(size=(row_count, 2, rank)) * scales)
    theta = rng.normal(size=rank) / np.sqrt(rank) / (scales if rng.random() < 0.5 else scales.max())
    independent = order_pairs(rng, independent, subtract_pairs(independent) @ theta)
    coefficients = np.zeros((dependent_count, rank))
    for row in coefficients:
        columns = rng.choice(rank, rng.integers(1, min(rank, 3) + 1), replace=False)
        row[columns] = rng.choice([-1, 1, 2], len(columns))
    features = np.concatenate([independent, independent @ coefficients.T], axis=-1)
    units = 2.0 ** rng.integers(-6, 7, column_count) if rng.random() < 0.3 else np.ones(column_count)
    null_vectors = np.hstack([coefficients, -np.eye(dependent_count)]) / units
    order = rng.permutation(column_count)
    features = (features * units)[..., order].astype(np.float32)
    return Design(features, subtract_pairs(features), null_vectors[:, order])


def create_separated_design(rng, row_count, column_count):
    """One row breaks a dependency, or is the only one to use a column. The loss falls for ever along that direction."""
    features, _, null_vectors, _ = create_dependent_design(rng, row_count, column_count)
    column = rng.choice(np.flatnonzero(null_vectors[0]))
    unit = 2.0 ** np.ceil(np.log2(1 / abs(null_vectors[0, column])))
    if rng.random() < 0.2:
        features[..., column] = 0
    features[rng.integers(row_count), 0, column] += unit * np.rint(10 ** rng.uniform(0, 5))
    return Design(features, subtract_pairs(features), has_optimum=False)


def create_64_bit_design(rng, row_count, column_count):
    """Ranges and offsets that 32 bits cannot hold, in all rows or in a random part of them."""
    dtype = rng.choice([np.int64, np.uint64, np.float64])
    scales = 10 ** rng.uniform(0.5, 12, column_count)
    base = np.rint(rng.random((row_count, 2, column_count)) * scales).astype(np.int64)
    base = order_pairs(
        rng, base, subtract_pairs(base) @ (2 * rng.normal(size=column_count) / scales / column_count**0.5)
    )
    offsets = (10 ** rng.uniform(0, 15 if dtype is np.float64 else 18.5, column_count)).astype(np.int64)
    has_offset = rng.random((row_count, 1, 1)) < rng.choice([0.1, 0.9, 1])
    return Design((base + offsets * has_offset).astype(dtype), subtract_pairs(base))


def create_heavy_tailed_design(rng, row_count, column_count):
    shape = (row_count, 2, column_count)
    features = (rng.standard_cauchy(shape) if rng.random() < 0.5 else rng.lognormal(0, 2, shape)).astype(np.float32)
    theta = rng.normal(size=column_count) / column_count * 10 ** rng.uniform(-1, 0.3)
    features = order_pairs(rng, features, subtract_pairs(features) @ theta)
    return Design(features, subtract_pairs(features.astype(float)))


def find_fit_error(design, theta, ridge):
    """Why a converged theta is wrong, or None."""
    if not design.has_optimum:
        return "no optimum exists"
    basis = np.eye(len(theta))
    if design.null_vectors is not None:
        unit_vectors = design.null_vectors / np.linalg.norm(design.null_vectors, axis=1, keepdims=True)
        components = np.abs(unit_vectors @ theta)
        allowed = MAX_NULL_SHARE * np.abs(unit_vectors) @ np.abs(theta) + (ridge and MAX_RIDGE_ERROR / np.sqrt(ridge))
        if np.any(components > allowed):
            return f"null components {components}"
        basis = null_space(design.null_vectors)
    optimum, root = oracles.logistic_fit(design.differences @ basis, ridge)
    distance = np.linalg.norm(root @ (theta @ basis - optimum))
    return None if distance <= MAX_STANDARD_ERRORS else f"{distance:.2g} standard errors off"


def find_firth_error(design, theta):
    excess = oracles.evaluate_firth(theta, design.differences)[0] - oracles.minimise_firth(design.differences)
    return None if excess <= MAX_FIRTH_EXCESS else f"objective {excess:.2g} above the minimum"


def check_fits(create_design, shape, count, min_converged_share, firth=False):
    statuses, errors = collections.Counter(), {}
    for seed in range(count):
        rng = np.random.default_rng([seed, *shape])
        design = create_design(rng, *shape)
        ridge = rng.choice([0.0, 0.0, 1.0]) if design.has_optimum and not firth else 0.0
        fit = rj.fit(rj.Rankings(design.features), ridge=np.float32(ridge), firth=firth)
        statuses[rj.Status(int(fit.status)).name] += 1
        if fit.converged:
            theta = np.asarray(fit.theta, float)
            errors[seed] = find_firth_error(design, theta) if firth else find_fit_error(design, theta, ridge)
    shares = {name: round(status_count / count, 3) for name, status_count in statuses.items()}
    print(create_design.__name__, shape, count, shares)
    assert not {seed: error for seed, error in errors.items() if error}
    assert statuses["CONVERGED"] >= min_converged_share * count, shares


@pytest.mark.parametrize(("shape", "count"), [(SMALL, 300), (MEDIUM, 200), (WIDE, 100)])
@pytest.mark.parametrize(
    ("create_design", "min_converged_share"),
    [
        (create_dependent_design, 0.9),
        (create_separated_design, 0),
        (create_64_bit_design, 1),
        (create_heavy_tailed_design, 0.95),
    ],
)
def test_converged_fit_is_minimum_norm_optimum(in_each_form, create_design, min_converged_share, shape, count):
    check_fits(create_design, shape, count, min_converged_share)


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((200, 2), 100),
        pytest.param((30, 2), 200, marks=pytest.mark.slow),
        pytest.param(SMALL, 200, marks=pytest.mark.slow),
    ],
)
def test_converged_firth_fit_is_global_minimum(shape, count):
    check_fits(create_heavy_tailed_design, shape, count, 0.95, firth=True)
