"""Reading stored rows back as aligned arrays, a bounded number of replications at a time."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.store import Chunk


class Window(NamedTuple):
    start: int
    present: np.ndarray  # [series, replications]
    values: dict[str, np.ndarray]  # [series, replications, ...], NaN where absent or failed


def chunks_of(chunks: list[Chunk], series: list[str]) -> list[Chunk]:
    wanted = set(series)
    return [chunk for chunk in chunks if not wanted.isdisjoint(chunk.series)]


def windows(chunks: list[Chunk], series: list[str], wanted: list[Span], width: int) -> Iterator[Window]:
    """Over the `wanted` spans. Each chunk is read at most once, and dropped when the windows have passed it."""
    position = {one: index for index, one in enumerate(series)}
    waiting = sorted(chunks, key=lambda chunk: chunk.span, reverse=True)
    loaded: list[tuple[Chunk, dict[str, np.ndarray]]] = []
    for start, end in ((start, part.stop) for part in wanted for start in range(part.start, part.stop, width)):
        span = Span(start, min(start + width, end))
        loaded = [pair for pair in loaded if pair[0].span.stop > start]
        while waiting and waiting[-1].span.start < span.stop:
            if (chunk := waiting.pop()).span.stop > start:
                loaded.append((chunk, chunk.values()))
        if not loaded:
            continue
        blank = {name: np.full((len(series), span.size, *shape), np.nan) for name, shape in chunks[0].shapes.items()}
        window = Window(start, np.zeros((len(series), span.size), bool), blank)
        for chunk, values in loaded:
            rows = [row for row, one in enumerate(chunk.series) if one in position]
            places = [position[chunk.series[row]] for row in rows]
            first, stop = max(start, chunk.span.start), min(span.stop, chunk.span.stop)
            window.present[places, first - start : stop - start] = True
            for name, array in values.items():
                window.values[name][places, first - start : stop - start] = array[
                    rows, first - chunk.span.start : stop - chunk.span.start
                ]
        yield window


def whole(chunks: list[Chunk]) -> dict[tuple[str, str], np.ndarray]:
    """All of a small table, as [replications, *shape] by series and metric."""
    parts = collections.defaultdict(list)
    for chunk in chunks:
        for name, array in chunk.values().items():
            for one, rows in zip(chunk.series, array, strict=True):
                parts[one, name].append(rows)
    return {key: np.concatenate(arrays).astype(float) for key, arrays in parts.items()}
