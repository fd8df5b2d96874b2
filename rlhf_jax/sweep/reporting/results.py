"""A sweep's folder, opened for reading."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from rlhf_jax.base.errors import InputError
from rlhf_jax.sweep.reporting.summary import Tables, summarise
from rlhf_jax.sweep.reporting.windows import chunks_of, whole
from rlhf_jax.sweep.running.folder import THEORY_REPS, Folder
from rlhf_jax.sweep.running.holdings import Holdings
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.store import Store

_SHOWN_GAPS = 4


class Results:
    """The cells, methods and replications of a folder's latest config. Tables are DataFrames, made on first use.

    Args:
        folder: the output folder of a sweep.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = Folder(self.folder).manifest()
        self._span = Span(0, self.manifest["reps"])
        self._series = [one["id"] for one in self.manifest["series"]]
        self._keeps_rows = self.manifest.get("store", "trials") == "trials"

    @functools.cached_property
    def _held(self) -> Holdings:
        return Holdings(self.folder, self.manifest["series"], self._span.stop, self._keeps_rows, self._span)

    def side_table(self, kind: str) -> dict[tuple[str, str], np.ndarray]:
        """The "theory" or "maps" values, as [replications, ...] by series id and metric."""
        return whole(Store(self.folder / self.manifest[kind]["folder"], Span(0, THEORY_REPS)).chunks)

    @functools.cached_property
    def tables(self) -> Tables:
        return summarise(self.manifest, self._held, self.side_table("theory"))

    @property
    def summary(self) -> pd.DataFrame:
        """A row per cell, method and metric: the mean with its error, the quantiles and any prediction."""
        return self.tables.summary

    @property
    def pairs(self) -> pd.DataFrame:
        """Differences and ratios between methods, paired by replication."""
        return self.tables.pairs

    @property
    def slopes(self) -> pd.DataFrame:
        """Log-log slopes along each positive swept key."""
        return self.tables.slopes

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariances of vector metrics."""
        return self.tables.covariance

    @property
    def targets(self) -> pd.DataFrame:
        """The n that reaches each target."""
        return self.tables.targets

    @property
    def curves(self) -> pd.DataFrame:
        """The summary of each metric that is a `Curve`, with a row for each point `x`."""
        return self.tables.curves

    @functools.cached_property
    def trials(self) -> pd.DataFrame:
        """Every row, in memory, in the order of the grid."""
        if not self._keeps_rows:
            raise InputError(
                f'{self.folder} was run with store = "summary", which keeps no rows. Replay a trial, or run it again '
                'with store = "trials".'
            )
        place = {one: index for index, one in enumerate(self._series)}
        parts = []
        for chunk in chunks_of(self._held.rows.chunks, self._series):
            order = np.repeat([place.get(one, -1) for one in chunk.series], chunk.span.size)
            table = chunk.table([*self.manifest["keys"], "method", "rep", "status", *self.manifest["metrics"]])
            parts.append(
                table.append_column(" order", [order]).filter(
                    (order >= 0) & (table["rep"].to_numpy() < self._span.stop)
                )
            )
        if not parts:
            raise InputError(f"{self.folder} holds no trials yet.")
        table = pa.concat_tables(parts).sort_by([(" order", "ascending"), ("rep", "ascending")])
        # Chunks that were copied in from another run of the same sweep can overlap.
        is_new = np.any([np.diff(table[key].to_numpy(), prepend=-1) for key in (" order", "rep")], axis=0)
        return (table if is_new.all() else table.filter(is_new)).drop_columns(" order").to_pandas()

    def to_xarray(self) -> Any:
        """The trials as an `xarray.Dataset`, with a dimension per swept key, method and rep. It needs xarray."""
        return self.trials.set_index([*self.manifest["keys"], "method", "rep"]).to_xarray()

    @functools.cached_property
    def missing(self) -> pd.DataFrame:
        """The ranges of replications, `start` to `stop` - 1, that each cell and method still lacks."""
        gaps = self._held.missing
        rows = [
            one["cell"] | {"method": one["method"]} | span._asdict()
            for one in self.manifest["series"]
            for span in gaps[one["id"]]
        ]
        return pd.DataFrame(rows, columns=[*self.manifest["keys"], "method", "start", "stop"])

    def warnings(self) -> list[str]:
        """What a reader must know before trusting the summary."""
        warnings = [f"{path.name} is damaged and was left out; the next run redoes it." for path in self._held.damaged]
        if len(self.missing):
            gaps = [
                f"{start} to {stop - 1}"
                for start, stop in sorted(set(zip(self.missing["start"], self.missing["stop"], strict=True)))
            ]
            lacking, total = ((self.missing["stop"] - self.missing["start"]).sum(), len(self._series) * self._span.size)
            shown = ", ".join(gaps[:_SHOWN_GAPS]) + (", ..." if len(gaps) > _SHOWN_GAPS else "")
            warnings.append(f"{lacking:,} of {total:,} trials are missing, in replications {shown}. A rerun adds them.")
        by_series = pd.concat([self.summary, self.curves]).groupby([*self.manifest["keys"], "method"])
        if failed_count := int(by_series["failed"].max().sum()):
            subject = "1 trial failed and is" if failed_count == 1 else f"{failed_count:,} trials failed and are"
            warnings.append(
                f"{subject} left out of the means. The summary has the counts under `failed`, "
                "and each trial's `status` or replay says why; if no estimate exists, set firth, a bound or a ridge."
            )
        return warnings
