"""Environments with linear rewards. A contextual bandit is an MDP of horizon 1."""

from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rlhf_jax.backend.algebra.linalg import as_float
from rlhf_jax.base.errors import Faults, InputError, SettingError, is_concrete, refuse_faults
from rlhf_jax.data.offsets import remove_env_offsets

Policy = Float[Array, "*horizon S A"]

VECTOR_REFERENCE_WITH_OFFSET = (
    "a vector cannot be compared accurately with features that have a large common offset; give the reference as a "
    "policy, subtract the offset from both, or use float64"
)

_SUM_TOLERANCE = 1e-5  # above float32 rounding, below any slip of the pen


class Successors(NamedTuple):
    """Sparse transitions, with a leading horizon axis if they differ by step.

    Attributes:
        states: `[S, A, B]`, the B states that can follow each action; or `[S, A]` if the dynamics are deterministic.
        probs: `[S, A, B]`, their probabilities, or None if the dynamics are deterministic.
    """

    states: Int[Array, "*horizon S A B"]
    probs: Float[Array, "*horizon S A B"] | None = None


def improper(probs: Any) -> Any:
    """Which rows are not distributions. It takes NumPy and JAX arrays."""
    return ~((abs(probs.sum(axis=-1) - 1) <= _SUM_TOLERANCE) & (probs >= 0).all(axis=-1))


def _convert_features(
    features: ArrayLike, horizon: int, available: ArrayLike | None
) -> tuple[Float[Array, "S A d"], Float[Array, "S A d"] | None]:
    """The fields `features` and `centered_features` of an `MDP`."""
    is_host_integer = isinstance(features, np.ndarray) and features.dtype.kind in "iu"
    converted = as_float(np.asarray(features, float) if is_host_integer else features)  # int32 would wrap
    centered = remove_env_offsets(features, horizon, available, converted.dtype)
    return converted, None if centered is None else jnp.asarray(centered, converted.dtype)


class MDP(eqx.Module):
    """A finite-horizon MDP whose reward is `features[s, a] @ theta`.

    Bad values raise `InputError`, or under `jit` give a failed status or NaN from every kernel.

    Attributes:
        features: `[S, A, d]`.
        transitions: `[S, A, S]` or `Successors`, with a leading horizon axis if they differ by step.
        start: `[S]`, the probabilities of the first state.
        horizon: the number of actions taken; static.
        available: `[S, A]`, which actions may be taken. The features and transitions of the others may hold anything.
        centered_features: None, unless the given features have an offset that is large enough for rounding to erase
            their differences. They are then also stored without it, for every kernel that depends only on differences.
    """

    features: Float[Array, "S A d"]
    transitions: Float[Array, "*horizon S A S"] | Successors | None
    start: Float[Array, " S"]
    horizon: int = eqx.field(static=True)
    available: Bool[Array, "S A"] | None
    centered_features: Float[Array, "S A d"] | None

    def __init__(
        self,
        features: ArrayLike,
        transitions: ArrayLike | Successors | None,
        start: ArrayLike,
        horizon: int,
        available: ArrayLike | None = None,
    ) -> None:
        self.features, self.centered_features = _convert_features(features, horizon, available)
        self.start = jnp.asarray(start, self.features.dtype)
        self.horizon = horizon
        self.available = None if available is None else jnp.asarray(available, bool)
        if isinstance(transitions, Successors):
            states, probs = transitions
            if isinstance(states, np.ndarray) and states.dtype.kind in "iu" and states.dtype.itemsize > 4:
                states = np.clip(
                    states, None if states.dtype.kind == "u" else -1, np.iinfo(np.int32).max
                )  # no wrapping
            states = jnp.asarray(states)
            if probs is None:
                states, probs = states[..., None], jnp.ones((*states.shape, 1))
            self.transitions = Successors(states, jnp.asarray(probs, self.features.dtype))
        else:
            self.transitions = None if transitions is None else jnp.asarray(transitions, self.features.dtype)

    def __check_init__(self) -> None:
        if self.features.ndim < 3 or self.horizon < 1 or (self.transitions is None and self.horizon > 1):
            raise InputError("An MDP needs features [S, A, d], transitions and a horizon of at least 1.")
        *batch, states, actions, _ = self.features.shape
        chex.assert_shape(self.start, (*batch, states))
        if self.available is not None:
            chex.assert_shape(self.available, (*batch, states, actions))
        width = self.transitions.states.shape[-1] if isinstance(self.transitions, Successors) else states
        for table in jax.tree.leaves(self.transitions):
            steps = (self.horizon,) if table.ndim > self.features.ndim else ()
            chex.assert_shape(table, (*batch, *steps, states, actions, width))
        if not batch and is_concrete(self):
            refuse_faults(jax.tree.map(np.asarray, self).faults())

    def faults(self) -> Faults:
        """Where each kind of bad value is."""
        usable = True if self.available is None else self.available
        faults = {
            "The state probabilities must be non-negative and sum to one": improper(self.start),
            "Features must be finite": ~(abs(self.features) < np.inf).all(axis=-1) & usable,
        }
        if self.available is not None:
            faults["Every state needs an available action"] = ~self.available.any(axis=-1)
        probs = self.transitions
        if isinstance(self.transitions, Successors):
            states, probs = self.transitions
            outside = ((states < 0) | (states >= len(self.start))) & (probs != 0)
            faults["A successor state is out of range"] = outside.any(axis=-1) & usable
        if probs is not None:
            faults["Transition probabilities must be non-negative and sum to one"] = improper(probs) & usable
        return faults

    @property
    def policy_shape(self) -> tuple[int, ...]:
        """The shape of the policies that kernels return."""
        return (self.horizon, *self.features.shape[:2])

    def with_features(self, features: Float[Array, "S A e"]) -> "MDP":
        """The same dynamics under other features."""
        return replace_features(self, *_convert_features(features, self.horizon, self.available))


