"""Functions whose form follows the device that the program is compiled for.

JAX traces before it knows that device. So a function is traced for the default one, and kept whole as one operation.
If the program is then lowered for another, as by `jax.export` or for arrays that lie elsewhere, it is traced again.
`lax.platform_dependent` would trace and batch every form in every program, which for a solver takes seconds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from rlhf_jax.backend.target import Target, chosen_target, compiling_for, lowering_target, target

Function = TypeVar("Function", bound=Callable[..., Any])
Flat = Callable[..., list[Array]]  # from arrays to arrays

specialised_p = Primitive("specialised")
specialised_p.multiple_results = True


def _call(fast: Flat, plain: Flat, arrays: Sequence[Array]) -> list[Array]:
    jaxpr = jax.make_jaxpr(fast)(*arrays)
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        return plain(*arrays)  # it closes over a traced value, which will be gone by the time of lowering
    return specialised_p.bind(
        *arrays,
        jaxpr=jaxpr,
        fast=fast,
        plain=plain,
        traced_for=target(),
        chosen=chosen_target() is not None,
        x64=jax.config.values["jax_enable_x64"],
    )


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, fast: Flat, plain: Flat, **_: Any) -> tuple:
    outputs = _call(jax.vmap(fast, tuple(axes)), jax.vmap(plain, tuple(axes)), arrays)
    return outputs, [0] * len(outputs)


def _differentiate(arrays: Sequence[Array], tangents: Sequence[Any], *, plain: Flat, **_: Any) -> tuple:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    moved, fixed = eqx.partition(list(arrays), moving)
    moved_by = [tangent if moves else None for tangent, moves in zip(tangents, moving, strict=True)]
    return jax.jvp(lambda moved: plain(*eqx.combine(moved, fixed)), (moved,), (moved_by,))


def _transpose(cotangents: Sequence[Any], *arrays: Any, plain: Flat, **_: Any) -> list[Array | None]:
    """Needed where a derivative rule passes its tangents through a linear function of this kind."""
    unknown = [ad.is_undefined_primal(array) for array in arrays]
    fixed = [None if linear else array for array, linear in zip(arrays, unknown, strict=True)]
    shapes = [array.aval if linear else None for array, linear in zip(arrays, unknown, strict=True)]
    transposed = jax.linear_transpose(lambda moved: plain(*eqx.combine(moved, fixed)), shapes)
    return transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents])[0]


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    jaxpr: ClosedJaxpr,
    fast: Flat,
    traced_for: Target,
    chosen: bool,
    x64: bool,
    **_: Any,
) -> Any:
    actual = lowering_target(platform, context.module_context)
    if chosen or actual == traced_for:
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *values)
    with compiling_for(actual), jax.enable_x64(x64):
        return mlir.lower_fun(fast)(context, *values)


specialised_p.def_impl(lambda *arrays, jaxpr, **_: jaxpr_as_fun(jaxpr)(*arrays))
specialised_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
batching.primitive_batchers[specialised_p] = _batch
ad.primitive_jvps[specialised_p] = _differentiate
ad.primitive_transposes[specialised_p] = _transpose
mlir.register_lowering(specialised_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(specialised_p, functools.partial(_lower, _platform), _platform)


def specialised(function: Function, portable: Callable[..., Any] | None = None) -> Function:
    """`function`, with the `target()` of the device that it is compiled for.

    Args:
        portable: a function with the same values, from which derivatives are taken. It is needed if `function` has
            a form that cannot be differentiated, or that only one device can run.
    """

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if portable is None and chosen_target() is not None:
            return function(*arguments, **keywords)
        dynamic, static = eqx.partition((arguments, keywords), eqx.is_array)
        arrays, inputs = jax.tree.flatten(dynamic)
        outputs = []

        def flattened(form: Callable[..., Any]) -> Flat:
            def flat(*arrays: Array) -> list[Array]:
                arguments, keywords = eqx.combine(jax.tree.unflatten(inputs, arrays), static)
                leaves, structure = jax.tree.flatten(form(*arguments, **keywords))
                outputs.append(structure)
                return leaves

            return jax.jit(flat, inline=True)  # `vmap` and `grad` then reuse the trace

        fast = flattened(function)
        leaves = _call(fast, fast if portable is None else flattened(portable), arrays)
        return jax.tree.unflatten(outputs[0], leaves)

    return cast(Function, run)


def with_known_target(function: Function) -> Function:
    """`specialised`, for a function whose parts must be sure of their target."""

    def run(*arguments: Any) -> Any:
        with compiling_for(target()):
            return function(*arguments)

    return cast(Function, specialised(run, portable=function))


@jax.jit
@specialised
def stored_on_gpu(value: Any) -> Any:
    """`value`, which a GPU writes to memory instead of computing it again inside each kernel that reads it.

    Left alone, XLA fuses a chain of small matrix products into one kernel that spills its registers.
    """
    return lax.optimization_barrier(value) if target().platform == "gpu" else value
