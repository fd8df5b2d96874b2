"""Comparison data, laid out for the kernels."""

import dataclasses
from typing import Any, overload

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from rlhf_jax.backend.algebra.linalg import Matrix, Vector, as_float, combine, einsum, sum_of_products
from rlhf_jax.backend.gaps import gaps_of_rows, gaps_to_first
from rlhf_jax.base.errors import InputError
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.rankings import Rankings, refuse_lossy_fields, row_weights

MAX_COEFFICIENTS = 8192  # the solver forms a dense Hessian

_EXACT_PART = 2**12


class RankingTable(eqx.Module):
    """Rankings with the sample axis last and padding made harmless.

    An invalid row has a NaN weight. A size or depth of None means K, and a weight of None one.
    """

    gaps: Float[Array, "d K-1 n"]  # the winner's features less those of each later item; zero on padding
    items: Int[Array, "K n"] | None
    num_items: int = eqx.field(static=True)
    size: Int[Array, " n"] | None
    depth: Int[Array, " n"] | None
    weight: Float[Array, " n"] | None
    extras: dict[str, Shaped[Array, "... n"]] | None = None
    extra_parameters: int = eqx.field(default=0, static=True)  # entries of theta after those of the reward

    @property
    def shape(self) -> tuple[int, int]:
        """(K, n)."""
        return self.gaps.shape[1] + 1, self.gaps.shape[2]

    @property
    def offered(self) -> Bool[Array, "K n"] | None:
        return None if self.size is None else jnp.arange(self.shape[0])[:, None] < self.size

    @property
    def ranked(self) -> Bool[Array, "K n"] | None:
        return None if self.depth is None else jnp.arange(self.shape[0])[:, None] < self.depth

    def cleaned(self) -> "RankingTable":
        """With zeros for the gaps of padding, and for those that are not finite in a row of weight zero."""
        gaps = self.gaps if self.offered is None else masked(self.gaps, self.offered[1:])
        if self.weight is not None:
            # Finite features stay, so that the derivative in a weight of zero is right.
            gaps = jnp.where(jnp.isfinite(gaps) | (self.weight != 0), gaps, 0)
        return dataclasses.replace(self, gaps=gaps)

    @property
    def features(self) -> Float[Array, "d K n"]:
        """Relative to each query's first item."""
        return jnp.pad(-self.gaps, ((0, 0), (1, 0), (0, 0)))

    def origin(self) -> Vector:
        return jnp.zeros(len(self.gaps) + self.num_items + self.extra_parameters, self.gaps.dtype)

    def extra_of(self, theta: Vector) -> Float[Array, " extra"]:
        return theta[len(theta) - self.extra_parameters :]

    def rewards(self, theta: Vector) -> Float[Array, "K n"]:
        """Rewards relative to each query's first item; zero on padding."""
        return jnp.pad(-self.margins(theta), ((1, 0), (0, 0)))

    def margins(self, theta: Vector) -> Float[Array, "K-1 n"]:
        """The first item's reward less that of each later one."""
        margins = combine(theta[: len(self.gaps)], self.gaps)
        if self.items is None:
            return margins
        effects = theta[len(self.gaps) :][self.items]
        return margins + (effects[0] - effects[1:])

    def slot_products(self, matrix: Matrix) -> Float[Array, "K K n"]:
        """x' matrix y for the features x and y of every two slots, item indicators included."""
        dim, features = len(self.gaps), self.features
        products = (
            sum_of_products(features[:, :, None], einsum("ab,bkn->akn", matrix[:dim, :dim], features)[:, None])
            if dim
            else 0
        )
        if self.items is None:
            return jnp.asarray(products)
        mixed = einsum("akn,lna->kln", features, matrix[dim:, :dim][self.items])
        return products + mixed + mixed.swapaxes(0, 1) + matrix[dim:, dim:][self.items[:, None], self.items]

    def weighted(self, values: Float[Array, "... n"]) -> Float[Array, "... n"]:
        return values if self.weight is None else values * self.weight

    def gap_weights(self) -> Float[Array, "K-1 n"]:
        """The weight of each gap's row, and zero on padding."""
        weights = self.weighted(jnp.ones(self.gaps.shape[1:], self.gaps.dtype))
        return weights if self.offered is None else masked(weights, self.offered[1:])

    def sizes(self) -> Float[Array, " n"]:
        offered = jnp.ones(self.shape, bool) if self.offered is None else self.offered
        return jnp.sum(offered, axis=0, dtype=self.gaps.dtype)

    def stages(self) -> Bool[Array, "K-1 n"] | None:
        """Whether each position is a choice that was made: ranked, and with a rival left."""
        return both(
            None if self.offered is None else self.offered[1:], None if self.ranked is None else self.ranked[:-1]
        )


@overload
def both(a: Bool[Array, "..."], b: Bool[Array, "..."] | None) -> Bool[Array, "..."]: ...
@overload
def both(a: None, b: Bool[Array, "..."] | None) -> Bool[Array, "..."] | None: ...
def both(a: Bool[Array, "..."] | None, b: Bool[Array, "..."] | None) -> Bool[Array, "..."] | None:
    return b if a is None else a if b is None else a & b


