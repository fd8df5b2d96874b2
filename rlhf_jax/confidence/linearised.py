"""A heuristic confidence set around a trained network."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from rlhf_jax.backend.algebra.linalg import add_diagonal, epsilon
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.data.host_data import accepts_host_features
from rlhf_jax.data.mdp import MDP
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.networks import Model, Where, gradient_features, model_rewards, used_features
from rlhf_jax.likelihoods.base import Likelihood
from rlhf_jax.likelihoods.rankings import PlackettLuce

_PLACKETT_LUCE = PlackettLuce()


@accepts_host_features
@eqx.filter_jit
def linearise(
    model: Model,
    env: MDP,
    data: Rankings,
    likelihood: Likelihood = _PLACKETT_LUCE,
    *,
    ridge: ArrayLike,
    radius: ArrayLike = 1.0,
    where: Where | None = None,
) -> tuple[MDP, Ellipsoid]:
    """An environment and a set for `pessimistic_policy` that treat the model as linear near its parameters.

    This is a heuristic with no coverage guarantee.

    Args:
        model: an equinox module, or another tree of arrays, that maps one item's features `[d]` to a scalar.
        env: a `Bandit` or an `MDP`, with features `[S, A, d]`.
        data: the rankings that the model was trained on.
        likelihood: the loss; by default Plackett-Luce.
        ridge: a positive scalar, added to the Hessian.
        radius: of the set, in standard errors under Hessian + ridge.
        where: picks the part of the model to vary, such as `lambda model: model.layers[-1]`; by default all of it.

    Returns:
        The environment with features `[S, A, p + 1]`, and an `Ellipsoid` in as many dimensions. The features are the p
        gradient features and then the model's own reward, whose coefficient is held at one.
    """

    def expand(features: Array) -> Array:
        return jnp.concatenate(
            [gradient_features(model, features, where), model_rewards(model, features)[..., None]], axis=-1
        )

    features = expand(used_features(data))
    is_reward = jnp.arange(features.shape[-1]) == features.shape[-1] - 1
    center = is_reward.astype(features.dtype)
    hessian = likelihood.hessian(center, dataclasses.replace(data, features=features))
    pin = jnp.maximum(radius, 1) ** 2 / epsilon(center) ** 2
    metric = add_diagonal(jnp.where(is_reward | is_reward[:, None], 0, hessian), jnp.where(is_reward, pin, ridge))
    return env.with_features(expand(env.features)), Ellipsoid(center, metric, radius)
