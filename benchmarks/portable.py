"""The two sweeps with and without the request for single kernels, which an unknown release of JAX does not get."""

import functools
from pathlib import Path

from benchmarks.baselines import scipy_loop
from benchmarks.sweeps import REPS_PER_TURN, SWEEPS, whole_command
from benchmarks.timing import agreement

HEADER = ("Sweep", "Times SciPy", "On the portable path", "Slower by", "Target")
UNKNOWN_JAX = {"PYTHONPATH": str(Path(__file__).parents[1] / "tests" / "unknown_jax")}


def rows(scale):
    reps = int(2e5 * scale)
    for name, (config, *shape) in SWEEPS.items():
        peer = functools.partial(scipy_loop.sweep, 0, REPS_PER_TURN, *shape)
        runs = [whole_command(config, reps, [peer], environment) for environment in (None, UNKNOWN_JAX)]
        agreement(runs[0][2]["mean"] / runs[1][2]["mean"], 1, 1e-3)
        tuned, portable = (usage.beside[0] / REPS_PER_TURN * reps / usage.seconds for usage, _, _ in runs)
        yield f"{name}, {reps:,} replications", f"{tuned:.1f}x", f"{portable:.1f}x", f"{tuned / portable:.2f}x", "1.5x"
