"""The two sweeps: the whole command, start-up and report included, against loops that only compute."""

import functools

import jax
import numpy as np
import pandas as pd

import rlhf_jax as rj
from benchmarks.baselines import numba_loop, plain_vmap, scipy_loop
from benchmarks.timing import CONFIGS, CommandLine, Comparison, agreement, seconds

SWEEPS = {
    "K-wise sweep": ("kwise.toml", (10, 20, 50, 100, 200, 500), 9, 3),
    "Pairwise sweep": ("pairwise.toml", (100, 200, 500, 1000, 2000), 2, 8),
}
TARGETS = {"K-wise sweep": (40, 15, None), "Pairwise sweep": (30, 10, None)}
REPS_PER_TURN = 25


def our_prefixes(features, sizes):
    losses = [rj.PlackettLuce(), rj.PairwiseSplit()][: 1 + (features.shape[1] > 2)]
    return np.array([[rj.fit(rj.Rankings(features[:size]), loss).theta for loss in losses] for size in sizes])


def whole_command(config, reps, beside, environment=None):
    """The command's `Usage` with a warm cache, what compiling adds to it, and its summary."""
    command, arguments = CommandLine(environment), (CONFIGS / config, "--set", f"reps={reps}")
    cold, warm = (command.run(*arguments, "--dry-run").seconds for _ in range(2))
    usage = command.run(*arguments, beside=beside)
    return usage, cold - warm, pd.read_csv(command.out / "summary.csv")


def compare(scale):
    for name, (config, sizes, K, d) in SWEEPS.items():
        reps, features = int(1e6 * scale), scipy_loop.draw(np.random.default_rng(1), sizes[-1], K, d)[1]
        by_vmap = jax.jit(plain_vmap.fit_prefixes, static_argnums=1)(features, sizes)
        peers = [
            ("SciPy loop", scipy_loop.sweep, scipy_loop.fit_prefixes(features, sizes), 200),
            ("Numba loop", numba_loop.sweep, numba_loop.fit_prefixes(features, np.array(sizes)), 1000),
            ("plain vmap", plain_vmap.sweep, by_vmap, 64),
        ]
        errors = [np.asarray(sweep(0, count, sizes, K, d)).reshape(count, -1) for _, sweep, _, count in peers]
        turns = [functools.partial(loop.sweep, 0, REPS_PER_TURN, sizes, K, d) for loop in (scipy_loop, numba_loop)]
        usage, compiling, summary = whole_command(config, reps, turns)
        # One call of the plain vmap takes seconds, too long for a turn.
        generic = seconds(functools.partial(plain_vmap.sweep, 0, 64, sizes, K, d)).steady / 64
        times, estimates = [*np.divide(usage.beside, REPS_PER_TURN), generic], our_prefixes(features, sizes)
        for (peer, _, theirs, count), error, taken, target in zip(peers, errors, times, TARGETS[name], strict=True):
            # The peer draws other numbers, so its mean errors agree only within Monte-Carlo error.
            agreement((error.mean(0) - summary["mean"]) / summary["sd"] * np.sqrt(count), 0, 4.5)
            difference = agreement(estimates, theirs, 2e-3)
            yield Comparison(
                f"{name}, per replication", usage.seconds / reps, compiling, peer, taken, target, difference
            )
