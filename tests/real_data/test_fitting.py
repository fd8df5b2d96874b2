import io
import itertools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

import rlhf_jax as rj
from rlhf_jax.real_data.comparisons import equal_rows
from tests import oracles
from tests.common import cli
from tests.real_data.common import battles, long_table

BASE = long_table(np.array([[[1.0], [0]], [[1], [0]], [[0], [1]]]))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (BASE.assign(twice=2 * BASE["x0"]), "cannot be identified: x0, twice"),
        (BASE.assign(rounded=2 * BASE["x0"] + [1e-8, 0, 0, 0, 0, 0]), "cannot be identified: x0, rounded"),
        (BASE[:4], "No finite estimate exists: x0 .* --ridge"),
        (battles("0 1 left, 0 2 left, 1 2 left, 2 1 left"), "against the rest: 0. Set --ridge .* --firth or --bound"),
        (battles("0 1 left, 0 1 left, 1 0 left, 2 3 left, 3 2 left"), r"disconnected: 2 groups .* \[0, 1\], \[2, 3\]"),
        (BASE.assign(rank=np.nan), "nothing to fit"),
    ],
)
def test_when_no_estimate_exists_the_cause_is_named(table, words):
    with pytest.raises(rj.InputError, match=words):
        rj.fit_table(table)


def test_a_constant_column_is_left_out_by_default_and_named_if_asked_for():
    table = BASE.assign(level=BASE["set"] ** 2)
    model = rj.fit_table(table, folds=0)
    assert_allclose([model.coef["x0"], model.se["x0"]], [np.log(2), np.sqrt(1.5)])
    assert "Columns left out (constant within each set): level." in model.description()
    with pytest.raises(rj.InputError, match=r"cannot be identified: level\."):
        rj.fit_table(table, features=["x0", "level"])


def test_with_a_ridge_disconnected_groups_are_ranked_apart():
    table = rj.fit_table(battles("0 1 left, 0 1 left, 1 0 left, 2 3 left, 2 3 left"), ridge=1, folds=0).table()
    assert table[["group", "name"]].to_numpy().tolist() == [[1, "0"], [1, "1"], [2, "2"], [2, "3"]]


@pytest.mark.parametrize(
    ("text", "gap"), [("A B left, A B left, A B right, A B tie", 0.5108), ("A B left, B A left", 0)]
)
def test_a_tie_is_half_a_win_and_the_first_column_is_no_advantage(text, gap):
    assert_allclose(rj.fit_table(battles(text), reference_item="B", folds=0).coef, [gap, 0], atol=1e-4)


@pytest.mark.parametrize("tied", [2, 7])
def test_tied_items_are_equal_and_on_top(tied):
    table = pd.DataFrame({"set": 1, "item": range(tied + 3), "rank": [1] * tied + [tied + 1, tied + 2, tied + 3]})
    coef = rj.fit_table(table, ridge=1, folds=0).coef.to_numpy()
    assert_allclose(coef[:tied], coef[0])
    assert (np.diff(coef[tied - 1 :]) < 0).all()


@pytest.mark.parametrize("likelihood", ["plackett_luce", "pairwise_split"])
def test_a_ties_loss_is_the_mean_over_the_orders_that_it_allows(rng, likelihood):
    features = rng.normal(size=(5, 5, 2))
    ranks = np.array([[1, 1, 2, 3, 3], [1, 2, 2, 2, np.inf], [1, 2, 3, 4, 5], [1, 1, np.inf, np.inf, np.inf], [1] * 5])
    all_choices = []
    for items, rank in zip(features, ranks, strict=True):
        shares_last_place = min(rank) < max(rank) == sorted(rank)[-2]
        rank = np.where(shares_last_place & (rank == max(rank)), np.inf, rank)
        orders = np.array(
            [order for order in itertools.permutations(range(5)) if sorted(rank) == list(rank[list(order)])]
        )
        depth, weight = np.full(len(orders), np.isfinite(rank).sum()), np.full(len(orders), 1 / len(orders))
        all_choices += oracles.choices(items[orders], depth=depth, weight=weight, split=likelihood == "pairwise_split")
    best = minimize(
        lambda theta: oracles.loss_and_derivatives(theta, all_choices)[:2], np.zeros(2), jac=True, tol=1e-10
    )
    model = rj.fit_table(long_table(features, np.where(np.isinf(ranks), np.nan, ranks)), likelihood=likelihood, folds=0)
    assert_allclose([*model.coef, model.loglik], [*best.x, -best.fun], atol=1e-6)


