"""Running a config: the entry points that Python and the command line share."""

import contextlib
import functools
import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import rich.console
import rich.progress

from rlhf_jax.backend.accelerators import mosaic
from rlhf_jax.backend.retracing import in_generation
from rlhf_jax.output.escaping import escape_controls
from rlhf_jax.sweep.config.loading import Config, ConfigLike, load_config
from rlhf_jax.sweep.reporting.results import Results
from rlhf_jax.sweep.running.block_files import named_spans
from rlhf_jax.sweep.running.folder import Folder
from rlhf_jax.sweep.running.hardware import find_hardware
from rlhf_jax.sweep.running.jobs import Job, count_workers, prepare
from rlhf_jax.sweep.running.runner import Runner
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.verifying import VerificationCallbacks, Verifier


def _trials(jobs: list[Job]) -> int:
    return sum(job.reps * len(job.series) for job in jobs if job.output.is_trials)


def _data_passes(jobs: list[Job]) -> list[str]:
    """The forms in which the trials' programs pass over their data."""
    refused = "".join(f"; a Mosaic kernel failed its trial ({reason})" for reason in mosaic.refusals())
    fused = {program.fused for job in jobs if job.output.is_trials for program in job.programs}
    return sorted(("mosaic" if one else "xla") + refused for one in fused)


def current_code(config: Config) -> contextlib.AbstractContextManager:
    """Within this context the user's functions are traced afresh, with the values that they read now."""
    return in_generation(object()) if config.has_user_code else contextlib.nullcontext()


def _create_verification_callbacks(
    config: Config, out: Path, progress: rich.progress.Progress, bar: rich.progress.TaskID
) -> VerificationCallbacks:
    def print_wait() -> None:
        progress.console.print(escape_controls(f"Waiting for another run to verify {out}."), soft_wrap=True)

    def print_start(trial_count: int, reason: str) -> None:
        message = f"{reason}. Recomputing {trial_count:,} stored trials in {out} to verify them."
        progress.console.print(escape_controls(message), soft_wrap=True)
        progress.update(bar, description=escape_controls(f"{config.name}: verifying"), total=trial_count)

    return VerificationCallbacks(print_wait, print_start, functools.partial(progress.advance, bar))


def compute(config: Config, out: Path, shard: tuple[int, int] = (0, 1)) -> None:
    """Add to the folder whatever it lacks of this shard."""
    span, folder = Span(0, config.header.reps).shard(*shard), Folder(out)
    folder.check(config)
    hardware = find_hardware(config.header.device)
    # A notebook redraws a line of text as a terminal does, and rich's own display there would need ipywidgets.
    in_notebook = rich.console.Console().is_jupyter
    console = rich.console.Console(stderr=True, markup=False, force_jupyter=False, force_terminal=in_notebook or None)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with (
        current_code(config),
        rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        contextlib.ExitStack() as claim,
    ):
        bar = progress.add_task(escape_controls(f"{config.name}: compiling"), total=None)
        jobs = prepare(config, out, span, hardware)
        verifier = Verifier(config, folder, hardware)
        curves = {name: label for job in jobs if job.output.is_trials for name, label in job.curves.items()}
        with verifier.verify(_create_verification_callbacks(config, out, progress, bar)) as fingerprints:
            claim.enter_context(folder.claim(config, span, str(hardware), _data_passes(jobs), curves, fingerprints))
        progress.reset(bar, description=escape_controls(f"{config.name} on {hardware}"), total=_trials(jobs))
        damaged = Runner(config, out, hardware, functools.partial(progress.advance, bar)).run(jobs, span)
    if damaged:
        console.print(escape_controls(f"Found and recomputed {damaged} damaged file(s) in {out}."))


def report(folder: str | os.PathLike) -> Results:
    """Rebuild a folder's tables, figures and page from the trials that are there. This runs no plug-in.

    Args:
        folder: the output folder of a sweep.

    Returns:
        Its `Results`.
    """
    from rlhf_jax.sweep.reporting.report import write_report  # Matplotlib is slow to import

    Folder(Path(folder)).manifest()
    with Folder(Path(folder)).lock():
        results = Results(folder)
        write_report(results)
    return results


def finish(out: Path) -> Results | None:
    """Of several shards, the last to end writes the report. The others can mostly tell by the files' names alone."""
    manifest = Folder(out).manifest()
    record = out / ("trials" if manifest.get("store", "trials") == "trials" else "sums")
    if Span(0, manifest["reps"]).without(named_spans(record)) or len(Results(out).missing):
        return None
    return report(out)


def run(
    config: ConfigLike,
    out: str | os.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Results:
    """Run a sweep, or the part of it that `out` lacks.

    Args:
        config: a TOML file, the name of a shipped config, or the same tables as a dict, which may hold stages and
            functions.
        out: the output folder. Without one, nothing is kept on disk after the results are dropped.
        overrides: values by dotted key, as `--set` gives them.
        shard: (I, N), to run only the I-th of N ranges of replications.

    Returns:
        The `Results` of all that the folder now holds.
    """
    loaded = load_config(config, overrides)
    if out is not None:
        compute(loaded, Path(out), shard)
        return finish(Path(out)) or Results(out)
    scratch = tempfile.TemporaryDirectory()
    compute(loaded, Path(scratch.name), shard)
    results = Results(scratch.name)
    weakref.finalize(results, scratch.cleanup)
    return results


class Forecast(NamedTuple):
    """What a run would still have to do."""

    cells: int
    trials: int
    fits: int
    compilations: int
    memory: int
    disk: int
    device: str
    trials_to_verify: int


def forecast(config: Config, out: Path, shard: tuple[int, int] = (0, 1)) -> Forecast:
    """Check and compile as a run does, which also fills the compilation cache, and write nothing to `out`."""
    Folder(out).check(config)
    hardware = find_hardware(config.header.device)
    with current_code(config):
        jobs = prepare(config, out, Span(0, config.header.reps).shard(*shard), hardware)
        trials_to_verify = Verifier(config, Folder(out), hardware).count_unverified_trials()
    fits = disk = 0
    for job in filter(lambda job: job.output.is_trials, jobs):
        for task in job.tasks:
            sizes = sum(len(bucket.sizes) for bucket in task.replication.buckets)
            fits += job.reps * sizes * sum(stack.length for stack in task.replication.branches)
        whole = Span(0, config.header.reps if config.header.store == "trials" else job.quantile_reps)
        stored = job.reps - sum(rest.size for span in job.spans for rest in span.without([whole]))
        disk += stored * len(job.series) * sum(one.size * one.dtype.itemsize for one in job.programs[0].metric_types)
    programs = [program for job in jobs for program in job.programs]
    return Forecast(
        cells=len({tuple(one.cell.values()) for one in config.series}),
        trials=_trials(jobs),
        fits=fits,
        compilations=len(set(map(id, programs))),
        memory=max((program.memory for program in programs), default=0) * count_workers(jobs, hardware),
        disk=disk,
        device=str(hardware),
        trials_to_verify=trials_to_verify,
    )
