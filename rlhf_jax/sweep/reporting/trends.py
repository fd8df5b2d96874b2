"""What is read off a curve: its log-log slope, and the n at which it meets a target.

Cells share their draws, so their errors are correlated. A jackknife over groups of replications allows for that.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rlhf_jax.sweep.config.catalogue import METRICS

MOST_FAILED = 0.01


def is_biased(summary: pd.DataFrame) -> pd.Series:
    """Trials do not fail at random, so a mean that leaves out many is not that of the method."""
    return summary["failed"] > MOST_FAILED * summary["reps"]


def describe_failures(summary: pd.DataFrame) -> list[str]:
    """The mark for each row's mean: empty if no trial failed, and starting with "biased" if `is_biased`."""
    return [
        f"biased: {failed:,.0f} of {reps:,.0f} failed" if biased else f"{failed:,.0f} failed" if failed else ""
        for failed, reps, biased in zip(summary["failed"], summary["reps"], is_biased(summary), strict=True)
    ]


def _curves(
    summary: pd.DataFrame, keys: list[str], along: str
) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
    """Each curve's labels, its x, and its means [1 + groups, points]: of everything, then without each group."""
    others = [*(key for key in keys if key != along), "method", "metric"]
    x, means, jackknife = (summary[along].to_numpy(float), summary["mean"].to_numpy(), summary["jackknife"].to_numpy())
    for labels, rows in summary.groupby(others, sort=False).indices.items():
        rows = rows[np.argsort(x[rows])]
        yield (
            dict(zip(others, labels, strict=True)),
            x[rows],
            np.vstack([means[rows], np.stack(list(jackknife[rows]), axis=1)]),
        )


def _jackknife_error(estimates: np.ndarray) -> float:
    return float(np.sqrt(len(estimates) - 1) * np.std(estimates))


def slopes(summary: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The least-squares slope of log mean against the log of each positive numeric key, without biased points."""
    summary, rows = summary[~is_biased(summary)], []
    for key in keys:
        if summary.empty or summary[key].dtype.kind not in "if" or not (summary[key] > 0).all():
            continue
        for labels, x, means in _curves(summary, keys, key):
            if len(x) > 1 and np.all((means > 0) & np.isfinite(means)):
                centred = np.log(x) - np.log(x).mean()
                estimates = np.log(means) @ centred / (centred @ centred)
                rows.append(labels | {"along": key, "slope": estimates[0], "se": _jackknife_error(estimates[1:])})
    return pd.DataFrame(rows, columns=[*keys, "method", "metric", "along", "slope", "se"])


def _crossing(n: np.ndarray, means: np.ndarray, target: float) -> float:
    """Where the curve last comes down to the target; the first n if it is always there, and NaN if it never is."""
    above = np.flatnonzero(~(means <= target))
    if not len(above) or above[-1] == len(n) - 1:
        return np.nan if len(above) else n[0]
    i = above[-1]
    before, after = means[i : i + 2]
    if not np.isfinite(before + after):
        return n[i + 1]
    share = (
        np.log(before / target) / np.log(before / after) if before * after > 0 else (before - target) / (before - after)
    )
    return n[i] * (n[i + 1] / n[i]) ** share


def _is_better_higher(metric: str, means: np.ndarray) -> bool:
    """A metric of the user's own is taken to improve with n."""
    known = means[np.isfinite(means)]
    return METRICS[metric].higher_is_better if metric in METRICS else bool(len(known) and known[-1] > known[0])


def labels_needed(summary: pd.DataFrame, keys: list[str], targets: dict[str, float]) -> pd.DataFrame:
    """The n at which each mean reaches its target, by log-log interpolation and never beyond the grid.

    A point where over 1% of the trials failed does not count as having reached it.
    """
    if not targets:
        return pd.DataFrame()
    summary = summary[summary["metric"].isin(list(targets))]
    biased = is_biased(summary)
    spoiled = [means * np.nan if bad else means for means, bad in zip(summary["jackknife"], biased, strict=True)]
    summary = summary.assign(mean=summary["mean"].mask(biased), jackknife=spoiled)
    rows = []
    for labels, n, means in _curves(summary, keys, "n"):
        target = targets[labels["metric"]]
        sign = -1 if _is_better_higher(labels["metric"], means[0]) else 1
        needed = np.array([_crossing(n, sign * curve, sign * target) for curve in means])
        note = (
            f"not reached by n = {n[-1]:.0f}"
            if np.isnan(needed[0])
            else "met at the smallest n"
            if needed[0] == n[0]
            else ""
        )
        rows.append(
            labels | {"target": target, "n": np.ceil(needed[0]), "se": _jackknife_error(needed[1:]), "note": note}
        )
    return pd.DataFrame(rows)
