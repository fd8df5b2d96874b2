import cvxpy as cp
import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import rel_entr, softmax

import rlhf_jax as rj
from tests import oracles


@pytest.fixture
def bandit(rng):
    features, start, base = rng.normal(size=(5, 4, 3)), rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(4), 5)
    return features, start, base


def test_dpo_with_matched_features_is_the_mle_followed_by_the_kl_policy(x64, rng, bandit):
    features, start, base = bandit
    env, data = rj.Bandit(features, start), rj.Rankings(oracles.ranked(rng, 60, 2, 3))
    theta = rj.fit(data).theta
    expected = softmax(np.log(base) + features @ theta / 0.3, axis=1)
    assert_allclose(rj.kl_policy(env, theta, base, 0.3), expected, atol=1e-12)
    assert_allclose(rj.dpo(env, data, base, 0.3).policy, expected, atol=1e-9)
    assert_allclose(rj.log_linear_policy(env, theta, base, 0.3).policy, expected, atol=1e-7)
    assert_allclose(rj.kl_divergence(env, expected, base), start @ rel_entr(expected, base).sum(1))
    assert rj.dpo(env, data, base, -1.0).status == rj.Status.INVALID_INPUT


def test_log_linear_policy_with_too_few_features_matches_scipy(x64, rng, bandit):
    features, start, base = bandit
    rewards = rng.normal(size=(5, 4))

    def loss(weights):
        policy = softmax(np.log(base) + features @ weights, axis=1)
        return -start @ (policy * rewards - 2 * rel_entr(policy, base)).sum(1)

    found = rj.log_linear_policy(rj.Bandit(features, start), rewards, base, 2.0)
    assert found.converged
    assert_allclose(found.weights, minimize(loss, np.zeros(3), jac="3-point", tol=1e-10).x, atol=1e-5)


def test_log_linear_policy_never_ends_below_its_reference(rng):
    base, start = np.ones((1, 3)) / 3, np.ones(1)

    def gain(features, rewards):
        env = rj.Bandit(features, start)
        found = rj.log_linear_policy(env, rewards, base, 0.1)
        value = rj.policy_value(env, found.policy, rewards) - 0.1 * rj.kl_divergence(env, found.policy, base)
        return found.converged, value - rewards.mean()

    converged, gains = jax.vmap(gain)(rng.integers(-2, 3, (3000, 1, 3, 1)), rng.integers(-3, 4, (3000, 1, 3)))
    assert converged.all() and gains.min() > -1e-5


def test_log_linear_policy_finds_the_best_of_its_local_maxima(rng):
    """With two features and a tiny beta, a policy is nearly a direction, and all of those can be tried."""
    features, rewards = rng.normal(size=(100, 3, 4, 2)), rng.normal(size=(100, 3, 4))
    angles = np.linspace(0, 2 * np.pi, 360)
    chosen = (features @ np.stack([np.cos(angles), np.sin(angles)])).argmax(2)
    best = np.take_along_axis(rewards, chosen, axis=2).mean(1).max(1)

    def value(features, rewards):
        env = rj.Bandit(features, np.ones(3) / 3)
        return rj.policy_value(env, rj.log_linear_policy(env, rewards, rj.uniform_policy(env), 0.001).policy, rewards)

    assert np.mean(jax.vmap(value)(features, rewards) > best - 0.01) >= 0.95


def test_best_of_m_equals_sampling_with_ties_and_a_never_drawn_action(rng):
    rewards, base = np.array([1.0, 3, 1, 0, 9, 3]), np.array([0.3, 0.05, 0.1, 0.4, 0, 0.15])
    drawn = rng.choice(6, (200_000, 5), p=base)
    sampled = np.bincount(drawn[np.arange(len(drawn)), rewards[drawn].argmax(1)], minlength=6) / len(drawn)
    env = rj.Bandit(np.eye(6)[None], np.ones(1))
    assert_allclose(rj.best_of_m(env, rewards, base[None], 5.0)[0], sampled, atol=4e-3)
    assert_allclose(rj.best_of_m(env, rewards, base[None], 1.0)[0], base, atol=1e-6)


def pair_information(pool):
    differences = pool[:, :, None] - pool[:, None]
    return np.einsum("lija,lijb->lab", differences, differences) / 2


def test_design_certificate_reaches_the_rank_of_a_deficient_pool(rng):
    pool = rng.normal(size=(80, 3, 4)) @ rng.normal(size=(4, 7))
    design, information = rj.d_optimal(pool), pair_information(pool)
    inverse = np.linalg.pinv(np.einsum("l,lab->ab", design.weights, information), 1e-8)
    assert design.converged and design.rank == 4
    assert_allclose([design.certificate, np.einsum("ab,lab->l", inverse, information).max()], 4, rtol=2e-4)
    with pytest.raises(rj.InputError, match="pool is empty"):
        rj.d_optimal(pool[:0])


