"""Rewards given by any equinox module that maps one item's features to a scalar."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from rlhf_jax.backend.algebra.linalg import Scalar, as_float, full_precision, inner, norm
from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.specialising import with_known_target
from rlhf_jax.base.errors import InputError
from rlhf_jax.data.host_data import accepts_host_features
from rlhf_jax.data.rankings import Rankings, refuse_lossy_fields, row_weights
from rlhf_jax.likelihoods.rankings import PlackettLuce, RankingLikelihood

Model = Callable[[Float[Array, " d"]], Scalar]  # a pytree of parameters that maps one item's features to its reward
Where = Callable[[Any], PyTree]

_PLACKETT_LUCE = PlackettLuce()


def over_items(function: Callable[[Array], Array], features: Float[Array, "*items d"]) -> Float[Array, "..."]:
    """Apply a function of one item's features to all of them, with full-precision products."""
    with full_precision():
        values = jax.vmap(function)(as_float(features).reshape(-1, features.shape[-1]))
    return values.reshape(*features.shape[:-1], *values.shape[1:])


@accepts_host_features
def model_rewards(model: Model, features: Float[Array, "*items d"]) -> Float[Array, "*items"]:
    """A model's reward for every item, with full-precision products.

    Args:
        model: an equinox module, or another tree of arrays, that maps one item's features `[d]` to a scalar.
        features: `[..., d]`.

    Returns:
        The rewards, `[...]`.
    """
    rewards = over_items(model, features)
    if rewards.shape[features.ndim - 1 :] not in ((), (1,)):
        raise InputError(f"A reward model must return a scalar, not shape {rewards.shape[features.ndim - 1 :]}.")
    return rewards.reshape(features.shape[:-1])


def used_features(data: Rankings) -> Float[Array, "n K d"]:
    """The features, with zeros where the model's output is never used and a NaN would still reach its gradient."""
    if data.features is None or data.items is not None:
        raise InputError("A reward model needs Rankings with features and without items.")
    refuse_lossy_fields(data, "features")
    used = jnp.ones(data.shape, bool)
    used = used if data.size is None else used & (jnp.arange(data.shape[1]) < data.size[:, None])
    used = used if data.weight is None else used & (data.weight != 0)[:, None]
    return jnp.where(used[..., None], as_float(data.features), 0)


def _require_parameters(model: Model) -> None:
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
        raise InputError(
            "The model has no parameters that JAX can see: those in a closure are constants. Give an equinox module, "
            "or jax.tree_util.Partial(apply, parameters) for a flax model."
        )


class Trained(NamedTuple):
    """A trained model.

    Attributes:
        model: with its new parameters.
        loss: the objective there, per unit of weight.
        gradient_norm: the norm of its gradient, per unit of weight. It is near zero only if training has converged.
    """

    model: Model
    loss: Scalar
    gradient_norm: Scalar


@with_known_target
def _descend(
    model: Model,
    data: Rankings,
    likelihood: RankingLikelihood,
    ridge: ArrayLike,
    optimiser: optax.GradientTransformationExtraArgs,
    steps: int,
) -> tuple[PyTree, Scalar, Scalar]:
    """The model's last parameters, their loss, and the length of its gradient."""
    parameters, structure = eqx.partition(model, eqx.is_inexact_array)
    inputs = used_features(data)
    count = jnp.sum(row_weights(data, inputs.dtype))

    def objective(parameters: PyTree) -> Scalar:
        loss = likelihood.of_rewards(model_rewards(eqx.combine(parameters, structure), inputs), data)
        flat = ravel_pytree(parameters)[0]
        return (loss + ridge / 2 * inner(flat, flat)) / count

    def step(_: Array, state: tuple[PyTree, optax.OptState]) -> tuple[PyTree, optax.OptState]:
        parameters, memory = state
        value, gradient = jax.value_and_grad(objective)(parameters)
        updates, memory = optimiser.update(gradient, memory, parameters, value=value, grad=gradient, value_fn=objective)
        return optax.apply_updates(parameters, updates), memory

    parameters = lax.fori_loop(0, steps, step, varying_with((parameters, optimiser.init(parameters)), (data, ridge)))[0]
    loss, gradient = jax.value_and_grad(objective)(parameters)
    return parameters, loss, norm(ravel_pytree(gradient)[0])


@accepts_host_features
@eqx.filter_jit
def train(
    model: Model,
    data: Rankings,
    likelihood: RankingLikelihood = _PLACKETT_LUCE,
    ridge: ArrayLike = 0.0,
    *,
    optimiser: optax.GradientTransformation | None = None,
    steps: int = 500,
) -> Trained:
    """Minimise the summed loss + ridge/2 |parameters|^2 by full-batch steps. Use `eqx.filter_vmap` for many seeds.

    Args:
        model: an equinox module, or another tree of arrays, that maps one item's features `[d]` to a scalar.
        data: rankings with features `[n, K, d]` and without items.
        likelihood: the loss; by default Plackett-Luce.
        ridge: a scalar that is not negative.
        optimiser: by default Adam, with a rate that decays from 0.03.
        steps: how many to take; static.

    Returns:
        `Trained`: the `model`, its `loss`, which is NaN for invalid data, and its `gradient_norm`.
    """
    _require_parameters(model)
    optimiser = optax.with_extra_args_support(optimiser or optax.adam(optax.cosine_decay_schedule(0.03, steps)))
    parameters, loss, gradient_norm = _descend(model, data, likelihood, ridge, optimiser, steps)
    return Trained(eqx.combine(parameters, model), loss, gradient_norm)


@accepts_host_features
@eqx.filter_jit
def gradient_features(
    model: Model, features: Float[Array, "*items d"], where: Where | None = None
) -> Float[Array, "*items p"]:
    """Each reward's gradient in the model's parameters.

    Sigma_D of a nonlinear reward is `sigma_d` of rankings with these features.

    Args:
        model: an equinox module, or another tree of arrays, that maps one item's features `[d]` to a scalar.
        features: `[..., d]`.
        where: picks the part of the model to vary, such as `lambda model: model.layers[-1]`; by default all of it.

    Returns:
        The gradients `[..., p]`, for p parameters.
    """
    _require_parameters(model if where is None else where(model))

    def of_item(item: Float[Array, " d"]) -> Float[Array, " p"]:
        gradient = eqx.filter_grad(lambda moved: jnp.reshape(moved(item), ()))(model)
        return ravel_pytree(gradient if where is None else where(gradient))[0]

    return over_items(of_item, features)
