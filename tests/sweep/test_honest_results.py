"""No setting is ignored, no good trial is dropped, and a biased mean is shown to be one."""

import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.sweep.reporting.curves import draw_curves
from rlhf_jax.sweep.reporting.trends import labels_needed
from tests.common import cli

TABLE = {"reps": 10, "n": 200, "metrics": ["sq_error"], "problem": {"kind": "gaussian"}, "methods": {"mle": {}}}


def first_half_only(sample):
    return sample.fit_to(dataclasses.replace(sample.data, weight=1.0 * (jnp.arange(sample.data.shape[0]) < 100)))


def test_dpo_and_the_set_honour_the_likelihood_and_an_estimators_weights():
    def tilt(trial):
        return jnp.log(trial.policy[0, 0] / trial.policy[0, 1])

    def expected_tilt(trial):
        seen = rj.Rankings(trial.data.features[:100, :, :2])
        gap = trial.env.features[0, 0, :2] - trial.env.features[0, 1, :2]
        return jnp.sum(gap * rj.fit(seen, rj.Debiased(0.1), ridge=1.0).theta) / 0.5

    def width_ratio(trial):
        return (
            trial.region.metric[0, 0]
            / rj.confidence_set(trial.fit, rj.Rankings(trial.data.features[:100]), rj.Credible()).metric[0, 0]
        )

    method = {
        "likelihood": {"kind": "debiased", "flip_rate": 0.1},
        "ridge": 1.0,
        "estimator": first_half_only,
        "confidence": "credible",
        "policy": {"kind": "dpo", "beta": 0.5, "features": 2},
    }
    trials = rj.run(TABLE | {"metrics": [tilt, expected_tilt, width_ratio], "methods": {"dpo": method}}).trials
    assert_allclose(trials["tilt"], trials["expected_tilt"], atol=1e-3)
    assert_allclose(trials["width_ratio"], 1, rtol=1e-4)


def test_log_linear_policies_converge_at_a_small_beta():
    method = {"ridge": 0.1, "policy": {"kind": "log_linear", "features": 4, "beta": 0.01, "start_count": 4}}
    problem = {"kind": "random_bandit", "mixing": 1.0, "theta_norm": 4.0}
    summary = rj.run(
        TABLE | {"reps": 300, "metrics": ["regularised_regret"], "problem": problem, "methods": {"m": method}}
    ).summary
    assert summary["failed"].item() == 0 and 0.3 < summary["mean"].item() < 0.45


def test_an_annotator_sees_the_rewards_as_given_and_its_ties_go_to_fair_coins():
    def satisfied(key, instance, queries):
        return jnp.minimum(queries.rewards, 5)

    def places(trial):
        return jnp.mean(trial.data.items == 0, axis=0)

    class InOrder(rj.QueryRule):
        def __call__(self, key, source, instance, n):
            lists = rj.Rankings(items=jnp.tile(jnp.arange(3), (n, 1)), num_items=3)
            return source.label(key, instance, rj.Queries(lists, instance.true_rewards()[0][lists.items]))

    changes = {
        "problem": {"kind": "items", "count": 3, "theta": [9, 7, 5]},
        "annotator": satisfied,
        "metrics": [places],
    }
    for queries in ("default", InOrder()):
        summary = rj.run(TABLE | changes | {"K": 3, "methods": {"m": {"queries": queries}}}).summary
        assert_allclose(summary["mean"], 1 / 3, atol=0.04)


def test_a_mean_with_many_failures_is_marked_and_left_out_of_slopes():
    problem = {"kind": "gaussian", "d": 5, "theta_norm": 4.0}
    results = rj.run(TABLE | {"reps": 300, "problem": problem, "sweep": {"n": [10, 1000, 2000]}})
    _, middle, last = results.summary["mean"]
    assert_allclose(results.slopes["slope"], np.log2(last / middle))
    figure = draw_curves({"y": ["sq_error"]}, results.tables, results.manifest)
    assert [line.get_xdata().tolist() for line in figure.axes[0].lines if line.get_marker() == "x"] == [[10]]
    assert "failed" in figure.legends[0].get_texts()[-1].get_text()


