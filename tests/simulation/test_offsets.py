"""A large common offset in a config's arrays changes no result, or is rejected by key."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.sweep.config.loading import load_config

OFFSET = 1_700_000_000
RNG = np.random.default_rng(5)
FEATURES, REWARDS = RNG.normal(size=(3, 4, 2)), RNG.normal(size=(3, 4))
BANDIT = {"kind": "bandit", "features": FEATURES, "theta": [0.8, -0.5]}
MDP = BANDIT | {"kind": "mdp", "horizon": 3, "successors": RNG.integers(0, 3, (3, 4))}
CONFIG = {"reps": 6, "n": 40, "defaults": {"ridge": 1.0, "confidence": "credible"}, "methods": {"mle": {}}}


def assert_equal_trials(config, problem, shifted_problem):
    expected, actual = (rj.run(CONFIG | config | {"problem": one}).trials for one in (problem, shifted_problem))
    assert (actual["status"] == "converged").all() and expected[config["metrics"]].abs().max().min() > 0.01
    assert_allclose(actual[config["metrics"]], expected[config["metrics"]], atol=2e-3)


@pytest.mark.parametrize("offset", [[OFFSET, 0], OFFSET * np.array([0, 1, -2])[:, None, None]], ids=["common", "state"])
def test_bandit_feature_offset_changes_no_estimate_policy_or_regret(offset):
    methods = {"offline": {"policy": "per_state"}, "duel": {"queries": {"kind": "duel", "rule": "pair_ucb"}}}
    config = {"metrics": ["sq_error", "true_gain", "cumulative_regret"], "methods": methods}
    assert_equal_trials(config, BANDIT, BANDIT | {"features": FEATURES + offset})


def test_mdp_feature_offset_changes_no_estimate_or_policy():
    assert_equal_trials({"metrics": ["sq_error", "true_gain"]}, MDP, MDP | {"features": FEATURES + OFFSET})


def test_reward_and_policy_feature_offsets_change_no_policy():
    def build_problem(offset):
        arrays = {"rewards": REWARDS + offset, "policy_features": FEATURES**2 + offset}
        return {"kind": "bandit", "features": FEATURES} | arrays

    config = {"metrics": ["true_gain"], "methods": {"dpo": {"policy": "dpo"}}}
    assert_equal_trials(config, build_problem(0), build_problem(OFFSET))


def test_item_reward_offset_changes_no_estimate():
    problem, theta = {"kind": "items", "count": 3}, np.array([1, 0, 0.25])
    assert_equal_trials({"metrics": ["sq_error"]}, problem | {"theta": theta}, problem | {"theta": theta + OFFSET})


def test_offset_in_a_custom_environment_or_pool_changes_no_estimate():
    def build_problem(features):
        class Custom(rj.Problem):
            def instance(self, key, n, K):
                env = rj.Bandit(features, np.ones(3) / 3)
                return rj.Instance(jnp.array([0.8, -0.5]), env, rj.uniform_policy(env))

            def queries(self, key, instance, n, K):
                return instance.queries_at(jnp.arange(n) % 3, jnp.tile(jnp.arange(K), (n, 1)))

            def pool(self, K):
                return features[:, :K]

        return Custom()

    config = {"metrics": ["sq_error", "true_gain"], "methods": {"default": {}, "design": {"queries": "d_optimal"}}}
    assert_equal_trials(config, build_problem(FEATURES), build_problem(FEATURES + OFFSET))


def test_ordinary_arrays_are_unchanged():
    features = np.concatenate([FEATURES + 100, np.ones((3, 4, 1)), RNG.standard_cauchy((3, 4, 50))], axis=-1)
    problem = BANDIT | {"features": features, "theta": np.ones(53)}
    source = load_config(CONFIG | {"metrics": ["sq_error"], "problem": problem}).series[0].source
    assert np.array_equal(source.prepared().problem.features, features)


class Shifted(rj.Annotator):
    shifts: Any

    def __call__(self, key, instance, queries):
        return queries.rewards + self.shifts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": BANDIT | {"features": FEATURES + OFFSET}, "defaults": {"reference": "zero"}}, "mle.reference"),
        ({"problem": BANDIT | {"features": FEATURES + OFFSET * np.array([[0], [0], [1], [1]])}}, "problem.features"),
        ({"annotator": Shifted(np.array([0.5, 1.5]) + OFFSET)}, "annotator.shifts"),
        ({"annotator": {"kind": "mixture", "theta": [OFFSET, OFFSET + 1]}}, "annotator.theta"),
        ({"annotator": Shifted(np.array([0, 2**32]))}, "annotator.shifts"),
    ],
)
def test_offset_that_cannot_be_removed_is_rejected(changes, message):
    with pytest.raises(rj.InputError, match=f"{message}.*float64"):
        rj.run(CONFIG | {"metrics": ["sq_error"], "problem": BANDIT} | changes)
