"""Comparing every replication in a stored file with its recomputation."""

from typing import NamedTuple

import numpy as np

from rlhf_jax.sweep.config.grid import Series
from rlhf_jax.sweep.running.recomputing import (
    PERTURBATIONS,
    MetricValues,
    Recomputer,
    compute_distance,
    compute_rounding_bound,
    compute_tolerance,
    flatten_entries,
)
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.store import Chunk
from rlhf_jax.sweep.running.sum_store import SumBlock
from rlhf_jax.sweep.running.sums import GROUPS, MetricSums

StoredFile = Chunk | SumBlock

_PERTURBED_BATCH_SIZE = 256  # bounds the work that is spent on perturbations before a mismatch is reported
_PERTURBATION_COUNTS = (0, 2, 8, len(PERTURBATIONS))  # a block of sums is recomputed with more until it agrees
# Relative to the sum of absolute terms: float64 additions in another order, and rounding errors of one sign.
_SUMMATION_ERROR, _SYSTEMATIC_ERROR = 1e-11, 1e-5


class Mismatch(NamedTuple):
    series: Series
    description: str


class FileComparer:
    """Compares stored files with the results of one job.

    Args:
        is_exact: for each series of the job, whether its values must be equal bit for bit. The others may differ by
            rounding.
    """

    def __init__(self, recomputer: Recomputer, is_exact: list[bool]) -> None:
        self._recomputer, self._series = recomputer, recomputer.job.series
        self._is_exact = np.array(is_exact)[:, None, None]

    def find_mismatch(self, file: StoredFile) -> Mismatch | None:
        for name, shape in self._recomputer.job.shapes.items():
            if file.shapes.get(name) != shape:
                return Mismatch(self._series[0], f"{name} had shape {file.shapes.get(name)} and now has shape {shape}")
        if isinstance(file, Chunk):
            index_by_series_id = {series_id: index for index, series_id in enumerate(file.series)}
            rows = [index_by_series_id[series.id] for series in self._series]
            stored = {name: flatten_entries(values[rows]) for name, values in file.values().items()}
            return self._compare_trials(file.span, stored)
        indices = tuple(np.array([file.places[series.id] for series in self._series]).T)
        sums = file.load().metrics
        # The values of the first replications are stored beside the sums, for the quantiles.
        stored = {name: metric_sums.sample[indices] for name, metric_sums in sums.items()}
        stored_span = Span(file.span.start, file.span.start + next(iter(stored.values())).shape[1])
        mismatch = self._compare_trials(stored_span, stored)
        if mismatch is not None or stored_span == file.span:
            return mismatch
        return self._compare_sums(file.span, sums, indices)

    def _compute_bound(self, tolerance: np.ndarray, sensitivity: np.ndarray) -> np.ndarray:
        return np.where(self._is_exact, 0, compute_rounding_bound(tolerance, sensitivity))

    def _compare_trials(self, span: Span, stored: MetricValues) -> Mismatch | None:
        batch_size = max(_PERTURBED_BATCH_SIZE, self._recomputer.job.width)
        for batch, values in self._recomputer.iterate_batches(span):
            with np.errstate(over="ignore"):
                values = {name: array.astype(stored[name].dtype) for name, array in values.items()}
            tolerances = {name: compute_tolerance(array) for name, array in values.items()}
            for start in range(batch.start, batch.stop, batch_size):
                part = Span(start, min(start + batch_size, batch.stop))
                mismatch = self._compare_batch(
                    part, _slice(stored, span, part), _slice(values, batch, part), _slice(tolerances, batch, part)
                )
                if mismatch is not None:
                    return mismatch
        return None

    def _compare_batch(
        self, span: Span, stored: MetricValues, values: MetricValues, tolerances: MetricValues
    ) -> Mismatch | None:
        """Replications that differ are perturbed until rounding explains each difference. None is exempt."""
        distances = {name: compute_distance(array, stored[name]) for name, array in values.items()}
        if all((distances[name] <= np.where(self._is_exact, 0, tolerances[name])).all() for name in values):
            return None
        sensitivities = {name: np.zeros(array.shape) for name, array in values.items()}
        perturbations = list(reversed(PERTURBATIONS))
        while True:
            differs = {
                name: distances[name] > self._compute_bound(tolerances[name], sensitivities[name]) for name in values
            }
            indices = np.flatnonzero(np.any([mask.any(axis=(0, 2)) for mask in differs.values()], axis=0))
            if not indices.size:
                return None
            is_edited = any((mask & self._is_exact).any() for mask in differs.values())
            if is_edited or not perturbations:
                break
            part = Span(span.start + int(indices[0]), span.start + int(indices[-1]) + 1)
            changes = self._recomputer.measure_sensitivity(part, _slice(values, span, part), perturbations.pop())
            for name, sensitivity in _slice(sensitivities, span, part).items():
                np.maximum(sensitivity, changes[name], out=sensitivity)
        differs = {name: mask & self._is_exact if is_edited else mask for name, mask in differs.items()}
        name = next(name for name, mask in differs.items() if mask.any())
        row, index, entry = np.argwhere(differs[name])[0]
        change = _format_change(stored[name][row, index, entry], values[name][row, index, entry])
        return Mismatch(self._series[row], f"{name} of replication {span.start + index} {change}")

    def _compare_sums(self, span: Span, sums: dict[str, MetricSums], indices: tuple) -> Mismatch | None:
        mismatch = None
        for count in _PERTURBATION_COUNTS[: 1 if self._is_exact.all() else None]:
            totals = {name: _GroupTotals(metric_sums, indices) for name, metric_sums in sums.items()}
            for batch, values in self._recomputer.iterate_batches(span):
                sensitivities = {name: np.zeros(array.shape) for name, array in values.items()}
                for perturbation in PERTURBATIONS[:count]:
                    for name, change in self._recomputer.measure_sensitivity(batch, values, perturbation).items():
                        np.maximum(sensitivities[name], change, out=sensitivities[name])
                for name, array in values.items():
                    bound = self._compute_bound(compute_tolerance(array), sensitivities[name])
                    totals[name].add(batch.start, array, bound)
            mismatch = self._find_sum_mismatch(span, totals)
            if mismatch is None:
                break
        return mismatch

    def _find_sum_mismatch(self, span: Span, totals: dict[str, "_GroupTotals"]) -> Mismatch | None:
        relative_error = np.where(self._is_exact, _SUMMATION_ERROR, _SYSTEMATIC_ERROR)
        for name, metric_totals in totals.items():
            if (difference := metric_totals.find_difference(relative_error)) is not None:
                row, statistic, change = difference
                description = f"in replications {span.start} to {span.stop - 1}, {statistic} of {name} {change}"
                return Mismatch(self._series[row], description)
        return None


