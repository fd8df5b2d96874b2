"""The planner against cvxpy, and maximum-entropy IRL against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import rlhf_jax as rj
from benchmarks.baselines import cvxpy_planner, numpy_maxent
from benchmarks.timing import Comparison, agreement, in_turns

GAP = 1e-3


def random_instance(rng, S, A, horizon, d=8):
    """The set is that of a few hundred comparisons: wide enough to matter, and short of holding zero."""
    features, start = rng.normal(size=(S, A, d)) / np.sqrt(d), rng.dirichlet(np.ones(S))
    center, root = rng.normal(size=d), rng.normal(size=(d, 2 * d))
    transitions = rng.dirichlet(np.full(S, 0.2), (S, A)) if horizon > 1 else np.zeros(0)
    reference = horizon * start @ features.mean(1)
    return (
        features,
        transitions,
        start,
        center / np.linalg.norm(center),
        root @ root.T / d,
        rng.uniform(0.2, 0.7),
        reference,
    )


def plan(instance, horizon):
    features, transitions, start, center, metric, radius, reference = instance
    env = rj.Bandit(features, start) if horizon == 1 else rj.MDP(features, transitions, start, horizon)
    return rj.pessimistic_policy(env, rj.Ellipsoid(center, metric, radius), reference, tolerance=GAP)


def planner(name, S, A, horizon, target):
    rng = np.random.default_rng(0)
    instances = [random_instance(rng, S, A, horizon) for _ in range(256)]
    stacked = [jnp.asarray(np.stack(part)) for part in zip(*instances, strict=True)]

    def with_cvxpy():
        return [cvxpy_planner.value(*one[:3], horizon, *one[3:], GAP * horizon) for one in instances[:16]]

    batched = jax.jit(lambda batch: jax.lax.map(lambda one: plan(one, horizon), batch))
    (ours, compiling), theirs = in_turns(lambda: batched(stacked), with_cvxpy)
    plans = batched(stacked)
    agreement(plans.status, 0, 0)
    difference = agreement(plans.value[:16] / horizon, np.array(with_cvxpy()) / horizon, 3 * GAP)
    return Comparison(name, ours / 256, compiling, "cvxpy", theirs.steady / 16, target, difference)


def grid_irl(horizon, batch=32, size=16, d=8, episodes=100):
    """A jitted batch of fits, and the arrays that it reads."""
    rng = np.random.default_rng(0)
    cells = np.indices((size, size)).reshape(2, -1).T
    successors = np.clip(cells[:, None] + [[0, 1], [1, 0], [0, -1], [-1, 0]], 0, size - 1) @ [size, 1]
    features = (rng.normal(size=(size**2, d)) / np.sqrt(d))[successors]
    env = rj.MDP(features, rj.Successors(successors), np.full(size**2, size**-2.0), horizon)
    expert = rj.solve_soft(env, np.ones(d) / np.sqrt(d)).policy
    data = jax.vmap(lambda key: rj.rollout(key, env, expert, episodes))(jax.random.split(jax.random.key(0), batch))
    fit_all = jax.jit(lambda env, data: jax.lax.map(lambda one: rj.fit(one, rj.MaxEnt(env)), data))
    return (lambda: fit_all(env, data)), (features, successors, np.asarray(data.states), np.asarray(data.actions))


def compare(scale):
    yield planner("Planner, bandit", 100, 10, 1, 100)
    yield planner("Planner, MDP", 25, 4, 10, 200)
    ours, (features, successors, states, actions) = grid_irl(32)

    def with_numpy():
        return [numpy_maxent.fit(features, successors, *one) for one in zip(states, actions, strict=True)]

    (steady, compiling), theirs = in_turns(ours, with_numpy)
    difference = agreement(ours().theta, with_numpy(), 2e-3)
    yield Comparison("Max-entropy IRL", steady / 32, compiling, "NumPy and SciPy", theirs.steady / 32, 10, difference)
