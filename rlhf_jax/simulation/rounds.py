"""Query rules that learn as they ask: one loop runs the rounds of any such rule."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from rlhf_jax.backend.algebra.linalg import Vector
from rlhf_jax.backend.loops import when
from rlhf_jax.backend.one_kernel import filter_one_kernel
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Count, NonNegative
from rlhf_jax.confidence.region import Region
from rlhf_jax.confidence.rules import Rule, confidence_set
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings, row_weights
from rlhf_jax.estimation.fit import Fit
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.guard import call, name_of
from rlhf_jax.simulation.history import History, count_distinct
from rlhf_jax.simulation.problems.base import Growth, Instance, Problem, Queries
from rlhf_jax.simulation.source import QueryRule, Source, require_queries

_REFIT_GROWTH = 0.05
_RULE_STREAM = 2**31 - 2  # far from any round's number, and from any key that an annotator splits off


@dataclasses.dataclass
class Round:
    """What a stateful query rule knows when it chooses. The fit and the region are computed only if it asks for them.

    Attributes:
        number: counting from 0, as a traced scalar.
        source: the problem, K and the annotator.
        instance: the environment to ask about. It also holds the truth, which a fair rule does not read.
        learner: the method's own likelihood, bound, ridge and plane.
        history: the answers so far, one row each in the order of asking, followed by rows of weight zero.
        start: `[d]`, the last estimate that converged.
        last_answers: the `batch` answers of the previous round. In round 0 they have weight zero.
        answer_counts: the same data as `history` in no particular order, for fits and other sums over rows. For a
            `finite` rule, equal answers share a row whose weight counts them, so that the cost does not grow.
    """

    number: Int[Array, ""]
    source: Source
    instance: Instance
    learner: Fitter
    history: Rankings
    start: Vector
    last_answers: Rankings
    answer_counts: Rankings

    @functools.cached_property
    def fit(self) -> Fit:
        """The learner's fit to the history."""
        fit_to = functools.partial(self.learner.fit, start=self.start)
        return call("likelihood", fit_to, self.answer_counts, self.instance.env, name=self.learner.likelihood)

    @functools.cached_property
    def region(self) -> Region:
        """The method's confidence region around that fit."""
        rule = cast(StatefulQueryRule, self.source.queries).confidence_of(self.source)
        if rule is None or rule.needs_fixed_design:
            raise InputError(f"{name_of(rule)} does not hold for queries that depend on earlier answers.")
        return call("confidence rule", confidence_set, self.fit, self.answer_counts, rule, name=rule)


class StatefulQueryRule(QueryRule):
    """A query rule that runs in rounds, and may look at the answers and at its own state before each.

    Each row of its data has the extra `round`.

    Attributes:
        finite: promises that every query comes from `Instance.queries_at`. Equal answers are then merged in
            `Round.answer_counts`, unless they have other extras, so the cost of a fit does not grow with the rounds.
        batch: the number of queries in a round.
        refit_growth: `fit` and `region` are renewed once the rounds have grown by this share. By default that is every
            round if equal answers are merged, and otherwise 0.05, which keeps the whole run's cost near linear.
    """

    learns: ClassVar[bool] = True
    finite: ClassVar[bool] = False

    batch: Count = eqx.field(default=1, kw_only=True)
    refit_growth: NonNegative | None = eqx.field(default=None, kw_only=True)

    def init(self, key: PRNGKeyArray, round: Round) -> PyTree:
        """The state before round 0: any tree of arrays. By default there is none."""
        return None

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, state: PyTree, round: Round) -> tuple[PyTree, Queries]:
        """The next state, with the shapes of this one, and this round's `batch` queries: see `Instance.queries_at`."""

    def adapt(self, learner: Fitter) -> Fitter:
        """The learner of the rounds, given the method's own. By default it is that one."""
        return learner

    def confidence_of(self, source: Source) -> Rule | None:
        """The rule behind `Round.region`. By default it is the method's own."""
        return source.confidence

    def growth(self, problem: Problem) -> Growth:
        return "nested" if problem.growth == "nested" else "fresh"

    def __call__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> Rankings:
        own = dataclasses.replace(source, queries=self)
        return call("query rule", _play_rounds, jax.random.key_data(key), own, instance, n, name=self)


def history_for(answers: Rankings, source: Source, instance: Instance, rows: int, finite: bool) -> History:
    """An empty history for so many rows like these answers."""
    assert source.learner is not None
    distinct = None
    if finite and instance.env is not None and not source.learner.likelihood.reads_round:
        distinct = count_distinct(answers, *instance.env.features.shape[:2])
    return History.empty(answers, min(rows, distinct or rows), distinct and instance.known_env().features.shape[1])


class _Carry(NamedTuple):
    number: Int[Array, ""]
    state: PyTree
    history: History
    answers: Rankings  # in the order of asking
    start: Vector
    fit: Fit | None = None  # the last one, if the rule asks for fits
    is_stale: Bool[Array, ""] | None = None  # whether an answer since then has said anything


