"""Random numbers whose first n rows do not depend on how many are drawn, nor on the precision."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from rlhf_jax.backend.algebra.linalg import norm
from rlhf_jax.backend.elementary import logarithm, sine
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.threefry import Chances, uniform_pairs

_EXACT_BINOMIAL = 2**17  # JAX's float32 sampler has 4.5% too much variance at 1e7 trials
_SHORT_SEARCH = 32
THREEFRY = "threefry2x32"

ToTwo = Callable[[Chances, Chances], tuple]  # from two uniform numbers to two draws


@functools.partial(one_kernel, static=(1, 2, 3))
def _streams(key: UInt32[Array, " 2"], count: int, n: int, to_two: ToTwo) -> Float[Array, "2*count n"]:
    keys = jax.random.split(jax.random.wrap_key_data(key, impl=THREEFRY), count)
    return jnp.concatenate(to_two(*uniform_pairs(jax.random.key_data(keys), n)))


def _draw(key: PRNGKeyArray, shape: tuple[int, ...], to_two: ToTwo) -> Float[Array, "n ..."]:
    """The sample axis comes last in memory."""
    width, is_threefry = math.prod(shape[1:]), jax.random.key_impl(key) == THREEFRY
    words = jax.random.key_data(key) if is_threefry else jax.random.bits(key, (2,), jnp.uint32)
    return _streams(words, -(-width // 2), shape[0], to_two)[:width].reshape(shape[::-1]).astype(float).T


def _as_they_are(first: Chances, second: Chances) -> tuple[Array, ...]:
    return first, second


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "n ..."]:
    return _draw(key, shape, _as_they_are)


@one_kernel  # so that it is computed once for both draws
def _radius(chances: Chances) -> Chances:
    return jnp.sqrt(-2 * logarithm(chances))


def _box_muller(first: Chances, second: Chances) -> tuple[Array, ...]:
    radius, turn = _radius(first), second - 0.5
    complement = 0.25 - jnp.abs(turn)
    folded = 0.25 - jnp.abs(complement)
    return radius * sine(complement), radius * sine(jnp.where(turn < 0, -folded, folded))


def normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "n ..."]:
    """These draws are a large share of a sweep, and Box and Muller's method is over twice as fast as JAX's."""
    return _draw(key, shape, _box_muller)


@one_kernel  # two logarithms in one loop would wait for each other
def _minus_log(values: Float[Array, "..."]) -> Float[Array, "..."]:
    return -(logarithm if values.dtype == jnp.float32 else jnp.log)(values)


def exponential(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "n ..."]:
    return _minus_log(uniform(key, shape).T).T


def gumbel(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "n ..."]:
    return _minus_log(exponential(key, shape).T).T


def direction(key: PRNGKeyArray, d: int, sum_zero: bool = False) -> Float[Array, " d"]:
    """A uniformly random unit vector."""
    vector = normal(key, (d,))
    vector = vector - jnp.mean(vector) if sum_zero else vector
    return vector / norm(vector)


def pick(chance: Float[Array, "*n"], probs: Float[Array, "*n A"] | Float[Array, " A"]) -> Int[Array, "*n"]:
    """The category that a uniform number falls in. One of probability zero is never picked."""
    edges = jnp.cumsum(probs, axis=-1)
    level = (1 - chance) * edges[..., -1]
    if probs.ndim == 1 and len(probs) > _SHORT_SEARCH:
        return jnp.searchsorted(edges, level)
    return jnp.sum(edges < level[..., None], axis=-1, dtype=jnp.int32)


def index(key: PRNGKeyArray, shape: tuple[int, ...], count: int) -> Int[Array, "n ..."]:
    """Uniform integers below `count`."""
    return jax.random.randint(key, shape, 0, count, jnp.int32)


def distinct(key: PRNGKeyArray, sizes: Int[Array, " n"], count: int) -> Int[Array, "n count"]:
    """For each row, `count` different integers below its size, in random order."""
    chances = uniform(key, (len(sizes), count))

    def extend(slot: Array, chosen: Array) -> Array:
        # Draw among those left, then step over the ones taken, smallest first.
        left = sizes - slot
        drawn = jnp.minimum((chances[:, slot] * left).astype(jnp.int32), left - 1)
        skipped = jnp.sum(jnp.sort(chosen, axis=1) - jnp.arange(count) <= drawn[:, None], axis=1)
        return chosen.at[:, slot].set((drawn + skipped).astype(jnp.int32))

    return lax.fori_loop(0, count, extend, jnp.full((len(sizes), count), 2**30, jnp.int32))


def binomial(key: PRNGKeyArray, trials: Float[Array, " n"], chance: Float[Array, " n"]) -> Float[Array, " n"]:
    """Successes, summed over pieces that are small enough to be exact."""

    def add_piece(piece: Array, wins: Array) -> Array:
        size = jnp.clip(trials - piece * _EXACT_BINOMIAL, 0, _EXACT_BINOMIAL).astype(jnp.float32)
        return wins + jax.random.binomial(
            jax.random.fold_in(key, piece), size, chance.astype(jnp.float32), dtype=jnp.float32
        )

    pieces = jnp.ceil(jnp.max(trials) / _EXACT_BINOMIAL).astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), pieces, add_piece, jnp.zeros_like(chance))
