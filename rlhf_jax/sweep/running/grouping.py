"""Grouping the work that is missing into as few compiled programs as possible."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np

from rlhf_jax.simulation.replication import Branch, Bucket, Measures, Replication, Stack
from rlhf_jax.simulation.source import Source
from rlhf_jax.sweep.config.describing import describe, digest
from rlhf_jax.sweep.config.grid import Series
from rlhf_jax.sweep.running.spans import Span

Item = TypeVar("Item")

# A shape of its own costs a sample size about a second of compiling, and on a CPU padding costs about this per item.
_SECONDS_PER_PADDED_ITEM = 2e-8


@dataclasses.dataclass
class Task:
    """Series that are computed together, and the replications that all of them lack."""

    replication: Replication
    series: list[Series]
    rows: list[int]  # each series' row of the outcomes; identical series share one
    spans: list[Span]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def get_identity(value: Any) -> str:
    """Equal only for stages that are the same for certain: functions and classes must be the same objects."""
    return digest(describe(value, id))


def with_arrays(tree: Any) -> Any:
    """Floats as arrays, so that they are traced and a new value never recompiles."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, float) or eqx.is_array(leaf) else leaf, tree)


def signature(tree: Any) -> Any:
    """Equal for trees that one compiled program can serve."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)


class _Entry(NamedTuple):
    tree: Any
    outcomes: list[list[Series]]  # the series that each of its rows stands for


def _stacks(entries: list[_Entry]) -> tuple[tuple[Stack, ...], list[list[Series]]]:
    groups = grouped(entries, lambda entry: signature(entry.tree))
    stacks = []
    for group in groups:
        members = jax.tree.map(
            lambda *leaves: np.stack(leaves) if eqx.is_array(leaves[0]) else leaves[0], *(entry.tree for entry in group)
        )
        stacks.append(Stack(members, len(group)))
    return tuple(stacks), [row for group in groups for entry in group for row in entry.outcomes]


def _branch(sharing_a_fit: list[Series]) -> _Entry:
    same = grouped(sharing_a_fit, lambda one: get_identity(one.decider))
    deciders, outcomes = _stacks([_Entry(with_arrays(group[0].decider), [group]) for group in same])
    return _Entry(Branch(with_arrays(sharing_a_fit[0].learner), deciders), outcomes)


def _bucket(sizes: list[int]) -> Bucket:
    return Bucket(sizes[-1], np.array(sizes, float), tuple(sizes) if len(sizes) > 1 else ())


def _buckets(sizes: list[int], source: Source, reps: int | None, paddable: bool) -> tuple[Bucket, ...]:
    if source.growth == "counts":
        return (Bucket(None, np.array(sizes, float)),)
    # Under a rule that nests, the instance ignores n and there are n rows, even if the annotator draws afresh.
    if reps is None and paddable and source.queries.growth(source.problem) == "nested":
        return (_bucket(sizes),)
    groups: list[list[int]] = []
    for position, n in reversed(list(enumerate(sizes))):
        rows = groups[-1][0] if groups else 0
        saved = (position + 1) * (rows - n) * source.K * (reps or 0) * _SECONDS_PER_PADDED_ITEM
        if groups and paddable and source.growth == "nested" and (saved < 1 or n > 0.75 * rows):
            groups[-1].append(n)
        else:
            groups.append([n])
    return tuple(_bucket(group[::-1]) for group in reversed(groups))


def _task(source: Source, series: list[Series], measures: Measures, spans: list[Span], reps: int | None) -> Task:
    branches, outcomes = _stacks([_branch(group) for group in grouped(series, lambda one: get_identity(one.learner))])
    sizes = sorted({one.n for one in series})
    stages = [
        (one.learner.likelihood, one.learner.estimator, one.decider.confidence, one.decider.policy) for one in series
    ]
    buckets = _buckets(sizes, source, reps, all(stage.accepts_padding for own in stages for stage in own))
    row_of = {one.id: sizes.index(one.n) * len(outcomes) + row for row, group in enumerate(outcomes) for one in group}
    return Task(Replication(source, buckets, branches, measures), series, [row_of[one.id] for one in series], spans)


def _rectangles(series: list[Series]) -> list[list[Series]]:
    """Sets in which every method has the same sample sizes."""
    methods = grouped(series, lambda one: get_identity([one.learner, one.decider]))
    return [
        list(itertools.chain(*same)) for same in grouped(methods, lambda method: frozenset(one.n for one in method))
    ]


def plan_replication(source: Source, series: Series, sample_sizes: Iterable[int], measures: Measures) -> Replication:
    """The method of one series alone, at these sample sizes. `source` is that series' source, prepared."""
    return _task(source, [dataclasses.replace(series, n=n) for n in sample_sizes], measures, [], 0).replication


def plan_tasks(
    series: list[Series], missing: dict[str, list[Span]], measures: Measures, reps: int | None
) -> list[Task]:
    """`reps` replications pay for padding a sample size to a larger one's shape; None where padding is never read."""
    tasks = []
    for same_data in grouped((one for one in series if missing[one.id]), lambda one: get_identity(one.source)):
        source = with_arrays(same_data[0].source.prepared())
        for same_need in grouped(same_data, lambda one: tuple(missing[one.id])):
            tasks += [_task(source, part, measures, missing[part[0].id], reps) for part in _rectangles(same_need)]
    return tasks
