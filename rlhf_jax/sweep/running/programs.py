"""One compiled program: any run of consecutive replications, on all local devices."""

import dataclasses
import functools
import gc
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from rlhf_jax.backend.accelerators import mosaic
from rlhf_jax.backend.options import compiler_options
from rlhf_jax.backend.retracing import constants_key, generation
from rlhf_jax.backend.target import Target, compiling_for
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.status import Status
from rlhf_jax.simulation.replication import Keys, Outcomes, Replication, replicate
from rlhf_jax.sweep.running.allowance import share_of_mappings_used
from rlhf_jax.sweep.running.grouping import signature
from rlhf_jax.sweep.running.hardware import Hardware
from rlhf_jax.sweep.running.size_limits import (
    create_size_error,
    format_size,
    reject_index_overflow,
    reject_oversized_operands,
)
from rlhf_jax.sweep.running.spans import Span

_FULL = 0.85  # of the memory mappings allowed; the rest is for the programs that are being compiled
_LARGE_ARRAYS_AT_ONCE = 4


def replication_function(replication: Replication) -> Callable[..., Outcomes]:
    """(numbers, seed, rep) -> outcomes, with NaN for the metrics of a trial that failed."""
    arrays, structure = eqx.partition(replication, eqx.is_array)
    places = jax.tree.structure(arrays)

    @jax.jit
    def one(numbers: list[Array], seed: Array, rep: Array) -> Outcomes:
        status, values, curves = replicate(
            eqx.combine(jax.tree.unflatten(places, numbers), structure), Keys.of(seed, rep)
        )
        failed = status != Status.CONVERGED.value
        return Outcomes(
            status.astype(jnp.int8), tuple(jnp.where(failed, jnp.nan, value.T).T for value in values), curves
        )

    return one


def block_function(one: Callable[..., Outcomes], lanes: int, block_values: int) -> Callable[..., Outcomes]:
    """(numbers, seed, first, count) -> outcomes [rows, replications, ...], of which the first `count` are filled.

    The count is traced, so any number of replications runs without padding or recompiling. `lanes` go at a time.
    """

    def batch(numbers: list[Array], seed: Array, first: Array) -> Outcomes:
        if lanes == 1:
            return jax.tree.map(lambda leaf: leaf[:, None], one(numbers, seed, first))
        return jax.vmap(one, (None, None, 0), 1)(numbers, seed, first + jnp.arange(lanes, dtype=first.dtype))

    def block(numbers: list[Array], seed: Array, first: Array, count: Array) -> Outcomes:
        shapes = jax.eval_shape(one, numbers, seed, first[0])
        rounds = max(block_values // lanes // sum(leaf.size for leaf in jax.tree.leaves(shapes)), 1)

        def fill(turn: Array, outcomes: Outcomes) -> Outcomes:
            part = batch(numbers, seed, first[0] + turn * lanes)
            return jax.tree.map(
                lambda all, new: lax.dynamic_update_slice_in_dim(all, new, turn * lanes, 1), outcomes, part
            )

        blank = jax.tree.map(lambda leaf: jnp.zeros((len(leaf), rounds * lanes, *leaf.shape[1:]), leaf.dtype), shapes)
        return lax.fori_loop(jnp.int32(0), (count[0] + lanes - 1) // lanes, fill, blank)

    return block


def _arguments(replication: Replication, seed: int, first: Any, count: Any) -> tuple:
    return (
        jax.tree.leaves(eqx.filter(replication, eqx.is_array)),  # as a tree, they would tie a program to its functions
        np.uint32(seed),
        np.asarray(first, np.int32),
        np.asarray(count, np.int32),
    )


@dataclasses.dataclass(frozen=True)
class Program:
    compiled: jax.stages.Compiled
    outcomes: Outcomes  # their shapes and types
    hardware: Hardware
    lanes: int
    fused: bool  # whether it has a Mosaic kernel

    @property
    def capacity(self) -> int:
        """The most replications of one call."""
        return self.outcomes.status.shape[1]

    @property
    def metric_types(self) -> list[jax.ShapeDtypeStruct]:
        """Of each metric in one trial."""
        return [jax.ShapeDtypeStruct(value.shape[2:], value.dtype) for value in self.outcomes.values]

    @functools.cached_property
    def memory(self) -> int:
        """Bytes per device and call."""
        usage: Any = self.compiled.memory_analysis()
        return usage.temp_size_in_bytes + usage.output_size_in_bytes + usage.argument_size_in_bytes

    def __call__(self, replication: Replication, seed: int, span: Span) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        """The status and each metric, as [rows, replications, ...]."""
        devices = len(self.hardware.devices)
        parts = [span.shard(index, devices) for index in range(devices)]
        outcomes = self.compiled(
            *_arguments(replication, seed, [part.start for part in parts], [part.size for part in parts])
        )

        def filled(leaf: Array) -> np.ndarray:
            pieces = zip(np.split(np.asarray(leaf), devices, axis=1), parts, strict=True)
            return np.concatenate([piece[:, : part.size] for piece, part in pieces], axis=1)

        return jax.tree.map(filled, outcomes[:2])


@dataclasses.dataclass(frozen=True)
class Shape:
    """A replication as a cache key that ignores its numbers."""

    replication: Replication = dataclasses.field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, replication: Replication) -> "Shape":
        return cls(replication, (signature(replication), jnp.result_type(float), generation()))


@functools.lru_cache(maxsize=128)
def _traceable(shape: Shape) -> Callable[..., Outcomes]:
    """Kept, so that the estimate of memory and programs of any width share one trace."""
    return replication_function(shape.replication)


def trace_replication(shape: Shape, target: Target) -> Any:
    """The closed jaxpr of one replication."""
    with compiling_for(target), reject_index_overflow(shape.replication):
        return jax.make_jaxpr(_traceable(shape))(*_arguments(shape.replication, 0, 0, 0)[:3])


def lower_program(shape: Shape, hardware: Hardware, lanes: int) -> jax.stages.Lowered:
    block, devices = block_function(_traceable(shape), lanes, hardware.tuning.block_values), len(hardware.devices)
    mesh = jax.sharding.Mesh(np.array(hardware.devices), ("reps",))
    if devices > 1:
        inputs = jax.P(), jax.P(), jax.P("reps"), jax.P("reps")
        block = jax.shard_map(block, mesh=mesh, in_specs=inputs, out_specs=jax.P(None, "reps"), check_vma=False)
    arguments = _arguments(shape.replication, 0, [0] * devices, [0] * devices)
    with compiling_for(hardware.target):
        return jax.jit(block, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*arguments)


@dataclasses.dataclass(frozen=True)
class _Code:
    """A lowered program as a cache key: its text, and its constants, of which the text may leave out large ones."""

    lowered: jax.stages.Lowered = dataclasses.field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, traced: Any) -> "_Code":
        text = lowered.as_text()
        if "callback" in text:  # nothing shows what it does
            return cls(lowered, object())
        return cls(lowered, (hashlib.sha256(text.encode()).digest(), lowered.in_tree, constants_key(traced)))


