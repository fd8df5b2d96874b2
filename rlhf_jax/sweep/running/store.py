"""Rows on disk: a Parquet chunk for each block of replications."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlhf_jax.base.status import Status
from rlhf_jax.sweep.running.block_files import BlockFiles
from rlhf_jax.sweep.running.spans import Span

_METADATA = b"rlhf_jax"
_PROBED_REPS = 256
_STATUS_NAMES = pa.array([status.name.lower() for status in Status])


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Every replication of a span for each of some series, series by series."""

    path: Path
    span: Span
    series: tuple[str, ...]
    shapes: dict[str, list[int]]  # of each metric

    def table(self, columns: list[str] | None = None) -> pa.Table:
        return pq.ParquetFile(self.path).read(columns, use_threads=False)

    def values(self) -> dict[str, np.ndarray]:
        """Each metric as [series, replications, *its shape]."""
        table = self.table(list(self.shapes))
        columns = {name: table[name].combine_chunks() for name in self.shapes}
        flat = {name: column.flatten() if self.shapes[name] else column for name, column in columns.items()}
        leading = len(self.series), self.span.size
        return {name: column.to_numpy().reshape(*leading, *self.shapes[name]) for name, column in flat.items()}


def _column(values: np.ndarray) -> pa.Array:
    """[series, replications, ...] as rows; a metric that is an array becomes a list."""
    flat = pa.array(values.ravel())
    if values.ndim == 2:
        return flat
    return pa.ListArray.from_arrays(np.arange(0, len(flat) + 1, values[0, 0].size, dtype=np.int32), flat)


def _repeated(labels: pa.Array, index: np.ndarray) -> pa.Array:
    """`labels[index]`. Text goes as a dictionary, which Parquet stores without hashing every row."""
    if not pa.types.is_string(labels.type):
        return pa.array(labels.to_numpy(zero_copy_only=False)[index])
    encoded = labels.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices.to_numpy()[index], encoded.dictionary, safe=False)


def _has_few_values(values: np.ndarray) -> bool:
    probe = values[:, :_PROBED_REPS]
    return len(np.unique(probe)) < probe.size / 2


class Store(BlockFiles):
    """The chunks in one folder, as they were when it was opened."""

    def __init__(self, folder: Path, within: Span) -> None:
        super().__init__(folder, ".parquet")
        self.chunks = list(self.scan(within))

    def scan(self, within: Span) -> Iterator[Chunk]:
        for path, span, content in self._sound_files(within):
            about = json.loads(pq.read_metadata(pa.BufferReader(content)).metadata[_METADATA])
            yield Chunk(path, span, tuple(about["series"]), about["shapes"])

    def missing(self, series: list[str], wanted: Span) -> dict[str, list[Span]]:
        covered: dict[str, list[Span]] = {one: [] for one in series}
        for chunk in self.chunks:
            for one in covered.keys() & chunk.series:
                covered[one].append(chunk.span)
        return {one: wanted.without(spans) for one, spans in covered.items()}

    def write(
        self, span: Span, labels: dict[str, dict[str, Any]], status: np.ndarray, values: dict[str, np.ndarray]
    ) -> None:
        """`labels` are the leading columns of each series, by its id. The arrays are [series, replications, ...]."""
        leading, series = pa.Table.from_pylist(list(labels.values())), np.repeat(np.arange(len(labels)), span.size)
        columns = {name: _repeated(leading[name].combine_chunks(), series) for name in leading.column_names}
        columns["rep"] = pa.array(np.tile(np.arange(*span), len(labels)))
        columns["status"] = _repeated(_STATUS_NAMES, status.ravel())
        table = pa.table(columns | {name: _column(array) for name, array in values.items()})
        about = {"series": list(labels), "shapes": {name: array.shape[2:] for name, array in values.items()}}
        repetitive = [*leading.column_names, "status", *(name for name in values if _has_few_values(values[name]))]
        sink = pa.BufferOutputStream()
        # Without Arrow's own schema in the file, the dictionaries are read back as plain text.
        with pq.ParquetWriter(
            sink,
            table.schema,
            use_dictionary=repetitive,
            column_encoding={"rep": "DELTA_BINARY_PACKED"},
            write_statistics=["rep"],
            store_schema=False,
        ) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({_METADATA: json.dumps(about)})
        self._write(span, memoryview(sink.getvalue()))