@pytest.mark.parametrize(
    ("metric", "means", "target", "needed"),
    [("covered", [0.5, 0.81, 1], 0.9, 317), ("covered", [1, 0.97, 0.95], 0.9, 10), ("mine", [-1, 1, 2], 0, 32)],
)
def test_a_target_is_reached_from_below_where_higher_is_better(metric, means, target, needed):
    curve = pd.DataFrame({"n": [10, 100, 1000], "method": "a", "metric": metric, "mean": means, "failed": 0, "reps": 9})
    curve["jackknife"] = [np.full(4, mean) for mean in means]
    assert labels_needed(curve, ["n"], {metric: target})["n"].tolist() == [needed]


def test_old_figures_go_and_the_users_own_stay(config, out):
    rj.run(config, out)
    (out / "figures" / "mine.png").write_bytes(b"")
    rj.run(config, out, {"figures": [{"y": ["sq_error"], "name": "new"}]})
    assert {path.name for path in (out / "figures").iterdir()} == {"new.png", "new.pdf", "mine.png"}


def test_chunks_copied_in_from_another_run_count_once(config, tmp_path):
    expected = rj.run(config, tmp_path / "a")
    trials, summary = expected.trials, expected.summary
    rj.run(config, tmp_path / "b", shard=(1, 3))
    shutil.copytree(tmp_path / "b" / "trials", tmp_path / "a" / "trials", dirs_exist_ok=True)
    found = rj.Results(tmp_path / "a")
    assert len(found.trials) == len(trials)
    pd.testing.assert_frame_equal(found.summary, summary)


def halves(key, source, instance, n):
    return source.label(key, instance, source.problem.queries(key, instance, n, source.K))


CERTIFIED = {"bound": 2.0, "confidence": "certified"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"sweep": {"n": [5, 6]}, "figures": [{"y": ["covered"], "where": {"n": 7}}]},
            "no cell has 7; there are: 5, 6",
        ),
        ({"methods": {f"m{i}": {} for i in range(1000)}}, "there are 1,000 and the limit is 500"),
        ({"problem": {"kind": "pool", "lists": 2e8}, "methods": {"m": {"queries": "d_optimal"}}}, "problem.lists"),
        ({"problem": {"kind": "pool"}, "methods": {"m": CERTIFIED | {"queries": "adaptive"}}}, "fixed_design"),
        ({"methods": {"m": CERTIFIED | {"queries": halves}}}, "the query rule halves does not promise"),
        ({"methods": {"m": CERTIFIED | {"estimator": first_half_only}}}, "the estimator has changed"),
        ({"methods": {"m": {"likelihood": "max_ent"}}}, "expert_episodes"),
        ({"problem": {"theta": [1, 0, 0], "theta_norm": 2}}, "theta_norm: it has no effect"),
        ({"problem": {"theta": [1, 0, 0], "sum_zero": True}}, "sums to 1"),
        (
            {"annotator": "random_flips", "methods": {"m": {"queries": "expert_episodes"}}},
            "annotator: it has no effect",
        ),
        (
            {
                "metrics": ["gap"],
                "methods": {"m": {"estimator": {"kind": "ensemble", "combine": "worst"}, "policy": "pessimistic"}},
            },
            '"worst" has no effect',
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(out, changes, words):
    with pytest.raises(rj.InputError, match=words):
        rj.run(TABLE | {"metrics": ["covered"]} | changes, out)
    assert not out.exists()


def test_tables_beyond_the_limit_are_refused(config, out, monkeypatch):
    monkeypatch.setattr("rlhf_jax.sweep.config.grid.MAX_TABLE_ROWS", 9)
    assert "its tables would have 10 rows" in cli("run", config, "--out", out, '--set=metrics=["error"]').err
