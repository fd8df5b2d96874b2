"""Containers, clusters and notebooks, with what they show a process mocked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rlhf_jax as rj
from rlhf_jax.cli import cache
from rlhf_jax.cli.runtime import take_place_in_job
from rlhf_jax.sweep.running import allowance, programs
from rlhf_jax.sweep.running.hardware import find_hardware
from tests.common import assert_same_rows, cli, finish, start, stored_rows

GROUPS = {
    "version 2, limited above": {
        "proc/self/cgroup": "0::/slurm/job/step",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max",
        "sys/fs/cgroup/slurm/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/slurm/job/memory.max": "1000000000",
        "sys/fs/cgroup/slurm/job/cpu.max": "250000 100000",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("files", GROUPS.values(), ids=GROUPS)
def test_a_run_is_sized_to_its_own_limits_unless_told_otherwise(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(allowance, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    assert (find_hardware("cpu").workers, find_hardware("cpu").memory) == (3, 600_000_000)
    monkeypatch.setenv("RLHF_JAX_CORES", "5")
    monkeypatch.setenv("RLHF_JAX_MEMORY_GB", "0.5")
    assert (find_hardware("cpu").workers, find_hardware("cpu").memory) == (5, 300_000_000)
    monkeypatch.setenv("RLHF_JAX_CORES", "many")
    with pytest.raises(rj.InputError, match="RLHF_JAX_CORES"):
        find_hardware("cpu")


def as_task(monkeypatch, index, count, nodes=1):
    for name, value in {"PROCID": index, "LOCALID": index, "STEP_NUM_TASKS": count, "STEP_NUM_NODES": nodes}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize(("nodes", "visible", "taken"), [(1, "4,7", "7"), (1, "3", "3"), (2, "4,7", "4,7")])
def test_the_tasks_of_a_node_divide_its_cards(monkeypatch, nodes, visible, taken):
    as_task(monkeypatch, 1, 2, nodes)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert take_place_in_job() == (1, 2) and os.environ["CUDA_VISIBLE_DEVICES"] == taken


def test_each_task_ends_without_the_others_and_reads_few_of_their_files(config, out, tmp_path, monkeypatch):
    read, read_bytes, arguments = [], Path.read_bytes, ("run", config, "--out", out, "--set", "reps=1500")
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    for index in range(3):
        as_task(monkeypatch, index, 5)
        assert "is done" in cli(*arguments, "--distributed").out
    assert read and not [path for path in read if path.suffix == ".parquet"]
    assert "is done" in cli(*arguments, "--coordinator", "127.0.0.1:1", "--process", "4/5").out
    assert "Report:" in cli(*arguments, "--process", "3/5").out
    rj.run(config, tmp_path / "plain", {"reps": 1500})
    assert_same_rows(stored_rows(out), stored_rows(tmp_path / "plain"))


def test_distributed_outside_a_cluster_is_refused(config, out, monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    assert "--shard I/N" in cli("run", config, "--out", out, "--distributed").err


@pytest.mark.slow
def test_a_cache_entry_that_was_cut_short_is_replaced(config, tmp_path):
    folder, arguments = tmp_path / "cache", ("run", config, "--dry-run")
    finish(start(*arguments, RLHF_JAX_CACHE=str(folder)))
    largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert "Warning" not in finish(start(*arguments, RLHF_JAX_CACHE=str(folder)))
    assert largest.stat().st_size > 100


def test_the_cache_keeps_its_newest_entries_and_touches_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 25)
    for age, name in enumerate(["a-cache", "b-cache", "c-cache", "notes"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (100 - age, 100 - age))
    cache._trim(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"a-cache", "b-cache", "notes"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_notebook_shows_progress_and_the_output_may_be_on_another_drive(config, out, monkeypatch, capsys):
    def relpath(path, start):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    with monkeypatch.context() as patched:
        patched.setattr("rich.console._is_jupyter", lambda: True)
        patched.setenv("TERM", "xterm-color")
        patched.setattr(os.path, "relpath", relpath)
        rj.run(config, out)
    assert "small on" in capsys.readouterr().err
    assert rj.replay(out, 0, "mle", {"n": 20}).fit.converged


def test_a_jax_without_the_experimental_name_gets_the_portable_path():
    code = """
import sys, jax, numpy
sys.modules["jax.experimental.scheduling_groups"] = None
import rlhf_jax as rj
assert abs(rj.fit(rj.Rankings(numpy.array([[[1.0], [0]]] * 3 + [[[0], [1]]]))).theta[0] - numpy.log(3)) < 1e-4
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_process_full_of_compiled_code_drops_old_programs_and_else_refuses(config, monkeypatch):
    rj.run(config)
    monkeypatch.setattr(programs, "share_of_mappings_used", lambda: programs._executable.cache_info().currsize)
    assert len(rj.run(config, overrides={"problem.d": 11}).summary) == 2
    monkeypatch.setattr(programs, "share_of_mappings_used", lambda: 1)
    with pytest.raises(rj.InputError, match="cannot hold more compiled programs"):
        rj.run(config, overrides={"problem.d": 10})
