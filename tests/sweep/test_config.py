import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlhf_jax as rj
from rlhf_jax.cli.options import settings_of
from rlhf_jax.sweep.config.describing import describe
from rlhf_jax.sweep.config.loading import load_config
from tests.common import SMALL, cli


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("rep=5", ["rep", "'reps'"]),
        ("problem.dd=2", ["problem.dd", "'d'"]),
        ("problem.kind=gausian", ["problem.kind", "'gaussian'"]),
        ("methods.mle.ridg=1", ["methods.mle.ridg", "'ridge'"]),
        ("methods.mle.likelihood=split", ["methods.mle.likelihood", "'pairwise_split'"]),
        ("methods.mlee.ridge=1", ["'mle'"]),
        ("sweep.problme.d=[2]", ["sweep.problme.d", "'problem'"]),
        ('metrics=["sq_eror"]', ["metrics", "'sq_error'"]),
        ("precision=double", ["precision", "float"]),
        ("reps=2.7", ["reps", "whole number"]),
        ("reps=true", ["reps", "whole number"]),
        ("problem.d=three", ["problem.d", "whole number"]),
        ("problem.theta=1", ["problem.theta", "list"]),
        ("methods.mle.sum_zero=1", ["sum_zero", "true or false"]),
        ("methods.mle.ridge=nan", ["ridge", "nan"]),
        ("K=1", ["K:", "nearest valid value is 2"]),
        ("n=[10, 0]", ["n:", "nearest valid value is 1"]),
        ("n=[10, 10]", ["listed twice"]),
        ("n=[]", ["sweep.n", "empty"]),
        ("methods.mle.confidence.delta=2", ["confidence.delta", "just below 1"]),
        ("methods.mle.bound=-1", ["methods.mle.bound", "just above 0"]),
        ('methods.mle.likelihood={kind="debiased", flip_rate=0.5}', ["flip_rate", "below 0.5"]),
        ('methods.mle.policy={kind="kl", beta=0}', ["policy.beta", "above 0"]),
        ('problem={kind="pool", lists=0}', ["problem.lists", "is 1"]),
        ("sweep.defaults.ridge=[1, 2]", ["every method sets ridge"]),
        ("methods.mle.queries=d_optimal", ["queries", "pool"]),
        ("methods.mle.likelihood=missing.py:loss", ["likelihood", "no file"]),
        (f"sweep.problem.scale={list(range(1, 11_000))}", ["sweep", "limit is 20,000"]),
        (f"sweep.K={list(range(2, 300))}", ["sweep", "compilations"]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named_before_any_work(config, out, setting, words):
    ended = cli("run", config, "--out", out, "--set", setting)
    assert ended.code == 2 and not out.exists()
    assert all(word in ended.err for word in words), ended.err


def test_a_target_on_an_array_is_refused(config, out):
    ended = cli("run", config, "--out", out, "--set", 'metrics=["error"]', "--set", "targets.error=0.1")
    assert ended.code == 2 and "targets.error" in ended.err and "single number" in ended.err and not out.exists()


def test_an_absent_device_is_an_error(config, out):
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    ended = cli("run", config, "--out", out, "--set", f"device={absent}")
    assert ended.code == 2 and f"no {absent}" in ended.err


def test_a_replication_too_large_for_memory_is_refused(config, out):
    ended = cli("run", config, "--out", out, "--set", "n=1e7", "--set", "problem.d=4000", "--set", "K=64")
    assert ended.code == 2 and "GB" in ended.err and "Lower n" in ended.err and not out.exists()


def test_unreadable_and_unknown_configs(config):
    config.write_text("reps = [")
    assert "not valid TOML" in cli("run", config).err
    assert "'mle_failure'" in cli("run", "mle_failur").err
    assert "0 <= I < N" in cli("run", "mle_failure", "--shard", "3/3").err


def test_a_config_saved_on_windows_is_the_same(config):
    expected = load_config(config).settings
    config.write_bytes(b"\xef\xbb\xbf" + SMALL.replace("\n", "\r\n").encode())
    assert load_config(config).settings == expected


def test_defaults_wildcards_and_linked_keys():
    table = {
        "metrics": ["sq_error"],
        "problem": {},
        "defaults": {"ridge": 2, "policy": "kl"},
        "methods": {"a1": {}, "a2": {"ridge": 5}, "b": {}},
        "sweep": {"n": [10, 20], "methods.a*.policy.beta": [3, 4], "defaults.ridge": [0, 1]},
        "together": [["n", "methods.a*.policy.beta"]],
    }
    found = {(one.method, one.n, one.decider.policy.beta, one.learner.ridge) for one in load_config(table).series}
    linked = [(10, 3), (20, 4)]
    assert found == (
        {("a1", n, beta, ridge) for n, beta in linked for ridge in (0, 1)}
        | {("a2", n, beta, 5) for n, beta in linked}
        | {("b", n, 1, ridge) for n, _ in linked for ridge in (0, 1)}
    )


def test_an_override_that_would_change_nothing_is_refused(config, out):
    swept = ("--set", "sweep.methods.*.ridge=[1, 2]")
    assert "swept by methods.*.ridge" in cli("run", config, "--out", out, *swept, "--set", "methods.mle.ridge=5").err
    assert "every method sets ridge" in cli("run", config, "--out", out, "--set", "defaults.ridge=5").err
    assert "'methods.*.ridge'" in cli("run", config, "--out", out, "--set", "ridge=5").err
    assert "same name" in cli("run", config, config, "--out", out).err


def test_data_files_of_the_same_name_are_told_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data.csv").write_text(folder)
    table = {"metrics": ["sq_error"], "n": 9, "methods": {"mle": {}}, "problem": {"kind": "file"}}
    series = load_config(table | {"sweep": {"problem.path": ["a/data.csv", "b/data.csv"]}}, folder=tmp_path).series
    assert series[0].family != series[1].family


POOL_CONFIG = {
    "n": 10,
    "metrics": ["sq_error"],
    "problem": {"kind": "pool", "lists": 7},
    "defaults": {"ridge": 2.0, "confidence": {"kind": "scaled", "constant": 3.0}},
    "methods": {"first": {"bound": 5.0}},
}


@pytest.mark.parametrize(
    ("table_override", "dotted_override"),
    [
        ({"problem": {"d": 4}}, {"problem.d": 4}),
        ({"problem": {}}, {}),
        ({"defaults": {"firth": True}}, {"defaults.firth": True}),
        ({"defaults.confidence": {"delta": 0.2}}, {"defaults.confidence.delta": 0.2}),
        ({"methods.first": {"confidence": {"delta": 0.2}}}, {"methods.first.confidence.delta": 0.2}),
        ({"methods.*": {"ridge": 4}}, {"methods.first.ridge": 4}),
        ({"methods.*.confidence": {}}, {}),
    ],
)
def test_table_override_equals_dotted_override(table_override, dotted_override):
    assert load_config(POOL_CONFIG, table_override).settings == load_config(POOL_CONFIG, dotted_override).settings


def test_table_override_merges_unless_it_has_a_kind():
    def load_problem(override, **changes):
        return describe(load_config(POOL_CONFIG | changes, {"problem": override}).series[0].source.problem)

    assert load_problem({"d": 4}).items() >= {"kind": "pool", "lists": 7, "d": 4}.items()
    assert load_problem({"d": 4}, problem="pool").items() >= {"kind": "pool", "d": 4}.items()
    assert load_problem({"d": 4}, sweep={"problem.d": [2, 3]})["d"] == 4
    assert load_problem({"kind": "pool", "d": 4})["lists"] == 300


@pytest.mark.parametrize(
    ("override", "expected"),
    [({"methods": {"second": {}}}, ["second"]), ({"methods.second": {"ridge": 1}}, ["first", "second"])],
)
def test_method_override_replaces_or_adds(override, expected):
    assert [series.method for series in load_config(POOL_CONFIG, override).series] == expected


def test_swept_table_merges_unless_it_has_a_kind():
    sweep = {"problem": [{"d": 2}, {"kind": "gaussian"}], "defaults.confidence": [{"delta": 0.2}]}
    merged, replaced = load_config(POOL_CONFIG | {"sweep": sweep}).series
    assert (merged.source.problem.lists, merged.source.problem.d) == (7, 2)
    assert describe(replaced.source.problem)["kind"] == "gaussian"
    assert merged.decider.confidence == rj.Scaled(delta=0.2, constant=3.0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (".5", 0.5),
        ("5.", 5.0),
        ("-.5", -0.5),
        ("1.e-3", 0.001),
        ("[.1,.2, 3]", [0.1, 0.2, 3]),
        ("True", True),
        ("{scale=.5, sum_zero=False, name='.5, True'}", {"scale": 0.5, "sum_zero": False, "name": ".5, True"}),
        ("version_1.", "version_1."),
        ("data/.5", "data/.5"),
    ],
)
def test_set_option_accepts_python_literals(text, expected):
    assert repr(settings_of("--set", [f"key={text}"])["key"]) == repr(expected)


