"""A directory is extended only if its fingerprints match, or if every stored replication is reproduced."""

import concurrent.futures
import dataclasses
import functools
import json
import queue
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlhf_jax as rj
from rlhf_jax.backend.target import Target
from rlhf_jax.sweep.config.catalogue import KINDS, METRICS
from rlhf_jax.sweep.config.loading import load_config
from rlhf_jax.sweep.run import forecast
from rlhf_jax.sweep.running import code_identity, comparing, fingerprints
from rlhf_jax.sweep.running.folder import Folder
from rlhf_jax.sweep.running.hardware import Hardware
from rlhf_jax.sweep.running.spans import Span
from tests.common import assert_same_rows, cli, finish, start

REPLICATION_COUNT = 20_000
TABLE = {"reps": 40, "n": 20, "problem": {"kind": "gaussian", "d": 2}, "methods": {"mle": {"ridge": 0.1}}}
BUILTIN_TABLE = TABLE | {"metrics": ["sq_error"]}
PLUGIN = """
import cutoffs

def first_coefficient(trial):
    return trial.fit.theta[0]

def is_outlier(trial):
    return trial.fit.theta[0] > cutoffs.UPPER
"""

parametrize_store = pytest.mark.parametrize("store", ["trials", "summary"])


@pytest.fixture(autouse=True)
def limit_quantile_samples(monkeypatch):
    """So that a summary store has only sums for most replications."""
    monkeypatch.setattr("rlhf_jax.sweep.running.sums._QUANTILE_REPS", 16)


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(code_identity, "hash_package_source", lambda: "next release")


@pytest.fixture
def count_verified(capsys):
    """The number of stored trials that runs have announced to recompute since the last call."""
    return lambda: sum(
        int(count.replace(",", "")) for count in re.findall(r"Recomputing ([\d,]+) stored", capsys.readouterr().err)
    )


def estimate_mean(sample):
    """Compiles faster than a fit."""
    return jnp.mean(sample.data.features[:, 0] - sample.data.features[:, 1], axis=0)


def create_table(metric, **changes):
    return TABLE | {"metrics": [metric], "methods": {"mean": {"estimator": estimate_mean}}} | changes


def create_plugin_table(directory, cutoff_source, **changes):
    (directory / "outliers.py").write_text(PLUGIN)
    (directory / "cutoffs.py").write_text(cutoff_source)
    metrics = [f"{directory / 'outliers.py'}:{name}" for name in ("first_coefficient", "is_outlier")]
    return create_table(None, metrics=metrics) | changes


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def delete_fingerprints(directory):
    manifest = Folder(directory).manifest()
    del manifest["fingerprints"]
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def largest_coefficients(tmp_path_factory):
    """The two largest values of `first_coefficient`, indexed by replication."""
    table = create_plugin_table(tmp_path_factory.mktemp("plugin"), "UPPER = 9.0", reps=REPLICATION_COUNT)
    return rj.run(table).trials.set_index("rep")["first_coefficient"].nlargest(2)


@parametrize_store
def test_imported_constant_that_changes_one_late_trial_is_rejected(out, tmp_path, upgrade, largest_coefficients, store):
    replication, settings = largest_coefficients.index[0], {"reps": REPLICATION_COUNT, "store": store}
    assert replication > 1000
    rj.run(create_plugin_table(tmp_path, "UPPER = 9.0", **settings), out)
    files = read_files(out)
    table = create_plugin_table(tmp_path, f"UPPER = {largest_coefficients.mean()}", **settings)
    location = f"is_outlier of replication {replication}" if store == "trials" else "partial sum of is_outlier"
    difference = f"method mean, .*{location} was 0 and is now 1"
    with pytest.raises(rj.InputError, match=rf"{difference}\. The user code \(.*is_outlier\)"):
        rj.run(table, out)
    upgrade()
    with pytest.raises(rj.InputError, match=rf"{difference}\. The source of rlhf_jax"):
        rj.run(table, out)
    assert read_files(out) == files


@parametrize_store
def test_edit_within_rounding_tolerance_is_rejected(out, store):
    def create_metric(scale):
        return lambda trial: scale * trial.fit.theta[0]

    rj.run(create_table(create_metric(1.5), store=store), out)
    with pytest.raises(rj.InputError, match="running code does not give"):
        rj.run(create_table(create_metric(1.50001), store=store), out)


def test_changed_array_constant_is_rejected(out):
    weights = np.ones(4000, np.float32)
    table = create_table(lambda trial: jnp.asarray(weights)[100 * trial.n.astype(int)])
    rj.run(table, out)
    weights[2000] = 3
    with pytest.raises(rj.InputError, match="was 1 and is now 3"):
        rj.run(table, out)


