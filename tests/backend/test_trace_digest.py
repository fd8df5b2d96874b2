import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from rlhf_jax.backend.trace_digest import hash_trace


def hash_function(function):
    return hash_trace(jax.make_jaxpr(function)(np.float32(1)))


def create_table(value):
    """Printing an array of this length omits the entry that varies."""
    table = np.zeros(5000, np.float32)
    table[2500] = value
    return table


def create_custom_jvp(value):
    function = jax.custom_jvp(lambda x: x * value)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0] * value))
    return function


def create_sampler(seed):
    key = jax.random.key(seed)
    return lambda x: x + jax.random.normal(key)


FACTORIES = {
    "last bit of a scalar": lambda value: lambda x: x * (1 + np.float32(value * 2**-23)),
    "array": lambda value: lambda x: x * create_table(value),
    "array in jit": lambda value: jax.jit(lambda x: x * jnp.asarray(create_table(value))),
    "loop body": lambda value: lambda x: lax.fori_loop(0, 3, lambda _, y: y + value, x),
    "branch": lambda value: lambda x: lax.cond(x > 9, lambda: x * value, lambda: x),
    "static parameter": lambda value: lambda x: lax.integer_pow(x, 2 + value),
    "operand order": lambda value: lambda x: lax.sub(*[jnp.exp(x), x][:: 1 if value == 1 else -1]),
    "key": create_sampler,
    "custom_jvp": create_custom_jvp,
}


@pytest.mark.parametrize("create_function", FACTORIES.values(), ids=FACTORIES)
def test_digest_depends_on_values_and_not_on_object_identity(create_function):
    first, same, other = (hash_function(create_function(value)) for value in (1, 1, 2))
    assert first == same and first.digest != other.digest and not first.has_external_calls


def test_digest_ignores_function_names():
    def double(x):
        return 2 * x

    assert hash_function(jax.jit(double)) == hash_function(jax.jit(lambda y: 2 * y))


def test_only_callbacks_that_return_values_are_external_calls():
    assert hash_function(jax.jit(lambda x: jax.pure_callback(np.sin, x, x))).has_external_calls
    assert not hash_function(lambda x: jax.debug.callback(print, x)).has_external_calls
