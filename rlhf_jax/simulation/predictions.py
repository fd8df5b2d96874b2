"""What theory predicts for a trial, as metrics that can be laid over the simulated ones."""

import dataclasses

import jax.numpy as jnp

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector
from rlhf_jax.base.errors import SettingError
from rlhf_jax.confidence import theorems
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.confidence.rules import Paper
from rlhf_jax.data.evaluation import feature_total, greedy_policy, reference_total, zero_constant_features
from rlhf_jax.estimation.covariance import sandwich_covariance
from rlhf_jax.simulation.metrics import Registry
from rlhf_jax.simulation.trial import Trial

PREDICTIONS = Registry()

_LARGE_SAMPLE = 8192


@PREDICTIONS.add("asymptotic covariance")
def asymptotic_covariance(trial: Trial) -> Matrix:
    # A design of counts changes with n, so it is taken as it is. Any other is sampled afresh, and large.
    source = trial.source
    if trial.likelihood.extra_count:
        raise SettingError("metrics", "the asymptotic covariance needs the true value of every parameter of the loss")
    data = trial.data if source.growth == "counts" else source.draw(trial.key, trial.instance, _LARGE_SAMPLE)
    return sandwich_covariance(trial.instance.known_theta(), data, trial.likelihood, trial.learner.sum_zero) / trial.n


@PREDICTIONS.add("asymptotic squared error", log_scale=True)
def asymptotic_sq_error(trial: Trial) -> Scalar:
    return jnp.trace(asymptotic_covariance(trial))


@PREDICTIONS.add("n \N{MULTIPLICATION SIGN} asymptotic squared error")
def asymptotic_n_sq_error(trial: Trial) -> Scalar:
    return trial.n * asymptotic_sq_error(trial)


@PREDICTIONS.add("nominal coverage")
def nominal_coverage(trial: Trial) -> Scalar:
    return 1 - jnp.asarray(getattr(trial.decider.confidence, "delta", jnp.nan))


@PREDICTIONS.add("radius of the set", log_scale=True)
def radius(trial: Trial) -> Scalar:
    if not isinstance(trial.region, Ellipsoid):
        raise SettingError("metrics", "only an ellipsoid has a radius; try set_width")
    return trial.region.radius


@PREDICTIONS.add("the paper's error bound, C = 1", log_scale=True)
def error_bound(trial: Trial) -> Scalar:
    if trial.learner.bound is None:
        raise SettingError("bound", "error_bound needs a method with a bound")
    # A method with the paper's set may name the theorem and L. Any other gets those of its data.
    own = trial.decider.confidence
    rule = dataclasses.replace(own if isinstance(own, Paper) else Paper(), constant=1.0, lam=0.0)
    return rule(trial.fit, trial.data)[1]


def _best_shift(trial: Trial) -> Vector:
    best = greedy_policy(trial.instance.known_env(), trial.instance.true_rewards())
    env = zero_constant_features(trial.env, trial.reference)
    return feature_total(env, best) - reference_total(env, trial.reference)


@PREDICTIONS.add("sub-optimality bound", log_scale=True)
def suboptimality_bound(trial: Trial) -> Scalar:
    return theorems.suboptimality_bound(trial.region, _best_shift(trial))


@PREDICTIONS.add("concentratability of the best policy", log_scale=True)
def concentratability(trial: Trial) -> Scalar:
    return theorems.concentratability(trial.likelihood.summary(trial.estimate.data).sigma, _best_shift(trial))


@PREDICTIONS.add("minimax rate, C = 0.24", log_scale=True)
def minimax_rate(trial: Trial) -> Scalar:
    # On the lower-bound instance the Bayes risk is 0.240 to 0.245 times the rate.
    stated = getattr(trial.source.problem, "concentratability", None)
    coefficient = concentratability(trial) if stated is None else stated
    return theorems.minimax_rate(len(trial.fit.reward), trial.n, coefficient, constant=0.24)
