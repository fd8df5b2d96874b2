"""Long data in blocks of rows, so that a CPU makes each block's many passes within its cache."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, Vector, as_float
from rlhf_jax.backend.loops import block_of_rows, varying_with
from rlhf_jax.data.ranking_table import RankingTable, check_shapes, tabulate
from rlhf_jax.data.rankings import Rankings, row_weights
from rlhf_jax.likelihoods.objectives.table import RewardObjective, TableObjective

_BLOCK_BYTES = 2**18
_FEWEST_BLOCKS = 16


class BlockedObjective(RewardObjective):
    blocks: TableObjective  # every array has a leading axis of blocks

    def _first(self) -> TableObjective:
        return jax.tree.map(lambda leaf: leaf[0], self.blocks)

    def origin(self) -> Vector:
        return self._first().origin()

    @property
    def is_wide(self) -> bool:
        return self._first().is_wide

    def least_weight(self) -> Scalar:
        return jnp.min(jax.vmap(type(self.blocks).least_weight)(self.blocks))

    def margin(self, step: Vector) -> Scalar:
        return jnp.max(jax.vmap(lambda block: block.margin(step))(self.blocks))  # a loop would copy each block

    def is_invariant(self, direction: Vector) -> Bool[Array, ""]:
        return jnp.all(lax.map(lambda block: block.is_invariant(direction), self.blocks))

    def compute_typical_curvatures(self) -> Vector:
        return jnp.sum(lax.map(lambda block: block.compute_typical_curvatures(), self.blocks), axis=0)

    def loss(self, theta: Vector) -> Scalar:
        return jnp.sum(lax.map(lambda block: block.loss(theta), self.blocks))

    def gradient(self, theta: Vector) -> Vector:
        return jnp.sum(lax.map(lambda block: block.gradient(theta), self.blocks), axis=0)

    def derivatives(self, theta: Vector) -> tuple[Vector, Matrix]:
        # The gradient decides the estimate, so its parts are kept and added in a tree, which rounds far less.
        def add(total: Matrix, block: TableObjective) -> tuple[Matrix, Vector]:
            gradient, hessian = block.derivatives(theta)
            return total + hessian, gradient

        zeros = varying_with(jnp.outer(self.origin(), self.origin()), (self, theta))
        hessian, gradients = lax.scan(add, zeros, self.blocks)
        return jnp.sum(gradients, axis=0), hessian


def in_blocks(objective_of: Callable[[RankingTable], TableObjective], data: Rankings, terms: int) -> RewardObjective:
    """The objective on `data`, whose rows each have `terms` feature vectors."""
    check_shapes(data)
    if data.features is None or data.items is not None:
        return objective_of(tabulate(data))
    features = as_float(data.features)
    rows, dim = len(features), max(features.shape[2], 1)
    # A block must also hold more values than the Hessian, or adding to that would dominate.
    count = rows // max(_BLOCK_BYTES // (terms * dim * features.dtype.itemsize), 4 * dim // terms, 64)
    if count < _FEWEST_BLOCKS:
        return objective_of(tabulate(data))
    count = next((even for even in range(count, 2 * count) if rows % even == 0), count)
    size = -(-rows // count)

    def block(index: Array) -> TableObjective:
        start, new = block_of_rows(index, size, rows)
        part = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(jnp.asarray(column), start, size), data)
        if count * size > rows:
            part = dataclasses.replace(part, weight=jnp.where(new, row_weights(part, features.dtype), 0))
        return objective_of(tabulate(part))

    return BlockedObjective(lax.map(block, jnp.arange(count)))
