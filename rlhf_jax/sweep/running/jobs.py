"""From what a folder lacks to compiled jobs."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from rlhf_jax.base.errors import InputError, SettingError
from rlhf_jax.simulation.metrics import Metric
from rlhf_jax.simulation.replication import UNEVEN_METRIC, Measures
from rlhf_jax.sweep.config.grid import Series, require_small_tables
from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.folder import THEORY_REPS, side_folder
from rlhf_jax.sweep.running.grouping import Task, grouped, plan_tasks
from rlhf_jax.sweep.running.hardware import Hardware, host_hardware
from rlhf_jax.sweep.running.holdings import Holdings, cells_of
from rlhf_jax.sweep.running.programs import Program, Shape, compile_program, largest_array, too_large
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.sum_store import CellSeries
from rlhf_jax.sweep.running.sums import quantile_reps
from rlhf_jax.sweep.running.threads import in_threads

MAX_COMPILATIONS = 256

_MOST_TRIALS_PER_CALL = 2**24  # the host holds all of a job's results for one call
_LARGEST_ARRAY_ON_HOST = 2**22


class Output(NamedTuple):
    """One table of a folder: the trials, the predictions or the maps."""

    folder: str
    series: list[Series]
    metrics: dict[str, Metric]
    span: Span

    @property
    def is_trials(self) -> bool:
        return self.folder == "trials"


def outputs(config: Config, span: Span) -> list[Output]:
    """What a run of these replications is to write. The run that has replication 0 also does the small tables."""
    tables = [Output("trials", config.series, config.metrics, span)]
    if span.overlaps(Span(0, 1)):
        last_cell = [one for one in config.series if one.cell == config.series[-1].cell]
        tables.append(Output(side_folder("theory", config.theory), config.series, config.theory, Span(0, THEORY_REPS)))
        tables.append(Output(side_folder("maps", config.maps), last_cell, config.maps, Span(0, 1)))
    return [table for table in tables if table.metrics]


def holdings(config: Config, out: Path, span: Span) -> Holdings:
    entries = [one.entry for one in config.series]
    return Holdings(out, entries, config.header.reps, config.header.store == "trials", span)


def missing_of(output: Output, held: Holdings) -> dict[str, list[Span]]:
    """The small tables are always computed afresh, so that they are those of the running code."""
    return held.missing if output.is_trials else {one.id: [output.span] for one in output.series}


@dataclasses.dataclass
class Job:
    """The tasks of one family that lack the same replications. They run together, since sums pair their methods."""

    output: Output
    tasks: list[Task]
    programs: list[Program]
    seconds_per_rep: float | None = None

    @property
    def spans(self) -> list[Span]:
        return self.tasks[0].spans

    @property
    def reps(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def width(self) -> int:
        """Fewer replications than this take as long."""
        return max(program.lanes * len(program.hardware.devices) for program in self.programs)

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {
            name: list(one.shape) for name, one in zip(self.output.metrics, self.programs[0].metric_types, strict=True)
        }

    @property
    def curves(self) -> dict[str, str]:
        """The label of the x of each metric that is a curve."""
        labels = zip(self.output.metrics, self.programs[0].outcomes.curves, strict=True)
        return {name: label for name, label in labels if label is not None}

    @functools.cached_property
    def family(self) -> list[Series]:
        return [one for one in self.output.series if one.family == self.tasks[0].series[0].family]

    @property
    def quantile_reps(self) -> int:
        return quantile_reps(len(self.family), self.shapes)

    @functools.cached_property
    def whole_cells(self) -> list[CellSeries]:
        """The cells that have all their methods in this job."""
        own = {one.id for task in self.tasks for one in task.series}
        return [cell for cell in cells_of([one.entry for one in self.family]) if own.issuperset(cell)]

    @functools.cached_property
    def series(self) -> list[Series]:
        """In the order of the results: the whole cells, then the rest."""
        own = {one.id: one for task in self.tasks for one in task.series}
        return [own[one] for one in dict.fromkeys([*(one for cell in self.whole_cells for one in cell), *own])]

    def compute(self, seed: int, wanted: Span) -> tuple[Span, np.ndarray, dict[str, np.ndarray]]:
        """As much of `wanted` as one call holds: its span, and the status and metrics [series, replications, ...]."""
        programs = list(self.programs)
        most = min(max(_MOST_TRIALS_PER_CALL // len(self.series), self.width), *(one.capacity for one in programs))
        span = Span(wanted.start, min(wanted.stop, wanted.start + most))
        place, results = {one.id: index for index, one in enumerate(self.series)}, list[np.ndarray]()
        for index, (task, program) in enumerate(zip(self.tasks, programs, strict=True)):
            try:
                found = jax.tree.leaves(program(task.replication, seed, span))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                # Another process has taken memory that this one had counted on.
                if program.lanes == 1:
                    raise too_large(program, task.replication, "has less than that free") from error
                narrower = max(program.lanes // 4, 1)
                self.programs[index] = compile_program(
                    Shape.of(task.replication), program.hardware, self.reps, narrower
                )
                return self.compute(seed, wanted)
            results = results or [np.empty((len(place), *array.shape[1:]), array.dtype) for array in found]
            for result, array in zip(results, found, strict=True):
                for one, row in zip(task.series, task.rows, strict=True):
                    result[place[one.id]] = array[row]
        return span, results[0], dict(zip(self.output.metrics, results[1:], strict=True))


def count_workers(jobs: list[Job], hardware: Hardware) -> int:
    largest = max((program.memory for job in jobs for program in job.programs), default=1)
    return max(min(hardware.workers, hardware.memory // largest), 1)


class _Request(NamedTuple):
    """A program that some task needs."""

    shape: Shape
    reps: int
    most_lanes: int
    is_trials: bool

    def compile(self, hardware: Hardware) -> Program:
        # The predictions and maps take a few replications, which a CPU compiles and runs before a GPU has compiled.
        host = None if self.is_trials or hardware.tuning.is_host else host_hardware()
        if host is not None and largest_array(self.shape, host) <= _LARGEST_ARRAY_ON_HOST:
            hardware = host
        return compile_program(self.shape, hardware, self.reps, self.most_lanes)


def _check(job: Job, targets: dict[str, float]) -> None:
    if any(program.metric_types != job.programs[0].metric_types for program in job.programs):
        raise InputError(UNEVEN_METRIC)
    for name, shape in job.shapes.items():
        if shape and job.output.is_trials and name in targets:
            raise SettingError(f"targets.{name}", "this metric is an array, and a target needs a single number")


def compiled_jobs(config: Config, wanted: list[tuple[Output, dict[str, list[Span]]]], hardware: Hardware) -> list[Job]:
    """For these replications of each table's series. Every fault of the config or a plug-in shows here."""
    jobs, requests = list[Job](), list[list[_Request]]()
    with jax.enable_x64(config.header.precision == "float64"):
        for output, spans in wanted:
            reps = config.header.reps if output.is_trials else output.span.size
            measures = Measures(tuple(output.metrics.values()), with_status=output.is_trials)
            tasks = plan_tasks(output.series, spans, measures, reps if hardware.tuning.reads_padding else None)
            for same in grouped(tasks, lambda task: (task.series[0].family, tuple(task.spans))):
                jobs.append(Job(output, same, []))
                most_lanes = _MOST_TRIALS_PER_CALL // len(jobs[-1].family)
                requests.append(
                    [_Request(Shape.of(task.replication), reps, most_lanes, output.is_trials) for task in same]
                )
        distinct = list(dict.fromkeys(request for own in requests for request in own))
        if len(distinct) > MAX_COMPILATIONS:
            raise SettingError(
                "sweep",
                f"it needs {len(distinct)} compilations and the limit is {MAX_COMPILATIONS}; sweep fewer values of "
                "settings that change shapes, such as K and problem.d",
            )
        threads = hardware.cores * hardware.tuning.compilers_per_core
        compiled = in_threads(lambda request: request.compile(hardware), distinct, threads)
    programs = dict(zip(distinct, compiled, strict=True))
    for job, own in zip(jobs, requests, strict=True):
        job.programs = [programs[request] for request in own]
        _check(job, config.header.targets)
    return jobs


def prepare(config: Config, out: Path, span: Span, hardware: Hardware) -> list[Job]:
    """Compile all that the folder lacks, before any work."""
    held = holdings(config, out, span)
    jobs = compiled_jobs(config, [(output, missing_of(output, held)) for output in outputs(config, span)], hardware)
    for job in jobs:
        if job.output.is_trials:
            require_small_tables(config.series, list(job.shapes.values()))
    return jobs