class Bandit(MDP):
    """A contextual bandit: an MDP of horizon 1, whose policies have the shape `[S, A]`.

    Args:
        features: `[S, A, d]`.
        state_probs: `[S]`, the probability of each context.
        available: `[S, A]`, which actions may be taken.
    """

    def __init__(self, features: ArrayLike, state_probs: ArrayLike, available: ArrayLike | None = None) -> None:
        super().__init__(features, None, state_probs, 1, available)

    @property
    def state_probs(self) -> Float[Array, " S"]:
        """`[S]`, the probability of each context."""
        return self.start

    @property
    def policy_shape(self) -> tuple[int, ...]:
        return self.features.shape[:2]


def replace_features(
    env: MDP, features: Float[Array, "S A e"], centered_features: Float[Array, "S A e"] | None = None
) -> MDP:
    """`env` with these two fields replaced, without a search for offsets."""
    replacements = features, centered_features
    return eqx.tree_at(
        lambda old: (old.features, old.centered_features), env, replacements, is_leaf=lambda x: x is None
    )


def center_env(env: MDP) -> MDP:
    """`env` with `centered_features`, if it has any, as its `features`."""
    if env.centered_features is None:
        return env
    zeros_with_derivative = env.features - jax.lax.stop_gradient(env.features)
    return replace_features(env, env.centered_features + zeros_with_derivative, env.centered_features)


def drop_centering(env: MDP) -> MDP:
    """`env` without `centered_features`, for results that include the offset."""
    return env if env.centered_features is None else replace_features(env, env.features)


def require_no_offset(env: MDP) -> None:
    """Raise `SettingError` for a reference vector in an environment with `centered_features`."""
    if env.centered_features is not None:
        raise SettingError("reference", VECTOR_REFERENCE_WITH_OFFSET)


def policy_faults(env: MDP, policy: Any) -> Faults:
    faults = {"A policy's probabilities must be non-negative and sum to one": improper(policy)}
    if env.available is not None:
        faults["A policy must not take an unavailable action"] = (policy != 0) & ~env.available
    return faults
