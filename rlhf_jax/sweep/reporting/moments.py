"""Means, spreads, quantiles and comparisons, each with its error, from a metric's sums."""

import numpy as np

from rlhf_jax.sweep.running.sums import MetricSums


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.broadcast(top, bottom).shape, np.nan), where=bottom > 0)


class Marginals:
    """Of each of [series, entries] by itself."""

    def __init__(self, sums: MetricSums) -> None:
        by_series = MetricSums(*(array.reshape(len(array) * array.shape[1], *array.shape[2:]) for array in sums))
        self.failed, self._infinite, self._shift = by_series.failed, by_series.infinite, by_series.shift
        self._by_group, self._sample = np.moveaxis(by_series.powers, 2, 0), by_series.sample
        self._count, self._total, self._squares = self._by_group.sum(axis=-1)

    @property
    def mean(self) -> np.ndarray:
        return np.where(self._infinite == 0, self._shift + _ratio(self._total, self._count), self._infinite)

    @property
    def sd(self) -> np.ndarray:
        spread = self._squares - _ratio(self._total**2, self._count)
        return np.where(self._infinite == 0, np.sqrt(_ratio(np.maximum(spread, 0), self._count - 1)), np.nan)

    @property
    def se(self) -> np.ndarray:
        return _ratio(self.sd, np.sqrt(self._count))

    def jackknife_means(self) -> np.ndarray:
        """[series, entries, GROUPS]: the mean without each group of replications."""
        count, total = np.stack([self._count, self._total])[..., None] - self._by_group[:2]
        return self._shift[..., None] + _ratio(total, count)

    def quantiles(self, levels: tuple[float, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each level's quantile, and its error from the order statistics one binomial deviation either side."""
        # NaN goes last, and one more of it stands for the quantiles of nothing.
        sample = np.pad(self._sample, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        sample.sort(axis=1)
        count = (~np.isnan(sample)).sum(axis=1, keepdims=True)

        def at(rank: np.ndarray) -> np.ndarray:
            index = np.clip(np.rint(rank), 0, np.maximum(count - 1, 0)).astype(int)
            return np.take_along_axis(sample, index, axis=1)[:, 0].astype(float)

        results = []
        for level in levels:
            rank, deviation = level * (count - 1), np.maximum(np.sqrt(count * level * (1 - level)), 1)
            with np.errstate(invalid="ignore"):
                results.append((at(rank), (at(rank + deviation) - at(rank - deviation)) / 2))
        return results


class CrossMoments:
    """Of each two of [units, members], over the replications where both are finite."""

    def __init__(self, sums: MetricSums) -> None:
        self.members = sums.products.shape[2]
        self._products = sums.products.reshape(-1, *sums.products.shape[2:])
        self._shift = sums.shift.reshape(-1, self.members)

    @property
    def count(self) -> np.ndarray:
        return self._products[:, :, 0, :, 0]

    def _mean(self, left: int, right: int) -> np.ndarray:
        return _ratio(self._products[:, :, left, :, right], self.count)

    def _error(self, variance: np.ndarray) -> np.ndarray:
        return np.sqrt(_ratio(np.maximum(variance, 0), self.count - 1))

    def comparisons(self) -> dict[str, np.ndarray]:
        """Row member against column member: the paired difference and the ratio of means."""
        a, b = self._mean(1, 0), self._mean(0, 1)
        var_a, var_b, cov = self._mean(2, 0) - a**2, self._mean(0, 2) - b**2, self._mean(1, 1) - a * b
        a, b = a + self._shift[:, :, None], b + self._shift[:, None]
        ratio = _ratio(a * np.sign(b), np.abs(b))
        return {
            "difference": a - b,
            "difference_se": self._error(var_a + var_b - 2 * cov),
            "ratio": ratio,
            "ratio_se": _ratio(self._error(var_a + ratio**2 * var_b - 2 * ratio * cov), np.abs(b)),
        }

    def covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The sample covariance of each two members, and its standard error."""
        a, b, mean = self._mean(1, 0), self._mean(0, 1), self._mean
        cov = mean(1, 1) - a * b
        fourth = (
            mean(2, 2) - 2 * b * mean(2, 1) - 2 * a * mean(1, 2)
            + b**2 * mean(2, 0) + a**2 * mean(0, 2) + 4 * a * b * mean(1, 1) - 3 * a**2 * b**2
        )  # fmt: skip
        return cov * _ratio(self.count, self.count - 1), self._error(fourth - cov**2)
