"""Sums on disk: a NumPy archive for each block of replications."""

import dataclasses
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_jax.sweep.running.block_files import BlockFiles
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.sums import MetricSums, Sums, quantile_reps

CellSeries = tuple[str, ...]  # the id of each method's series


@dataclasses.dataclass(frozen=True, eq=False)
class SumBlock:
    """The sums over a span of replications, for some cells of one family."""

    path: Path
    span: Span
    places: dict[str, tuple[int, int]]  # of each series, among the cells and the methods
    shapes: dict[str, list[int]]  # of each metric
    kept: int  # the values of replications below this are there too

    def load(self) -> Sums:
        """The sums of all the cells and methods in the file."""
        with np.load(self.path) as arrays:
            metrics = {
                name: MetricSums(*(arrays[f"{index}_{field}"] for field in MetricSums._fields))
                for index, name in enumerate(self.shapes)
            }
            return Sums(arrays["reps"], metrics)

    def sums(self, cells: list[CellSeries], kept: int) -> Sums:
        rows, columns = [self.places[cell[0]][0] for cell in cells], [self.places[one][1] for one in cells[0]]
        return self.load().select(rows, columns, max(kept - self.span.start, 0), self.shapes)


class SumStore(BlockFiles):
    """The blocks in one folder, as they were when it was opened."""

    def __init__(self, folder: Path, within: Span) -> None:
        super().__init__(folder, ".npz")
        self.blocks = sorted(self.scan(within), key=lambda block: (block.span.start, -block.span.stop))

    def scan(self, within: Span) -> Iterator[SumBlock]:
        for path, span, content in self._sound_files(within):
            about = json.loads(np.load(io.BytesIO(content))["about"].item())
            places = {one: (row, column) for row, cell in enumerate(about["cells"]) for column, one in enumerate(cell)}
            yield SumBlock(path, span, places, about["shapes"], about["kept"])

    def cover(self, cell: CellSeries, family_size: int, reps: int, avoiding: list[Span]) -> tuple[SumBlock, ...]:
        """Blocks that hold all that the cell's tables need of their replications, and that count none twice.

        A sum cannot be split, nor paired afterwards with a new method, so a changed config can leave blocks that
        overlap. The earliest is always taken: filling the gaps between those chosen then never displaces one.
        """
        chosen: list[SumBlock] = []
        for block in self.blocks:
            span = block.span
            if span.start < (chosen[-1].span.stop if chosen else 0) or span.stop > reps:
                continue
            if all(one in block.places for one in cell) and not any(map(span.overlaps, avoiding)):
                wanted = Span(block.kept, quantile_reps(family_size, block.shapes))
                if not wanted.overlaps(span):
                    chosen.append(block)
        return tuple(chosen)

    def write(self, span: Span, cells: list[CellSeries], shapes: dict[str, list[int]], kept: int, sums: Sums) -> None:
        arrays: dict[str, Any] = {
            f"{index}_{field}": array
            for index, name in enumerate(shapes)
            for field, array in sums.metrics[name]._asdict().items()
        }
        about, sink = json.dumps({"cells": cells, "shapes": shapes, "kept": kept}).encode(), io.BytesIO()
        np.savez(sink, about=about, reps=sums.reps, **arrays)
        self._write(span, sink.getbuffer())
