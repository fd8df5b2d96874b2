"""What earlier releases wrote must open whole. The files in tests/stored are never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from tests.common import assert_same_rows, stored_rows

STORED = Path(__file__).parents[1] / "stored"


def test_a_version_1_sweep_opens_and_continues_with_the_same_draws(tmp_path):
    folder = shutil.copytree(STORED / "sweep_1", tmp_path / "old")
    results, summary = rj.Results(folder), pd.read_csv(folder / "summary.csv")
    assert len(results.trials) == 12 and not results.warnings()
    assert_allclose(results.summary[["mean", "se"]], summary[["mean", "se"]], rtol=1e-4)

    config = results.manifest["config"]
    for out in (folder, tmp_path / "new"):
        rj.run(config, out, {"reps": 8})
    assert_same_rows(stored_rows(folder), stored_rows(tmp_path / "new"))


def test_a_version_1_model_opens():
    model = rj.load_model(STORED / "model_1.json")  # A beat B three times in four
    assert model.names == ["A", "B"] and model.details["sets"] == 4
    assert_allclose(model.coef, np.log(3) * np.array([0.5, -0.5]))
    assert_allclose(model.se, np.sqrt(1 / 3))
    assert model.table()["rank"].tolist() == [1, 2] and model.description() and not model.warnings()
    candidates = pd.DataFrame({"prompt": 1, "item": ["A", "B"]})
    for options, reach in (({}, 1.959964), ({"standard_errors": 0.5}, 0.5)):
        bounds = rj.select(model, candidates, reference="B", **options)["lower_bound"]
        assert_allclose(bounds, [np.log(3) - reach * np.sqrt(4 / 3), 0], atol=1e-6)


def test_a_version_2_sweep_opens_and_continues(tmp_path):
    folder = shutil.copytree(STORED / "sweep_2", tmp_path / "old")
    results, summary = rj.Results(folder), pd.read_csv(folder / "summary.csv")
    assert_allclose(results.summary[["mean", "se", "q50"]], summary[["mean", "se", "q50"]], rtol=1e-4)

    config = results.manifest["config"]
    continued, new = (rj.run(config, out, {"reps": 8}).summary for out in (folder, tmp_path / "new"))
    assert_same_rows(continued, new)


def test_a_version_1_sweep_of_a_stage_that_has_changed_reports_and_is_not_extended(tmp_path):
    folder = shutil.copytree(STORED / "sweep_1_wald_with_ridge", tmp_path / "old")
    summary = pd.read_csv(folder / "summary.csv")
    with pytest.raises(rj.InputError, match="set_width of replication 0 was"):
        rj.run(rj.Results(folder).manifest["config"], folder, {"reps": 8})
    assert_allclose(rj.report(folder).summary["mean"], summary["mean"], rtol=1e-6)


def test_sweep_with_recorded_fingerprints_resumes_only_with_equal_results(tmp_path):
    def create_table(index):
        def first_coefficient(trial):
            return trial.fit.theta[index]

        return rj.Results(directory).manifest["config"] | {"metrics": [first_coefficient], "reps": 8}

    directory = shutil.copytree(STORED / "sweep_1_fingerprints", tmp_path / "old")
    assert_allclose(rj.Results(directory).summary["mean"], pd.read_csv(directory / "summary.csv")["mean"], rtol=1e-6)
    with pytest.raises(rj.InputError, match="first_coefficient of replication 0 was"):
        rj.run(create_table(1), directory)
    assert_same_rows(rj.run(create_table(0), directory).trials, rj.run(create_table(0)).trials)
