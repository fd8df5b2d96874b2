"""The column role `available`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import rlhf_jax as rj
from rlhf_jax.real_data.file_problem import File
from tests import oracles
from tests.common import cli
from tests.real_data.common import csv, fit, read_table


@pytest.fixture
def choices(rng):
    """Sets of three items with the chosen one first. The last is unavailable in half of them, with a price of 0."""
    price = oracles.ranked(rng, 60, 3, 1)[..., 0]
    available = np.column_stack([np.ones((60, 2), int), np.arange(60) % 2])
    table = pd.DataFrame({"set": np.repeat(range(60), 3), "item": [*"abc"] * 60, "choice": [1, 0, 0] * 60})
    return table.assign(price=(price * available).ravel(), offered=available.ravel())


def test_fit_matches_conditional_logit_on_available_items(choices):
    size = choices.groupby("set")["offered"].sum().to_numpy()
    stages = list(oracles.choices(choices["price"].to_numpy().reshape(60, 3, 1), size, np.ones(60, int)))
    theta = minimize(lambda theta: oracles.loss_and_derivatives(theta, stages)[:2], [0.0], jac=True, tol=1e-10).x
    se = oracles.loss_and_derivatives(theta, stages)[2][0] ** -0.5
    missing_prices = choices.assign(price=choices["price"].where(choices["offered"] == 1))
    for model in (
        fit(choices, columns={"available": "offered"}),
        fit(choices.rename(columns={"offered": "Avail"})),
        fit(missing_prices.rename(columns={"offered": "available"}).replace({"available": {0: "no", 1: "yes"}})),
    ):
        assert model.names == ["price"] and "Left out 30 row(s)" in model.warnings()[0]
        assert_allclose([model.coef, model.se], [theta, se], rtol=1e-6)


def test_unmapped_availability_column_is_named(choices, tmp_path):
    choices.to_csv(path := tmp_path / "choices.csv", index=False)
    result = cli("fit", path)
    assert result.code == 2 and "--column available=offered" in result.err and "--ridge" not in result.err
    assert cli("fit", path, "--column", "available=offered", "--folds", 0).code == 0
    assert "--column available=offered" in fit(choices, ridge=1).warnings()[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "set,item,choice,avail 1,a,0,1 1,b,1,0 1,c,0,1",
            "row 2: avail marks the item as unavailable, but it is chosen",
        ),
        ("set,item,rank,avail 1,a,1,1 1,b,2,0 1,c,3,1", "row 2: avail marks the item as unavailable"),
        ("set,item,score,avail 1,a,1,1 1,b,5,0 1,c,3,1", "row 2: avail marks the item as unavailable"),
        ("set,item,choice,avail 1,a,1,1 1,b,0, 1,c,0,1", "row 2: avail is missing"),
        ("set,item,choice,avail 1,a,1,1 1,b,0,2 1,c,0,1", "row 2: avail holds '2'"),
        ("set,item,choice,avail 1,a,0,0 1,b,0,0", "avail marks every item as unavailable"),
        ("set,item,choice,avail,x 1,a,0,0, 1,b,1,1,2 1,c,0,1,", "row 3: x is missing"),
    ],
)
def test_invalid_row_is_named(table, message):
    with pytest.raises(rj.InputError, match=message):
        read_table(table)


def test_role_is_refused_for_pairs():
    with pytest.raises(rj.InputError, match="needs a row for each item"):
        read_table("winner,loser,ok a,b,1", columns={"available": "ok"})


@pytest.mark.parametrize(("rank", "options"), [("", {}), ("2", {}), ("0", {"rank_zero": "absent"})])
def test_unranked_unavailable_item_is_dropped(rank, options):
    comparisons = read_table(f"set,item,rank,avail 0,z,,0 1,a,1,1 1,b,{rank},0 1,c,2,1", **options)
    assert comparisons.item_names == ["a", "c"] and comparisons.set_names.tolist() == ["1"]


def test_usual_header_can_be_feature():
    assert read_table("set,item,rank,available 1,a,1,12 1,b,2,0 1,c,3,5").feature_names == ["available"]
    assert read_table("set,item,rank,avail 1,a,1,0 1,b,2,1", features=["avail"]).sizes.tolist() == [2]


@pytest.mark.parametrize(
    ("table", "expected_items"),
    [
        ("set,item,choice,avail 1,a,1,1 1,b,0,0 2,b,1,1 2,c,0,1", [0, 2, 1, 0, 2]),
        ("set,item,score 1,a,1 1,b, 2,b,2 2,c,1", [0, 2, 1, 2, 0]),
    ],
)
def test_unlisted_lost_keeps_absent_item_out(table, expected_items):
    assert read_table(table, unlisted="lost").item.tolist() == expected_items


def test_select_ignores_unavailable_candidates():
    model = fit("winner,loser,weight a,b,3 b,a,1 b,c,3 c,b,1")
    candidates = csv("prompt,item,available 1,a,0 1,b,1 1,new,0 1,c,1")
    result = rj.select(model, candidates)
    assert result["item"].tolist() == ["b", "c"] and result["greedy"].tolist() == [True, False]
    assert_allclose(result["gain"], [np.log(3) / 2, -np.log(3) / 2])
    with pytest.raises(rj.InputError, match="exactly one available reference"):
        rj.select(model, candidates, reference="a")
    with pytest.raises(rj.InputError, match="row 5: the prompt has no available candidate"):
        rj.select(model, pd.concat([candidates, csv("prompt,item,available 2,a,0")]))


def test_design_and_file_problem_ignore_unavailable_items(choices, tmp_path):
    pool = csv("set,item,x,avail 1,a,0,1 1,b,1,1 1,c,90,0 2,a,0,1 2,b,2,1")
    assert rj.choose_lists(pool, 1)["set"].tolist() == ["2"]
    choices.to_csv(path := tmp_path / "choices.csv", index=False)
    assert File(path, columns={"available": "offered"}).prepare(2).sizes.tolist() == [2, 3] * 30
