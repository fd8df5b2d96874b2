"""Maximum-entropy IRL: a soft backward pass and a forward pass in NumPy, under L-BFGS-B."""

import numpy as np
from scipy.optimize import minimize


def fit(features, successors, states, actions):
    S, A, d = features.shape
    horizon, flat, targets = states.shape[1], features.transpose(1, 0, 2).reshape(A * S, d), successors.T.copy()
    demonstrated, starts = (
        features[states, actions].sum(1).mean(0),
        np.bincount(states[:, 0], minlength=S) / len(states),
    )

    def loss(theta):
        rewards, values, policies = (flat @ theta).reshape(A, S), np.zeros(S), []
        for _ in range(horizon):
            action_values = rewards + values[targets]
            peak = action_values.max(0)
            worths = np.exp(action_values - peak)
            mass = worths.sum(0)
            values = peak + np.log(mass)
            policies.append(worths / mass)
        here, visits = starts, 0
        for policy in reversed(policies):
            flow = policy * here
            visits, here = visits + flow, np.bincount(targets.ravel(), flow.ravel(), S)
        return starts @ values - demonstrated @ theta, visits.ravel() @ flat - demonstrated

    return minimize(loss, np.zeros(d), jac=True, method="L-BFGS-B").x