class _Rounds:
    """The rounds of one replication."""

    def __init__(self, key: PRNGKeyArray, source: Source, instance: Instance, n: int) -> None:
        assert isinstance(source.queries, StatefulQueryRule) and source.learner is not None
        self.key, self.source, self.instance, self.rule = key, source, instance, source.queries
        self.learner, self.count, self.asked_for = self.rule.adapt(source.learner), -(-n // self.rule.batch), set[str]()

    def view(self, carry: _Carry) -> Round:
        answers, batch = carry.answers, self.rule.batch
        answered_count = carry.number * batch

        def take_rows(first_row: Array | int, row_count: int) -> Rankings:
            """These rows of `answers`, with weight zero for those that are not answered yet."""
            rows = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, first_row, row_count), answers)
            is_answered = first_row + jnp.arange(row_count) < answered_count
            return dataclasses.replace(rows, weight=jnp.where(is_answered, row_weights(rows), 0))

        counts = carry.history.data
        history = counts if carry.history.actions is None else take_rows(0, answers.shape[0])
        last_answers = take_rows(jnp.maximum(answered_count - batch, 0), batch)
        return Round(carry.number, self.source, self.instance, self.learner, history, carry.start, last_answers, counts)

    def first(self, like: Rankings) -> _Carry:
        rows, zero = self.count * self.rule.batch, jnp.int32(0)
        history = history_for(like, self.source, self.instance, rows, self.rule.finite)
        answers = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), like)
        start = jnp.zeros(self.learner.likelihood.within(self.instance.env).parameter_count(answers))
        carry, key = _Carry(zero, None, history, answers, start), jax.random.fold_in(self.key, _RULE_STREAM)
        return carry._replace(state=call("query rule", self.rule.init, key, self.view(carry)))

    def answered(self, number: Array, queries: Queries) -> Rankings:
        answers = self.source.label(jax.random.fold_in(self.key, number), self.instance, queries)
        return answers.with_extras(round=jnp.full(len(queries.rewards), number))

    def ask(self, carry: _Carry, known: dict[str, Any]) -> tuple[PyTree, Rankings]:
        """The rule's next state, and this round's answers. `known` is the last refit's fit and region."""
        round, rule = self.view(carry), self.rule
        vars(round).update(known)
        key = jax.random.fold_in(jax.random.fold_in(self.key, carry.number), _RULE_STREAM)
        state, queries = call("query rule", rule.step, key, carry.state, round)
        self.asked_for |= {"fit", "region"} & vars(round).keys()
        require_queries("query rule", rule, queries)
        if len(queries.rewards) != rule.batch:
            raise InputError(f"{name_of(rule)} asked {len(queries.rewards)} queries, but its batch is {rule.batch}.")
        return state, self.answered(carry.number, queries)

    def play_until_refit(self, carry: _Carry) -> _Carry:
        round, growth = self.view(carry), self.rule.refit_growth
        if carry.fit is not None and carry.is_stale is not None:
            # An arm that meets itself says nothing about the reward, and a good rule soon asks nothing else.
            def refit(history: History, start: Vector) -> Fit:
                return dataclasses.replace(round, answer_counts=history.data, start=start).fit

            round.fit = when(carry.is_stale, refit, carry.history, carry.start, carry.fit)
            start = jnp.where(round.fit.converged, round.fit.theta, carry.start)
            carry = carry._replace(start=start, fit=round.fit, is_stale=jnp.array(False))
        known = {name: getattr(round, name) for name in sorted(self.asked_for)}

        def play(carry: _Carry) -> _Carry:
            state, new = self.ask(carry, known)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=carry.number * self.rule.batch, axis=0)
            says_something = jnp.any(tabulate(new).gaps != 0) | (
                new.items is not None or self.learner.likelihood.extra_count > 0
            )
            is_stale = None if carry.is_stale is None else carry.is_stale | says_something
            answers = jax.tree.map(put, carry.answers, new)
            return _Carry(carry.number + 1, state, carry.history.plus(new), answers, carry.start, carry.fit, is_stale)

        if growth is None and carry.history.actions is not None:
            return play(carry)
        more = jnp.maximum(carry.number * (_REFIT_GROWTH if growth is None else growth), 1)
        stop = jnp.minimum(carry.number + more.astype(jnp.int32), self.count)
        return lax.while_loop(lambda carry: carry.number < stop, play, carry)

    def infer_answer_shapes(self) -> Rankings:
        """The shapes of one round's answers, from tracing a step, which also shows whether the rule needs a fit.

        That step needs a history. It gets the structure of the problem's own queries, or else that of `queries_at`.
        """
        source, instance, batch = self.source, self.instance, self.rule.batch

        def trace_step(make_queries: Callable[[], Queries]) -> Rankings:
            example = jax.eval_shape(lambda: self.answered(jnp.int32(0), make_queries()))
            return jax.eval_shape(lambda: self.ask(self.first(example), {})[1])

        try:
            return trace_step(lambda: source.own_queries(self.key, instance, batch))
        except InputError:
            if instance.env is not None:
                with contextlib.suppress(InputError):
                    return trace_step(lambda: instance.queries_at(jnp.zeros(batch), jnp.zeros((batch, source.K))))
            raise

    def all_answers(self) -> Rankings:
        first = self.first(self.infer_answer_shapes())
        if self.asked_for:
            shapes = jax.eval_shape(lambda: self.view(first).fit)
            first = first._replace(
                fit=jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes), is_stale=jnp.array(True)
            )
        return lax.while_loop(lambda carry: carry.number < self.count, self.play_until_refit, first).answers


@filter_one_kernel
def _play_rounds(key: Array, source: Source, instance: Instance, n: int) -> Rankings:
    answers = _Rounds(jax.random.wrap_key_data(key, impl="threefry2x32"), source, instance, n).all_answers()
    return jax.tree.map(lambda column: column[:n], answers)
