"""Tables with a row for each pair of items, and how often each side won."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import rlhf_jax as rj
from tests import oracles
from tests.real_data.common import csv, fit, read_table

COUNTS = csv("left,right,won,lost,x_a,x_b p,q,140,60,1,0 p,r,90,110,0,2 q,r,45,135,1,1 r,q,7,0,3,0 q,p,0,0,5,5")
COLUMNS = {"winner_a": "won", "winner_b": "lost"}
HEADER = "left,right,winner_a,winner_b"


def fit_oracle(features):
    """Logistic regression on one row per game, with p as the reference item."""
    effects = [(COUNTS["left"] == name) * 1.0 - (COUNTS["right"] == name) for name in "qr"]
    design = np.column_stack([COUNTS["x_a"] - COUNTS["x_b"]] * len(features) + effects)
    games = np.vstack([np.repeat(design, COUNTS["won"], axis=0), np.repeat(-design, COUNTS["lost"], axis=0)])
    theta, root = oracles.logistic_fit(games)
    return theta, np.sqrt(np.diag(np.linalg.inv(root.T @ root))), -np.logaddexp(0, -games @ theta).sum()


@pytest.mark.parametrize("features", [[], ["x"]])
def test_counts_match_logistic_regression(features):
    theta, se, loglik = fit_oracle(features)
    model = fit(COUNTS, columns=COLUMNS, features=features, item_effects=True, reference_item="p")
    assert_allclose(model.coef.drop("p") / se, theta / se, rtol=0, atol=1e-5)  # the oracle's stopping criterion
    assert_allclose(model.se.drop("p"), se, rtol=1e-5)
    assert_allclose(model.loglik, loglik)
    assert "Read as win counts: 587 votes" in model.description()[0] and not model.warnings()


def test_folds_and_bootstrap_resample_single_games():
    table = csv(f"{HEADER} p,q,3000,1000")
    model = rj.fit_table(table, bootstrap=1000, reference_item="q")
    assert_allclose(model.se["p"], np.sqrt(1 / 3000 + 1 / 1000), rtol=3 / np.sqrt(2 * 1000))
    scores = model.details["held_out"]
    assert_allclose(
        [scores["log_loss"], scores["accuracy"], scores["pairs"]], [stats.entropy([3, 1]), 0.75, 4000], 2e-3
    )
    games = pd.DataFrame({"winner": ["p"] * 3000 + ["q"] * 1000, "loser": ["q"] * 3000 + ["p"] * 1000})
    expected = rj.fit_table(games, bootstrap=1000, reference_item="q")
    assert scores == expected.details["held_out"] and model.se.equals(expected.se)


@pytest.mark.parametrize("tie_column", ["tie", "draws"])
def test_tie_counts_and_weights_multiply(tie_column):
    comparisons = read_table(f"{HEADER},{tie_column},weight,n p,q,4,1,3,2,8")
    assert comparisons.weight.tolist() == [8, 2, 6] and comparisons.has_tie().tolist() == [False, False, True]
    assert not comparisons.reading.notes


@pytest.mark.parametrize(("cluster", "expected"), [("set", [0, 0, 1, 2, 2]), ("site", [0, 0, 0, 1, 1])])
def test_outcomes_of_row_share_cluster(cluster, expected):
    table = f"{HEADER},site p,q,4,1,u p,r,0,2,u q,r,1,1,v"
    assert read_table(table, cluster=cluster).cluster.tolist() == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p,r,-1,2,1", "winner_a holds '-1', but a count"),
        ("p,r,2,0.5,1", "winner_b holds '0.5', but a count"),
        ("p,r,1e17,2,1", "winner_a holds .* below 2"),
        ("p,r,,2,1", "winner_a is missing"),
        ("p,r,2,2,0.5", "weight must be an integer"),
        ("p,,2,2,1", "right is missing"),
    ],
)
def test_invalid_count_is_named(row, message):
    with pytest.raises(rj.InputError, match=f"row 2: {message}"):
        read_table(f"{HEADER},weight p,q,4,1,1 {row}")


def test_count_among_one_hot_rows_is_noted():
    assert read_table(f"{HEADER} p,q,1,0 p,q,0,1 p,q,99,99").reading.notes[0].endswith("win counts: row 3.")


def test_design_treats_rows_without_counts_as_open():
    assert sorted(rj.choose_lists(csv(f"{HEADER} p,q,9,4 p,r,0,0 q,r,,"), 2)["set"]) == [2, 3]
