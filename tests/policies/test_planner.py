import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from tests import oracles

pytestmark = pytest.mark.usefixtures("in_each_form")

S, A, D = 6, 3, 4


def random_case(rng, index):
    """Every fifth case has its optimum at the reference, its centre on the ball, or a singular metric."""
    available = rng.random((S, A)) < 0.8
    available[:, 0] = True
    policy = rng.dirichlet(np.ones(A), S) * available if index % 2 else np.eye(A)[np.zeros(S, int)]
    center, root = rng.normal(size=D), rng.normal(size=(D, 6)) * np.exp(rng.normal(size=(D, 1)) / 2)
    if index % 5 in (2, 3):
        root[:, 2:] = 0
    radius = np.linalg.norm(root.T @ center) * (1.5 if index % 5 == 0 else np.exp(rng.uniform(-4, -0.3)))
    bound = np.linalg.norm(center) * {1: 1, 2: 1.5}.get(index % 5, np.inf)
    features, start = rng.normal(size=(S, A, D)), rng.dirichlet(np.ones(S))
    reference = np.einsum("s,sa,sad->d", start, policy / policy.sum(1, keepdims=True), features)
    return features, start, available, reference, center, root, radius, bound


@jax.jit
@jax.vmap
def plan_many(features, start, available, reference, center, root, radius, bound):
    region = rj.Ellipsoid(center, jnp.matmul(root, root.T, precision="highest"), radius, bound)
    return rj.pessimistic_policy(rj.Bandit(features, start, available), region, reference)


def test_200_instances_match_cvxpy_within_the_reported_gap(x64, rng):
    cases = [random_case(rng, index) for index in range(200)]
    expected = np.array(
        [
            oracles.pessimistic_value(x, None, p, 1, v, c, root, r, None if np.isinf(b) else b, available=usable)
            for x, p, usable, v, c, root, r, b in cases
        ]
    )
    features, start, available, reference, *region = map(np.array, zip(*cases, strict=True))
    factor = np.resize([1, 1e3, 1e-3], 200)
    features, reference = features * factor[:, None, None, None], reference * factor[:, None]
    scale = np.abs(np.einsum("nsad,nd->nsa", features, region[0])).max(axis=(1, 2))
    assert (np.abs(expected[::5]) < 1e-7).all() and (expected > 0.01).sum() > 80
    for dtype, tolerance, rounding in ((np.float64, 1e-6, 3e-8), (np.float32, 1e-3, 1e-5)):
        x, p, v, *rest = (part.astype(dtype) for part in (features, start, reference, *region))
        plan = plan_many(x, p, available, v, *rest)
        assert plan.converged.all() and (plan.gap < tolerance * scale).all()
        shortfall = (expected * factor - plan.value) / scale
        assert (shortfall > -rounding).all() and (shortfall < plan.gap / scale + rounding).all()
        assert_allclose(plan.policy.sum(-1), 1, atol=1e-5)
        assert (plan.policy[~available] == 0).all()


def test_the_value_is_the_lower_bound_of_the_policy_returned(x64, rng):
    features, start, available, reference, center, root, radius, bound = random_case(rng, 1)
    center, bound = center - center.mean(), bound * 0.9
    region = rj.Ellipsoid(center, root @ root.T, radius, bound, sum_zero=True)
    plan = rj.pessimistic_policy(rj.Bandit(features, start, available), region, reference)
    shift = np.einsum("s,sa,sad->d", start, plan.policy, features) - reference
    assert_allclose(plan.value, oracles.lower_bound(shift, center, root, radius, bound, True), atol=1e-7)
    best = oracles.pessimistic_value(
        features, None, start, 1, reference, center, root, radius, bound, True, available=available
    )
    assert -1e-8 < best - plan.value < plan.gap + 1e-8


