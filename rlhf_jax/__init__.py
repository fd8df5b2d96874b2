"""Reward learning from pairwise and K-wise comparisons, as JAX kernels.

Kernels take one data set; batch them with `jit`, `vmap`, `scan` and `shard_map`. Importing this package changes no
JAX setting and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Stage
from rlhf_jax.base.status import Status
from rlhf_jax.confidence.anytime import Anytime
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.confidence.likelihood_bound import CertifiedBound
from rlhf_jax.confidence.likelihood_region import LikelihoodRegion
from rlhf_jax.confidence.linearised import linearise
from rlhf_jax.confidence.region import Region, contains, lower_bound
from rlhf_jax.confidence.rules import Certified, Credible, Paper, Rule, Scaled, StandardErrors, Wald, confidence_set
from rlhf_jax.confidence.theorems import (
    concentratability,
    estimation_bound,
    minimax_rate,
    nonlinear_bound,
    suboptimality_bound,
)
from rlhf_jax.confidence.widths import pair_half_widths
from rlhf_jax.data.demonstrations import Demonstrations
from rlhf_jax.data.evaluation import (
    Solution,
    feature_total,
    greedy_policy,
    kl_divergence,
    occupancy,
    policy_value,
    solve,
    solve_soft,
    suboptimality,
    successor_features,
    uniform_policy,
)
from rlhf_jax.data.mdp import MDP, Bandit, Successors
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.data.sampling import episode_totals, rollout, sample_rankings
from rlhf_jax.estimation.covariance import covariance, fisher_information, sandwich_covariance
from rlhf_jax.estimation.fit import Fit, Identification, fit, identification, sigma_d
from rlhf_jax.estimation.networks import Trained, gradient_features, model_rewards, train
from rlhf_jax.estimation.optimal_design import OptimalDesign, d_optimal
from rlhf_jax.likelihoods.base import Likelihood
from rlhf_jax.likelihoods.maxent import MaxEnt
from rlhf_jax.likelihoods.rankings import Debiased, Loss, PairwiseSplit, PlackettLuce, RankingLikelihood
from rlhf_jax.likelihoods.ties import Davidson, HalfWins
from rlhf_jax.policies.log_linear import LogLinearPolicy, dpo, log_linear_policy
from rlhf_jax.policies.planner import Plan, pessimistic_policy
from rlhf_jax.policies.simple import (
    best_of_m,
    deterministic_policy,
    greedy_choice,
    kl_policy,
    penalised_rewards,
    per_state_policy,
    pessimistic_choice,
)
from rlhf_jax.simulation.annotators import Annotator
from rlhf_jax.simulation.curve import Curve
from rlhf_jax.simulation.duels import DuelRule
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.problems.base import Instance, Problem, Queries
from rlhf_jax.simulation.rounds import Round, StatefulQueryRule
from rlhf_jax.simulation.source import QueryRule, Source
from rlhf_jax.simulation.trial import Decision, Estimate, Estimator, PolicyRule, Sample, Trial

if TYPE_CHECKING:
    from rlhf_jax.real_data.designing import choose_lists
    from rlhf_jax.real_data.fitting import fit_table
    from rlhf_jax.real_data.model import RewardModel, load_model
    from rlhf_jax.real_data.selecting import select
    from rlhf_jax.sweep.replay import Replay, replay
    from rlhf_jax.sweep.reporting.results import Results
    from rlhf_jax.sweep.run import report, run

__version__ = "0.1.0"

__all__ = [
    "MDP", "Annotator", "Anytime", "Bandit", "Certified", "CertifiedBound", "Credible", "Curve", "Davidson", "Debiased",
    "Decision", "Demonstrations", "DuelRule", "Ellipsoid", "Estimate", "Estimator", "Fit", "Fitter", "HalfWins",
    "Identification", "InputError", "Instance", "Likelihood", "LikelihoodRegion", "LogLinearPolicy", "Loss", "MaxEnt",
    "OptimalDesign", "PairwiseSplit", "Paper", "PlackettLuce", "Plan", "PolicyRule", "Problem", "Queries", "QueryRule",
    "RankingLikelihood", "Rankings", "Region", "Replay", "Results", "RewardModel", "Round", "Rule", "Sample", "Scaled",
    "Solution", "Source", "Stage", "StandardErrors", "StatefulQueryRule", "Status", "Successors", "Trained", "Trial",
    "Wald", "best_of_m", "choose_lists", "concentratability", "confidence_set", "contains", "covariance", "d_optimal",
    "deterministic_policy", "dpo", "episode_totals", "estimation_bound", "feature_total", "fisher_information", "fit",
    "fit_table", "gradient_features", "greedy_choice", "greedy_policy", "identification", "kl_divergence", "kl_policy",
    "linearise", "load_model", "log_linear_policy", "lower_bound", "minimax_rate", "model_rewards", "nonlinear_bound",
    "occupancy", "pair_half_widths", "penalised_rewards", "per_state_policy", "pessimistic_choice",
    "pessimistic_policy", "policy_value", "replay", "report", "rollout", "run", "sample_rankings",
    "sandwich_covariance", "select", "sigma_d", "solve", "solve_soft", "suboptimality", "suboptimality_bound",
    "successor_features", "train", "uniform_policy",
]  # fmt: skip

# These need pandas, which callers of the kernels should not pay for.
_ON_FIRST_USE = {
    **dict.fromkeys(["RewardModel", "load_model"], "real_data.model"),
    **dict.fromkeys(["Replay", "replay"], "sweep.replay"),
    **dict.fromkeys(["report", "run"], "sweep.run"),
    "choose_lists": "real_data.designing",
    "fit_table": "real_data.fitting",
    "select": "real_data.selecting",
    "Results": "sweep.reporting.results",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'rlhf_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlhf_jax.{_ON_FIRST_USE[name]}"), name)
