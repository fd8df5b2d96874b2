"""Hand-written Newton in Numba: analytic Hessians, no allocation per row, warm starts and no line search."""

import numba
import numpy as np

compiled = numba.njit(fastmath=True, error_model="numpy")

# The error left after such a step is about its square, which is the accuracy of our float32 fits.
LAST_STEP = 1e-3


@compiled
def add_outer(gradient, hessian, x, pull, curvature):
    for a in range(len(x)):
        gradient[a] += pull * x[a]
        scaled = curvature * x[a]
        for b in range(a + 1):
            hessian[a, b] += scaled * x[b]


@compiled
def newton_step(theta, gradient, hessian):
    for a in range(len(theta)):
        for b in range(a):
            hessian[b, a] = hessian[a, b]
    step = np.linalg.solve(hessian, gradient)
    theta += step
    return np.abs(step).max()


@compiled
def reward(x, theta):
    total = 0.0
    for a in range(len(theta)):
        total += x[a] * theta[a]
    return total


@compiled
def fit_pairs(differences, start):
    theta, d = start.copy(), len(start)
    for _ in range(30):
        gradient, hessian = np.zeros(d), np.zeros((d, d))
        for row in range(len(differences)):
            upset = 1 / (1 + np.exp(reward(differences[row], theta)))
            add_outer(gradient, hessian, differences[row], upset, upset * (1 - upset))
        if newton_step(theta, gradient, hessian) < LAST_STEP:
            break
    return theta


@compiled
def fit_rankings(features, start):
    n, K, d = features.shape
    theta, mean, leads, chances = start.copy(), np.empty(d), np.empty((K, d)), np.empty(K)
    for _ in range(30):
        gradient, hessian = np.zeros(d), np.zeros((d, d))
        for row in range(n):
            mass = np.exp(reward(features[row, K - 1], theta))
            for a in range(d):
                mean[a] = features[row, K - 1, a]
            for j in range(K - 2, -1, -1):
                worth = np.exp(reward(features[row, j], theta))
                mass += worth
                chances[j] = worth / mass
                for a in range(d):
                    leads[j, a] = features[row, j, a] - mean[a]
                    mean[a] += chances[j] * leads[j, a]
            exposure = 1.0
            for j in range(K - 1):
                rest = 1 - chances[j]
                add_outer(gradient, hessian, leads[j], rest, exposure * chances[j] * rest)
                exposure = 1 + rest * exposure
        if newton_step(theta, gradient, hessian) < LAST_STEP:
            break
    return theta


@compiled
def differences_of(features):
    n, K, d = features.shape
    differences, pair = np.empty((n * K * (K - 1) // 2, d)), 0
    for row in range(n):
        for i in range(K):
            for j in range(i + 1, K):
                for a in range(d):
                    differences[pair, a] = features[row, i, a] - features[row, j, a]
                pair += 1
    return differences


@compiled
def fit(features):
    start = np.zeros(features.shape[2])
    return fit_pairs(differences_of(features), start) if features.shape[1] == 2 else fit_rankings(features, start)


@compiled
def fit_prefixes(features, sizes):
    n, K, d = features.shape
    differences, theta, estimates = differences_of(features), np.zeros(d), np.empty((len(sizes), 1 + (K > 2), d))
    for i, size in enumerate(sizes):
        if K > 2:
            theta = estimates[i, 0] = fit_rankings(features[:size], theta)
        theta = estimates[i, -1] = fit_pairs(differences[: size * len(differences) // n], theta)
    return estimates


@compiled
def draw(rng, n, K, d):
    theta = rng.standard_normal(d)
    theta /= np.sqrt((theta**2).sum())
    items, waits = rng.standard_normal((n, K, d)), rng.standard_exponential((n, K))
    features = np.empty_like(items)
    for row in range(n):
        for k in range(K):  # a race of exponential clocks is Plackett-Luce
            waits[row, k] *= np.exp(-reward(items[row, k], theta))
        for k in range(K):
            place = 0
            for other in range(K):
                place += waits[row, other] < waits[row, k]
            for a in range(d):
                features[row, place, a] = items[row, k, a]
    return theta, features


@compiled
def _sweep(rng, reps, sizes, K, d):
    errors = np.empty((reps, len(sizes), 1 + (K > 2)))
    for rep in range(reps):
        theta, features = draw(rng, sizes[-1], K, d)
        errors[rep] = ((fit_prefixes(features, sizes) - theta) ** 2).sum(axis=2)
    return errors


def sweep(seed, reps, sizes, K, d):
    return _sweep(np.random.default_rng(seed), reps, np.array(sizes), K, d)
