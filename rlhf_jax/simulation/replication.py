"""One replication: every sample size and method on the same draws, as one pure function of a key."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from rlhf_jax.backend.algebra.linalg import Scalar, Vector
from rlhf_jax.backend.draws import THREEFRY
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.base.errors import InputError
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.ranking_table import known_gaps
from rlhf_jax.data.rankings import row_weights
from rlhf_jax.simulation.curve import Curve
from rlhf_jax.simulation.guard import call, name_of, require_type
from rlhf_jax.simulation.metrics import Metric
from rlhf_jax.simulation.problems.base import Instance, SampleSize
from rlhf_jax.simulation.source import Source
from rlhf_jax.simulation.trial import Decider, Learner, Sample, Trial

UNEVEN_METRIC = "A metric must have the same shape for every method and n."


class Stack(eqx.Module):
    """Pytrees that differ only in their numbers, stacked so that one traced function serves them all."""

    members: PyTree
    length: int


class Branch(eqx.Module):
    """A learner, and stacks of the deciders that share its fit."""

    learner: Learner
    deciders: tuple[Stack, ...]


class Bucket(eqx.Module):
    """Sample sizes that share one shape, `rows`; the rows beyond each n get weight zero. None for counts."""

    rows: int | None
    sizes: Float[Array | np.ndarray, " sizes"]
    padded: tuple[int, ...] = ()  # the same sizes as Python numbers, if there are several


class Measures(NamedTuple):
    metrics: tuple[Metric, ...]
    with_status: bool = True  # without it, a fit that no metric reads is never computed


class Replication(eqx.Module):
    source: Source
    buckets: tuple[Bucket, ...]
    branches: tuple[Stack, ...]
    measures: Measures


@jax.tree_util.register_static
class CurveAxes(tuple[str | None, ...]):
    """For each metric, the label of its x if it is a curve. A curve's value is x and y, stacked."""


class Outcomes(NamedTuple):
    """One row per size, learner and decider, nested in that order."""

    status: Int[Array, " rows"]
    values: tuple[Float[Array, "rows ..."], ...]
    curves: CurveAxes


@one_kernel  # XLA would dispatch a dozen operations for each new key
def _split_for(key: PRNGKeyArray, rep: ArrayLike) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, rep), 3))


class Keys(NamedTuple):
    instance: PRNGKeyArray
    data: PRNGKeyArray
    method: PRNGKeyArray

    @classmethod
    def of(cls, seed: ArrayLike, rep: ArrayLike) -> "Keys":
        return cls(*_split_for(jax.random.key(seed, impl=THREEFRY), rep))


Visit = Callable[[PyTree, PyTree], tuple[PyTree, Outcomes]]  # from a carry and one member of a stack
Starts = dict[int, Vector]  # the last estimate that converged, for each length of theta


def _join(parts: list[Outcomes]) -> Outcomes:
    if len({tuple(value.shape[1:] for value in part.values) for part in parts}) > 1:
        raise InputError(UNEVEN_METRIC)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _each(visit: Visit, carry: PyTree, stack: Stack) -> tuple[PyTree, Outcomes]:
    numbers, structure = eqx.partition(stack.members, eqx.is_array)
    if stack.length == 1:
        return visit(carry, eqx.combine(jax.tree.map(lambda leaf: leaf[0], numbers), structure))
    carry, outcomes = lax.scan(
        lambda carry, one: visit(carry, eqx.combine(one, structure)), carry, numbers, stack.length
    )
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), outcomes)


def _over(visit: Visit, carry: PyTree, stacks: tuple[Stack, ...]) -> tuple[PyTree, Outcomes]:
    parts = []
    for stack in stacks:
        carry, part = _each(visit, carry, stack)
        parts.append(part)
    return carry, _join(parts)


