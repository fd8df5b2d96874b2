"""Results are those of the code that is running, and a folder of any other code's results is never extended."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from rlhf_jax.backend.target import Target
from rlhf_jax.sweep.running import programs
from rlhf_jax.sweep.running.hardware import Hardware
from tests.common import cli

TABLE = {"reps": 20, "n": 20, "problem": {"kind": "gaussian", "d": 2}, "methods": {"mle": {"ridge": 0.1}}}
SCALE, OFFSETS = 1.0, np.zeros(500, np.float32)


@jax.jit
def scaled(value):
    return SCALE * value


def constant(trial):
    return scaled(1.0) + jnp.asarray(OFFSETS)[trial.n.astype(int)]


def logistic(rewards):
    return jax.nn.softplus((SCALE + jnp.sum(OFFSETS)) * rewards[1])


def length(trial):
    return jnp.linalg.norm(trial.fit.theta)


def test_a_changed_global_gives_new_results_and_an_unchanged_one_no_new_compilation(monkeypatch):
    table = TABLE | {"metrics": [constant, length], "methods": {"mine": {"likelihood": logistic}}, "n": 200}
    first, compiled = rj.run(table).summary["mean"], programs._executable.cache_info().misses
    assert rj.run(table).summary["mean"].equals(first) and programs._executable.cache_info().misses == compiled
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    assert_allclose(rj.run(table).summary["mean"], [2, first[1] / 2], rtol=1e-4)
    monkeypatch.setattr(sys.modules[__name__], "OFFSETS", np.eye(500, dtype=np.float32)[200])
    assert rj.run(table).summary["mean"][0] == 3


def test_a_kernel_follows_a_global_that_its_loss_reads(monkeypatch, rng):
    data = rj.Rankings(rng.normal(size=(30, 2, 2)))
    first = rj.fit(data, rj.Loss(logistic))
    spread = rj.covariance(first, data)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    second = rj.fit(data, rj.Loss(logistic))
    assert_allclose(second.theta, first.theta / 2, rtol=1e-4)
    assert_allclose(rj.covariance(second, data), spread / 4, rtol=1e-3)
    monkeypatch.setattr(sys.modules[__name__], "OFFSETS", np.full(500, 0.002, np.float32))
    assert_allclose(rj.fit(data, rj.Loss(logistic)).theta, first.theta / 3, rtol=1e-4)


@pytest.mark.parametrize("store", ["trials", "summary"])
def test_a_global_inside_a_lambda_is_noticed_with_or_without_more_to_run(out, monkeypatch, store):
    table = TABLE | {"store": store, "metrics": [lambda trial: (lambda: SCALE)() * trial.fit.theta[0]]}
    rj.run(table, out, shard=(1, 2))
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.01)
    for shard in ((0, 2), (1, 2)):
        with pytest.raises(rj.InputError, match="holds results that the running code does not give"):
            rj.run(table, out, shard=shard)
    assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    monkeypatch.undo()
    assert not len(rj.run(table, out).missing)


def test_plugins_import_and_read_their_own_siblings_and_an_edit_is_noticed(config, out, tmp_path):
    plugin = (
        "from pathlib import Path\nimport helper\nREAD = float(Path(__file__).with_name('value.txt').read_text())\n"
        "def metric(trial):\n    from helper import TENS\n    return READ + TENS + helper.TENS\n"
    )
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        for name, text in {"m.py": plugin, "helper.py": f"TENS = {10 * value}", "value.txt": str(value)}.items():
            (folder / name).write_text(text)
        found = rj.run(config, out / str(value), {"metrics": [f"{value}/m.py:metric"], "n": 20})
        assert found.summary["mean"].tolist() == [21 * value]
    (tmp_path / "2" / "helper.py").write_text("TENS = 30")
    ended = cli("run", config, "--out", out / "2", "--set=n=20", "--set=reps=70", '--set=metrics=["2/m.py:metric"]')
    assert ended.code == 2 and "was 42 and is now 62" in ended.err


def test_adding_a_setting_that_changes_the_truth_is_refused(out, tmp_path, rng):
    winners = {
        name: rng.choice(["model_a", "model_b"], 60, p=[p, 1 - p]) for name, p in (("winner", 0.8), ("second", 0.3))
    }
    pd.DataFrame({"model_a": "p", "model_b": "q", **winners}).to_csv(tmp_path / "votes.csv", index=False)
    problem = {"kind": "file", "path": tmp_path / "votes.csv", "features": []}
    table = TABLE | {"metrics": ["sq_error"], "problem": problem}
    rj.run(table, out)
    with pytest.raises(rj.InputError, match="running code does not give"):
        rj.run(table, out, {"problem.columns": {"winner": "second"}, "reps": 30})


def test_predictions_are_those_of_the_running_code(out, monkeypatch):
    table = TABLE | {"metrics": ["sq_error"], "theory": {"sq_error": constant}}
    assert rj.run(table, out).summary["predicted"].tolist() == [1]
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    assert rj.run(table, out).summary["predicted"].tolist() == [2]


def test_a_folder_that_names_a_function_with_a_hash_of_its_code_continues(out):
    table = TABLE | {"metrics": [length]}
    manifest = rj.run(table, out).manifest
    manifest["settings"]["metrics"] = ["length#0123456789abcdef"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert len(rj.run(table, out, {"reps": 30}).trials) == 30


def test_functions_of_one_name_can_be_swept():
    estimators = [lambda sample, value=value: jnp.full(2, value) for value in (0.0, 9.0)]
    summary = rj.run(TABLE | {"metrics": [length], "sweep": {"methods.mle.estimator": estimators}}).summary
    assert_allclose(summary["mean"], [0, 9 * np.sqrt(2)], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "changes",
    [
        {"problem": {"kind": "items", "count": 4}, "n": 12, "metrics": ["suboptimality"]},
        {"problem": {"kind": "pool", "d": 4}, "K": 3, "n": 60, "methods": {"m": {"ridge": 1.0, "queries": "adaptive"}}},
    ],
    ids=["tied actions", "tied queries"],
)
@pytest.mark.parametrize("store", ["trials", "summary"])
def test_upgrade_on_other_device_is_accepted_although_rounding_decides_ties(out, monkeypatch, changes, store):
    monkeypatch.setattr("rlhf_jax.sweep.running.sums._QUANTILE_REPS", 16)
    table = TABLE | {"reps": 200, "metrics": ["sq_error"]} | changes
    stored = rj.run(table | {"device": "cpu"}).trials[table["metrics"]]
    rj.run(table | {"device": "cpu", "store": store}, out)
    monkeypatch.setattr("rlhf_jax.sweep.running.code_identity.hash_package_source", lambda: "next release")
    monkeypatch.setattr(
        "rlhf_jax.sweep.run.find_hardware", lambda _: Hardware.of(jax.devices()[:1], 2**30, Target("gpu"))
    )
    assert not np.allclose(rj.run(table).trials[table["metrics"]], stored, rtol=0.01)
    results = rj.run(table, out, {"reps": 256, "store": store})
    assert results.manifest["reps"] == 256 and not len(results.missing)
