"""The user's own bandit or MDP, from arrays."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import DTypeLike, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.base.errors import InputError, SettingError, refuse_faults
from rlhf_jax.base.settings import ArraySetting
from rlhf_jax.data.evaluation import uniform_policy
from rlhf_jax.data.mdp import MDP, Bandit, Successors, improper
from rlhf_jax.data.offsets import remove_env_offsets
from rlhf_jax.simulation.problems.base import Growth, Instance, Problem, Queries, require_pairs
from rlhf_jax.simulation.problems.mdps import Horizon, Sequential

_MAX_REWARD_ROUNDING = 0.01  # a larger error in a logit changes choice probabilities by over 1%


class _Given(Problem):
    """What a bandit and an MDP share. The truth is `theta`, or `rewards` if it is not linear."""

    features: ArraySetting
    theta: ArraySetting | None = None
    rewards: ArraySetting | None = None
    state_probs: ArraySetting | None = None
    logging: ArraySetting | None = None
    available: ArraySetting | None = None
    policy_features: ArraySetting | None = None

    def _shapes(self, S: int, A: int, d: int) -> dict[str, list[tuple]]:
        """The shapes that each setting may have. A letter stands for any length."""
        by_action = [(S, A)]
        shapes: dict[str, list[tuple]] = {
            "theta": [(d,)],
            "rewards": by_action,
            "state_probs": [(S,)],
            "logging": by_action,
        }
        return shapes | {"available": by_action, "policy_features": [(S, A, "e")]}

    def _env(self, start: Any) -> MDP:
        return Bandit(self.features, start, self.available)

    def check(self, n: int, K: int) -> None:
        if self.features.ndim != 3 or not self.features.size:
            raise SettingError(
                "problem.features", f"its shape is {list(self.features.shape)}, not [states, actions, d]"
            )
        if (self.theta is None) == (self.rewards is None):
            raise SettingError("problem.theta", "give either theta or rewards")
        for name, shapes in self._shapes(*self.features.shape).items():
            if (value := getattr(self, name)) is not None and not any(_fits(value.shape, shape) for shape in shapes):
                wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
                raise SettingError(
                    f"problem.{name}", f"its shape is {list(value.shape)}, and the features need {wanted}"
                )
        for name, (problem, where) in self._faults().items():
            try:
                refuse_faults({problem: where})
            except InputError as error:
                raise SettingError(f"problem.{name}", str(error).rstrip(".")) from None

    def _center_table(self, table: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
        """A table `[S, A, d]` without its large offsets, or None if it has none."""
        return remove_env_offsets(table, getattr(self, "horizon", 1), self._usable(), dtype)

    def has_feature_offset(self, dtype: DTypeLike) -> bool:
        """Whether `prepare` subtracts an offset from `features` at this precision."""
        return self._center_table(self.features, dtype) is not None

    def prepare(self, K: int) -> Problem:
        """This problem without large offsets in its features and rewards."""
        dtype, centered = jnp.result_type(float), {}
        for name in ("features", "policy_features", "rewards"):
            if (array := getattr(self, name)) is not None:
                table = self._center_table(np.atleast_3d(array), dtype)
                centered[name] = array if table is None else table.reshape(array.shape)
        prepared = dataclasses.replace(self, **centered)
        prepared._require_resolved_rewards(dtype)
        return prepared

    def _require_resolved_rewards(self, dtype: DTypeLike) -> None:
        """Raise `SettingError` if two rewards are close but both far from the rest, so that no one offset serves."""
        if self.rewards is None:
            theta = np.asarray(self.theta)
            name, rewards, magnitudes = "features", self.features @ theta, abs(self.features) @ abs(theta)
        else:
            name, rewards, magnitudes = "rewards", self.rewards, abs(self.rewards)
        shape = rewards.shape if getattr(self, "horizon", 1) == 1 else (1, -1)
        rewards = np.where(self._usable(), rewards, np.nan).reshape(shape)
        order = np.argsort(rewards, axis=1)
        differences = np.diff(np.take_along_axis(rewards, order, axis=1), axis=1)
        errors = float(jnp.finfo(dtype).eps) * np.take_along_axis(magnitudes.reshape(shape), order, axis=1)[:, 1:]
        is_lost = (differences > 0) & (errors > _MAX_REWARD_ROUNDING * np.maximum(differences, 1))
        if is_lost.any():
            raise SettingError(
                f"problem.{name}",
                f"two rewards differ by {differences[is_lost][0]:.3g}, but their rounding error in {np.dtype(dtype)} "
                f'is {errors[is_lost][0]:.3g}; rescale the values, or set precision = "float64"',
            )

    def _usable(self) -> np.ndarray:
        return np.ones(self.features.shape[:2], bool) if self.available is None else self.available != 0

    def _faults(self) -> dict[str, tuple[str, np.ndarray]]:
        """For each setting that is given, what could be wrong with its values, and where it is."""
        usable, chances = self._usable(), "chances must not be negative, and must sum to one"
        tests = {
            "available": (
                "every state needs an action, marked by true or 1",
                lambda mask: ~np.isin(mask, (0, 1)).all(1) | ~mask.any(1),
            ),
            "state_probs": (chances, improper),
            "logging": (
                f"{chances} over the available actions",
                lambda policy: improper(policy) | ((policy != 0) & ~usable).any(-1),
            ),
        }
        finite = ("it must be finite", lambda values: ~np.isfinite(values))
        tests |= dict.fromkeys(("features", "theta", "rewards", "policy_features"), finite)
        return {
            name: (problem, test(getattr(self, name)))
            for name, (problem, test) in tests.items()
            if getattr(self, name) is not None
        }

    def instance(self, key: PRNGKeyArray, n: int, K: int) -> Instance:
        theta, rewards, logging, own = jax.tree.map(
            lambda array: jnp.asarray(array, float), (self.theta, self.rewards, self.logging, self.policy_features)
        )
        states = len(self.features)
        env = self._env(jnp.full(states, 1 / states) if self.state_probs is None else self.state_probs)
        return Instance(theta, env, uniform_policy(env) if logging is None else logging, rewards, policy_features=own)


def _fits(shape: tuple[int, ...], wanted: tuple) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(one, str) or size == one for size, one in zip(shape, wanted, strict=True)
    )


class GivenBandit(_Given):
    """A query is K draws from the logging policy in a state drawn by its chance, or a pair drawn from `pair_probs`."""

    growth: ClassVar[Growth] = "nested"

    pair_probs: ArraySetting | None = None

    def _shapes(self, S: int, A: int, d: int) -> dict[str, list[tuple]]:
        return super()._shapes(S, A, d) | {"pair_probs": [(A, A), (S, A, A)]}

    def _faults(self) -> dict[str, tuple[str, np.ndarray]]:
        if self.pair_probs is None:
            return super()._faults()
        absent = (self.pair_probs != 0) & ~(self._usable()[:, None] & self._usable()[:, :, None])
        where = improper(self.pair_probs.reshape(*self.pair_probs.shape[:-2], -1)) | absent.any((1, 2))
        return super()._faults() | {
            "pair_probs": ("chances must not be negative, and must sum to one over each state's available pairs", where)
        }

    def check(self, n: int, K: int) -> None:
        super().check(n, K)
        if self.pair_probs is not None:
            require_pairs(K, "a bandit with pair_probs")

    def queries(self, key: PRNGKeyArray, instance: Instance, n: int, K: int) -> Queries:
        (state_key, action_key), env = jax.random.split(key), instance.known_env()
        states, count = draws.pick(draws.uniform(state_key, (n,)), env.start), env.features.shape[1]
        if self.pair_probs is None:
            return instance.queries_at(
                states, draws.pick(draws.uniform(action_key, (n, K)), instance.logging_policy()[states, None])
            )
        chances, probs = (
            draws.uniform(action_key, (n, 2)),
            jnp.broadcast_to(self.pair_probs, (len(env.start), count, count)),
        )
        first = draws.pick(chances[:, 0], jnp.sum(probs, axis=2)[states])
        return instance.queries_at(states, jnp.stack([first, draws.pick(chances[:, 1], probs[states, first])], axis=1))


class GivenMDP(_Given, Sequential):
    """`state_probs` are those of the first state. `transitions` are dense, or with `successors` their probabilities."""

    horizon: Horizon = eqx.field(kw_only=True)
    transitions: ArraySetting | None = None
    successors: ArraySetting | None = None

    def _shapes(self, S: int, A: int, d: int) -> dict[str, list[tuple]]:
        H, listed = self.horizon, self.successors
        shapes: dict[str, list[tuple]] = {"logging": [(S, A), (H, S, A)], "transitions": [(S, A, S), (H, S, A, S)]}
        if listed is not None:
            own = [(S, A), (H, S, A)] if self.transitions is None else [(S, A, "B"), (H, S, A, "B")]
            shapes |= {"successors": own, "transitions": [listed.shape]}
        return super()._shapes(S, A, d) | shapes

    def _faults(self) -> dict[str, tuple[str, np.ndarray]]:
        faults = super()._faults()
        if self.transitions is not None:
            faults["transitions"] = (
                "chances must not be negative, and must sum to one",
                improper(self.transitions) & self._usable(),
            )
        if self.successors is not None:
            faults["successors"] = (
                "each must be the number of a state, from 0",
                ~np.isin(self.successors, np.arange(len(self.features))),
            )
        return faults

    def check(self, n: int, K: int) -> None:
        if self.transitions is None and self.successors is None:
            raise SettingError("problem.transitions", "give transitions, or successors")
        super().check(n, K)

    def _env(self, start: Any) -> MDP:
        listed = (
            None
            if self.successors is None
            else Successors(jnp.asarray(self.successors).astype(jnp.int32), self.transitions)
        )
        return MDP(self.features, listed or self.transitions, start, self.horizon, self.available)
