import tomllib

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import rlhf_jax as rj
from tests.common import SMALL, cli

PLUGINS = """
import jax
import jax.numpy as jnp

def logistic(rewards):
    return jax.nn.softplus(rewards[1] - rewards[0])

def vector_loss(rewards):
    return rewards

def short_theta(sample):
    return jnp.zeros(1)

def flat_policy(trial):
    return jnp.ones(3)

def one_utility(key, instance, queries):
    return queries.rewards[:, 0]

def crash(trial):
    return trial.nothing

not_callable = 3
"""


@pytest.fixture(autouse=True)
def plugin_file(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    (tmp_path / "broken.py").write_text("import no_such_module")
    return tmp_path / "mine.py"


def test_a_loss_only_plugin_reproduces_the_built_in_and_an_edit_is_refused(config, out, plugin_file):
    extra = {"methods.mine": {"ridge": 0.1, "likelihood": "mine.py:logistic"}}
    trials = rj.run(config, out, extra).trials
    assert_allclose(
        trials.query("method == 'mine'")["sq_error"], trials.query("method == 'mle'")["sq_error"], rtol=1e-3, atol=1e-6
    )
    plugin_file.write_text(PLUGINS.replace("rewards[1] - ", "2 * rewards[1] - "))
    with pytest.raises(rj.InputError, match=r"the content of mine\.py"):
        rj.run(config, out, extra)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("methods.mle.likelihood=broken.py:loss", "broken.py failed to import: ModuleNotFoundError"),
        ("methods.mle.likelihood=mine.py:logistik", "'logistic'"),
        ("methods.mle.likelihood=mine.py:vector_loss", "vector_loss must return a scalar"),
        ("methods.mle.estimator=mine.py:short_theta", "short_theta returned (1,) where an array of shape (2,)"),
        ("methods.mle.policy=mine.py:flat_policy", "flat_policy returned (3,)"),
        ("annotator=mine.py:one_utility", "one_utility returned"),
        ("problem=mine.py:logistic", "not a subclass of Problem"),
        ("methods.mle.policy=mine.py:not_callable", "not a subclass of PolicyRule or a function"),
        ('metrics=["mine.py:crash"]', "mine.py, line 21: AttributeError"),
    ],
)
def test_a_faulty_plugin_is_named(config, out, setting, words):
    ended = cli("run", config, "--out", out, "--set", 'metrics=["suboptimality"]', "--set", setting)
    assert ended.code == 2 and words in ended.err and not out.exists(), ended.err


def test_swept_numbers_share_their_traces():
    traces = []

    def radius(trial):
        traces.append(None)
        return trial.region.radius

    sweep = {
        "methods.mle.ridge": [0.1 * i for i in range(1, 11)],
        "methods.mle.confidence.delta": [0.05, 0.5],
        "problem.scale": [1, 2],
    }
    summary = rj.run(
        tomllib.loads(SMALL) | {"reps": 4, "n": 20, "sweep": sweep, "metrics": [radius, "sq_error"]}
    ).summary
    assert len(traces) == 2  # for the program, and for the fingerprint that all 40 series share
    assert summary.query("metric == 'sq_error'")["mean"].round(5).nunique() == 20
    assert_allclose(sorted(summary.query("metric == 'radius'")["mean"].round(4).unique()), [1.1774, 2.4477], atol=1e-4)


def test_python_objects_as_stages_see_exactly_n_rows_and_a_changed_one_is_refused(out):
    def scaled_mean(factor):
        def estimator(sample):
            return factor * jnp.mean(sample.data.features[:, 0] - sample.data.features[:, 1], axis=0)

        return estimator

    def rows(trial):
        return trial.data.shape[0]

    def table(factor):
        method = {"estimator": scaled_mean(factor), "confidence": rj.Wald(0.1)}
        return tomllib.loads(SMALL) | {"methods": {"mean": method}, "metrics": [rows, "sq_error"]}

    assert rj.run(table(1.0), out).summary.query("metric == 'rows'")["mean"].tolist() == [20, 40]
    assert not len(rj.run(table(1.0), out).missing)
    with pytest.raises(rj.InputError, match="for the method mean, n = 20, sq_error of replication 0 was"):
        rj.run(table(2.0), out)
    assert rj.replay(out, 3, cell={"n": 20}, config=table(1.0)).metrics["rows"] == 20


def test_a_policy_that_is_no_distribution_counts_as_failed():
    def halved(trial):
        return jax.nn.softmax(trial.rewards) / 2

    summary = rj.run(
        tomllib.loads(SMALL) | {"methods": {"half": {"policy": halved}}, "metrics": ["suboptimality"]},
        overrides={"n": 20},
    ).summary
    assert summary["failed"].tolist() == [60] and summary["mean"].isna().all()


def test_stages_that_look_alike_are_never_taken_for_each_other(config, out, tmp_path):
    factory = "def make(by):\n    return lambda trial: by['value'] + 0.0 * trial.n\n"
    for value in (1, 2):
        (tmp_path / str(value)).mkdir()
        (tmp_path / str(value) / "m.py").write_text(f"{factory}metric = make({{'value': {value}}})")
    assert rj.run(config, out, {"metrics": ["1/m.py:metric"], "n": 20}).summary["mean"].tolist() == [1]
    with pytest.raises(rj.InputError, match="metric of replication 0 was 1 and is now 2"):
        rj.run(config, out, {"metrics": ["2/m.py:metric"]})

    def constant(by):
        return lambda sample: jnp.full(2, by["value"])

    methods = {name: {"estimator": constant({"value": value})} for name, value in (("near", 0.0), ("far", 9.0))}
    near, far = rj.run(config, overrides={"methods": methods, "n": 20}).summary["mean"]
    assert near == pytest.approx(1) and far > 100
