import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.sweep.reporting import summary as summary_module
from rlhf_jax.sweep.reporting.curves import draw_curves
from rlhf_jax.sweep.reporting.trends import labels_needed
from tests.common import cli

AWKWARD = "=<b>$x$"
TABLE = {
    "reps": 700,
    "metrics": ["sq_error", "error"],
    "problem": {"d": 2, "theta": [1.0, 0.5]},
    "sweep": {"n": [8, 30, 100]},
    "methods": {"free": {}, AWKWARD: {"ridge": 1.0}},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return rj.run(TABLE, tmp_path_factory.mktemp("outputs"))


def test_streamed_summaries_equal_those_of_all_rows_at_once(results, monkeypatch):
    monkeypatch.setattr(summary_module, "_WINDOW_VALUES", 1000)
    streamed, trials = rj.Results(results.folder), results.trials
    groups = trials.groupby(["n", "method"], sort=False)["sq_error"]
    summary = streamed.summary.query("metric == 'sq_error'")
    assert_allclose(summary[["mean", "se", "sd"]], groups.agg(["mean", "sem", "std"]), rtol=1e-5)
    assert_allclose(summary["q50"], groups.quantile(0.5, interpolation="nearest"))
    assert (summary["reps"] == 700).all() and summary["failed"].tolist() == (700 - groups.count()).tolist()
    assert summary["failed"].iloc[0] == (trials.query("n == 8")["status"] == "no_finite_estimate").sum() > 50

    wide = trials.query("n == 8").pivot(index="rep", columns="method", values="sq_error").dropna().astype(float)
    pair, ratio = streamed.pairs.iloc[0], wide["free"].mean() / wide[AWKWARD].mean()
    difference, residual = wide["free"] - wide[AWKWARD], wide["free"] - ratio * wide[AWKWARD]
    expected = [len(wide), difference.mean(), difference.sem(), ratio, residual.sem() / wide[AWKWARD].mean()]
    assert_allclose(
        pair[["reps", "difference", "difference_se", "ratio", "ratio_se"]].astype(float), expected, rtol=1e-6
    )

    errors = np.stack(trials.query("n == 100 and method == 'free'")["error"]).astype(float)
    entry = streamed.covariance.query("n == 100 and method == 'free' and i == 0 and j == 1").iloc[0]
    products = pd.Series(np.prod(errors - errors.mean(0), axis=1))
    assert_allclose([entry["covariance"], entry["se"]], [np.cov(errors.T)[0, 1], products.sem()], rtol=1e-6)
    assert_allclose(streamed.summary.query("n == 100 and method == 'free'")["mean"][1:], errors.mean(0), rtol=1e-6)


def test_the_slope_and_its_error_agree_with_a_bootstrap(results, rng):
    wide = results.trials.query("method != 'free'").pivot(index="rep", columns="n", values="sq_error").to_numpy(float)
    resampled = wide[rng.integers(700, size=(500, 700))].mean(axis=1)
    slopes = np.polyfit(np.log([8, 30, 100]), np.log([wide.mean(0), *resampled]).T, 1)[0]
    found = results.slopes.query("method != 'free'").iloc[0]
    assert_allclose(found["slope"], slopes[0], rtol=1e-6)
    assert_allclose(found["se"], slopes[1:].std(), rtol=0.35)


def test_labels_needed_interpolates_and_never_extrapolates():
    n = np.array([10, 100, 1000])
    curve = pd.DataFrame({"n": n, "method": "a", "metric": "m", "mean": 5 / n, "failed": 0, "reps": 9})
    curve["jackknife"] = [np.full(4, mean) for mean in curve["mean"]]
    assert labels_needed(curve, ["n"], {"m": 0.03})["n"].tolist() == [167]
    assert "not reached" in labels_needed(curve, ["n"], {"m": 1e-4})["note"][0]


def test_the_folder_has_its_tables_figures_and_manifest_and_text_stays_text(results):
    folder = results.folder
    summary, page = pd.read_csv(folder / "summary.csv"), (folder / "report.html").read_text(encoding="utf-8")
    assert list(summary.columns[:7]) == ["n", "method", "metric", "mean", "se", "reps", "failed"]
    assert set(summary["method"]) == {"free", "'" + AWKWARD}
    assert "<b>" not in page and "&lt;b&gt;" in page and "data:image/png" in page and "failed" in page
    assert {path.name for path in (folder / "figures").iterdir()} == {
        "sq_error.png",
        "sq_error.pdf",
        "error.png",
        "error.pdf",
    }
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["version"] == 1 and manifest["precision"] == "float32" and "jax" in manifest["libraries"]
    assert manifest["settings"]["problem.theta_norm"] == 1 and manifest["devices"]
    assert dict(results.to_xarray().sizes) == {"n": 3, "method": 2, "rep": 700}


def test_draws_do_not_depend_on_the_grid_the_other_methods_or_the_precision(results):
    table = TABLE | {"reps": 50, "metrics": ["sq_error"], "sweep": {"n": [30]}, "methods": {AWKWARD: {"ridge": 1.0}}}
    expected = results.trials.query("n == 30 and method != 'free' and rep < 50")["sq_error"]
    double = rj.run(table | {"precision": "float64"}).trials["sq_error"]
    assert double.dtype == np.float64
    assert_allclose(double, expected, rtol=1e-3, atol=1e-6)
    assert not np.allclose(rj.run(table | {"precision": "float64", "seed": 1}).trials["sq_error"], expected)


def test_a_replay_equals_its_stored_row(results, tmp_path):
    stored = results.trials.query("n == 30 and method == 'free' and rep == 17").iloc[0]
    found = rj.replay(results.folder, 17, "free", {"n": 30})
    assert found.data.shape == (30, 2) and found.policy.shape == (32, 4)
    assert_allclose(found.fit.theta - found.instance.theta, stored["error"], atol=1e-5)
    assert_allclose(found.metrics["sq_error"], stored["sq_error"], rtol=1e-3)
    ended = cli(
        "replay", results.folder, "--rep", 17, "--method", "free", "--at", "n=30", "--save", tmp_path / "trial.npz"
    )
    assert ended.code == 0
    assert_allclose(np.load(tmp_path / "trial.npz")["fit.theta"], found.fit.theta)
    assert "say which to replay, of: 8, 30, 100" in cli("replay", results.folder, "--method", "free").err


def test_a_dry_run_counts_the_work_and_writes_nothing(config, out):
    ended = cli("run", config, "--out", out, "--dry-run", "--set", "sweep.methods.mle.policy=['greedy', 'kl']")
    counts = dict(line.split(maxsplit=1) for line in map(str.strip, ended.out.splitlines()) if " " in line)
    assert [counts[key] for key in ("cells", "trials", "fits", "compilations")] == ["4", "240", "120", "1"]
    assert "MB" in counts["memory"] and "MB" in counts["disk"] and not out.exists()


def test_a_folder_with_other_files_is_never_touched(config, out):
    out.mkdir()
    (out / "manifest.json").write_text("{}")
    ended = cli("run", config, "--out", out)
    assert ended.code == 2 and "nothing was written" in ended.err
    assert [path.name for path in out.iterdir()] == ["manifest.json"] and (out / "manifest.json").read_text() == "{}"


def test_a_swept_list_can_be_named_in_a_figure_and_a_replay(out):
    figure = {"y": ["sq_error"], "where": {"problem.theta": [0, 1]}}
    rj.run(TABLE | {"reps": 2, "n": 30, "sweep": {"problem.theta": [[1, 0], [0, 1]]}, "figures": [figure]}, out)
    assert (out / "figures" / "sq_error.png").exists()
    assert_allclose(rj.replay(out, 0, "free", {"problem.theta": [0, 1]}).instance.theta, [0, 1])


def test_a_figure_takes_its_labels_limits_and_size(out, monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda own, *given, **named: drawn.append(own) or save(own, *given, **named))
    figure = {"y": ["sq_error"], "x_label": "pairs", "y_label": "loss", "labels": {"free": "MLE"}, "log_x": False}
    figure |= {"x_limits": [0, 120], "y_limits": [0.01, 5], "size": [4, 3]}
    rj.run(TABLE | {"reps": 5, "metrics": ["sq_error"], "figures": [figure]}, out)
    axes = drawn[0].axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_xscale()) == ("pairs", "loss", "linear")
    assert (axes.get_xlim(), axes.get_ylim(), tuple(drawn[0].get_size_inches())) == ((0, 120), (0.01, 5), (4, 3))
    assert "MLE" in [text.get_text() for text in drawn[0].findobj(Text)]


def test_failed_trials_are_counted_and_their_cell_is_marked(results):
    failed_count = (results.trials["status"] != "converged").sum()
    mark = f"[biased: {results.summary['failed'].iloc[0]} of 700 failed]"
    terminal_text = cli("report", results.folder).out
    for text in (terminal_text, (results.folder / "report.html").read_text(encoding="utf-8")):
        assert f"{failed_count} trials failed" in text and mark in text
    assert "biased" not in next(line for line in terminal_text.splitlines() if line.split()[:1] == ["100"])
    assert pd.read_csv(results.folder / "summary.csv")["mean"].dtype == float


def test_legend_lists_only_drawn_lines():
    theory = {"error": "asymptotic_covariance", "sq_error": "asymptotic_sq_error"}
    results = rj.run(TABLE | {"reps": 4, "sweep": {"n": [1]}, "theory": theory})

    def get_legend_labels(metric):
        figure = draw_curves({"y": [metric], "labels": {AWKWARD: "ridge"}}, results.tables, results.manifest)
        return [text.get_text() for text in figure.legends[0].get_texts()]

    assert get_legend_labels("error") == ["free (no finite mean)", "ridge"]
    assert get_legend_labels("sq_error")[2:] == ["asymptotic squared error"]
