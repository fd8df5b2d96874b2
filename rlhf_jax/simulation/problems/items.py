"""One-hot problems: every item has a reward of its own."""

import dataclasses
from typing import Annotated, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Count, NonNegative, Range
from rlhf_jax.data.mdp import Bandit
from rlhf_jax.data.offsets import remove_large_offsets
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.simulation.problems.base import Growth, Instance, Problem, Queries, require_pairs

ItemCount = Annotated[int, Range(2, 4096, "[]")]


def _one_hot(rewards: Float[Array, " I"], reference: Float[Array, " I"]) -> Instance:
    """Only differences can be learned, so theta is centred, as a fit is. Annotators see the rewards as given."""
    env = Bandit(jnp.eye(len(rewards))[None], jnp.ones(1))
    return Instance(rewards - jnp.mean(rewards), env, reference[None] / jnp.sum(reference), rewards[None])


def _queries(instance: Instance, items: Int[Array, "n K"]) -> Queries:
    rewards = instance.true_rewards()[0]
    return Queries(Rankings(items=items, num_items=len(rewards)), rewards[items])


class Items(Problem):
    """Items compared along uniformly drawn edges of a graph. Only the complete graph allows K above 2.

    Rewards are `theta` if given, and otherwise N(0, spread^2) per replication. The reference is uniform.
    """

    growth: ClassVar[Growth] = "nested"

    count: ItemCount = 10
    graph: Literal["complete", "path", "cycle", "star", "barbell"] = "complete"
    spread: NonNegative = 0.5
    theta: tuple[float, ...] | None = None

    def check(self, n: int, K: int) -> None:
        if self.theta is not None and len(self.theta) != self.count:
            raise SettingError("problem.theta", f"it has {len(self.theta)} entries, but count is {self.count}")
        if self.theta is not None and self.spread != Items.spread:
            raise SettingError("problem.spread", "it has no effect beside theta; leave one of them out")
        if self.graph != "complete":
            require_pairs(K, f"a {self.graph} graph")
        Range(2, self.count, "[]").check("K", K)

    def prepare(self, K: int) -> Problem:
        """This problem without a large offset in `theta`."""
        centered = None if self.theta is None else remove_large_offsets(np.array(self.theta, float)[:, None])
        return self if centered is None else dataclasses.replace(self, theta=tuple(centered[:, 0].tolist()))

    def edges(self) -> Int[np.ndarray, "edges 2"]:
        low, high = np.triu_indices(self.count, 1)
        half, neighbours = self.count // 2, high == low + 1
        joined = {
            "complete": low < high,
            "path": neighbours,
            "cycle": neighbours | (high - low == self.count - 1),
            "star": low == 0,
            "barbell": neighbours | ((low < half) == (high < half)),
        }[self.graph]
        return np.stack([low[joined], high[joined]], axis=1)

    def instance(self, key: PRNGKeyArray, n: int, K: int) -> Instance:
        rewards = self.spread * draws.normal(key, (self.count,)) if self.theta is None else jnp.array(self.theta, float)
        return _one_hot(rewards, jnp.ones(self.count))

    def queries(self, key: PRNGKeyArray, instance: Instance, n: int, K: int) -> Queries:
        if self.graph == "complete":
            return _queries(instance, draws.distinct(key, jnp.full(n, self.count), K))
        edges = jnp.asarray(self.edges())
        return _queries(instance, edges[draws.index(key, (n,), len(edges))])


class LongTail(Problem):
    """Arm a is drawn in proportion to a^-decay, for queries and by the reference policy.

    Rewards are N(0, spread^2), less `tail_penalty` beyond the first `head` arms: rare arms are bad on average.
    """

    growth: ClassVar[Growth] = "nested"

    count: ItemCount = 100
    decay: NonNegative = 1.5
    spread: NonNegative = 0.5
    head: Count = 20
    tail_penalty: float = 1.0

    def instance(self, key: PRNGKeyArray, n: int, K: int) -> Instance:
        arms = jnp.arange(1.0, self.count + 1)
        rewards = self.spread * draws.normal(key, (self.count,)) - self.tail_penalty * (arms > self.head)
        return _one_hot(rewards, arms**-self.decay)

    def queries(self, key: PRNGKeyArray, instance: Instance, n: int, K: int) -> Queries:
        return _queries(instance, draws.pick(draws.uniform(key, (n, K)), instance.logging_policy()[0]))