class _GroupTotals:
    """One metric's stored sums, and the same sums of its recomputed values, for each series and jackknife group."""

    def __init__(self, stored: MetricSums, indices: tuple) -> None:
        self._shift = stored.shift[indices][:, None]
        self._stored_powers = stored.powers[indices].transpose(2, 0, 3, 1)  # [3, series, GROUPS, entries]
        self._stored_failed, self._stored_infinite = stored.failed[indices], stored.infinite[indices]
        self._powers, self._magnitudes, self._squared_bounds = np.zeros((3, *self._stored_powers.shape))
        self._failed, self._infinite = np.zeros((2, *self._stored_failed.shape))

    def add(self, start: int, values: np.ndarray, bounds: np.ndarray) -> None:
        """`values` start at replication `start`. `bounds` are infinite where rounding can make a value not finite."""
        is_finite, can_fail = np.isfinite(values), np.isinf(bounds)
        centered, bounds = np.where(is_finite, values - self._shift, 0), np.where(can_fail, 0, bounds)
        magnitudes = np.abs(centered) + np.abs(self._shift)
        power_bounds = np.stack([np.zeros_like(bounds), bounds, bounds * (2 * np.abs(centered) + bounds)])
        with np.errstate(invalid="ignore", over="ignore"):
            self._powers += _sum_by_group(np.stack([is_finite, centered, centered**2]), start)
            self._magnitudes += _sum_by_group(np.stack([np.zeros_like(bounds), magnitudes, magnitudes**2]), start)
            # The rounding errors of different replications are independent, so their bounds add in quadrature.
            self._squared_bounds += _sum_by_group(np.where(can_fail, np.inf, power_bounds**2), start)
            self._infinite += np.where(np.isinf(values), values, 0).sum(axis=1)
        self._failed += np.isnan(values).sum(axis=1)

    def find_difference(self, relative_error: np.ndarray) -> tuple[int, str, str] | None:
        """The first difference beyond the bounds: its series' index, the statistic and the two values."""
        bounds = np.sqrt(self._squared_bounds) + relative_error * self._magnitudes
        differs = compute_distance(self._powers, self._stored_powers) > bounds
        if differs.any():
            power, row, group, entry = np.argwhere(differs)[0]
            shift = self._shift[row, 0, entry]
            stored, recomputed = (
                (count, total + shift * count, squares + 2 * shift * total + shift**2 * count)[power]
                for count, total, squares in (one[:, row, group, entry] for one in (self._stored_powers, self._powers))
            )
            statistic = ("a count of finite values", "a partial sum", "a partial sum of squares")[power]
            return row, statistic, _format_change(stored, recomputed)
        can_fail = np.isinf(bounds[0]).any(axis=1)
        for statistic, stored, recomputed in (
            ("the count of failed trials", self._stored_failed, self._failed),
            ("the sum of infinite values", self._stored_infinite, self._infinite),
        ):
            for row, entry in np.argwhere((compute_distance(stored, recomputed) > 0) & ~can_fail):
                return row, statistic, _format_change(stored[row, entry], recomputed[row, entry])
        return None


def _sum_by_group(terms: np.ndarray, start: int) -> np.ndarray:
    """[powers, series, replications from `start`, entries] as [powers, series, GROUPS, entries]."""
    return np.stack([terms[:, :, (group - start) % GROUPS :: GROUPS].sum(axis=2) for group in range(GROUPS)], axis=2)


def _slice(values: MetricValues, span: Span, part: Span) -> MetricValues:
    """Views of the replications `part`, from the `values` of `span`."""
    return {name: array[:, part.start - span.start : part.stop - span.start] for name, array in values.items()}


def _format_change(stored: float, recomputed: float) -> str:
    """With six significant digits, or as many as show the difference."""
    digits = next((count for count in range(6, 17) if f"{stored:.{count}g}" != f"{recomputed:.{count}g}"), 17)
    return f"was {stored:.{digits}g} and is now {recomputed:.{digits}g}"
