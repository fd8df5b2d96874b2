"""Sizes within the documented limits whose arrays exceed int32 indices."""

import pytest

import rlhf_jax as rj

TABLE = {"reps": 1, "n": 30, "metrics": ["sq_error"], "problem": "gaussian", "methods": {"mle": {}}}


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 2**24, "problem.d": 8000},
        {"n": 2**24, "K": 1000, "problem.d": 8000},
        {"n": 2**24, "K": 1000, "problem": {"kind": "items", "count": 2000}},
        {"problem.states": 10**7, "problem.actions": 10**6, "metrics": ["suboptimality"]},
    ],
    ids=["d", "K", "items", "states"],
)
def test_oversized_replication_raises_input_error_with_required_memory(out, monkeypatch, changes):
    monkeypatch.setenv("RLHF_JAX_MEMORY_GB", "8")
    with pytest.raises(rj.InputError, match=r"needs at least [\d,]+ GB, for one array of [\d,]+ values"):
        rj.run(TABLE, out, changes)
    assert not out.exists()


def test_count_beyond_int32_is_rejected_by_key():
    with pytest.raises(rj.InputError, match=r"estimator\.steps: 4000000000 is outside \[1, 2147483647\]"):
        rj.run(TABLE, overrides={"methods.mle.estimator": {"kind": "descent", "steps": 4 * 10**9}})
