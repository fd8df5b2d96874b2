"""The two words of `jax.random.split`, as uniform numbers.

JAX's own Threefry is a loop over whole arrays on a CPU. These rounds stay in registers.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, UInt32

from rlhf_jax.backend.loops import varying_with
from rlhf_jax.backend.one_kernel import has_stages, one_kernel, stage
from rlhf_jax.backend.specialising import specialised

Keys = UInt32[Array, "streams 2"]
Chances = Float[Array, "streams n"]

_TILE = 64
_FEWEST_IN_TILES = 2**10  # pairs, below which tiles save too little to be worth compiling


def _chances(key: UInt32[Array, "... 2"], counters: UInt32[Array, " n"], between_turns: Callable) -> list[Array]:
    schedule = key[..., :1], key[..., 1:], key[..., :1] ^ key[..., 1:] ^ np.uint32(0x1BD11BDA)
    left, right = schedule[0], schedule[1] + counters
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            left = left + right
            right = left ^ (right << bits | right >> 32 - bits)
        left, right = between_turns((left + schedule[turn % 3], right + (schedule[(turn + 1) % 3] + turn)))
    return [((word >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23 for word in (left, right)]


@functools.partial(one_kernel, static=1)
def _at_once(keys: Keys, n: int) -> Complex[Array, "streams n"]:
    """A complex result has the rounds computed once for both words."""
    return lax.complex(*_chances(keys, jnp.arange(n, dtype=jnp.uint32), lambda words: words))


@functools.partial(one_kernel, static=1)
def _in_tiles(keys: Keys, n: int) -> list[Chances]:
    """Each round waits for the last. If several vectors take each turn before any goes on, their waits overlap."""
    tiles = -(-n // _TILE)

    def fill(number: Array, both: list[Chances]) -> list[Chances]:
        stream, start = lax.div(number, tiles), jnp.minimum(lax.rem(number, tiles) * _TILE, n - _TILE)
        counters = start.astype(jnp.uint32) + jnp.arange(_TILE, dtype=jnp.uint32)
        drawn = _chances(keys[stream], counters, stage)
        return [
            lax.dynamic_update_slice(whole, tile[None], (stream, start), allow_negative_indices=False)
            for whole, tile in zip(both, drawn, strict=True)
        ]

    blank = varying_with([jnp.zeros((len(keys), n), jnp.float32)] * 2, keys)
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(keys) * tiles), fill, blank)


@specialised
def uniform_pairs(keys: Keys, n: int) -> list[Chances]:
    """Two arrays of numbers strictly inside (0, 1)."""
    if has_stages() and n >= _TILE and len(keys) * n >= _FEWEST_IN_TILES:
        return _in_tiles(keys, n)
    pairs = _at_once(keys, n)
    return [pairs.real, pairs.imag]
