"""Built-in ways to turn an estimate into a policy."""

import dataclasses
from typing import Annotated, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.reductions import sums_by_index
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Count, Dimension, Positive, Range
from rlhf_jax.confidence.region import Region
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.evaluation import greedy_policy
from rlhf_jax.data.mdp import MDP, Policy, center_env
from rlhf_jax.data.rankings import ACTION, Rankings, row_weights
from rlhf_jax.policies.log_linear import DEFAULT_START_COUNT, log_linear_policy
from rlhf_jax.policies.planner import pessimistic_policy
from rlhf_jax.policies.simple import best_of_m, deterministic_policy, kl_policy, penalised_rewards, per_state_policy
from rlhf_jax.simulation.estimators import Ensemble
from rlhf_jax.simulation.trial import Decision, PolicyRule, Sample, Trial


class Greedy(PolicyRule, accepts_padding=True):
    """The best policy for the learned reward."""

    def __call__(self, trial: Trial) -> Policy:
        return greedy_policy(trial.env, trial.rewards)


class Reference(PolicyRule, accepts_padding=True):
    """The reference policy itself, which ignores the data."""

    def __call__(self, trial: Trial) -> Policy:
        return trial.reference_policy


def _region(trial: Trial) -> Region:
    """The set, for a policy that acts on it in place of the learned rewards."""
    estimator = trial.learner.estimator
    if isinstance(estimator, Ensemble) and estimator.combine == "worst":
        raise SettingError("estimator.combine", '"worst" has no effect on a policy that acts on the confidence set')
    return trial.region


class Pessimistic(PolicyRule, accepts_padding=True):
    """The certified stochastic optimum; with `beta`, under a KL penalty too."""

    beta: Positive | None = None
    tolerance: Positive | None = None

    def __call__(self, trial: Trial) -> Decision:
        plan = pessimistic_policy(trial.env, _region(trial), trial.reference, beta=self.beta, tolerance=self.tolerance)
        return Decision(plan.policy, plan.status, plan.gap)


class Deterministic(PolicyRule, accepts_padding=True):
    """The best deterministic pessimistic policy, by enumeration. `exact = false` uses the closed-form bound."""

    exact: bool = True

    def __call__(self, trial: Trial) -> Policy:
        return deterministic_policy(trial.env, _region(trial), trial.reference, self.exact).policy


class PerState(PolicyRule, accepts_padding=True):
    """Greedy on each action's own lower bound."""

    exact: bool = True

    def __call__(self, trial: Trial) -> Policy:
        return per_state_policy(trial.env, _region(trial), trial.reference, self.exact)


Trust = Literal["estimate", "lower_bound"]


def _trusted(trial: Trial, reward: Trust) -> Float[Array, "S A"]:
    return trial.rewards if reward == "estimate" else penalised_rewards(trial.env, _region(trial), trial.reference)


class KL(PolicyRule, accepts_padding=True):
    """The reference policy tilted by exp(reward / beta), on the estimate or on each action's lower bound."""

    beta: Positive = 1.0
    reward: Trust = "estimate"

    def __call__(self, trial: Trial) -> Policy:
        return kl_policy(trial.env, _trusted(trial, self.reward), trial.reference_policy, self.beta)


class BestOf(PolicyRule, accepts_padding=True):
    """The best of m draws from the reference policy, by the estimate or by each action's lower bound."""

    m: Annotated[float, Range(1)] = 4.0
    reward: Trust = "estimate"

    def __call__(self, trial: Trial) -> Policy:
        return best_of_m(trial.env, _trusted(trial, self.reward), trial.reference_policy, self.m)


class _LogLinear(PolicyRule):
    """A policy that sees the problem's policy features, or else the reward's; of those, only the first `features`."""

    beta: Positive = 1.0
    features: Dimension | None = None

    def _seen(self, trial: Trial, env: MDP) -> MDP:
        own = env.features if trial.instance.policy_features is None else trial.instance.policy_features
        Range(1, own.shape[-1], "[]").check("policy.features", self.features or 1)
        return center_env(env.with_features(own[..., : self.features]))


def _extra(data: Data, name: str, needed_by: str) -> Array:
    if name not in (extras := getattr(data, "extras", None) or {}):
        raise SettingError("policy", f"{needed_by} needs queries that know their {name}, as those of a bandit do")
    return extras[name]


class LogLinear(_LogLinear, accepts_padding=True):
    """Two stages: the learned reward less beta KL, maximised over log-linear policies.

    It is maximised on all `states`, by their chances, or on the "labelled" ones, by how often they were asked about.
    """

    states: Literal["all", "labelled"] = "all"
    start_count: Count = DEFAULT_START_COUNT

    def __call__(self, trial: Trial) -> Decision:
        env = trained_on = self._seen(trial, trial.env)
        if self.states == "labelled":
            visits = sums_by_index(
                row_weights(trial.data), _extra(trial.data, "state", "states = labelled"), len(env.start)
            )
            trained_on = eqx.tree_at(lambda env: env.start, env, visits / jnp.sum(visits))
        found = log_linear_policy(
            trained_on, trial.rewards, trial.reference_policy, self.beta, start_count=self.start_count
        )
        return Decision(found.policy, found.status)


class DPO(_LogLinear, accepts_padding=True):
    """One stage: a log-linear policy, fitted to the comparisons directly.

    Its implicit reward is what the method's own estimator and likelihood learn from the policy's features, so every
    setting acts on it as on a reward model.
    """

    def __call__(self, trial: Trial) -> Decision:
        data, env, has_own = trial.data, trial.instance.known_env(), trial.instance.policy_features is not None
        if not isinstance(data, Rankings) or data.features is None or data.items is not None:
            raise SettingError("policy", "dpo needs rankings with features and without items")
        implicit, seen = trial, self._seen(trial, env)
        if has_own or seen.features.shape != env.features.shape:
            features = data.features[..., : self.features]
            if has_own:
                action = _extra(data, ACTION, "dpo with policy features")
                features = seen.features[_extra(data, "state", "dpo with policy features")[:, None], action]
            instance, data = dataclasses.replace(trial.instance, env=seen), dataclasses.replace(data, features=features)
            implicit = Sample(trial.key, trial.source, instance, trial.n, data, trial.learner).trial(trial.decider)
        return Decision(kl_policy(env, implicit.rewards, trial.reference_policy, self.beta), implicit.fit.status)