def forget_programs() -> None:
    """Free the compiled code of every sweep that is no longer running."""
    for cache in (_traceable, _executable, _compile):
        cache.cache_clear()
    gc.collect()


def _make_room_for_code() -> None:
    if share_of_mappings_used() <= _FULL:
        return
    forget_programs()
    if share_of_mappings_used() > _FULL:
        raise InputError(
            "This process cannot hold more compiled programs. Sweep fewer integers and names in one run, call "
            "jax.clear_caches(), or raise the system's vm.max_map_count."
        )


@functools.lru_cache(maxsize=128)
def _executable(code: _Code, hardware: Hardware, many: bool) -> jax.stages.Compiled:
    _make_room_for_code()
    return code.lowered.compile(compiler_options(hardware.target, many))


@functools.lru_cache(maxsize=128)
def _compile(shape: Shape, hardware: Hardware, lanes: int, many: bool) -> Program:
    traced = trace_replication(shape, hardware.target)
    reject_oversized_operands(shape.replication, traced, hardware.memory)
    lowered = lower_program(shape, hardware, lanes)
    fused = hardware.target.mosaic and mosaic.is_in(lowered)
    code = _Code.of(lowered, traced)
    return Program(_executable(code, hardware, many), lowered.out_info, hardware, lanes, fused)


def _array_sizes(jaxpr: Any) -> Iterator[int]:
    """Of the arrays that a traced function computes. A product that is summed at once is never stored."""
    summed = {id(operand) for step in jaxpr.eqns if step.primitive.name == "reduce_sum" for operand in step.invars}
    for step in jaxpr.eqns:
        yield from (result.aval.size for result in step.outvars if id(result) not in summed)
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from _array_sizes(inner)


def largest_array(shape: Shape, hardware: Hardware) -> int:
    """The number of values in the largest array of one replication."""
    return max(_array_sizes(trace_replication(shape, hardware.target).jaxpr))


def first_lanes(shape: Shape, hardware: Hardware, reps: int, most_lanes: int) -> int:
    """How many lanes should fit, judged without compiling. A power of two, so that similar runs share a program."""
    if hardware.tuning.most_lanes == 1:
        return 1
    largest = largest_array(shape, hardware)
    per_lane = _LARGE_ARRAYS_AT_ONCE * largest * jnp.result_type(float).itemsize
    affordable = min(hardware.memory // hardware.workers // per_lane, mosaic.LARGEST_ARRAY // largest, most_lanes)
    needed = 2 ** math.ceil(math.log2(-(-reps // len(hardware.devices))))
    return min(2 ** int(math.log2(max(affordable, 1))), needed, hardware.tuning.most_lanes)


def too_large(program: Program, replication: Replication, available: str) -> InputError:
    return create_size_error(replication, f"{format_size(program.memory)}, and {program.hardware} {available}")


def compile_program(shape: Shape, hardware: Hardware, reps: int, most_lanes: int) -> Program:
    """A program that fits in memory, or a refusal if one replication does not."""
    lanes = first_lanes(shape, hardware, reps, most_lanes)
    while (program := _compile(shape, hardware, lanes, reps >= hardware.cores)).memory > hardware.memory:
        if lanes == 1:
            raise too_large(program, shape.replication, f"can spare {format_size(hardware.memory)}")
        lanes = max(lanes >> math.ceil(math.log2(program.memory * hardware.workers / hardware.memory)), 1)
    return program
