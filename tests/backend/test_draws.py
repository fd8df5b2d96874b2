"""The parts of a draw whose form depends on the release, against JAX's own generator and NumPy's logarithm."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rlhf_jax.backend import draws
from rlhf_jax.backend.elementary import logarithm

KEY = jax.random.key(0)


@pytest.mark.parametrize("n", [100, 1001])  # the larger is drawn in tiles, where the release allows
def test_uniform_draws_are_the_words_of_jax_own_threefry(n):
    words = np.stack([jax.random.key_data(jax.random.split(stream, n)) for stream in jax.random.split(KEY, 3)])
    expected = ((words >> 9) + 0.5) / 2**23
    assert_allclose(draws.uniform(KEY, (n, 6)), expected.transpose(1, 2, 0).reshape(n, 6), rtol=1e-7)


def test_draws_are_their_formulas_of_the_uniform_numbers():
    first, second = np.hsplit(np.asarray(draws.uniform(KEY, (1001, 4)), float), 2)
    radius, angle = np.sqrt(-2 * np.log(first)), 2 * np.pi * (second - 0.5)
    assert_allclose(
        draws.normal(KEY, (1001, 4)), np.hstack([radius * np.cos(angle), radius * np.sin(angle)]), atol=1e-6
    )
    assert_allclose(draws.gumbel(KEY, (1001, 4)), -np.log(-np.log(np.hstack([first, second]))), atol=1e-6)


def test_the_logarithm_is_within_one_last_place_on_every_number_that_a_draw_can_give_it():
    chances = ((np.arange(2**23) + 0.5) / 2**23).astype(np.float32)
    for values in (chances, -np.log(chances)):
        exact = np.log(values.astype(float))
        assert np.all(
            np.abs(np.asarray(jax.jit(logarithm)(values)) - exact) <= np.spacing(np.abs(exact).astype(np.float32))
        )
