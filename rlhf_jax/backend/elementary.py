"""Elementary functions to float32 accuracy, on the limited ranges that random numbers need."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

_SINE = np.array([(-1) ** i * math.tau ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(5, -1, -1)], "f")

_ROOT_HALF = np.float32(0.5**0.5)
_LOG_TWO = np.float32(355 / 512), np.float32(math.log(2) - 355 / 512)  # any exponent times the first is exact


def _log_tail() -> np.ndarray:
    """The coefficients of (log(1 + x) - x + x^2 / 2) / x^3, fitted so that the logarithm's relative error is even."""
    x = np.interp(np.polynomial.chebyshev.chebpts1(64), [-1, 1], [0.5**0.5 - 1, 2**0.5 - 1])
    tail = (np.log1p(x) - x + x**2 / 2) / x**3
    return np.polynomial.polynomial.polyfit(x, tail, 7, w=x**3 / np.log1p(x)).astype(np.float32)


_LOG_TAIL = _log_tail()


def sine(turn: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Of at most a quarter turn. XLA's own is not vectorised on CPUs."""
    return turn * functools.reduce(lambda value, coefficient: value * turn**2 + coefficient, _SINE)


def logarithm(value: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Of a positive normal number. XLA's own takes twice as long, since it also allows for every other kind."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    exponent = (bits - _ROOT_HALF.view(np.int32)) >> 23
    excess = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    # Estrin's scheme, whose products do not wait for each other.
    terms, power = list(jnp.asarray(_LOG_TAIL)), excess
    while len(terms) > 1:
        terms, power = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=True)], power * power
    doublings = exponent.astype(jnp.float32)
    return excess + (doublings * _LOG_TWO[1] + excess * excess * (excess * terms[0] - 0.5)) + doublings * _LOG_TWO[0]
