"""Battle tables against evalica. Both sides start from names in a DataFrame, in float64."""

import os
from pathlib import Path

import evalica
import numpy as np
import pandas as pd

import rlhf_jax as rj
from benchmarks.timing import Comparison, agreement, in_turns

LLMFAO = Path(os.environ.get("RLHF_JAX_DATA", Path(__file__).parents[2] / "shared" / "data")) / "llmfao"
WINNERS = {"left": evalica.Winner.X, "right": evalica.Winner.Y, "tie": evalica.Winner.Draw}


def simulated_battles(count, items):
    rng = np.random.default_rng(0)
    strength, left = rng.normal(size=items), rng.integers(items, size=count)
    right = (left + rng.integers(1, items, size=count)) % items
    winner = np.where(rng.logistic(size=count) < strength[left] - strength[right], "left", "right")
    names = np.array([f"model {index}" for index in range(items)])
    return pd.DataFrame(
        {"left": names[left], "right": names[right], "winner": np.where(rng.random(count) < 0.1, "tie", winner)}
    )


def evalica_effects(left, right, winners, index=None):
    effects = np.log(evalica.bradley_terry(left, right, list(winners), index=index, limit=1000).scores)
    return (effects - effects.mean()).sort_index()


def million():
    table = simulated_battles(1_000_000, 500)

    def theirs():
        return evalica_effects(table["left"], table["right"], table["winner"].map(WINNERS))

    ours, taken = in_turns(lambda: rj.fit_table(table, folds=0).theta, theirs)
    difference = agreement(rj.fit_table(table, folds=0).coef.sort_index(), theirs(), 1e-3)
    return Comparison("A million battles, 500 items", *ours, "evalica", taken.steady, 2, difference)


def bootstrap(resamples=2000, their_resamples=200):
    found = LLMFAO.is_dir()
    table = (
        pd.read_csv(LLMFAO / "crowd-comparisons.csv")[["left", "right", "winner"]]
        if found
        else simulated_battles(8931, 59)
    )
    left, right, winners = (
        np.array(column, object) for column in (table["left"], table["right"], table["winner"].map(WINNERS))
    )
    index = evalica.indexing(left, right)[2]

    def theirs():
        rows = np.random.default_rng(0).integers(len(table), size=(their_resamples, len(table)))
        return np.std([evalica_effects(left[drawn], right[drawn], winners[drawn], index) for drawn in rows], axis=0)

    def ours():
        return rj.fit_table(table, folds=0, bootstrap=resamples).se.sort_index().to_numpy()

    (steady, compiling), taken = in_turns(ours, theirs)
    name = f"Bootstrap of {'LLMFAO' if found else 'simulated battles'}, per resample"
    return Comparison(
        name,
        steady / resamples,
        compiling,
        "evalica",
        taken.steady / their_resamples,
        10,
        agreement(ours(), theirs(), 0.04),
    )


def compare(scale):
    yield bootstrap()
    yield million()