def test_changed_result_of_prepare_is_rejected(out):
    offsets = [1.0]

    class Shifted(rj.QueryRule):
        offset: float = 0.0

        def prepare(self, problem, K):
            return dataclasses.replace(self, offset=offsets[0])

        def __call__(self, key, source, instance, n):
            return rj.Rankings(jnp.zeros((n, 2, 2)).at[:, 0].set(self.offset))

    table = create_table(lambda trial: trial.fit.theta[0])
    rj.run(table, out, {"methods.mean.queries": Shifted})
    offsets[0] = 2.0
    with pytest.raises(rj.InputError, match=r"was 1 and is now 2\. The user code \(Shifted"):
        rj.run(table, out, {"methods.mean.queries": Shifted})


def test_callback_is_always_verified(out, count_verified):
    state = {"value": np.float32(1)}

    def read_state(trial):
        value = trial.fit.theta[0]
        return jax.pure_callback(lambda _: state["value"], value, value, vmap_method="sequential")

    table = create_table(read_state, reps=4)
    rj.run(table, out)
    assert len(rj.run(table, out, {"reps": 6}).trials) == 6 and count_verified() == 4
    state["value"] = np.float32(2)
    with pytest.raises(rj.InputError, match=r"was 1 and is now 2\. .* has a callback"):
        rj.run(table, out)


def test_comment_and_grid_changes_recompute_nothing(out, tmp_path, count_verified):
    rj.run(create_plugin_table(tmp_path, "UPPER = 0.5", sweep={"n": [20]}), out)
    table = create_plugin_table(tmp_path, "# A comment.\nUNUSED = 1\nUPPER = 1 / 2", sweep={"n": [20, 30]}, reps=50)
    assert len(rj.run(table, out, {"methods.copy": {"estimator": estimate_mean}}).trials) == 200
    assert len(rj.run(table, out, {"n": [30]}).trials) == 50
    assert count_verified() == 0


@parametrize_store
def test_edit_that_changes_no_stored_trial_replaces_fingerprint(out, tmp_path, count_verified, store):
    """Returning to the first code is verified too, against the trials that the second added."""
    rj.run(create_plugin_table(tmp_path, "UPPER = 9.0", store=store, reps=1), out)
    cutoff = rj.Results(out).summary["mean"][0] + 0.01
    table = create_plugin_table(tmp_path, f"UPPER = {cutoff}", store=store)
    assert rj.run(table, out).summary["mean"][1] > 0 and count_verified() == 1
    with pytest.raises(rj.InputError, match="is_outlier"):
        rj.run(create_plugin_table(tmp_path, "UPPER = 9.0", store=store), out)


@parametrize_store
@pytest.mark.parametrize("change", ["upgrade", "no fingerprints"])
def test_harmless_upgrade_recomputes_all_stored_trials_once(out, upgrade, count_verified, store, change):
    table = BUILTIN_TABLE | {"store": store}
    rj.run(table, out, {"reps": 600})
    upgrade() if change == "upgrade" else delete_fingerprints(out)
    files = read_files(out)
    assert forecast(load_config(table), out).trials_to_verify == 600 and read_files(out) == files
    rj.run(table, out, {"reps": 500})
    assert count_verified() == 600
    resumed = rj.run(table, out, {"reps": 700})
    assert count_verified() == 0
    assert_same_rows(resumed.summary, rj.run(table, overrides={"reps": 700}).summary)


def test_method_absent_during_upgrade_is_verified_on_return(out, upgrade, count_verified):
    both_methods = {"methods.strong": {"ridge": 5.0}}
    rj.run(BUILTIN_TABLE, out, both_methods)
    upgrade()
    rj.run(BUILTIN_TABLE, out)
    assert count_verified() == 40
    rj.run(BUILTIN_TABLE, out, both_methods)
    assert count_verified() == 40


def test_other_device_recomputes_nothing(out, monkeypatch, count_verified):
    table = create_table("sq_error")
    rj.run(table, out)
    hardware = Hardware.of(jax.devices()[:1], 2**30, Target("gpu"))
    monkeypatch.setattr("rlhf_jax.sweep.run.find_hardware", lambda _: hardware)
    assert len(rj.run(table, out, {"reps": 48}).trials) == 48 and count_verified() == 0


def test_constant_rounded_differently_on_other_host_is_accepted(out, monkeypatch, count_verified):
    def create_metric(scale):
        return lambda trial: scale * trial.fit.theta[0]

    rj.run(create_table(create_metric(np.float32(1.5))), out)
    monkeypatch.setattr(fingerprints, "_hash_host", lambda: "other host")
    table = create_table(create_metric(np.nextafter(np.float32(1.5), np.float32(2))), reps=48)
    assert len(rj.run(table, out).trials) == 48 and count_verified() == 40


