"""Policy kernels on 64-bit NumPy inputs with a large common offset, and on features that no action changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj

RNG = np.random.default_rng(2)
FEATURES, START, THETA = RNG.integers(-5, 6, (3, 4, 2)), np.ones(3) / 3, np.array([0.61, -0.37])
SUCCESSORS, UNIFORM = rj.Successors(RNG.integers(0, 3, (3, 4))), np.full((3, 4), 0.25)
OFFSETS = {"float": np.array([1.7e9, 0]), "integer": np.array([2**62, -(2**40)])}


def build_env(features, horizon=1):
    return rj.Bandit(features, START) if horizon == 1 else rj.MDP(features, SUCCESSORS, START, horizon)


def build_region():
    return rj.Ellipsoid(THETA, np.diag([9.0, 4]), 1.0)


KERNELS = {
    "greedy_policy": lambda x: rj.greedy_policy(build_env(x, 3), THETA),
    "kl_policy": lambda x: rj.kl_policy(build_env(x, 3), THETA, UNIFORM, 1.0),
    "suboptimality": lambda x: rj.suboptimality(build_env(x, 3), UNIFORM, THETA),
    "pessimistic_policy": lambda x: rj.pessimistic_policy(build_env(x), build_region(), UNIFORM).value,
    "deterministic_policy": lambda x: rj.deterministic_policy(build_env(x), build_region(), UNIFORM).value,
    "penalised_rewards": lambda x: rj.penalised_rewards(build_env(x), build_region(), UNIFORM),
    "best_of_m": lambda x: rj.best_of_m(build_env(x), THETA, UNIFORM, 3.0),
    "with_features": lambda x: rj.greedy_policy(build_env(FEATURES, 3).with_features(x), THETA),
    "reward_table": lambda x: rj.kl_policy(build_env(FEATURES, 3), x[..., 0], UNIFORM, 1.0),
    "dpo": lambda x: rj.dpo(build_env(x), rj.Rankings(x), UNIFORM, 0.3, ridge=1.0).policy,
    "greedy_choice": lambda x: [rj.greedy_choice(THETA, arms) for arms in x],
    "pessimistic_choice": lambda x: [rj.pessimistic_choice(build_region(), arms, arms[0]) for arms in x],
    "pair_half_widths": lambda x: rj.pair_half_widths(build_region(), x[0]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_is_invariant_to_offset(name):
    expected = KERNELS[name](FEATURES)
    for offset in OFFSETS.values():
        assert_allclose(KERNELS[name](FEATURES + offset), expected, atol=2e-3)


def test_values_and_totals_include_the_offset():
    offset = np.array([1e6, 0])
    env, shifted = build_env(FEATURES, 3), build_env(FEATURES + offset, 3)
    expected = float(rj.solve(env, THETA).value) + 3 * offset @ THETA
    solution = rj.solve(shifted, THETA)
    assert_allclose([solution.value, rj.policy_value(shifted, solution.policy, THETA)], expected, rtol=1e-6)
    assert_allclose(rj.solve(env, (FEATURES + offset) @ THETA).value, expected, rtol=1e-6)
    assert_allclose(rj.feature_total(shifted, UNIFORM), rj.feature_total(env, UNIFORM) + 3 * offset, rtol=1e-6)


def test_gradient_reaches_features_that_have_an_offset():
    gradient = jax.grad(lambda env: rj.kl_policy(env, THETA, UNIFORM, 5.0)[0, 0])
    expected = gradient(build_env(FEATURES)).features
    assert np.abs(expected).max() > 0.01
    assert_allclose(gradient(build_env(FEATURES + OFFSETS["float"])).features, expected, atol=1e-6)


def test_reference_vector_beside_an_offset_is_rejected():
    with pytest.raises(rj.InputError, match=r"reference: .*offset"):
        rj.pessimistic_policy(build_env(FEATURES + OFFSETS["float"]), build_region(), jnp.zeros(2))


def test_successor_index_beyond_int32_is_rejected():
    with pytest.raises(rj.InputError, match="out of range"):
        rj.MDP(FEATURES, rj.Successors(SUCCESSORS.states + 2**32), START, 2)


def test_unidentified_state_feature_leaves_gains_bounded(rng):
    reference, region = rng.dirichlet(np.ones(4), 3), rj.Ellipsoid(THETA, np.diag([9.0, 0]), 1.0)
    without_feature = build_env(FEATURES * [1, 0])
    with_feature = build_env(FEATURES * [1, 0] + rng.normal(size=(3, 1, 1)) * [0, 1])
    for kernel in (rj.penalised_rewards, lambda *inputs: rj.deterministic_policy(*inputs).value):
        assert_allclose(kernel(with_feature, region, reference), kernel(without_feature, region, reference), atol=1e-5)


def test_unbounded_state_does_not_erase_the_values_of_other_states():
    # State 0 is unbounded and unreachable. From state 1, action 1 leads to the rewarding state 2.
    features = np.zeros((3, 2, 2))
    features[0, :, 1] = features[2, :, 0] = 1
    env = rj.MDP(features, rj.Successors(np.array([[0, 0], [1, 2], [2, 2]])), np.array([0, 1.0, 0]), 2)
    region = rj.Ellipsoid(np.array([2.0, 0]), np.diag([1.0, 0]), 1.0)
    assert rj.per_state_policy(env, region, jnp.zeros(2))[0, 1].tolist() == [0, 1]
    soft_policy = rj.kl_policy(env, rj.penalised_rewards(env, region, jnp.zeros(2)), rj.uniform_policy(env), 1.0)
    assert_allclose(soft_policy[0, 1, 1], 1 / (1 + np.exp(-1)), rtol=1e-5)