def masked(values: Float[Array, "..."], mask: Bool[Array, "..."] | None) -> Float[Array, "..."]:
    return values if mask is None else jnp.where(mask, values, 0)


def count_coefficients(data: Rankings) -> int:
    return (0 if data.features is None else data.features.shape[2]) + (0 if data.items is None else data.num_items or 0)


def check_shapes(data: Rankings) -> None:
    rows, slots = data.shape
    if slots < 2:
        raise InputError(f"A query needs at least 2 items, but the data have K = {slots}.")
    if (dim := count_coefficients(data)) > MAX_COEFFICIENTS:
        raise InputError(f"{dim:,} coefficients exceed the limit of {MAX_COEFFICIENTS:,}. Use fewer features or items.")
    chex.assert_shape([x for x in (data.size, data.depth, data.weight, data.cluster) if x is not None], (rows,))
    chex.assert_shape(jax.tree.leaves(data.extras), (rows, ...))
    if data.items is not None:
        chex.assert_shape(data.items, (rows, slots))
        if not jnp.issubdtype(data.items.dtype, jnp.integer):
            raise InputError(f"Item ids must be integers, not {data.items.dtype}.")


def _exact_gaps(data: Rankings, by_rows: bool = False) -> Float[Array, "d K-1 n"]:
    """Large integers are split first, since as floats they would lose their differences to a common offset."""
    refuse_lossy_fields(data, "features")
    features: Any = data.features
    gaps_of = gaps_of_rows if by_rows else gaps_to_first
    if not jnp.issubdtype(features.dtype, jnp.integer) or features.dtype.itemsize < 4:
        return gaps_of(as_float(features))
    high, low = jnp.divmod(features, _EXACT_PART)
    return gaps_of(as_float(high)) * _EXACT_PART + gaps_of(as_float(low))


class RankingsWithGaps(Rankings):
    """Rankings whose gaps are already known, so that a fit, its set and fits to their prefixes share one copy."""

    gaps: Float[Array, "n K-1 d"] | None = None
    # A buffer whose rows in use come first, and may be far fewer than it holds. No device then reads the others.
    is_filling: bool = eqx.field(default=False, static=True)


def known_gaps(data: Data) -> Float[Array, "n K-1 d"] | None:
    """What `RankingsWithGaps` holds, for the data that have features."""
    return _exact_gaps(data).T if isinstance(data, Rankings) and data.features is not None else None


def with_gaps(data: Data, gaps: Float[Any, "n K-1 d"] | None) -> Any:
    """The data with these gaps in place of any that they have. Code that changes the features must not get them."""
    if not isinstance(data, Rankings):
        return data
    fields = {field.name: getattr(data, field.name) for field in dataclasses.fields(Rankings)}
    return Rankings(**fields) if gaps is None else RankingsWithGaps(**fields, gaps=gaps, is_filling=is_filling(data))


def is_filling(data: Data) -> bool:
    return isinstance(data, RankingsWithGaps) and data.is_filling


def tabulate(data: Rankings, extra_parameters: int = 0, by_rows: bool = False) -> RankingTable:
    """Check the shapes, and lay the data out for the kernels. `by_rows` is for a caller that transposes them back."""
    return uncleaned_table(data, extra_parameters, by_rows).cleaned()


def uncleaned_table(data: Rankings, extra_parameters: int = 0, by_rows: bool = False) -> RankingTable:
    """The gaps of padding and of rows of weight zero may still hold anything."""
    check_shapes(data)
    refuse_lossy_fields(data, "items", "size", "depth", "weight")
    rows, slots = data.shape
    position = jnp.arange(slots)[:, None]
    offered = None if data.size is None else position < data.size
    checks = [] if data.size is None else [(data.size >= 0) & (data.size <= slots)]
    checks += [value >= 0 for value in (data.depth, data.weight) if value is not None]

    if data.features is None:
        gaps = jnp.zeros((0, slots - 1, rows), as_float(0 if data.weight is None else data.weight).dtype)
    elif isinstance(data, RankingsWithGaps) and data.gaps is not None:
        gaps = data.gaps.T
    else:
        gaps = _exact_gaps(data, by_rows)
    items = None
    if data.items is not None:
        items = jnp.asarray(data.items, int).T
        items = items if offered is None else jnp.where(offered, items, items[0])
        known = (items >= 0) & (items < (data.num_items or 0))
        checks.append(jnp.all(known | (position >= (slots if data.size is None else data.size)), axis=0))
        items = jnp.where(known, items, 0)

    weight = None
    if checks:
        weight = row_weights(data)
        weight = jnp.where(jnp.all(jnp.stack(checks), axis=0) | (weight == 0), weight, jnp.nan)
        weight = (weight if data.depth is None else weight * (data.depth > 0)).astype(gaps.dtype)
    # A slot lies below a count exactly when it lies below that count rounded up.
    size, depth = (
        None if count is None else jnp.minimum(jnp.ceil(as_float(count)), slots).astype(jnp.int32)
        for count in (data.size, data.depth)
    )
    count, extras = 0 if items is None else data.num_items or 0, jax.tree.map(jnp.transpose, data.extras)
    return RankingTable(gaps, items, count, size, depth, weight, extras, extra_parameters)