def test_weights_are_frequencies_and_clusters_undo_repetition():
    repeated = pd.concat(
        [BASE.assign(set=BASE["set"] + 3 * copy, rater=BASE["set"] + 100_000_000) for copy in range(10)]
    )
    assert_allclose(rj.fit_table(repeated, folds=0).se, np.sqrt(0.15))
    assert_allclose(rj.fit_table(BASE.assign(weight=10), folds=0).se, np.sqrt(0.15))
    assert_allclose(rj.fit_table(repeated, cluster="rater", folds=0).se, 1.5)
    assert_allclose(rj.fit_table(BASE.assign(weight=10), cluster="set", folds=0).se, 1.5)


def test_bootstrap_and_held_out_scores_agree_with_theory():
    table = battles("A B left, A B right").assign(weight=[3000, 1000])
    model = rj.fit_table(table, bootstrap=2000, reference_item="B")
    assert_allclose(model.se["A"], np.sqrt(1 / 3000 + 1 / 1000), rtol=0.05)
    scores = model.details["held_out"]
    assert_allclose(
        [scores["log_loss"], scores["accuracy"], scores["pairs"]], [stats.entropy([3, 1]), 0.75, 4000], rtol=2e-3
    )


def test_held_out_scores_do_not_see_the_training_fit(rng):
    model = rj.fit_table(long_table(rng.normal(size=(100, 2, 60))), ridge=1.0, bootstrap=20, cluster="set")
    assert -model.loglik / 100 < 0.5 and model.details["held_out"]["log_loss"] > np.log(2)


def test_fit_save_select_and_report_keep_names_as_text(x64, rng, tmp_path):
    names, features = np.array(["NA", "007", "=1+1", "<b>"]), oracles.ranked(rng, 60, 4, 2)
    ids = np.argsort(rng.random((60, 4)), axis=1)
    table = long_table(features).assign(item=names[ids.ravel()])
    data_file, model_file, page, out = (
        tmp_path / name for name in ("data.csv", "model.json", "fit.html", "chosen.csv")
    )
    table.to_csv(data_file, index=False)
    ended = cli("fit", data_file, "--item-effects", "--bound", 3, "--save", model_file, "--report", page)
    assert ended.code == 0 and all(name in ended.out for name in names)
    assert (
        "<b>" not in page.read_text(encoding="utf-8") and page.read_text(encoding="utf-8").count("data:image/png") == 3
    )
    assert "--force" in cli("fit", data_file, "--save", model_file).err
    assert "already an input" in cli("fit", data_file, "--save", data_file, "--force").err

    chosen = pd.DataFrame(
        json.loads(cli("select", model_file, data_file, "--reference", "NA", "--json", "--out", out).out)
    )
    data = rj.Rankings(features, ids, 4)
    dense = np.concatenate([features, np.eye(4)[ids]], axis=-1)
    expected = rj.lower_bound(rj.confidence_set(rj.fit(data, bound=3.0), data), dense - dense[ids == 0][:, None])
    assert_allclose(chosen["lower_bound"], expected.ravel(), atol=1e-7)
    assert (chosen["pessimistic"].to_numpy().reshape(60, 4).argmax(1) == expected.argmax(1)).all()
    assert (chosen["greedy"] != chosen["pessimistic"]).any() and "'=1+1" in out.read_text()
    with pytest.raises(rj.InputError, match=r"row 1: the model has no effect"):
        rj.select(rj.load_model(model_file), table.assign(item=["new", *table["item"][1:]]))


def test_a_foreign_damaged_or_newer_model_is_refused(tmp_path):
    path = tmp_path / "model.json"
    rj.fit_table(BASE, folds=0).save(path)
    text = path.read_text()
    for content, words in (
        (text[:-9], "damaged"),
        ("[]", "not a model"),
        (text.replace('"version": 1', '"version": 99'), "upgrade"),
    ):
        path.write_text(content)
        with pytest.raises(rj.InputError, match=words):
            rj.load_model(path)


def test_design_goes_where_the_labels_so_far_did_not(tmp_path):
    pool = long_table(np.array([[[1.0, 0], [0, 0]]] * 3 + [[[0, 1], [0, 0]]] * 3)).assign(rank=np.nan)
    done = long_table(np.array([[[1.0, 0], [0, 0]]] * 4))
    pool.to_csv(tmp_path / "pool.csv", index=False)
    pd.concat([done.assign(set=done["set"] + 10), pool]).to_csv(tmp_path / "done.csv", index=False)
    ended = cli("design", tmp_path / "pool.csv", "--budget", 10, "--labelled", tmp_path / "done.csv", "--json")
    chosen = pd.read_json(io.StringIO(ended.out))
    assert chosen.groupby(chosen["set"] >= 3)["labels"].sum().tolist() == [3, 7]
    distinct = rj.choose_lists(pd.concat([pool, done.assign(set=done["set"] + 10)]), 4, repeats=False)
    assert distinct["labels"].tolist() == [1] * 4 and {"3", "4", "5"} < set(distinct["set"])
    with pytest.raises(rj.InputError, match="pool is empty"):
        rj.choose_lists(done, 3)