def test_jax_arrays_and_numpy_arrays_give_the_same_config():
    def load_with(array):
        problem = {"kind": "items", "count": array(2), "theta": array([0.25, -0.75])}
        method = {"ridge": array(0.5), "reference": array([1.0, 0.0])}
        sweep = {"n": [5], "defaults.bound": [array(1.0), array(2.0)], "K": array([2])}
        table = {"metrics": ["sq_error"], "problem": problem, "methods": {"mle": method}, "sweep": sweep}
        config = load_config(table, {"n": array([10, 20])})
        return config.settings, [series.entry for series in config.series]

    assert load_with(jnp.array) == load_with(np.array) == load_with(lambda value: value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"problem": {"kind": "bandit", "features": [[[2**60 + 1], [0.5]]]}}, "problem.features: the integer"),
        ({"problem": {"kind": "bandit", "features": np.full((1, 2, 1), 2**60 + 1)}}, "problem.features: the integer"),
        ({"problem": {"kind": "items", "count": 2, "theta": [2**60, 2**60 + 1]}}, "problem.theta: the integer"),
        ({"defaults.ridge": 10**400}, "defaults.ridge: the integer"),
        ({"defaults.estimator": {"kind": "descent", "steps": 2**32 + 5}}, "estimator.steps: 4294967301 is outside"),
    ],
)
def test_unrepresentable_integer_is_rejected(override, message):
    with pytest.raises(rj.InputError, match=message):
        load_config(POOL_CONFIG, override)
