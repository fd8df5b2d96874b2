"""Work that only some lanes of a batch need. A *lane* is one member of a `vmap`.

Under `vmap`, `lax.cond` and `lax.while_loop` run their body for every lane as long as any lane needs it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from rlhf_jax.backend.loops import State, varying_with


def batch_axes(batched: Any) -> Any:
    """`in_axes` for the flags that a `custom_vmap` rule receives."""
    return jax.tree.map(lambda flag: 0 if flag else None, batched)


def for_every_lane(tree: Any, batched: Any, lanes: int) -> Any:
    """With a leading axis of lanes on the arrays that lack one."""
    return jax.tree.map(lambda leaf, flag: leaf if flag else lax.broadcast(leaf, (lanes,)), tree, batched)


def of_lanes(tree: Any, batched: Any, lanes: Int[Array, " width"] | None) -> Any:
    """Some lanes of each batched array, or all for None. Arrays that the lanes share stay as they are."""
    if lanes is None:
        return tree
    return jax.tree.map(lambda leaf, flag: jnp.take(leaf, lanes, axis=0, mode="clip") if flag else leaf, tree, batched)


def in_groups(
    needed: Bool[Array, " lanes"],
    width: int,
    compute: Callable[[Int[Array, " width"]], State],
    otherwise: State,
    reads: Any,
) -> State:
    """`otherwise`, with the needed lanes replaced by `compute(their numbers)`, for `width` of them at a time.

    The last group is filled up with a number that is out of range. `reads` is what `compute` closes over.
    """
    lanes = len(needed)
    places = jnp.cumsum(needed, dtype=jnp.int32)
    queue = jnp.full(lanes + width, lanes, jnp.int32)
    queue = queue.at[jnp.where(needed, places - 1, len(queue))].set(jnp.arange(lanes, dtype=jnp.int32), mode="drop")

    def visit(group: Array, results: State) -> State:
        members = lax.dynamic_slice_in_dim(queue, group * width, width)
        return jax.tree.map(lambda old, new: old.at[members].set(new, mode="drop"), results, compute(members))

    return lax.fori_loop(jnp.int32(0), -(-places[-1] // width), visit, varying_with(otherwise, (needed, reads)))