def test_only_one_of_concurrent_shards_recomputes(out, upgrade, count_verified):
    rj.run(BUILTIN_TABLE, out)
    upgrade()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: rj.run(BUILTIN_TABLE, out, {"reps": 90}, (index, 3)), range(3)))
    assert count_verified() == 40
    assert_same_rows(rj.Results(out).trials, rj.run(BUILTIN_TABLE, overrides={"reps": 90}).trials)


def test_run_waits_for_other_verification_with_message(out, monkeypatch):
    messages = queue.Queue()
    monkeypatch.setattr("rich.console.Console.print", lambda _, *text, **options: messages.put(text))
    monkeypatch.setattr("rlhf_jax.sweep.running.verifying._SILENT_WAIT_SECONDS", 0.01)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with Folder(out).lock("verification"):
            run = pool.submit(rj.run, BUILTIN_TABLE, out)
            assert messages.get(timeout=240) == (f"Waiting for another run to verify {out}.",)
            assert not (out / "manifest.json").exists()
        assert len(run.result().trials) == 40


def test_run_beside_live_run_of_other_code_is_rejected(out, upgrade):
    rj.run(BUILTIN_TABLE, out, shard=(0, 4))
    upgrade()
    with (
        Folder(out).claim(load_config(BUILTIN_TABLE), Span(10, 20), "cpu"),
        pytest.raises(rj.InputError, match=r"replications 10 to 19 .* with different user code or library"),
    ):
        rj.run(BUILTIN_TABLE, out, shard=(3, 4))


def test_interrupted_verification_records_nothing_and_continues(out, monkeypatch, upgrade, count_verified):
    monkeypatch.setenv("RLHF_JAX_CORES", "1")  # each run then writes one file
    for replication_count in (10, 14):
        recorded = rj.run(BUILTIN_TABLE, out, {"reps": replication_count}).manifest["fingerprints"]
    upgrade()
    find_mismatch = comparing.FileComparer.find_mismatch

    def fail_on_second_file(comparer, file):
        if file.span.start:
            raise OSError("interrupted")
        return find_mismatch(comparer, file)

    with monkeypatch.context() as patched, pytest.raises(OSError, match="interrupted"):
        patched.setattr(comparing.FileComparer, "find_mismatch", fail_on_second_file)
        rj.run(BUILTIN_TABLE, out)
    assert count_verified() == 14 and Folder(out).manifest()["fingerprints"] == recorded
    assert len(rj.run(BUILTIN_TABLE, out).trials) == 40 and count_verified() == 4


def test_builtin_stages_are_not_traced_for_their_fingerprint(monkeypatch):
    monkeypatch.delattr(fingerprints, "trace_replication")
    config = load_config(BUILTIN_TABLE, {"methods.mle.confidence": rj.Wald(0.1)})
    (fingerprint,) = fingerprints.Fingerprinter(config).compute_fingerprints({}).values()
    assert fingerprint.to_json().keys() == {"runtime", "settings"}


def test_catalogue_is_builtin_and_wrappers_are_not():
    functions = [metric.function for metric in METRICS.values()]
    assert not code_identity.find_user_code([functions, [list(kinds.values()) for kinds in KINDS.values()]])
    wrapper = functools.wraps(functions[0])(lambda trial: 0.0)
    assert code_identity.find_user_code([wrapper, rj.Loss(estimate_mean)]) == [wrapper, estimate_mean]


def test_runtime_digest_follows_computing_source_and_jax_options(tmp_path, monkeypatch):
    package = shutil.copytree(
        code_identity._PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    original = code_identity.hash_runtime()
    monkeypatch.setattr(code_identity, "_PACKAGE_DIRECTORY", package)
    monkeypatch.setattr(code_identity, "hash_package_source", code_identity.hash_package_source.__wrapped__)
    (package / "cli" / "__init__.py").write_text("")
    assert code_identity.hash_runtime() == original
    with jax.threefry_partitionable(False):
        assert code_identity.hash_runtime() != original
    (package / "solver" / "__init__.py").write_text("")
    assert code_identity.hash_runtime() != original


@pytest.mark.slow
def test_fingerprint_is_equal_across_processes(config, out, tmp_path):
    (tmp_path / "outliers.py").write_text(PLUGIN)
    (tmp_path / "cutoffs.py").write_text("UPPER = 0.5")
    arguments = "run", config, "--out", out, "--set", 'metrics=["outliers.py:is_outlier", "suboptimality"]'
    assert cli(*arguments).code == 0
    output = finish(start(*arguments, "--set", "reps=70", PYTHONHASHSEED="7", JAX_NUM_CPU_DEVICES="2"))
    assert "70 replications" in output and "Recomputing" not in output
