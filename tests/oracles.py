"""Slow, literal implementations that share no code with the package."""

import itertools

import cvxpy as cp
import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, logsumexp


def ranked(rng, n, K, d, norm=1.0):
    theta = rng.normal(size=d)
    features = rng.normal(size=(n, K, d))
    utilities = features @ (norm * theta / np.linalg.norm(theta)) + rng.gumbel(size=(n, K))
    return np.take_along_axis(features, np.argsort(-utilities, axis=1)[..., None], axis=1)


def choices(features, size=None, depth=None, weight=None, split=False):
    """Every choice that the data show, as (weight, features of its rivals with the winner first)."""
    for row, items in enumerate(features):
        offered = len(items) if size is None else size[row]
        for j in range(min(offered - 1, offered if depth is None else depth[row])):
            groups = [items[[j, k]] for k in range(j + 1, offered)] if split else [items[j:offered]]
            yield from ((1.0 if weight is None else weight[row], group) for group in groups)


def loss_and_derivatives(theta, all_choices):
    loss, gradient, hessian = 0.0, np.zeros(len(theta)), np.zeros((len(theta),) * 2)
    for weight, group in all_choices:
        rewards = group @ theta
        chances = np.exp(rewards - logsumexp(rewards))
        centred = group - chances @ group
        loss += weight * (logsumexp(rewards) - rewards[0])
        gradient -= weight * centred[0]
        hessian += weight * (centred.T * chances) @ centred
    return loss, gradient, hessian


def solve(problem):
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return problem.value


def convex_fit(features, bound=None, ridge=0.0, sum_zero=False, split=False):
    n, K, d = features.shape
    theta = cp.Variable(d)
    groups = itertools.combinations(range(K), 2) if split else (range(j, K) for j in range(K - 1))
    terms = []
    for group in groups:
        rewards = cp.vstack([features[:, k] @ theta for k in group])
        terms.append(cp.sum(cp.log_sum_exp(rewards, axis=0) - rewards[0]))
    constraints = ([] if bound is None else [cp.norm(theta) <= bound]) + ([cp.sum(theta) == 0] if sum_zero else [])
    solve(cp.Problem(cp.Minimize((sum(terms) + ridge / 2 * cp.sum_squares(theta)) / n), constraints))
    return theta.value


def in_set(theta, center, root, radius, bound=None, sum_zero=False):
    """The constraints of a set whose metric is root @ root.T."""
    constraints = [cp.norm(root.T @ (theta - center)) <= radius]
    return (
        constraints + ([] if bound is None else [cp.norm(theta) <= bound]) + ([cp.sum(theta) == 0] if sum_zero else [])
    )


def lower_bound(direction, *region):
    theta = cp.Variable(len(direction))
    return solve(cp.Problem(cp.Minimize(direction @ theta), in_set(theta, *region)))


def pessimistic_value(features, transitions, start, horizon, reference, *region, available=None, within=in_set):
    """The minimum over the set of V*(theta) - theta . reference, with V* as a linear programme."""
    S, A, d = features.shape
    theta, values = cp.Variable(d), cp.Variable((horizon, S))
    usable = np.ones((S, A), bool) if available is None else available
    constraints = within(theta, *region)
    for step in range(horizon):
        later = (
            0
            if step == horizon - 1
            else (transitions[step] if transitions.ndim == 4 else transitions)[usable] @ values[step + 1]
        )
        constraints.append(values[step][np.nonzero(usable)[0]] >= features[usable] @ theta + later)
    return solve(cp.Problem(cp.Minimize(start @ values[0] - reference @ theta), constraints))


def flows(transitions, start, policies):
    states, result = start, []
    for step, policy in enumerate(policies):
        result.append(states[:, None] * policy)
        if step + 1 < len(policies):
            states = np.einsum("sa,sat->t", result[-1], transitions[step] if transitions.ndim == 4 else transitions)
    return np.array(result)


def finite_difference(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def logistic_fit(differences, ridge=0.0):
    """The optimum for the winners' feature differences, and R with R'R the Hessian there.

    Each Newton step is a least-squares problem, solved by QR, so the condition number is not squared.
    """
    prior = np.sqrt(ridge + 1e-30) * np.eye(differences.shape[1])

    def loss(theta):
        return np.logaddexp(0, -differences @ theta).sum() + ridge / 2 * theta @ theta

    theta = np.zeros(len(prior))
    for _ in range(300):
        upset = expit(-differences @ theta)
        root = np.linalg.qr(np.vstack([differences * np.sqrt(upset * (1 - upset))[:, None], prior]), mode="r")
        whitened = solve_triangular(root, upset @ differences - ridge * theta, trans="T")
        step = solve_triangular(root, whitened)
        if whitened @ whitened < 1e-10 and np.abs(differences @ step).max() < 0.1:
            break
        while loss(theta + step) > loss(theta) * (1 + 1e-12):
            step /= 2
        theta = theta + step
    return theta, root


def loss_at_most(theta, all_choices, level, bound):
    """The constraints of a Plackett-Luce likelihood set."""
    by_size = {}
    for weight, group in all_choices:
        by_size.setdefault(len(group), []).append((weight, group - group[0]))
    loss = 0
    for same in by_size.values():
        weights, groups = map(np.array, zip(*same, strict=True))
        loss += weights @ cp.log_sum_exp(cp.vstack([slot @ theta for slot in groups.transpose(1, 0, 2)]), axis=0)
    return [loss <= level, cp.norm(theta) <= bound]


def evaluate_firth(theta, differences):
    """Firth's objective for the winners' feature differences, and its gradient."""
    logits = differences @ theta
    loss_probabilities = expit(-logits)
    weighted = differences * np.sqrt(loss_probabilities * expit(logits))[:, None]
    orthonormal, triangle = np.linalg.qr(weighted)
    leverages = np.sum(orthonormal**2, axis=1)
    value = np.logaddexp(0, -logits).sum() - np.log(np.abs(np.diag(triangle)) + 1e-300).sum()
    return value, -(loss_probabilities + leverages * (loss_probabilities - 0.5)) @ differences


def minimise_firth(differences, outlier_count=6):
    """The lowest value that BFGS finds from zero, from the plain estimate, and from the points nearest to that
    estimate at which the logits of each subset of the most outlying rows are one."""
    plain, root = logistic_fit(differences, ridge=1e-3)
    whitened = solve_triangular(root, differences.T, trans="T").T
    center = root @ plain
    outliers = np.argsort(-np.linalg.norm(whitened, axis=1))[:outlier_count]
    subsets = [rows for size in range(1, len(plain)) for rows in itertools.combinations(outliers, size)]
    starts = [center + np.linalg.pinv(whitened[[*rows]]) @ (1 - whitened[[*rows]] @ center) for rows in subsets]
    minima = [minimize(evaluate_firth, start, (whitened,), jac=True) for start in [0 * center, center, *starts]]
    return min(evaluate_firth(solve_triangular(root, minimum.x), differences)[0] for minimum in minima)
