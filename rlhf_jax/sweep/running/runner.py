"""Running jobs with every core or device busy, and storing and summing their results as they come."""

import collections
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.hardware import Hardware
from rlhf_jax.sweep.running.jobs import Job, count_workers, holdings, missing_of, outputs, prepare
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.store import Store
from rlhf_jax.sweep.running.sum_store import SumStore
from rlhf_jax.sweep.running.sums import Sums
from rlhf_jax.sweep.running.threads import in_threads

_FIRST_BLOCK = 16
_BLOCK_SECONDS = (0.5, 5.0)  # early blocks are short; a long run then writes fewer, larger files


class Runner:
    def __init__(self, config: Config, out: Path, hardware: Hardware, advance: Callable[[int], None]) -> None:
        """`advance` is told of each number of trials done."""
        self.config, self.out, self.hardware, self._advance = config, out, hardware, advance
        self._stopping = threading.Event()

    def _run_block(self, job: Job, block: Span, rows: Store, sums: SumStore) -> None:
        """Each call's rows are written at once, and the sums of all the calls at the end."""
        started, header, cells = time.perf_counter(), self.config.header, job.whole_cells
        keeps_rows, kept = header.store == "trials" or not job.output.is_trials, job.quantile_reps
        labels = {one.id: one.cell | {"method": one.method} for one in job.series}
        total, done = None, block.start
        while done < block.stop and not self._stopping.is_set():
            span, status, values = job.compute(header.seed, Span(done, block.stop))
            if keeps_rows:
                rows.write(span, labels, status, values)
            # Sums of the first replications would repeat their rows, for the quantiles.
            if job.output.is_trials and cells and (not keeps_rows or span.start >= kept):
                part = Sums.of(values, (len(cells), len(cells[0])), span.start, kept)
                total = part if total is None else total + part
            done = span.stop
            job.seconds_per_rep = (time.perf_counter() - started) / (done - block.start)
            self._advance(span.size * len(labels) * job.output.is_trials)
        if total is not None:
            sums.write(Span(done - int(total.reps.flat[0]), done), cells, job.shapes, kept, total)

    def run(self, jobs: list[Job], span: Span) -> int:
        """Compute and store the jobs; the caller holds the claim on `span`. Returns how many files were damaged."""
        held, tables = holdings(self.config, self.out, span), outputs(self.config, span)
        missing = {output.folder: missing_of(output, held) for output in tables}
        # Another run may have written some of these while this one compiled.
        if any(missing[job.output.folder][one.id] != job.spans for job in jobs for one in job.series):
            return self.run(prepare(self.config, self.out, span, self.hardware), span)
        stores, damaged = {"trials": held.rows}, len(held.damaged)
        held.discard_unusable()
        for output in tables[1:]:
            stores[output.folder] = store = Store(self.out / output.folder, output.span)
            store.discard_unusable(output.span)
            store.clear()
        queue = collections.deque((job, part) for job in jobs for part in job.spans)
        workers, lock, started = count_workers(jobs, self.hardware), threading.Lock(), time.perf_counter()

        def next_block() -> tuple[Job, Span] | None:
            with lock:
                if not queue or self._stopping.is_set():
                    return None
                job, rest = queue.popleft()
                seconds = np.clip((time.perf_counter() - started) / 10, *_BLOCK_SECONDS)
                size = _FIRST_BLOCK if job.seconds_per_rep is None else int(seconds / job.seconds_per_rep)
                if not queue:  # end together
                    size = min(size, max(-(-rest.size // workers), size // 8))
                size = min(max(size // job.width, 1) * job.width, rest.size)
                if size < rest.size:
                    queue.appendleft((job, Span(rest.start + size, rest.stop)))
                return job, Span(rest.start, rest.start + size)

        def work(_: int) -> None:
            while block := next_block():
                self._run_block(*block, stores[block[0].output.folder], held.sums)

        with jax.enable_x64(self.config.header.precision == "float64"):
            in_threads(work, range(workers), workers, self._stopping)
        return damaged
