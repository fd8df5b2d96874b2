"""What an accelerator would be given, checked on a machine that has none."""

import re

import equinox as eqx
import jax
import numpy as np
import pytest

import rlhf_jax as rj
from rlhf_jax.backend.one_kernel import has_kernels
from rlhf_jax.backend.target import Target, compiling_for
from rlhf_jax.simulation.replication import Measures
from rlhf_jax.sweep.config.loading import load_config, shipped_configs
from rlhf_jax.sweep.running.grouping import grouped, plan_tasks, signature
from rlhf_jax.sweep.running.programs import block_function, replication_function
from rlhf_jax.sweep.running.spans import Span


def assert_fit_for_accelerators(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "callback" not in "".join(re.findall(r"custom_call @(\w+)", text))
    assert not re.search(r"[<x]f64>", text)
    products = [
        line for line in text.splitlines() if "stablehlo.dot_general" in line or "stablehlo.convolution" in line
    ]
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_the_check_notices_a_default_precision_product():
    with pytest.raises(AssertionError):
        assert_fit_for_accelerators(lambda x: x @ x, np.ones((2, 2), np.float32))


def fit_and_plan(features):
    data = rj.Rankings(features)
    region = rj.confidence_set(rj.fit(data, bound=3.0), data)
    return rj.pessimistic_policy(rj.Bandit(features[:4], np.full(4, 0.25)), region, features[0, 0]).value


@pytest.mark.parametrize("transform", [jax.vmap, lambda function: jax.vmap(jax.grad(function))], ids=["vmap", "grad"])
def test_the_form_follows_the_platform_that_is_exported_for(transform):
    function, batch = jax.jit(transform(fit_and_plan)), np.ones((3, 30, 3, 2), np.float32)

    def asks_for_a_cpu_kernel(platform):
        return "xla_cpu_small_call" in jax.export.export(function, platforms=[platform])(batch).mlir_module()

    with compiling_for(Target("cpu")):
        expected = has_kernels()
    assert [asks_for_a_cpu_kernel(platform) for platform in ("cpu", "cuda", "tpu")] == [expected, False, False]


def test_a_network_that_is_traced_on_a_cpu_trains_at_full_precision_elsewhere():
    network = eqx.nn.MLP(2, "scalar", 4, 1, key=jax.random.key(0))
    assert_fit_for_accelerators(
        lambda features: rj.train(network, rj.Rankings(features), steps=2).loss, np.ones((5, 2, 2), np.float32)
    )


def tasks_of(config, series):
    measures = Measures((*config.metrics.values(), *config.theory.values()))
    return plan_tasks(series, {one.id: [Span(0, 1)] for one in series}, measures, reps=None)


def test_one_fit_serves_every_sample_size():
    config = load_config("kwise_efficiency")
    assert {len(task.replication.buckets) for task in tasks_of(config, config.series)} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_trial_lowers_for_cuda_and_tpu(as_on_an_accelerator, name):
    config = load_config(name)
    for same in grouped(tasks_of(config, config.series), lambda task: signature(task.replication)):
        replication, one = same[0].replication, np.ones(1, np.int32)
        block = block_function(replication_function(replication), 2, 64)
        assert_fit_for_accelerators(
            block, jax.tree.leaves(eqx.filter(replication, eqx.is_array)), np.uint32(0), one, one
        )
