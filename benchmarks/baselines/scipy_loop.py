"""L-BFGS-B on vectorised NumPy losses with analytic gradients, warm-started along the sample sizes."""

import numpy as np
from scipy.optimize import minimize


def draw(rng, n, K, d):
    """A unit truth, and n rankings [n, K, d] of Gaussian items, best first."""
    theta = rng.standard_normal(d)
    theta /= np.linalg.norm(theta)
    features = rng.standard_normal((n, K, d))
    order = np.argsort(-(features @ theta + rng.gumbel(size=(n, K))), axis=1)
    return theta, features[np.arange(n)[:, None], order]


def pair_loss(theta, differences):
    margins = differences @ theta
    odds = np.exp(-margins)
    return np.log1p(odds).sum(), -(odds / (1 + odds)) @ differences


def ranking_loss(theta, features):
    flat = features.reshape(-1, len(theta))
    rewards = (flat @ theta).reshape(features.shape[:2])
    worths = np.exp(rewards)
    tails = np.cumsum(worths[:, ::-1], axis=1)[:, ::-1]
    return np.log(tails).sum() - rewards.sum(), (worths * np.cumsum(1 / tails, axis=1) - 1).ravel() @ flat


def differences_of(features):
    winner, loser = np.triu_indices(features.shape[1], 1)
    return (features[:, winner] - features[:, loser]).reshape(-1, features.shape[2])


def solve(loss, data, start, **options):
    return minimize(loss, start, args=(data,), jac=True, method="L-BFGS-B", options=options).x


def fit(features, **options):
    start = np.zeros(features.shape[2])
    if features.shape[1] == 2:
        return solve(pair_loss, features[:, 0] - features[:, 1], start, **options)
    return solve(ranking_loss, features, start, **options)


def fit_prefixes(features, sizes):
    """Estimates [sizes, methods, d]: the full likelihood, then the split one if K > 2."""
    n, K, d = features.shape
    differences, theta, estimates = differences_of(features), np.zeros(d), []
    for size in sizes:
        row = []
        if K > 2:
            row.append(theta := solve(ranking_loss, features[:size], theta))
        row.append(theta := solve(pair_loss, differences[: size * len(differences) // n], theta))
        estimates.append(row)
    return np.array(estimates)


def sweep(seed, reps, sizes, K, d):
    """Squared errors [reps, sizes, methods]."""
    rng, errors = np.random.default_rng(seed), []
    for _ in range(reps):
        theta, features = draw(rng, sizes[-1], K, d)
        errors.append(((fit_prefixes(features, sizes) - theta) ** 2).sum(axis=-1))
    return np.array(errors)
