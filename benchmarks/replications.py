"""One small sweep from one to a million replications, through `rj.run` and the command line."""

import time

import rlhf_jax as rj
from benchmarks.baselines import scipy_loop
from benchmarks.report import duration
from benchmarks.timing import CommandLine, agreement, seconds

HEADER = ("Replications", "SciPy loop", "`rj.run`, compiled", "command, warm cache", "its peak memory")


def rows(scale):
    command, sizes, K, d = CommandLine(), (40, 160), 3, 5
    config = command.folder / "small.toml"
    config.write_text(
        f'metrics = ["sq_error"]\nK = {K}\nproblem.d = {d}\nsweep.n = {list(sizes)}\n'
        'methods = { full = {}, split = { likelihood = "pairwise_split" } }'
    )
    per_rep = seconds(lambda: scipy_loop.sweep(0, 100, sizes, K, d))[0] / 100
    for reps in (1, 100, 10_000, int(1e6 * scale)):
        rj.run(config, overrides={"reps": reps}, shard=(0, reps))
        started = time.perf_counter()
        agreement(rj.run(config, overrides={"reps": reps}).summary["reps"], reps, 0)
        in_python = time.perf_counter() - started
        command.run(config, "--set", f"reps={reps}", "--dry-run")
        usage = command.run(config, "--set", f"reps={reps}")
        yield (
            f"{reps:,}",
            duration(per_rep * reps),
            duration(in_python),
            duration(usage.seconds),
            f"{usage.megabytes:.0f} MB",
        )
