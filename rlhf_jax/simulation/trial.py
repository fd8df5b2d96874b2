"""One method on one data set: the view that estimators, policies and metrics are given."""

import abc
import dataclasses
import functools
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, as_float, inner
from rlhf_jax.base.errors import SettingError, free_of_faults
from rlhf_jax.base.settings import Stage
from rlhf_jax.base.status import Status, first_status
from rlhf_jax.confidence.region import Region
from rlhf_jax.confidence.rules import Rule, confidence_set
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.evaluation import uniform_policy
from rlhf_jax.data.mdp import MDP, Policy, policy_faults, require_no_offset
from rlhf_jax.data.ranking_table import known_gaps, with_gaps
from rlhf_jax.estimation.fit import Fit
from rlhf_jax.likelihoods.base import Likelihood
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.guard import call, name_of, require_shape
from rlhf_jax.simulation.problems.base import Instance
from rlhf_jax.simulation.source import Source


class Estimate(NamedTuple):
    """A fit, with the data and the environment in the features that it is linear in.

    Attributes:
        fit: its status is the trial's.
        data: what confidence regions are made from.
        env: what policies act in; None for the problem's own.
        rewards: `[S, A]`, to be trusted by policies in place of `env.features @ fit.reward`.
        path: for an iterative estimator, some step numbers `[points]` and theta `[points, d]` after each.
    """

    fit: Fit
    data: Data
    env: MDP | None
    rewards: Float[Array, "S A"] | None = None
    path: tuple[Int[Array, " points"], Float[Array, "points d"]] | None = None


class Decision(NamedTuple):
    """A policy, and how finding it ended.

    Attributes:
        policy: probabilities `[S, A]` or `[horizon, S, A]`.
        status: a `Status` code. Any but `CONVERGED` fails the trial.
        gap: to the optimum, if the policy comes with a certificate.
    """

    policy: Policy
    status: ArrayLike = 0
    gap: ArrayLike = jnp.nan  # only the certified planner has one


class Estimator(Stage):
    """Turns a sample into a reward."""

    @abc.abstractmethod
    def __call__(self, sample: "Sample") -> Estimate | Fit | Vector:
        """theta `[d]`; or a `Fit`, which keeps its status; or an `Estimate`, for other features or rewards."""


class PolicyRule(Stage):
    """Turns an estimate into a policy."""

    @abc.abstractmethod
    def __call__(self, trial: "Trial") -> Decision | Policy:
        """Probabilities `[S, A]` or `[horizon, S, A]`; or a `Decision`, which adds a status."""


class Learner(Fitter):
    """A `Fitter` with the method's `estimator`. Methods that agree on all of these share one estimate."""

    estimator: Estimator


class Decider(eqx.Module):
    """The settings of a method that come after the fit."""

    confidence: Rule
    policy: PolicyRule
    reference: Literal["problem", "zero", "uniform"] | tuple[float, ...]


@dataclasses.dataclass
class Sample:
    """A data set and its truth, as an estimator is given them.

    Attributes:
        key: for the method's own randomness.
        source: where the data came from.
        instance: the truth.
        n: the sample size, as a traced scalar.
        data: exactly n rows, or for a stage that `accepts_padding` possibly more, of weight zero.
        learner: the method's settings for fitting.
        start: `[d]`, a guess at theta, if there is one.
        gaps: the feature differences of `data`, which its fits and its region share.
        fitted: each theta that `fit_to` has found, with its data.
    """

    key: PRNGKeyArray
    source: Source
    instance: Instance
    n: Scalar
    data: Data
    learner: Learner
    start: Vector | None = dataclasses.field(default=None, kw_only=True)
    gaps: Float[Array, "n K-1 d"] | None = dataclasses.field(default=None, kw_only=True)
    fitted: list[tuple[Vector, Data]] = dataclasses.field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        self.gaps = known_gaps(self.data) if self.gaps is None else self.gaps

    @property
    def likelihood(self) -> Likelihood:
        """The method's likelihood, with the environment if it needs one."""
        return self.learner.likelihood.within(self.instance.env)

    def _with_shared_gaps(self, data: Data) -> Data:
        return with_gaps(data, self.gaps) if data is self.data else data

    def fit_to(self, data: Data, start: Vector | None = None) -> Fit:
        """`rj.fit` to these data with the method's likelihood, bound, ridge and plane, from a guess `[d]` if given."""
        # A fault in data that the estimator has made is the estimator's, whichever likelihood meets it.
        blamed = self.learner.likelihood if data is self.data else self.learner.estimator
        role, given = "likelihood" if data is self.data else "estimator", self._with_shared_gaps(data)
        found = call(role, self.learner.fit, given, self.instance.env, start, name=blamed)
        self.fitted.append((found.theta, data))
        return found

    def trial(self, decider: Decider, estimate: Estimate | None = None) -> "Trial":
        """The trial of a method with this decider. Deciders that share a learner can share its estimate."""
        estimate = estimate or self.estimated()
        return Trial(**vars(self), estimate=estimate, decider=decider)

    def as_fit(self, theta: Vector) -> Fit:
        """A theta `[d]` that was found in some other way, with the method's settings. It has failed if not finite."""
        learner, objective = self.learner, self.likelihood.objective(self.data)
        require_shape("estimator", learner.estimator, theta, objective.origin().shape)
        status = first_status((~jnp.all(jnp.isfinite(theta)), Status.INVALID_INPUT), otherwise=Status.CONVERGED)
        bound, ridge = jax.tree.map(as_float, (learner.bound, learner.ridge))
        settings = self.likelihood, bound, ridge, learner.sum_zero, objective.plane_normal(learner.sum_zero)
        return Fit(theta, status, jnp.array(False), jnp.int32(0), *settings)

    def estimated(self) -> Estimate:
        """What the method's estimator makes of this sample."""
        result = call("estimator", self.learner.estimator, self)
        if isinstance(result, Estimate):
            return result
        result = result if isinstance(result, Fit) else self.as_fit(result)
        # A confidence set needs the data that the estimator fitted, with any weights that it gave them.
        data = next((data for theta, data in self.fitted if theta is result.theta), self.data)
        return Estimate(result, data, self.instance.env)


