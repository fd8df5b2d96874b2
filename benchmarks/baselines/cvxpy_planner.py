"""The pessimistic policy as a second-order cone programme over occupancies, solved by Clarabel."""

import cvxpy as cp
import numpy as np
import scipy.sparse


def value(features, transitions, start, horizon, center, metric, radius, reference, gap):
    S, A, d = features.shape
    flow = cp.Variable(horizon * S * A, nonneg=True)
    leaving = scipy.sparse.kron(scipy.sparse.eye(horizon * S), np.ones((1, A)))
    if horizon > 1:
        leaving = leaving - scipy.sparse.kron(scipy.sparse.eye(horizon, k=-1), transitions.reshape(S * A, S).T)
    shift = np.tile(features.reshape(S * A, d), (horizon, 1)).T @ flow - reference
    width = cp.norm(np.linalg.inv(np.linalg.cholesky(metric)) @ shift)
    arriving = np.concatenate([start, np.zeros((horizon - 1) * S)])
    problem = cp.Problem(cp.Maximize(center @ shift - radius * width), [leaving @ flow == arriving])
    return problem.solve(solver=cp.CLARABEL, tol_gap_abs=gap, tol_gap_rel=gap, tol_feas=gap / 10)