@pytest.mark.parametrize("per_step", [False, True])
def test_mdp_planner_matches_cvxpy(x64, rng, per_step):
    for radius, bound in ((0.3, 50.0), (1.0, 2.5), (9.0, 50.0)):
        features, start = rng.normal(size=(4, 2, 3)), rng.dirichlet(np.ones(4))
        transitions = rng.dirichlet(np.ones(4) / 3, (3, 4, 2) if per_step else (4, 2))
        center, root = np.array([2.0, -1, 1]), rng.normal(size=(3, 5))
        reference = np.einsum("hsa,sad->d", oracles.flows(transitions, start, np.full((3, 4, 2), 0.5)), features)
        plan = rj.pessimistic_policy(
            rj.MDP(features, transitions, start, 3), rj.Ellipsoid(center, root @ root.T, radius, bound), reference
        )
        best = oracles.pessimistic_value(features, transitions, start, 3, reference, center, root, radius, bound)
        assert plan.converged and plan.policy.shape == (3, 4, 2) and plan.gap < 3e-5
        assert -1e-7 < best - plan.value < plan.gap + 1e-7


def test_joint_kl_policy_matches_cvxpy_and_is_the_kl_policy_at_radius_zero(x64, rng):
    features, start, base = rng.normal(size=(S, A, D)), rng.dirichlet(np.ones(S)), rng.dirichlet(np.ones(A), S)
    center, root, env = rng.normal(size=D), rng.normal(size=(D, 6)), rj.Bandit(features, start)
    for radius, beta in ((0.5, 1.0), (1.0, 0.05), (20.0, 0.3), (0.5, 1e-5)):
        policy = cp.Variable((S, A), nonneg=True)
        shift = cp.vec(cp.multiply(start[:, None], policy - base), "C") @ features.reshape(-1, D)
        width = cp.norm(np.linalg.inv(np.linalg.cholesky(root @ root.T)) @ shift)
        objective = shift @ center - radius * width - beta * start @ cp.sum(cp.rel_entr(policy, base), axis=1)
        best = oracles.solve(cp.Problem(cp.Maximize(objective), [cp.sum(policy, axis=1) == 1]))
        plan = rj.pessimistic_policy(env, rj.Ellipsoid(center, root @ root.T, radius), base, beta=beta)
        assert plan.converged and -1e-7 < best - plan.value < plan.gap + 1e-7
        assert_allclose(plan.policy, policy.value, atol=5e-3)
    plain = rj.pessimistic_policy(env, rj.Ellipsoid(center, root @ root.T, 0.0), base, beta=0.3)
    assert_allclose(plain.policy, rj.kl_policy(env, center, base, 0.3), atol=1e-12)


ARMS = np.array([[[0.0, 0], [1, 0], [0, 1]]])
FIRST_ARM = np.array([[1.0, 0, 0]])


def plan_on_arms(metric, radius, reference):
    return rj.pessimistic_policy(
        rj.Bandit(ARMS, np.ones(1)), rj.Ellipsoid(np.array([1.0, 2]), np.diag(metric), radius), reference
    )


def test_a_radius_of_zero_is_greedy():
    plan = plan_on_arms([1.0, 0], 0.0, FIRST_ARM)
    assert plan.converged and plan.policy.tolist() == [[0, 0, 1]] and plan.value == 2 and plan.gap == 0


@pytest.mark.parametrize("radius", [1e6, 1e30, np.inf])
def test_with_a_huge_radius_the_reference_policy_is_the_fallback(radius):
    reference = np.array([[0.25, 0.5, 0.25]])
    plan = plan_on_arms([1.0, 1], radius, reference)
    assert plan.converged and plan.value == 0 and plan.gap == 0 and (plan.policy == reference).all()


def test_an_unseen_direction_is_avoided_or_else_unbounded():
    plan = plan_on_arms([100.0, 0], 1.0, FIRST_ARM)
    assert plan.converged
    assert_allclose([plan.value, *plan.policy[0]], [0.9, 0, 1, 0], atol=2e-3)
    for metric, radius in (([100.0, 0], 1.0), ([1.0, 1], np.inf)):
        plan = plan_on_arms(metric, radius, np.array([0.0, -1]))
        assert plan.status == rj.Status.UNBOUNDED and plan.value == -np.inf
        assert np.isfinite(plan.policy).all() and not np.isnan(plan.gap)