def test_a_planned_label_count_reaches_its_target_on_fresh_seeds(rng, tmp_path):
    long_table(oracles.ranked(rng, 200, 4, 3)).to_csv(tmp_path / "mine.csv", index=False)
    table = {
        "reps": 1500,
        "metrics": ["sq_error"],
        "problem": {"kind": "file", "path": str(tmp_path / "mine.csv")},
        "methods": {"mle": {}},
    }
    planning = table | {"sweep": {"K": [2, 4], "n": [50, 200, 800]}, "targets": {"sq_error": 0.025}}
    plan = rj.run(planning, tmp_path / "plan").targets
    assert plan["n"][0] > 3 * plan["n"][1]
    for row in plan.itertuples():
        fresh = rj.run(table | {"seed": 1, "K": row.K, "n": row.n}).summary.iloc[0]
        assert abs(fresh["mean"] - 0.025) < 3 * np.hypot(fresh["se"], 0.025 * row.se / row.n)
    with pytest.raises(rj.InputError, match="K: no list"):
        rj.run(table | {"K": 5, "n": 10})
    long_table(oracles.ranked(rng, 200, 4, 3)).to_csv(tmp_path / "mine.csv", index=False)
    with pytest.raises(rj.InputError, match=r"the content of .*mine\.csv"):
        rj.run(planning, tmp_path / "plan")


def test_battles_as_a_problem_with_longer_lists(tmp_path):
    battles("A B left, B A left, B C left, C B tie, C A left, A B left").to_csv(tmp_path / "b.csv", index=False)
    problem = {"kind": "file", "path": str(tmp_path / "b.csv"), "lists": "across"}
    table = {
        "reps": 50,
        "K": 3,
        "n": 4000,
        "metrics": ["distance", "suboptimality"],
        "problem": problem,
        "methods": {"mle": {}},
    }
    assert (rj.run(table).summary["mean"] < 0.06).all()


def test_each_list_of_a_candidate_must_be_as_long_as_in_the_fit():
    table = BASE.assign(x0=[[x, 0.0] for x in BASE["x0"]], other=[[1.0]] * len(BASE))
    model = rj.fit_table(table, ridge=1.0, folds=0)
    with pytest.raises(rj.InputError, match="1 feature values per row in x0, and the model has 2"):
        rj.select(model, table.assign(x0=table["other"], other=table["x0"]))


def test_firth_fits_an_item_that_never_loses_but_not_a_disconnected_graph():
    model = rj.fit_table(battles("A B left, A B left, A B left"), firth=True, reference_item="B", folds=2)
    assert_allclose(model.coef["A"], np.log(3.5 / 0.5))
    with pytest.raises(rj.InputError, match="disconnected"):
        rj.fit_table(battles("A B left, C D left"), firth=True)


def test_davidsons_model_needs_pairs_and_without_ties_is_the_plain_fit():
    model = rj.fit_table(BASE, ties="davidson", folds=0)
    assert_allclose(model.coef, np.log(2))
    assert "no ties" in model.warnings()[0]
    with pytest.raises(rj.InputError, match="model of pairs, and these sets are longer: 1"):
        rj.fit_table(pd.DataFrame({"set": 1, "item": [*"abc"], "rank": [1, 1, 2]}), ties="davidson")


def test_repeated_battles_give_the_model_of_their_counts_in_any_order(rng):
    counts = battles("A B left, B A left, A B tie, B C left, C A left, A C tie").assign(weight=[9, 4, 3, 7, 5, 2])
    rows = counts.loc[rng.permutation(counts.index.repeat(counts["weight"]))].drop(columns="weight")
    found, expected = (rj.fit_table(table, bootstrap=20) for table in (rows.reset_index(drop=True), counts))
    assert found.details["sets"] == 30 and found.details["held_out"] == expected.details["held_out"]
    pd.testing.assert_frame_equal(found.table(), expected.table())


def test_rows_are_coded_in_their_sorted_order_however_many_columns_they_have(rng):
    columns = [rng.integers(2, size=500) * 499 for _ in range(8)] + [rng.choice([-1.5, 0, np.inf], 500)]
    _, first, group = np.unique(np.column_stack(columns), axis=0, return_index=True, return_inverse=True)
    assert [part.tolist() for part in equal_rows(*columns)] == [group.tolist(), first.tolist()]
