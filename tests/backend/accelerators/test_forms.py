"""A batch gets the same answers in the CPU's form, in an accelerator's XLA form and from the Mosaic kernel."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlhf_jax as rj
from rlhf_jax.backend import draws
from rlhf_jax.backend.accelerators import mosaic
from rlhf_jax.backend.accelerators.passes import pass_by_tiles
from rlhf_jax.backend.accelerators.totals import Totals
from rlhf_jax.backend.ordering import reordered
from rlhf_jax.backend.target import Target, compiling_for
from tests import oracles

LANES = mosaic.BLOCK_LANES + 2
OUTLIER_INDEX = 6
LOSSES = [(2, rj.PlackettLuce()), (3, rj.PlackettLuce()), (3, rj.PairwiseSplit())]
LOSS_NAMES = ["pairs", "plackett_luce", "split"]


@contextlib.contextmanager
def in_the_cpu_form():
    with jax.default_device(jax.devices("cpu")[0]), compiling_for(Target("cpu")):
        yield


def hard_batch(rng, slots, rows=11):
    """Ragged, partly ranked and weighted rows of every length, with a hard input in each of the first lanes."""
    features = np.stack([oracles.ranked(rng, rows, slots, 2, norm=0.5) for _ in range(LANES)]).astype(np.float32)
    size, depth = rng.integers(2, slots + 1, (LANES, rows)), rng.integers(1, slots + 1, (LANES, rows))
    weight = rng.uniform(0.5, 2, (LANES, rows)) * (np.arange(rows) < rng.integers(5, rows + 1, (LANES, 1)))
    features[0] *= 1e6
    features[1] *= 1e-6
    features[2] += 2000
    features[3, ..., 1] = 2 * features[3, ..., 0]  # collinear
    features[4, ..., 1] = 7  # constant
    features[5, :, 0, 0] += 50  # separated
    features[OUTLIER_INDEX, 0, 0, 0] = 1e6
    features[7, 0, 0, 0], features[8, 0, 0, 0] = np.nan, np.inf
    weight[9, 0], weight[10, 0], weight[11, 0], weight[12] = -1, np.nan, 1e3, 0
    size[13, 0] = slots + 1
    features[(np.arange(slots) >= size[..., None]) | (weight == 0)[..., None]] = np.nan
    return rj.Rankings(features, size=size, depth=depth, weight=weight.astype(np.float32))


def assert_fits_as_on_a_cpu(data, likelihood, **settings):
    def fit_all():
        return jax.jit(jax.vmap(lambda one: rj.fit(one, likelihood, **settings)))(data)

    found = fit_all()
    with in_the_cpu_form():
        expected = fit_all()
    assert_array_equal(found.status, expected.status)
    good = np.asarray(expected.converged)
    theta, expected_theta = np.asarray(found.theta)[good], np.asarray(expected.theta)[good]
    assert (np.abs(theta - expected_theta) <= 1e-4 * np.abs(expected_theta).max(axis=1, keepdims=True)).all()
    return [rj.Status(status) for status in expected.status.tolist()]


@pytest.mark.parametrize(("slots", "likelihood"), LOSSES, ids=LOSS_NAMES)
@pytest.mark.parametrize("form", ["as_on_an_accelerator", "with_mosaic"])
def test_hard_inputs_in_one_batch(request, rng, form, slots, likelihood):
    request.getfixturevalue(form)
    statuses = assert_fits_as_on_a_cpu(hard_batch(rng, slots), likelihood)
    assert statuses.pop(OUTLIER_INDEX) in (rj.Status.CONVERGED, rj.Status.ILL_CONDITIONED)
    assert set(statuses) == {rj.Status.CONVERGED, rj.Status.NO_FINITE_ESTIMATE, rj.Status.INVALID_INPUT}
    if form == "with_mosaic":
        assert mosaic._VERDICTS and not mosaic.refusals()


@pytest.mark.parametrize(("slots", "likelihood"), LOSSES, ids=LOSS_NAMES)
def test_the_mosaic_kernels_sums_match_the_oracle(with_mosaic, rng, slots, likelihood):
    features, thetas = oracles.ranked(rng, 9, slots, 3).astype(np.float32), rng.normal(size=(LANES, 3)).astype("f")
    objective = likelihood.objective(rj.Rankings(features))  # without weights, and shared by all the lanes
    gradients, hessians = jax.jit(jax.vmap(objective.derivatives))(thetas)
    choices = list(oracles.choices(features, split=isinstance(likelihood, rj.PairwiseSplit)))
    for theta, gradient, hessian in zip(thetas, gradients, hessians, strict=True):
        _, expected_gradient, expected_hessian = oracles.loss_and_derivatives(theta, choices)
        assert_allclose(gradient, expected_gradient, atol=2e-5)
        assert_allclose(hessian, expected_hessian, atol=2e-5)
    assert mosaic._VERDICTS and not mosaic.refusals()


@pytest.mark.slow
def test_the_mosaic_kernel_under_a_ball_and_grad_and_under_a_second_vmap(with_mosaic, rng):
    features = np.stack([oracles.ranked(rng, 6, 2, 2) for _ in range(LANES)]).astype(np.float32)

    def first_entry(one, ridge):
        return rj.fit(rj.Rankings(one), bound=1.0, ridge=ridge).theta[0]

    def hessian(one, theta):
        return rj.PlackettLuce().objective(rj.Rankings(one)).derivatives(theta)[1]

    def both():
        slopes = jax.jit(jax.vmap(jax.grad(first_entry, 1), (0, None)))(features, 0.5)
        return slopes, jax.jit(jax.vmap(jax.vmap(hessian, (0, None)), (None, 0)))(features, jnp.eye(2))

    found = both()
    with in_the_cpu_form():
        for part, expected in zip(found, both(), strict=True):
            assert_allclose(part, expected, atol=1e-4)
    assert mosaic._VERDICTS and not mosaic.refusals()


@pytest.mark.slow
def test_the_mosaic_kernel_under_shard_map_with_float64_enabled(with_mosaic, x64, rng):
    features = np.stack([oracles.ranked(rng, 6, 2, 2) for _ in range(LANES)]).astype(np.float32)
    fit_all = jax.vmap(lambda one: rj.fit(rj.Rankings(one), ridge=1.0).theta)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("reps",))
    found = jax.jit(jax.shard_map(fit_all, mesh=mesh, in_specs=jax.P("reps"), out_specs=jax.P("reps")))(features)
    with in_the_cpu_form():
        assert_allclose(found, fit_all(features), atol=1e-5)
    assert mosaic._VERDICTS and not mosaic.refusals()


def wrong_sums(kind, in_use, *arrays):
    return Totals(jnp.ones(len(in_use)), jnp.ones((len(in_use), mosaic._count_values(kind) - 1)))


def no_kernel(*_):
    raise RuntimeError("no code for this card\nand a long log")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(wrong_sums, "its sums differ from XLA's"), (no_kernel, "RuntimeError: no code for this card")],
)
def test_a_kernel_that_fails_its_trial_is_not_used(with_mosaic, monkeypatch, rng, kernel, reason):
    monkeypatch.setattr(mosaic, "_mosaic_pass", kernel)
    assert_fits_as_on_a_cpu(hard_batch(rng, 2), rj.PlackettLuce())
    assert mosaic.refusals() == [reason]


def test_a_pass_reads_neither_the_padding_nor_the_lanes_that_have_ended(as_on_an_accelerator):
    def total(values, _):
        return Totals(jnp.max(values), jnp.sum(values))

    def one_pass(values, in_use):
        return pass_by_tiles(total, lambda tile, mask: jnp.where(mask, 0, tile), 8, values, (), in_use).sums

    in_use = np.where(np.arange(400) % 3, 0, 16)
    values = np.where(np.arange(1000) < in_use[:, None], 1.0, np.nan)
    assert_array_equal(jax.vmap(one_pass)(values, in_use), in_use)


@pytest.mark.parametrize("slots", [2, 9, 20, 40])
@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_items_are_ordered_as_by_a_stable_sort(rng, platform, slots):
    columns, utilities = rng.normal(size=(2, slots, 50)).astype("f"), rng.integers(0, slots, (slots, 50)).astype("f")
    utilities[1, 0], utilities[:2, 1] = np.nan, -np.inf
    expected = np.take_along_axis(columns, np.argsort(-utilities, axis=0, kind="stable")[None], axis=1)
    expected[..., 0] = -1
    with compiling_for(Target(platform)):
        assert_array_equal(jax.jit(reordered, static_argnums=2)(columns, utilities, -1), expected)


def test_the_draws_keep_their_bits(as_on_an_accelerator):
    def draw():
        return jax.vmap(lambda seed: draws.uniform(jax.random.key(seed), (50, 3)))(np.arange(4))

    found = draw()
    with in_the_cpu_form():
        assert_array_equal(found, draw())
