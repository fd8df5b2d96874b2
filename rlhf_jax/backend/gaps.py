"""Moving features from the user's layout to the kernels', which has the rows last."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rlhf_jax.backend.one_kernel import one_kernel
from rlhf_jax.backend.specialising import specialised
from rlhf_jax.backend.target import on_cpu

_TILE = 16
_SHORT_ROW = 63  # features of one query, up to which tiles gain nothing


def gaps_of_rows(features: Float[Array, "n K d"]) -> Float[Array, "d K-1 n"]:
    """`gaps_to_first`, with the order in memory left to XLA."""
    columns = features.T
    return columns[:, :1] - columns[:, 1:]


@one_kernel
def _gaps_by_tiles(features: Float[Array, "n K d"]) -> Float[Array, "d K-1 n"]:
    """A few rows at a time, since XLA's own transposing loop misses a CPU's cache on every read."""

    def move(tile: Array, gaps: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(features, tile * _TILE, _TILE)  # the last tile overlaps the one before
        return lax.dynamic_update_slice_in_dim(gaps, gaps_of_rows(rows), tile * _TILE, 2)

    return lax.fori_loop(0, -(-len(features) // _TILE), move, jnp.zeros_like(gaps_of_rows(features)))


# Differentiated tile by tile, the loop would make a whole array of zeros for each.
@functools.partial(specialised, portable=gaps_of_rows)
def gaps_to_first(features: Float[Array, "n K d"]) -> Float[Array, "d K-1 n"]:
    """The features of each query's first item less those of each later one."""
    tiled = on_cpu() and len(features) >= _TILE and features[0].size > _SHORT_ROW
    return (_gaps_by_tiles if tiled else gaps_of_rows)(features)