class _Watched:
    """A trial that notes whether a metric has read its rows."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.read_rows = trial, False

    def __getattr__(self, name: str) -> Any:
        self.read_rows |= name in ("data", "estimate", "gaps", "fitted")
        return getattr(self._trial, name)


Measured = tuple[Array, CurveAxes]


def _value_of(metric: Metric, trial: Any) -> Measured:
    value = call("metric", metric, trial)
    require_type("metric", metric, value, jax.Array, float, int, np.ndarray, Curve)
    if not isinstance(value, Curve):
        return jnp.asarray(value, float)[None], CurveAxes([None])
    x, y = jnp.asarray(value.x, float), jnp.asarray(value.y, float)
    if x.ndim != 1 or x.shape != y.shape or not x.size:
        raise InputError(
            f"The curve {name_of(metric)} needs x and y of one shape [points], not {x.shape} and {y.shape}."
        )
    return jnp.stack([x, y])[None], CurveAxes([value.x_label])


def _value_on_padded(metric: Metric, trial: Trial, sizes: tuple[int, ...]) -> Measured:
    """A metric that reads the rows sees exactly n of them, unless it accepts padding. The fit is still shared."""
    value = _value_of(metric, watched := _Watched(trial))
    if not watched.read_rows or getattr(metric, "accepts_padding", False):
        return value

    def on_rows(rows: int) -> Measured:
        own, same = copy.copy(trial), trial.estimate.data is trial.data
        own.data, own.gaps = _first_rows(trial.data, rows, None), None
        own.estimate = trial.estimate._replace(data=own.data if same else _first_rows(trial.estimate.data, rows, None))
        if (found := _value_of(metric, own))[0].shape != value[0].shape:
            raise InputError(UNEVEN_METRIC)
        return found

    return lax.switch(jnp.sum(np.array(sizes) < trial.n), [functools.partial(on_rows, rows) for rows in sizes])


def measure(trial: Trial, measures: Measures, padded_sizes: tuple[int, ...] = ()) -> Outcomes:
    value_of = functools.partial(_value_on_padded, sizes=padded_sizes) if padded_sizes else _value_of
    values, axes = zip(*(value_of(metric, trial) for metric in measures.metrics), strict=True)
    status = trial.status()[None] if measures.with_status else jnp.zeros(1, jnp.int32)
    return Outcomes(status, values, CurveAxes(label for (label,) in axes))


def _first_rows(data: Data, rows: int, n: Scalar | None) -> Data:
    data = jax.tree.map(lambda column: column[:rows], data)
    if n is None:
        return data
    return dataclasses.replace(data, weight=jnp.where(jnp.arange(rows) < n, row_weights(data), 0))


def generate(source: Source, keys: Keys, n: SampleSize) -> tuple[Instance, Data]:
    instance = source.instance(keys.instance, n)
    return instance, source.draw(keys.data, instance, n)


def _generate_padded(source: Source, keys: Keys, bucket: Bucket, n: Scalar) -> tuple[Instance, Data]:
    """Only the drawing is then compiled for each size, and not the methods."""
    rows = bucket.padded[-1]

    def draw(size: int) -> tuple[Instance, Data]:
        instance, data = generate(source, keys, size)
        padded = jax.tree.map(lambda column: jnp.pad(column, [(0, rows - size)] + [(0, 0)] * (column.ndim - 1)), data)
        return instance, _first_rows(padded, rows, n)

    return lax.switch(jnp.sum(bucket.sizes < n), [functools.partial(draw, size) for size in bucket.padded])


def _shared_length(learner: Learner, instance: Instance, data: Data) -> int | None:
    """The length of this learner's theta, if it may share warm starts."""
    likelihood = learner.likelihood.within(instance.env)
    return likelihood.parameter_count(data) if likelihood.convex and isinstance(data, likelihood.accepts) else None


def replicate(replication: Replication, keys: Keys) -> Outcomes:
    source, buckets = replication.source, replication.buckets
    largest = generate(source, keys, buckets[-1].rows) if source.growth == "nested" else None

    def run_size(bucket: Bucket, gaps: Array | None, starts: Starts, n: Scalar) -> tuple[Starts, Outcomes]:
        if largest is not None:
            instance, data = largest[0], _first_rows(largest[1], bucket.rows or 0, n if bucket.padded else None)
        elif bucket.padded:
            instance, data = _generate_padded(source, keys, bucket, n)
        else:
            instance, data = generate(source, keys, n if bucket.rows is None else bucket.rows)

        def run_branch(starts: Starts, branch: Branch) -> tuple[Starts, Outcomes]:
            length = _shared_length(branch.learner, instance, data) if starts else None
            sample = Sample(keys.method, source, instance, n, data, branch.learner, start=starts.get(length), gaps=gaps)  # type: ignore[arg-type]
            estimate = sample.estimated()

            def run_decider(_: None, decider: Decider) -> tuple[None, Outcomes]:
                return None, measure(sample.trial(decider, estimate), replication.measures, bucket.padded)

            if length is not None and estimate.fit.theta.shape == (length,):
                starts = starts | {length: jnp.where(estimate.fit.converged, estimate.fit.theta, starts[length])}
            return starts, _over(run_decider, None, branch.deciders)[1]

        return _over(run_branch, starts, replication.branches)

    # On nested data each convex fit starts from the last one that converged, of any size or method.
    lengths = [_shared_length(stack.members.learner, *largest) for stack in replication.branches] if largest else []
    starts, parts = {length: jnp.zeros(length) for length in lengths if length}, []
    for bucket in buckets:
        # XLA would take the gaps again for each size.
        gaps = known_gaps(_first_rows(largest[1], bucket.rows or 0, None)) if largest else None
        starts, part = _each(functools.partial(run_size, bucket, gaps), starts, Stack(bucket.sizes, len(bucket.sizes)))
        parts.append(part)
    return _join(parts)
