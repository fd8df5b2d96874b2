"""Clocks, and the record of one comparison."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

CONFIGS = Path(__file__).parent / "configs"
TURNS, SECONDS_BETWEEN_PAUSES = 5, 1.0
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Comparison(NamedTuple):
    """Seconds per unit of work. `difference` is the largest gap between the two answers on the same input."""

    workload: str
    ours: float
    compiling: float
    peer: str
    theirs: float
    target: float | None
    difference: float


class Timing(NamedTuple):
    steady: float
    compiling: float  # what the first call took beyond that


def _turn(function, budget):
    """The median time of the calls that fit in the budget, of which there is at least one."""
    times = []
    while not times or sum(times) < budget:
        started = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def in_turns(*functions, budget=1.5):
    """A `Timing` of each. They take short turns, since a shared host's speed can halve from one second to the next."""
    first = [_turn(function, 0) for function in functions]
    turns = [[_turn(function, budget / TURNS) for function in functions] for _ in range(TURNS)]
    return [Timing(steady, max(cold - steady, 0)) for steady, cold in zip(np.mean(turns, 0), first, strict=True)]


def seconds(function, budget=1.5):
    return in_turns(function, budget=budget)[0]


def agreement(ours, theirs, tolerance):
    difference = float(np.max(np.abs(np.asarray(ours, float) - np.asarray(theirs, float))))
    if not difference <= tolerance:
        raise SystemExit(f"The answers differ by {difference:.2g}, more than {tolerance:g}: no timing is reported.")
    return difference


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    beside: list[float]  # the seconds of each peer


def _wait_in_turns(process, peers):
    """Stop the process every second for a call of each peer. Returns the times of those calls, by turn."""
    turns = []
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_BETWEEN_PAUSES if peers else None)
            return turns
        os.killpg(process.pid, signal.SIGSTOP)
        turns.append([_turn(peer, 0) for peer in peers])
        os.killpg(process.pid, signal.SIGCONT)


class CommandLine:
    """Runs `rlhf-jax` as a user would, with a compilation cache that starts empty."""

    def __init__(self, environment=None):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder, self._runs = Path(self._scratch.name), 0
        self._environment = os.environ | (environment or {}) | {"RLHF_JAX_CACHE": str(self.folder / "cache")}

    def __call__(self, *arguments, cores=None, beside=()):
        started = time.perf_counter()
        pinned = [] if cores is None else ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        command = [*pinned, sys.executable, "-m", "rlhf_jax", *map(str, arguments)]
        # A child's peak memory starts at its parent's, so a small process stands between the two.
        launcher = [sys.executable, "-S", "-c", LAUNCHER, *command]
        with subprocess.Popen(
            launcher, env=self._environment, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                turns = _wait_in_turns(process, beside)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
            taken, peak = time.perf_counter() - started - np.sum(turns), process.stdout.read()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        # The command's time reflects its mean rate, so the peers' rates are averaged too.
        return Usage(taken, int(peak) / 1024, [statistics.harmonic_mean(one) for one in zip(*turns, strict=True)])

    def run(self, config, *arguments, cores=None, beside=()):
        """A sweep into a new folder, which is then `self.out`."""
        self._runs += 1
        self.out = self.folder / f"run{self._runs}"
        return self("run", config, "--out", self.out, *arguments, cores=cores, beside=beside)
