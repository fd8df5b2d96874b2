"""How fast the host stores and summarises the K-wise sweep, fed by a stand-in for a device that takes no time."""

import tempfile
import time
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd

import rlhf_jax as rj
from benchmarks.timing import CONFIGS, agreement
from rlhf_jax.simulation.replication import Outcomes
from rlhf_jax.sweep.config.loading import load_config
from rlhf_jax.sweep.run import compute
from rlhf_jax.sweep.running.programs import Program

HEADER = ("`store`", "Replications", "While running", "Tables, afterwards", "Replications a second", "Target")
TARGETS = {"trials": 10**6, "summary": 10**7}
LANES, CAPACITY, ROWS = 2**16, 2**17, 12  # as for an H100
FAILING = 1e-3


class StandIn:
    """In place of a compiled program. A replication's values depend on its number alone."""

    def __init__(self):
        rng = np.random.default_rng(0)
        status = (rng.random((ROWS, CAPACITY)) < FAILING).astype(np.int8)
        values = np.where(status, np.nan, rng.chisquare(3, status.shape)).astype(np.float32)
        self.twice_over = jax.tree.map(lambda leaf: np.tile(leaf, 2), Outcomes(status, (values,)))

    def memory_analysis(self):
        return types.SimpleNamespace(temp_size_in_bytes=1, output_size_in_bytes=0, argument_size_in_bytes=0)

    def __call__(self, numbers, seed, first, count):
        return jax.tree.map(lambda leaf: leaf[:, first[0] % CAPACITY :][:, :CAPACITY], self.twice_over)


def timed_run(device, store, reps):
    """The seconds to run and then to make the tables, and those."""
    config = load_config(CONFIGS / "kwise.toml", {"reps": reps, "store": store})

    def stand_in(shape, hardware, *_):
        return Program(device, device(None, None, [0], None), hardware, LANES, fused=False)

    with tempfile.TemporaryDirectory() as out, mock.patch("rlhf_jax.sweep.running.jobs.compile_program", stand_in):
        started = time.perf_counter()
        compute(config, Path(out))
        ran = time.perf_counter()
        tables = rj.Results(out).tables
        return ran - started, time.perf_counter() - ran, tables


def rows(scale):
    device = StandIn()
    from_rows, from_sums = (timed_run(device, store, 300_000)[2] for store in TARGETS)
    for name in ("summary", "pairs", "slopes"):
        pd.testing.assert_frame_equal(getattr(from_sums, name), getattr(from_rows, name), rtol=1e-9)
    for store, target in TARGETS.items():
        for reps in (int(scale * target), int(10 * scale * target)):
            running, afterwards, tables = timed_run(device, store, reps)
            agreement(tables.summary["reps"], reps, 0)
            rate = reps / (running + afterwards)
            verdict = f"{target / 1e6:g} million, {'met' if rate >= target else 'missed'}"
            yield (
                store,
                f"{reps:,}",
                f"{running:.2f} s",
                f"{afterwards:.2f} s",
                f"**{rate / 1e6:.1f} million**",
                verdict,
            )
