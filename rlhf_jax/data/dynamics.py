"""An environment laid out for the kernels, and one step through it in each direction."""

from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from rlhf_jax.backend.algebra.linalg import sum_of_products, weighted_rows
from rlhf_jax.backend.algebra.reductions import total
from rlhf_jax.backend.algebra.tiles import in_whole_vectors
from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.base.errors import free_of_faults
from rlhf_jax.data.mdp import MDP, Successors, center_env


@one_kernel
def _mean_of_listed(values: Float[Array, "*k S"], successors: Int[Array, "B A S"], probs: Array) -> Array:
    if values.ndim > 1:  # gathered together, the rows would be transposed and transposed back
        return lax.map(lambda row: _mean_of_listed(row, successors, probs), values)
    # XLA clamps every index, unless it can see that none is out of range. So the table is as long as the mask allows.
    length = 1 << (len(values) - 1).bit_length()
    reached = (
        with_idle_states(values, length)
        .at[successors & (length - 1)]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    return sum_of_products(probs, reached)


@one_kernel
def _mean_of_dense(values: Float[Array, "*k S"], probs: Float[Array, "B AS"]) -> Float[Array, "*k AS"]:
    return weighted_rows(values[..., : len(probs)], probs)


def with_idle_states(array: Shaped[Array, "... S"], states: int, value: float = 0) -> Shaped[Array, "... states"]:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, states - array.shape[-1])], constant_values=value)


class Dynamics(eqx.Module):
    """An MDP with the state axis last, unavailable actions masked and no large feature offset.

    If the MDP is invalid, `start` is NaN.
    """

    features: Float[Array, "d A S"]
    available: Bool[Array, "A S"] | None
    start: Float[Array, " S"]
    successors: Int[Array, "steps B A S"] | None
    probs: Float[Array, "steps B A S"] | None  # dense when there are no successor lists: B = S
    horizon: int = eqx.field(static=True)

    @classmethod
    def of(cls, env: MDP) -> "Dynamics":
        chex.assert_rank(env.features, 3)

        def arrange(table: Array) -> Array:
            table = table if env.available is None else jnp.where(env.available[..., None], table, 0)
            return table.reshape(-1, *table.shape[-3:]).transpose(0, 3, 2, 1)

        tables = jax.tree.map(arrange, env.transitions)
        successors, probs = tables if isinstance(tables, Successors) else (None, tables)
        return cls(
            arrange(center_env(env).features)[0],
            None if env.available is None else env.available.T,
            jnp.where(free_of_faults(env.faults()), env.start, jnp.nan),
            None if successors is None else jnp.clip(successors, 0, len(env.start) - 1),
            probs,
            env.horizon,
        )

    def padded(self) -> "Dynamics":
        """With idle states at the end, which are never reached, so that a CPU works on whole vectors."""
        states = in_whole_vectors(len(self.start))
        return jax.tree.map(lambda array: with_idle_states(array, states, array.dtype == bool), self)

    def tables(self, step: Int[Array, ""]) -> tuple[Any, Any]:
        """The successor lists, if any, and the probabilities at one step."""
        return jax.tree.map(lambda table: table[0 if len(table) == 1 else step], (self.successors, self.probs))

    def expect(self, values: Float[Array, "*k S"], step: Int[Array, ""]) -> Float[Array, "*k A S"]:
        """The mean of `values` over the state that follows each action."""
        successors, probs = self.tables(step)
        if probs is None:
            return jnp.zeros_like(values)[..., None, :]
        if successors is None:
            return _mean_of_dense(values, lax.collapse(probs, 1)).reshape(*values.shape[:-1], *probs.shape[1:])
        return _mean_of_listed(values, successors, probs)

    def push(self, flow: Float[Array, "A S"], step: Int[Array, ""]) -> Float[Array, " S"]:
        """The distribution of the next state."""
        successors, probs = self.tables(step)
        if probs is None:
            return flow[0]
        if successors is None:
            return with_idle_states(total(probs, flow), flow.shape[-1])
        arrivals = jnp.zeros_like(flow[0]).at[successors.ravel()]
        return arrivals.add((probs * flow).ravel(), mode="promise_in_bounds", wrap_negative_indices=False)

    def is_deterministic(self) -> Bool[Array, ""]:
        return jnp.array(True) if self.probs is None else jnp.all((self.probs == 0) | (self.probs == 1))
