"""Shapes around the named workloads, through every way in, beside one SciPy fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines import scipy_loop
from benchmarks.fits import our_fit
from benchmarks.report import duration
from benchmarks.timing import agreement, in_turns, seconds

HEADER = (
    "n, K, d", "SciPy", "plain call", "jit(vmap), each", "grad", "SciPy, to rounding", "float64", "compiling", "memory"
)  # fmt: skip
TO_ROUNDING = {"ftol": 1e-15, "gtol": 1e-9}
SHAPES = [
    (10, 3, 2), (100, 2, 2), (300, 5, 6), (1000, 2, 20), (10_000, 2, 5), (100_000, 2, 5), (1_000_000, 2, 5),
    (200, 16, 10), (200, 64, 10), (2000, 64, 10), (20_000, 7, 12), (3000, 3, 100), (12_000, 2, 1024),
]  # fmt: skip


def measure(n, K, d):
    rng = np.random.default_rng(3)
    batch = np.stack([scipy_loop.draw(rng, n, K, d)[1] for _ in range(int(np.clip(2e6 // (n * K * d), 1, 256)))])
    one, many = jnp.asarray(batch[0]), jnp.asarray(batch)

    batched, gradient = jax.jit(jax.vmap(our_fit)), jax.jit(jax.grad(lambda features: our_fit(features)[0]))
    (theirs, _), (plain, compiling), (together, _) = in_turns(
        lambda: scipy_loop.fit(batch[0]), lambda: our_fit(one), lambda: batched(many), budget=0.5
    )
    agreement(our_fit(one), scipy_loop.fit(batch[0]), 2e-3)
    with jax.enable_x64(True):
        double, exactly = jnp.asarray(batch[0]), functools.partial(scipy_loop.fit, batch[0], **TO_ROUNDING)
        (to_rounding, _), (in_float64, _) = in_turns(exactly, lambda: our_fit(double), budget=0.3)
        agreement(our_fit(double), exactly(), 1e-6)
    each, differentiated = together / len(batch), seconds(lambda: gradient(one), 0.3).steady
    memory = jax.jit(our_fit).lower(one).compile().memory_analysis().temp_size_in_bytes
    ratios = [f"{duration(ours)} ({theirs / ours:.1f}x)" for ours in (plain, each)]
    return (
        f"{n}, {K}, {d}",
        duration(theirs),
        *ratios,
        duration(differentiated),
        duration(to_rounding),
        f"{duration(in_float64)} ({to_rounding / in_float64:.1f}x)",
        duration(compiling),
        f"{memory / 1e6:.2g} MB",
    )


def rows(scale):
    yield from (measure(*shape) for shape in SHAPES)
