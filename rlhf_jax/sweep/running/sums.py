"""Sums over replications, from which every table follows. Those of different blocks add up."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rlhf_jax.sweep.config.grid import has_covariance

GROUPS = 32  # of the jackknife; replication r is in group r % GROUPS

_PIECE_VALUES = 2**15  # their powers stay in a core's cache
_FEWEST_PIECE_REPS = 256
_QUANTILE_VALUES = 2**24
_QUANTILE_REPS = 100_000


def quantile_reps(series: int, shapes: dict[str, list[int]]) -> int:
    """Quantiles are no sums, so the values of this many first replications of a family are kept whole."""
    return min(_QUANTILE_REPS, max(_QUANTILE_VALUES // (series * sum(map(math.prod, shapes.values()))), 100))


class MetricSums(NamedTuple):
    """Of one metric. The powers are 1, x and x^2 for x = value - shift, and all zero where the value is not finite.

    Summing about a value that occurred keeps the variance of a nearly constant metric exact.
    """

    shift: Float[np.ndarray, "cells methods entries"]
    powers: Float[np.ndarray, "cells methods entries 3 GROUPS"]
    # Products of the powers of two members: a scalar's methods in each cell, or a vector's entries in each series.
    products: Float[np.ndarray, "cells units members 3 members 3"]
    failed: Int[np.ndarray, "cells methods entries"]
    infinite: Float[np.ndarray, "cells methods entries"]  # the sum of the infinite values
    sample: Float[np.ndarray, "cells methods first_reps entries"]

    def by_member(self, values: np.ndarray) -> np.ndarray:
        """[cells, methods, entries, ...] as [cells, units, members, ...], for a metric that has products."""
        return values.reshape(*self.products.shape[:3], *values.shape[3:])

    def about(self, shift: np.ndarray) -> "MetricSums":
        """The same sums about another shift, by the binomial theorem."""
        move = self.shift - shift
        zero, one = np.zeros_like(move), np.ones_like(move)
        binomial = np.stack([one, zero, zero, move, one, zero, move**2, 2 * move, one], -1).reshape(*move.shape, 3, 3)
        products = self.products
        if products.size:
            left = self.by_member(binomial)
            products = np.einsum("cuipa,cuiajb->cuipjb", left, products)
            products = np.einsum("cujqb,cuipjb->cuipjq", left, products)
        return self._replace(shift=shift, powers=binomial @ self.powers, products=products)

    def plus(self, other: "MetricSums") -> "MetricSums":
        shift = np.where(self.powers[..., 0, :].any(axis=-1), self.shift, other.shift)
        with np.errstate(invalid="ignore"):  # infinities of both signs
            added = map(np.add, self.about(shift)[1:-1], other.about(shift)[1:-1])
            return MetricSums(shift, *added, np.concatenate([self.sample, other.sample], axis=2))  # type: ignore[call-arg]


def _metric_sums(values: np.ndarray, start: int, present: np.ndarray | bool, sampled: int) -> MetricSums:
    """`values` is [cells, methods, replications, *the metric's shape]."""
    cells, methods, reps, *shape = values.shape
    units, members = (methods, shape[0]) if has_covariance(shape) else (0, 0) if shape else (1, methods)
    values = values.reshape(cells, methods, reps, -1)
    by_entry = values.swapaxes(2, 3)
    finite = np.isfinite(by_entry)
    first = np.take_along_axis(by_entry, finite.argmax(axis=3)[..., None], axis=3)
    shift = np.where(np.isfinite(first), first, 0).astype(float)

    width = GROUPS * -(-min(max(_PIECE_VALUES // shift.size, _FEWEST_PIECE_REPS), reps) // GROUPS)
    powers, ones = np.empty((*shift.shape[:3], 3, width)), np.ones(width // GROUPS)
    by_group, products = np.zeros((*powers.shape[:4], GROUPS)), np.zeros((cells, units, 3 * members, 3 * members))
    for begin in range(0, reps, width):
        part, used = slice(begin, begin + width), min(width, reps - begin)
        powers[..., used:] = 0
        powers[..., 0, :used] = finite[..., part]
        np.subtract(by_entry[..., part], shift, out=powers[..., 1, :used])
        np.copyto(powers[..., 1, :used], 0, where=~finite[..., part])
        np.square(powers[..., 1, :], out=powers[..., 2, :])
        by_group += ones @ powers.reshape(*powers.shape[:4], -1, GROUPS)
        if members:
            stacked = powers.reshape(cells, units, 3 * members, width)
            products += stacked @ stacked.swapaxes(2, 3)

    # Values that are not finite are few, so they are looked at one by one.
    *series, entry, rep = np.unravel_index(np.flatnonzero(~finite), finite.shape)
    odd, places = by_entry[*series, entry, rep], np.ravel_multi_index((*series, entry), shift.shape[:3])
    is_failure = np.isnan(odd) & np.broadcast_to(present, values.shape[:3])[*series, rep]
    failed = np.bincount(places[is_failure], minlength=shift.size)
    infinite = np.bincount(places, np.where(np.isnan(odd), 0, odd), minlength=shift.size).astype(float)
    with np.errstate(over="ignore"):
        sample = values[:, :, :sampled].astype(np.float32)
    return MetricSums(
        shift[..., 0],
        np.roll(by_group, start, axis=-1),
        products.reshape(cells, units, members, 3, members, 3),
        failed.reshape(shift.shape[:3]),
        infinite.reshape(shift.shape[:3]),
        sample,
    )


@dataclasses.dataclass(frozen=True)
class Sums:
    """Of some replications of whole cells, each of which has the same methods."""

    reps: Int[np.ndarray, "cells methods"]
    metrics: dict[str, MetricSums]

    @classmethod
    def of(
        cls,
        values: dict[str, np.ndarray],
        grid: tuple[int, int],
        start: int,
        kept: int,
        present: Bool[np.ndarray, "series reps"] | None = None,
    ) -> "Sums":
        """Of each metric [series, replications, ...] from replication `start` on. A failed trial is NaN.

        Args:
            grid: the numbers of cells and methods. Their series come first, cell by cell; any others are left out.
            kept: `quantile_reps` of the family.
            present: false for a trial that was never run, whose value is NaN too.
        """

        def by_cell(array: np.ndarray) -> np.ndarray:
            return array[: math.prod(grid)].reshape(*grid, *array.shape[1:])

        ran, sampled = True if present is None else by_cell(present), max(kept - start, 0)
        reps = np.full(grid, next(iter(values.values())).shape[1]) if present is None else np.sum(ran, axis=2)
        return cls(reps, {name: _metric_sums(by_cell(array), start, ran, sampled) for name, array in values.items()})

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.reps + other.reps, {name: own.plus(other.metrics[name]) for name, own in self.metrics.items()})

    def select(self, cells: list[int], methods: list[int], sampled: int, shapes: dict[str, list[int]]) -> "Sums":
        """Some cells and methods, in this order, with at most `sampled` replications kept for quantiles."""
        series, metrics = np.ix_(cells, methods), {}
        for name, own in self.metrics.items():
            products = own.products[cells]
            if not shapes[name]:
                products = products[:, :, methods][:, :, :, :, methods]
            elif products.size:
                products = products[:, methods]
            sample = own.sample[:, :, :sampled][series]
            metrics[name] = MetricSums(
                own.shift[series], own.powers[series], products, own.failed[series], own.infinite[series], sample
            )
        return Sums(self.reps[series], metrics)
