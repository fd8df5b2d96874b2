"""Rounds of a dueling rule against NumPy and Numba loops."""

import functools
import itertools

import numpy as np

import rlhf_jax as rj
from benchmarks.baselines import duel_loops
from benchmarks.timing import Comparison, agreement, in_turns

WIDTH = 4.0


def ours(rounds, reps, rule="max_inp"):
    method = {"ridge": 1.0, "queries": {"kind": "duel", "rule": rule} | ({"width": WIDTH} if rule == "max_inp" else {})}
    config = {
        "reps": reps,
        "n": rounds,
        "problem": "corners",
        "metrics": ["cumulative_regret"],
        "methods": {"own": method},
    }
    return rj.run(config).summary.iloc[0]


def theirs(loop, rounds, reps):
    rng, corners = np.random.default_rng(0), np.array(list(itertools.product([-1.0, 1], repeat=5)))
    regrets = []
    for _ in range(reps):
        truth = rng.random(5) * (np.arange(5) < 2)
        regrets.append(
            loop(corners - 0.1 * rng.random((32, 5)), truth / np.linalg.norm(truth), rounds, WIDTH, rng.random(rounds))
        )
    return np.array(regrets)


def compare(scale):
    reps = int(6000 * scale)
    peers = ("NumPy loop", duel_loops.with_numpy, 100, 20), ("Numba loop", duel_loops.with_numba, 1000, 2)
    loops = [functools.partial(theirs, loop, 500, count) for _, loop, count, _ in peers]
    ((steady, compiling), *timings), own = in_turns(lambda: ours(500, reps), *loops), ours(500, reps)
    for (name, loop, count, target), timing in zip(peers, timings, strict=True):
        regrets = theirs(loop, 500, count)
        difference = agreement(own["mean"], regrets.mean(), 3.5 * np.hypot(own["se"], regrets.std() / np.sqrt(count)))
        taken = timing.steady / count
        yield Comparison(
            "500 duels, per replication", steady / reps, compiling, name, taken, target, difference / own["mean"]
        )