def test_design_beside_labelled_lists_matches_cvxpy(x64, rng):
    pool, labelled = rng.normal(size=(12, 2, 3)), rng.normal(size=(5, 2, 3)) * [3, 1, 0]
    shares, held = cp.Variable(12, nonneg=True), pair_information(labelled).sum(0) / 10
    total = held + sum(shares[i] * part for i, part in enumerate(pair_information(pool)))
    best = oracles.solve(cp.Problem(cp.Maximize(cp.log_det(total)), [cp.sum(shares) == 1]))
    design = rj.d_optimal(pool, labelled=rj.Rankings(labelled), budget=10)
    reached = np.linalg.slogdet(held + np.einsum("l,lab->ab", design.weights, pair_information(pool)))[1]
    assert -1e-6 < best - reached < design.gap + 1e-6


@pytest.mark.parametrize("optimiser", [None, optax.lbfgs()], ids=["adam", "lbfgs"])
def test_a_linear_module_reproduces_the_fit_for_every_seed(rng, optimiser):
    data = rj.Rankings(oracles.ranked(rng, 80, 3, 3), size=rng.integers(2, 4, 80))

    def weights(key):
        model = eqx.nn.Linear(3, "scalar", use_bias=False, key=key)
        return rj.train(model, data, ridge=0.5, optimiser=optimiser, steps=30 if optimiser else 500).model.weight[0]

    found = jax.vmap(weights)(jax.random.split(jax.random.key(0), 2))
    assert_allclose(found, np.tile(rj.fit(data, ridge=0.5).theta, (2, 1)), atol=1e-3)


def test_linearising_a_linear_module_gives_the_usual_set(rng, bandit):
    features, start, base = bandit
    data, env = rj.Rankings(oracles.ranked(rng, 40, 2, 3)), rj.Bandit(features, start)
    fit = rj.fit(data, ridge=1.0)
    model = eqx.tree_at(
        lambda linear: linear.weight, eqx.nn.Linear(3, 1, False, key=jax.random.key(0)), fit.theta[None]
    )
    assert_allclose(rj.gradient_features(model, data.features), data.features, rtol=1e-6)
    expected = rj.pessimistic_policy(env, rj.confidence_set(fit, data, rj.StandardErrors(1.0)), base)
    found = rj.pessimistic_policy(*rj.linearise(model, env, data, ridge=1.0), base)
    assert found.converged and expected.value > 0.05
    assert_allclose(found.value, expected.value, atol=found.gap + expected.gap + 1e-5)


def test_a_closure_over_parameters_is_refused_and_a_partial_is_trained(rng):
    data, parameters = rj.Rankings(oracles.ranked(rng, 80, 2, 3)), {"kernel": np.zeros(3, np.float32)}

    def apply(parameters, item):
        return (item * parameters["kernel"]).sum()

    with pytest.raises(rj.InputError, match="no parameters"):
        rj.train(lambda item: apply(parameters, item), data)
    trained = rj.train(jax.tree_util.Partial(apply, parameters), data).model
    assert_allclose(trained.args[0]["kernel"], rj.fit(data).theta, atol=1e-3)


def test_log_linear_policy_matches_grid_search_on_badly_scaled_features(rng):
    count, beta = 100, 0.1
    features, rewards = rng.normal(size=(count, 3, 4, 2)), rng.normal(size=(count, 3, 4))
    references, scales = (
        softmax(2 * rng.normal(size=(count, 3, 4)), axis=-1),
        10 ** rng.uniform(-4, 4, (count, 1, 1, 2)),
    )
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    grid = np.outer(np.geomspace(0.1, 300, 30), np.exp(1j * angles)).ravel()

    def compute_value(policy, rewards, reference):
        return (policy * rewards - beta * rel_entr(policy, reference)).sum(-1).mean(-1)

    def search_grid(features, rewards, reference):
        logits = np.einsum("sad,dg->gsa", features, np.stack([grid.real, grid.imag]))
        return compute_value(softmax(np.log(reference) + logits, axis=-1), rewards, reference).max()

    def maximize(features, rewards, reference):
        return rj.log_linear_policy(rj.Bandit(features, np.ones(3) / 3), rewards, reference, beta)

    result = jax.vmap(maximize)(features * scales, rewards, references)
    expected = np.array(list(map(search_grid, features, rewards, references)))
    shortfalls = expected - compute_value(np.asarray(result.policy, float), rewards, references)
    assert result.converged.all() and np.sum(shortfalls > 1e-3) <= 2


def test_log_linear_policy_accepts_one_start_and_rejects_none(bandit):
    features, start, base = bandit
    env, theta = rj.Bandit(features, start), np.ones(3)
    assert_allclose(rj.log_linear_policy(env, theta, base, 1.0, start_count=1).weights, theta, atol=1e-2)
    with pytest.raises(rj.InputError, match="start_count"):
        rj.log_linear_policy(env, theta, base, 1.0, start_count=0)
