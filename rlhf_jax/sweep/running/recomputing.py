"""Recomputing stored trials, and bounding how far rounding can move each of their values."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Iterator

import numpy as np

from rlhf_jax.simulation.nudging import nudged, with_noise
from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.hardware import Hardware
from rlhf_jax.sweep.running.jobs import Job, compiled_jobs
from rlhf_jax.sweep.running.spans import Span

MetricValues = dict[str, np.ndarray]  # of each metric, [series, replications, entries]

_RELATIVE_TOLERANCE = 1e-3
# In units of float32's last bit, up to the order of a solver's error. Each also seeds different noise in theta.
PERTURBATIONS = tuple(sign * size for size in (*range(1, 9), 16, 24, 32, 48, 64, 96, 128, 256) for sign in (1, -1))
_SAFETY_FACTOR = 4  # a few perturbations underestimate the largest change that rounding can cause


def flatten_entries(values: np.ndarray) -> np.ndarray:
    """[series, replications, *the metric's shape] as [series, replications, entries]."""
    return values.reshape(*values.shape[:2], np.prod(values.shape[2:], dtype=int))


def compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The absolute difference: zero where both are NaN, and infinite where only one is."""
    with np.errstate(invalid="ignore", over="ignore"):
        is_equal = (first == second) | np.isnan(first) & np.isnan(second)
        return np.where(is_equal, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def compute_tolerance(values: np.ndarray) -> np.ndarray:
    """The difference that always counts as rounding. A value near zero has the rounding of its series' typical one."""
    magnitudes = np.abs(np.where(np.isfinite(values), values, 0), dtype=float)
    series_means = magnitudes.mean(axis=(1, 2), keepdims=True)
    return _RELATIVE_TOLERANCE * (magnitudes + 0.1 * series_means + 1e-3 * magnitudes.mean())


def compute_rounding_bound(tolerance: np.ndarray, sensitivity: np.ndarray) -> np.ndarray:
    """`tolerance`, widened by `sensitivity`: the largest change of each value under the perturbations tried."""
    # Where rounding decides a tie, the value could have changed as much as any other of its series.
    series_maxima = np.where(np.isfinite(sensitivity), sensitivity, 0).max(axis=1, keepdims=True)
    return tolerance + _SAFETY_FACTOR * np.where(
        sensitivity > tolerance, np.maximum(sensitivity, series_maxima), sensitivity
    )


class Recomputer:
    """Runs one job on any replications, from any thread. Once `cancelled` is set, it raises `CancelledError`."""

    def __init__(self, config: Config, job: Job, hardware: Hardware, cancelled: threading.Event) -> None:
        self.job, self._config, self._hardware, self._cancelled = job, config, hardware, cancelled
        self._noisy_job: Job | None = None
        self._compilation_lock = threading.Lock()

    def _iterate_batches(self, job: Job, span: Span) -> Iterator[tuple[Span, MetricValues]]:
        while span.size:
            if self._cancelled.is_set():
                raise concurrent.futures.CancelledError
            batch, _, values = job.compute(self._config.header.seed, span)
            yield batch, {name: flatten_entries(array) for name, array in values.items()}
            span = Span(batch.stop, span.stop)

    def iterate_batches(self, span: Span) -> Iterator[tuple[Span, MetricValues]]:
        """The values of `span`, in consecutive batches of bounded size."""
        return self._iterate_batches(self.job, span)

    def _get_noisy_job(self) -> Job:
        """Compiled on first use, since most verifications need no perturbation."""
        with self._compilation_lock:
            if self._noisy_job is None:
                series = [dataclasses.replace(one, learner=with_noise(one.learner)) for one in self.job.series]
                request = self.job.output._replace(series=series), {one.id: self.job.spans for one in series}
                (self._noisy_job,) = compiled_jobs(self._config, [request], self._hardware)
            return self._noisy_job

    def measure_sensitivity(self, span: Span, values: MetricValues, perturbation: int) -> MetricValues:
        """How much `values`, which are those of `span`, change when settings and estimates are perturbed."""
        job = self._get_noisy_job()
        tasks = [dataclasses.replace(task, replication=nudged(task.replication, perturbation)) for task in job.tasks]
        batches = [batch for _, batch in self._iterate_batches(dataclasses.replace(job, tasks=tasks), span)]
        index_by_series_id = {one.id: index for index, one in enumerate(job.series)}
        rows = [index_by_series_id[one.id] for one in self.job.series]
        return {
            name: compute_distance(np.concatenate([batch[name] for batch in batches], axis=1)[rows], array)
            for name, array in values.items()
        }