def test_improper_probabilities_are_refused_or_fail_under_jit():
    with pytest.raises(rj.InputError, match="sum to one"):
        rj.Bandit(ARMS, np.array([0.9]))
    with pytest.raises(rj.InputError, match="sum to one"):
        plan_on_arms([1.0, 1], 1.0, 0.5 * FIRST_ARM)
    region = rj.Ellipsoid(np.ones(2), np.eye(2), 0.1)
    plans = jax.vmap(lambda mass, share: rj.pessimistic_policy(rj.Bandit(ARMS, mass[None]), region, share * FIRST_ARM))(
        jnp.array([1, 0.9, 1]), jnp.array([1, 1, 0.5])
    )
    assert plans.status.tolist() == [rj.Status.CONVERGED, rj.Status.INVALID_INPUT, rj.Status.INVALID_INPUT]


def test_deterministic_optimum_matches_enumeration_and_refuses_a_large_problem(x64, rng):
    features, start, available, reference, center, root, radius, _ = random_case(rng, 4)
    env, region = rj.Bandit(features, start, available), rj.Ellipsoid(center, root @ root.T, radius)
    inverse, values = np.linalg.inv(root @ root.T), {}
    for actions in itertools.product(*map(np.flatnonzero, available)):
        shift = start @ features[np.arange(S), actions] - reference
        values[actions] = shift @ center - radius * np.sqrt(shift @ inverse @ shift)
    found = rj.deterministic_policy(env, region, reference)
    assert tuple(found.policy.argmax(1)) == max(values, key=values.get)
    assert_allclose(found.value, max(values.values()))
    shifts = features - reference
    bounds = shifts @ center - radius * np.sqrt(np.einsum("sai,ij,saj->sa", shifts, inverse, shifts))
    assert (
        rj.per_state_policy(env, region, reference).argmax(1) == np.where(available, bounds, -np.inf).argmax(1)
    ).all()
    with pytest.raises(rj.InputError, match="enumerated"):
        rj.deterministic_policy(rj.Bandit(np.ones((30, 3, D)), np.ones(30) / 30), region, reference)


def test_an_axis_that_the_policy_avoids_does_not_loosen_the_tolerance():
    arms = np.array([[[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]])
    region = rj.Ellipsoid(np.array([0.5, 0.5, 1.0]), np.diag([6.0, 6, 1e-10]), 1.0)
    for reference in (np.zeros(3), np.eye(4)[:1]):
        plan = rj.pessimistic_policy(rj.Bandit(arms, np.ones(1)), region, reference)
        assert plan.converged and plan.gap < 1e-3
        assert_allclose(plan.value, 0.5 - np.sqrt(1 / 12), atol=1e-3)


def test_derivative_through_a_value_that_a_region_closes_over_is_right_or_an_error(x64):
    env = rj.Bandit(np.array([[[1.0, 0], [0, 1]]]), np.ones(1))

    def build_box(half_width):
        class ClosedOverBox(rj.Region):
            def constraints(self, theta):
                return ((theta - self.center) / half_width) ** 2 - 1

            def lower_bound(self, direction):
                return direction @ self.center - half_width * abs(direction).sum()

        return ClosedOverBox(np.array([1.0, -1]))

    def compute_policy(half_width):
        return rj.pessimistic_policy(env, build_box(half_width), rj.uniform_policy(env), beta=1.0).policy[0, 0]

    assert_allclose(jax.grad(lambda width: rj.lower_bound(build_box(width), np.array([2.0, -1])))(0.25), -3)
    with pytest.raises(rj.InputError, match="derivative"):
        jax.grad(compute_policy)(0.25)
