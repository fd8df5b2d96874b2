"""A CPU runs a `vmap` one member, or *lane*, at a time, and each as one compiled native function: a *kernel*."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from rlhf_jax.backend.specialising import Function, specialised
from rlhf_jax.backend.target import target

try:
    from jax.experimental.scheduling_groups import xla_metadata_call
except ImportError:  # an experimental name may move in any release
    xla_metadata_call = None  # type: ignore[assignment]

# What XLA compiles itself. It hands anything else to a library, which a kernel cannot call.
_COMPILED = frozenset(
    """
    abs add add_any and bitcast_convert_type broadcast_in_dim ceil closed_call complex concatenate convert_element_type
    custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq erfc exp expm1 floor gather ge gt imag
    integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg not optimization_barrier or pad
    random_fold_in random_split random_unwrap random_wrap real rem reshape rev scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign slice specialised split sqrt square squeeze stack stop_gradient sub
    transpose unstack while xla_metadata_call xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    ["argmax", "argmin", "dot_general", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"]
)
_LONGEST_REDUCTION = 2048


def runs_lane_by_lane() -> bool:
    return target().platform == "cpu" and target().whole_batch


def has_kernels() -> bool:
    """The request for a single kernel is undocumented, so it is made only of the releases that we have tested."""
    return runs_lane_by_lane() and jax.__version_info__ < (0, 13) and xla_metadata_call is not None


def has_stages() -> bool:
    """Whether `stage` has an effect. Older releases fuse across a barrier."""
    return runs_lane_by_lane() and jax.__version_info__ >= (0, 12)


def stage(values: Any) -> Any:
    """`values`, from a loop of their own. A CPU overlaps the turns of a short loop, but not those of a long formula."""
    return lax.optimization_barrier(values) if has_stages() else values


def _needs_no_library(jaxpr: Any) -> bool:
    def is_compiled(equation: Any) -> bool:
        name = equation.primitive.name
        if name == "reduce":  # of several arrays at once
            return len(equation.outvars) > 1
        if name == "dot_general" and equation.outvars[0].aval.size > 1:  # XLA turns the others into reductions
            return False
        if name in _REDUCTIONS:
            return equation.invars[0].aval.size <= _LONGEST_REDUCTION
        return name in _COMPILED and all(map(_needs_no_library, jax.extend.core.jaxprs_in_params(equation.params)))

    return all(map(is_compiled, jaxpr.eqns))


def _reading_all(inputs: Any) -> Bool[Array, ""]:
    """A flag of no meaning, which depends on every input that is not empty."""
    firsts = [jnp.ravel(one)[0] for one in jax.tree.leaves(inputs) if jnp.size(one)]
    return functools.reduce(operator.or_, [one == jnp.zeros_like(one) for one in firsts], jnp.array(False))


def _as_kernel(function: Callable[..., list], *inputs: Array) -> list:
    """XLA aborts on a kernel with an input that it never reads, and its own simplifications can leave one so.

    Hence one entry of each is read, empty ones stay outside, and a barrier keeps constants from being copied in.
    """

    def body(*given: Array) -> tuple[list, Array]:
        rest = iter(given)
        whole = [next(rest) if one.size else jnp.zeros(one.shape, one.dtype) for one in inputs]
        return function(*whole), _reading_all(given)

    kernel = xla_metadata_call(body, xla_cpu_small_call="true", inlineable="false")
    outputs, read = kernel(*lax.optimization_barrier([one for one in inputs if one.size]))
    return [lax.select(read, one, one) for one in outputs]


def _behind_barriers(function: Callable[..., list], *inputs: Array) -> list:
    """Without the request, barriers still keep what a function returns from being computed again by each reader."""
    # One barrier for all would make every array vary over a mesh if one of them does.
    return list(map(lax.optimization_barrier, function(*map(lax.optimization_barrier, inputs))))


def one_kernel(function: Function, static: int | tuple[int, ...] = ()) -> Function:
    """`jax.jit`, and on a CPU a single kernel if it can be, where XLA would dispatch dozens for each loop turn."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        if not runs_lane_by_lane():
            return function(*arguments)
        # Traced without arguments, all that the function reads becomes a constant.
        traced, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()

        def ordinary(*inputs: Any) -> list:
            return jax.core.eval_jaxpr(traced.jaxpr, inputs)

        whole = has_kernels() and _needs_no_library(traced.jaxpr)
        lane = functools.partial(_as_kernel if whole else _behind_barriers, ordinary)
        # Batching or differentiating the kernel itself could bring a library call into it.
        outputs = jax.custom_batching.sequential_vmap(lambda *inputs: lane(*inputs))(*traced.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return cast(Function, jax.jit(specialised(run, portable=function), static_argnums=static))


def filter_one_kernel(function: Function) -> Function:
    """`one_kernel` for arguments that also hold settings: every leaf but an array is static, as in `eqx.filter_jit`."""

    @functools.partial(one_kernel, static=1)
    def of_arrays(arrays: Any, rest: tuple) -> Any:
        return function(*eqx.combine(arrays, jax.tree.unflatten(*rest)))

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return of_arrays(arrays, (structure, tuple(leaves)))

    return cast(Function, run)