@dataclasses.dataclass
class Trial(Sample):
    """A `Sample` with its estimate, as policies and metrics are given them. Nothing is computed until it is asked for.

    Attributes:
        estimate: what the estimator returned.
        decider: the method's `confidence`, `policy` and `reference` settings.
    """

    estimate: Estimate
    decider: Decider

    @property
    def fit(self) -> Fit:
        """The estimate's fit."""
        return self.estimate.fit

    @property
    def env(self) -> MDP:
        """The environment in the estimate's features."""
        return self.instance.known_env() if self.estimate.env is None else self.estimate.env

    @property
    def rewards(self) -> Float[Array, "S A"]:
        """`[S, A]`, the learned reward of each action."""
        return inner(self.env.features, self.fit.reward) if self.estimate.rewards is None else self.estimate.rewards

    @functools.cached_property
    def reference(self) -> Vector | Policy:
        """What gains are measured from: a policy, or a feature total `[d]`."""
        reference = self._resolve_reference()
        if reference.ndim == 1:
            require_no_offset(self.env)
        return reference

    def _resolve_reference(self) -> Vector | Policy:
        chosen, dim = self.decider.reference, self.env.features.shape[-1]
        if chosen == "problem":
            if self.instance.reference is None:
                raise SettingError("reference", "this problem names no reference, so the method must")
            return self.instance.reference
        if chosen == "uniform":
            return uniform_policy(self.env)
        if chosen != "zero" and len(chosen) != dim:
            raise SettingError("reference", f"it has {len(chosen)} entries, but there are {dim} features")
        return jnp.zeros(dim) if chosen == "zero" else jnp.array(chosen, float)

    @property
    def reference_policy(self) -> Policy:
        """`reference`, or an `InputError` if that is not a policy."""
        if self.reference.ndim == 1:
            raise SettingError("reference", 'a policy is needed here, such as "uniform", and not a vector')
        return self.reference

    @functools.cached_property
    def region(self) -> Region:
        """The method's confidence region around the fit."""
        rule = self.decider.confidence
        if rule.needs_fixed_design and not self.source.queries.fixed_design:
            raise SettingError(
                "confidence",
                f"{name_of(rule)} holds only if no query depends on an answer, and the query rule "
                f"{name_of(self.source.queries)} does not promise that with fixed_design = True",
            )
        if rule.needs_original_data and self.estimate.data is not self.data:
            raise SettingError("confidence", f"{name_of(rule)} does not hold for data that the estimator has changed")
        return call(
            "confidence rule", confidence_set, self.fit, self._with_shared_gaps(self.estimate.data), rule, name=rule
        )

    @functools.cached_property
    def decision(self) -> Decision:
        """What the method's policy rule returned."""
        result = call("policy", self.decider.policy, self)
        decision = result if isinstance(result, Decision) else Decision(result)
        env = self.instance.known_env()
        require_shape("policy", self.decider.policy, decision.policy, env.policy_shape, env.features.shape[:2])
        proper = free_of_faults(policy_faults(env, decision.policy))
        return decision._replace(status=first_status((~proper, Status.INVALID_INPUT), otherwise=decision.status))

    @property
    def policy(self) -> Policy:
        """The decision's probabilities, `[S, A]` or `[horizon, S, A]`."""
        return self.decision.policy

    def status(self) -> Int[Array, ""]:
        """The fit's failure, or else the policy's, if any metric needed a policy."""
        later = self.decision.status if "decision" in vars(self) else Status.CONVERGED
        return first_status((~self.fit.converged, self.fit.status), otherwise=later)
