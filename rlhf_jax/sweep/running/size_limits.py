"""Errors for a replication that is too large, including one too large to compile and have its memory measured."""

import contextlib
import math
import traceback
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from rlhf_jax.base.errors import InputError
from rlhf_jax.simulation.replication import Replication

_MAX_INT32 = 2**31 - 1
# The operands of these are held in memory. Those of other primitives may be fused and never stored.
_MATERIALIZING_PRIMITIVES = frozenset(["dot_general", "optimization_barrier", "scan", "sort", "while"])


def format_size(byte_count: int) -> str:
    gigabytes = byte_count / 1e9
    return f"{gigabytes:,.0f} GB" if gigabytes >= 10 else f"{gigabytes:.2g} GB"


def create_size_error(replication: Replication, requirement: str) -> InputError:
    return InputError(
        f"One replication at n = {replication.buckets[-1].rows}, K = {replication.source.K} needs {requirement}. "
        "Lower n, K or the size of the problem, such as problem.d."
    )


def _count_bytes(value_count: int) -> int:
    return value_count * jnp.result_type(float).itemsize


def _create_array_size_error(replication: Replication, value_count: int) -> InputError:
    size = format_size(_count_bytes(value_count))
    return create_size_error(replication, f"at least {size}, for one array of {value_count:,} values")


@contextlib.contextmanager
def reject_index_overflow(replication: Replication) -> Iterator[None]:
    """Tracing raises `OverflowError` where an array's size exceeds an int32 index. Report that array instead."""
    try:
        yield
    except OverflowError as error:
        variables = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
        sizes = [math.prod(leaf.shape) for leaf in jax.tree.leaves(variables) if eqx.is_array(leaf)]
        if max(sizes, default=0) <= _MAX_INT32:
            raise
        raise _create_array_size_error(replication, max(sizes)) from error


def reject_oversized_operands(replication: Replication, closed_jaxpr: Any, memory: int) -> None:
    """XLA can abort the process on an array that exceeds an int32 index, so one beyond `memory` is never compiled."""
    value_count, stack, visited_ids = 0, [closed_jaxpr.jaxpr], set()
    while stack:
        for equation in stack.pop().eqns:
            if equation.primitive.name in _MATERIALIZING_PRIMITIVES:
                value_count = max([value_count, *(operand.aval.size for operand in equation.invars)])
            for nested in jaxprs_in_params(equation.params):
                if id(nested) not in visited_ids:
                    visited_ids.add(id(nested))
                    stack.append(nested)
    if value_count > _MAX_INT32 and _count_bytes(value_count) > memory:
        raise _create_array_size_error(replication, value_count)
