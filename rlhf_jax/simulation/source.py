"""Where a trial's data come from: a problem, a query rule and an annotator."""

import abc
import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from rlhf_jax.backend import draws
from rlhf_jax.base.errors import InputError, SettingError
from rlhf_jax.base.settings import Stage
from rlhf_jax.confidence.rules import Rule
from rlhf_jax.data.demonstrations import Data, Demonstrations
from rlhf_jax.data.mdp import center_env
from rlhf_jax.data.offsets import loses_differences
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.data.sampling import order_by
from rlhf_jax.simulation.annotators import Annotator
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.guard import call, name_of, require_shape, require_type
from rlhf_jax.simulation.problems.base import Growth, Instance, Problem, Queries, SampleSize

_COIN_STREAM = 2**31 - 1  # far from any key that an annotator splits off


def require_queries(role: str, stage: Stage, queries: Queries) -> None:
    require_type(role, stage, queries, Queries)
    require_type(role, stage, queries.lists, Rankings)
    if queries.lists.features is not None and jnp.ndim(queries.lists.features) != 3:
        raise InputError(
            f"The {role} {name_of(stage)} gave features of shape {jnp.shape(queries.lists.features)}, not [n, K, d]."
        )
    require_shape(role, stage, queries.rewards, queries.lists.shape)


def _require_lossless_arrays(key: str, stage: Stage) -> None:
    """Raise `SettingError` for a 64-bit array field of `stage` that the sweep's precision cannot represent."""

    def is_float_tuple(node: object) -> bool:
        return isinstance(node, tuple) and all(isinstance(entry, float) for entry in node)

    for path, leaf in jax.tree.leaves_with_path(stage, is_leaf=is_float_tuple):
        leaf = np.array(leaf) if is_float_tuple(leaf) else leaf
        if isinstance(leaf, np.ndarray) and loses_differences(leaf):
            raise SettingError(
                f"{key}.{jax.tree_util.keystr(path, simple=True, separator='.')}",
                f"converting this {leaf.dtype} array to 32 bits would lose the differences between its values; "
                'subtract their common offset, or set precision = "float64"',
            )


class QueryRule(Stage):
    """Chooses what to ask. A rule that learns from the answers as it goes is a `StatefulQueryRule`.

    Attributes:
        fixed_design: promises that no query depends on an earlier answer.
        learns: asks for the method's learner and confidence rule in the source. Methods then get data of their own.
        ignores: the settings that it never reads, of "K" and "annotator".
    """

    fixed_design: ClassVar[bool] = False
    learns: ClassVar[bool] = False
    ignores: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, source: "Source", instance: Instance, n: SampleSize) -> Data:
        """n rows of data in the order of asking, with queries answered by `source.label`."""

    def growth(self, problem: Problem) -> Growth:
        """How this rule's data grow with n on that problem: see `Problem.growth`."""
        return "fresh"

    def check(self, source: "Source") -> None:
        """Raise `SettingError` for a K, or settings of the method, that this rule cannot work with."""

    def prepare(self, problem: Problem, K: int) -> "QueryRule":
        """This rule after the work that all replications share. It is done once, outside the batch."""
        return self


class Source(eqx.Module):
    """Where a method's data come from.

    Attributes:
        problem: gives the truth, and queries of its own.
        K: the number of items in a query.
        queries: the rule that chooses what to ask.
        annotator: who answers.
        learner: the method's settings for fitting, if the rule `learns`.
        confidence: the method's confidence rule, if the rule `learns`.
    """

    problem: Problem
    K: int
    queries: QueryRule
    annotator: Annotator
    learner: Fitter | None = None
    confidence: Rule | None = None

    @property
    def growth(self) -> Growth:
        """How these data grow with n: see `Problem.growth`."""
        growth = self.queries.growth(self.problem)
        return "fresh" if growth == "nested" and not self.annotator.nested else growth

    def prepared(self) -> "Source":
        """This source after the work that all replications share."""
        problem = call("problem", self.problem.prepare, self.K)
        queries = call("query rule", self.queries.prepare, problem, self.K)
        for key, stage in {"problem": problem, "queries": queries, "annotator": self.annotator}.items():
            _require_lossless_arrays(key, stage)
        return dataclasses.replace(self, problem=problem, queries=queries)

    def own_queries(self, key: PRNGKeyArray, instance: Instance, n: SampleSize) -> Queries:
        """n of the queries that the problem would ask by itself."""
        queries = call("problem", self.problem.queries, key, instance, n, self.K)
        require_queries("problem", self.problem, queries)
        return queries

    def label(self, key: PRNGKeyArray, instance: Instance, queries: Queries) -> Rankings:
        """The annotator's answers to these queries, with their extras."""
        if self.growth == "counts":
            return self._count_wins(key, instance, queries)
        answers = call("annotator", self.annotator, key, instance, queries)
        if not isinstance(answers, Rankings):
            require_shape("annotator", self.annotator, answers, queries.lists.shape)
            coins = None if self.annotator.continuous else jax.random.fold_in(key, _COIN_STREAM)
            answers = queries.ranked_by(answers, coins)
        depth = self.annotator.depth
        return answers if depth is None else dataclasses.replace(answers, depth=jnp.full(answers.shape[0], depth))

    def _count_wins(self, key: PRNGKeyArray, instance: Instance, queries: Queries) -> Rankings:
        annotator_key, win_key = jax.random.split(key)
        asked = jnp.asarray(queries.lists.weight, float)
        wins = draws.binomial(
            win_key, asked, call("annotator", self.annotator.first_wins, annotator_key, instance, queries)
        )
        pairs = dataclasses.replace(queries.lists, weight=None)
        swapped = order_by(jnp.broadcast_to(jnp.array([0.0, 1]), pairs.shape), pairs)
        both_orders = jax.tree.map(
            lambda *columns: jnp.concatenate(columns), pairs, dataclasses.replace(swapped, weight=None)
        )
        return dataclasses.replace(both_orders, weight=jnp.concatenate([wins, asked - wins]))

    def instance(self, key: PRNGKeyArray, n: SampleSize) -> Instance:
        """The problem's truth for one replication."""
        instance = call("problem", self.problem.instance, key, n, self.K)
        require_type("problem", self.problem, instance, Instance)
        if instance.env is None or instance.env.centered_features is None:
            return instance
        return dataclasses.replace(instance, env=center_env(instance.env))

    def draw(self, key: PRNGKeyArray, instance: Instance, n: SampleSize) -> Data:
        """n rows of data, from the query rule."""
        data = call("query rule", self.queries, key, self, instance, n)
        require_type("query rule", self.queries, data, Rankings, Demonstrations)
        return data
