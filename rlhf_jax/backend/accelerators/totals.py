"""What a pass over the rows of a data set gives, in whichever form it runs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


class Totals(NamedTuple):
    largest: Float[Array, "*lanes"]  # a maximum over the rows, of values that are not negative
    sums: Any

    def plus(self, other: "Totals") -> "Totals":
        return Totals(jnp.maximum(self.largest, other.largest), jax.tree.map(jnp.add, self.sums, other.sums))


# From the columns of some rows, and the arguments, to their totals.
TileFunction = Callable[[Any, Any], Totals]

# From one row's columns and the arguments, both unrolled, to the value whose maximum is wanted and then those to sum.
# It is elementwise, so the caller decides whether rows or lanes lie along its vectors.
RowFunction = Callable[[Any, Any], list[Array]]


def reduced_together(terms: Sequence[Array], join: Callable = operator.add, first_axis: int = 0) -> Sequence[Array]:
    """Each term's total over the axes from `first_axis` on. In one reduction, the terms are never stored."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda left, right: list(map(join, left, right)), range(first_axis, terms[0].ndim))
