import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from rlhf_jax.backend.target import Target, compiling_for
from rlhf_jax.sweep.running.allowance import share_of_mappings_used
from rlhf_jax.sweep.running.programs import forget_programs

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    # Most tests run small inputs once, so compiling is nearly all of their time. Some slow ones need the optimiser.
    level = int(config.getoption("markexpr") in ("optimised", "slow"))
    flags = (
        f"--xla_backend_optimization_level={level} --xla_cpu_parallel_codegen_split_count=1"  # a worker has one core
    )
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    gc.set_threshold(100_000)  # as the command line does, to trace faster


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    if share_of_mappings_used() > 0.6:
        jax.clear_caches()
        forget_programs()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("RLHF_JAX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are not part of this repository; set RLHF_JAX_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    os.environ["RLHF_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Kernels take a GPU's XLA forms, with tiles and groups of lanes so small that a test's input needs several."""
    monkeypatch.setattr("rlhf_jax.backend.accelerators.passes._BUSY_VALUES", 2**12)
    monkeypatch.setattr("rlhf_jax.backend.accelerators.passes._FEWEST_TILE_ROWS", 8)
    with compiling_for(Target("gpu")):
        yield


@pytest.fixture(params=["default", pytest.param("accelerator", marks=pytest.mark.slow)])
def in_each_form(request):
    if request.param == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
