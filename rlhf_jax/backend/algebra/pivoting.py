"""Cholesky factorisation with diagonal pivoting, which reveals the rank of a positive semidefinite matrix."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rlhf_jax.backend.algebra.linalg import Matrix, Vector, diagonal, matmul
from rlhf_jax.backend.loops import iterate, varying_with

# Pivots per update of the Schur complement, which is then one matrix product.
_PANEL_WIDTH = 64
# Threshold pivoting: a residual within this factor of the largest is as good a pivot, so the scale can decide.
_PIVOT_THRESHOLD = 0.25


class _Panel(NamedTuple):
    rows: Float[Array, "width d"]  # of the transposed factor
    residuals: Vector  # the diagonal of the Schur complement
    is_pivot: Bool[Array, " d"]


@functools.partial(jax.jit, static_argnames="tolerance")
def select_pivot_columns(matrix: Matrix, scales: Vector, tolerance: float) -> Bool[Array, " d"]:
    """A mask of independent columns, which leave no other column a squared residual above `tolerance`.

    Args:
        matrix: positive semidefinite, and equilibrated to a unit diagonal.
        scales: the norms of the columns before equilibration. Preferring large ones keeps the coefficients small with
            which the pivot columns express the others.
        tolerance: the largest diagonal entry of the Schur complement that counts as zero.
    """
    dim = len(matrix)
    empty_rows = jnp.zeros((min(dim, _PANEL_WIDTH), dim), matrix.dtype)

    def find_eligible(panel: _Panel) -> Bool[Array, " d"]:
        return ~panel.is_pivot & (panel.residuals > tolerance)

    def factor_panel(state: tuple[Matrix, _Panel]) -> tuple[Matrix, _Panel]:
        complement, previous = state

        def eliminate_column(row_index: Array, panel: _Panel) -> _Panel:
            residuals = jnp.where(find_eligible(panel), panel.residuals, 0)
            is_stable = residuals >= _PIVOT_THRESHOLD * jnp.max(residuals)
            index = jnp.argmax(jnp.where(is_stable, jnp.sqrt(residuals) * scales, 0))
            pivot = residuals[index]
            column = complement[index] - matmul(panel.rows[:, index], panel.rows)
            row = jnp.where(pivot > 0, column / jnp.sqrt(pivot), 0)
            return _Panel(
                lax.dynamic_update_index_in_dim(panel.rows, row, row_index, 0),
                panel.residuals - row**2,
                panel.is_pivot | (jnp.arange(dim) == index) & (pivot > 0),
            )

        empty = varying_with(previous._replace(rows=empty_rows), (complement, scales))
        panel = lax.fori_loop(0, len(empty_rows), eliminate_column, empty)
        return complement - matmul(panel.rows.T, panel.rows), panel

    first = matrix, _Panel(empty_rows, diagonal(matrix), jnp.zeros(dim, bool))
    if dim <= _PANEL_WIDTH:
        return factor_panel(first)[1].is_pivot
    return iterate(lambda state: jnp.any(find_eligible(state[1])), factor_panel, first, scales)[1].is_pivot
