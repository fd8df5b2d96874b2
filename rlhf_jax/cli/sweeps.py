"""The commands that run and inspect sweeps."""

import errno
import time
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import jax
import numpy as np
import typer

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.cli.cache import use_compilation_cache
from rlhf_jax.cli.options import part_of, settings_of
from rlhf_jax.cli.printing import say, show_table
from rlhf_jax.cli.runtime import take_place_in_job

if TYPE_CHECKING:
    from rlhf_jax.sweep.reporting.results import Results

_SHOWN_CELLS, _SHOWN_METRICS, _SHOWN_METHODS = 14, 2, 6

FolderArgument = Annotated[Path, typer.Argument(help="The output folder of a sweep.")]


def _show(results: "Results") -> None:
    from rlhf_jax.sweep.reporting.trends import describe_failures

    keys, summary = results.manifest["keys"], results.summary
    scalars_first = sorted(summary["metric"].unique(), key=lambda name: name.endswith("]"))
    for metric in scalars_first[:_SHOWN_METRICS]:
        rows = summary[summary["metric"] == metric]
        methods = list(rows["method"].unique())[:_SHOWN_METHODS]
        cells: dict[tuple, dict[str, str]] = {}
        for row, mark in zip(rows.to_dict("records"), describe_failures(rows), strict=True):
            text = f"{row['mean']:.4g} ({row['se']:.2g})" + (f" [{mark}]" if mark else "")
            cells.setdefault(tuple(row[key] for key in keys), {})[row["method"]] = text
        shown = [[*cell, *(texts.get(method, "") for method in methods)] for cell, texts in cells.items()][
            -_SHOWN_CELLS:
        ]
        cut = (
            "; the rest is in summary.csv" if len(shown) < len(cells) or len(methods) < rows["method"].nunique() else ""
        )
        show_table([*keys, *methods], shown, f"{metric}: mean (standard error){cut}")
    if others := scalars_first[_SHOWN_METRICS:]:
        say(f"Only some metrics are shown. summary.csv and the report also have {listing(others)}.")
    if len(results.curves):
        say(f"curves.csv and the report have {listing(results.curves['metric'].unique())}.")
    if len(results.targets):
        show_table(results.targets.columns, results.targets.itertuples(index=False), "labels needed")
    for warning in results.warnings():
        say(warning)


def _stop(cause: str, folder: Path, code: int) -> NoReturn:
    say(f"{cause}. Finished trials are kept in {folder}; the same command continues.", aside=True)
    raise typer.Exit(code)


def run(
    configs: Annotated[list[str], typer.Argument(help="TOML files, or names of shipped configs.")],
    out: Annotated[
        Path | None, typer.Option(help="The output folder, or its parent for several configs. Default: runs/NAME.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting by its dotted key.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and compile, and print the size of the work.")
    ] = False,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Run the I-th of N ranges of replications, counting from 0.")
    ] = "0/1",
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the work among srun's tasks, or a TPU pod's hosts.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Not needed: processes share only files.")
    ] = None,
    process: Annotated[
        str | None, typer.Option(metavar="I/N", help="This process among N, outside a known cluster.")
    ] = None,
) -> None:
    """Run sweeps, or what their folders still lack."""
    from rlhf_jax.sweep.config.loading import load_config
    from rlhf_jax.sweep.run import compute, finish, forecast

    index, count = part_of("--shard", shard)
    if coordinator and not process:
        raise InputError("--coordinator needs --process I/N.")
    if distributed or process:  # before a plug-in can start a backend
        host, hosts = part_of("--process", process) if process else take_place_in_job()
        index, count = index * hosts + host, count * hosts
    use_compilation_cache()
    loaded = [load_config(name, settings_of("--set", settings)) for name in configs]
    if len({config.name for config in loaded}) < len(loaded):
        raise InputError("Two of these configs have the same name and would share a folder. Run them one by one.")
    for config in loaded:
        folder = out if out is not None and len(configs) == 1 else (out or Path("runs")) / config.name
        if dry_run:
            work = forecast(config, folder, (index, count))
            sizes = {
                "memory": f"{work.memory / 1e6:,.1f} MB per device, beside JAX itself",
                "disk": f"{work.disk / 1e6:,.1f} MB",
            }
            show_table([config.name, "still to do"], (work._asdict() | sizes).items())
            continue
        started = time.perf_counter()
        try:
            compute(config, folder, (index, count))
            results = finish(folder)
        except KeyboardInterrupt:
            _stop("Interrupted", folder, 130)
        except OSError as error:
            _stop("The disk is full" if error.errno == errno.ENOSPC else str(error), folder, 1)
        if results is None:
            say(f"Shard {index}/{count} of {config.name} is done. The last shard to end writes the report.")
            continue
        _show(results)
        devices, seconds = " and ".join(results.manifest["devices"]), time.perf_counter() - started
        say(f"{config.header.reps:,} replications on {devices}, {seconds:.1f} s. Report: {folder / 'report.html'}")


def report(folder: FolderArgument) -> None:
    """Rebuild the tables and the report from the trials that are there, and say what is missing."""
    from rlhf_jax.sweep import run as sweep

    _show(sweep.report(folder))
    say(f"Report: {folder / 'report.html'}")


def replay(
    folder: FolderArgument,
    rep: Annotated[int, typer.Option(help="The replication, counting from 0.")] = 0,
    method: Annotated[str | None, typer.Option(help="The method, if there are several.")] = None,
    at: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="The value of a swept key.")] = None,
    config: Annotated[Path | None, typer.Option(help="The config, if its plug-in or data files have moved.")] = None,
    save: Annotated[Path | None, typer.Option(help="A new .npz file for the truth, data, fit and policy.")] = None,
) -> None:
    """Rebuild one trial's data, fit and policy. This runs the sweep's plug-ins."""
    from rlhf_jax.sweep import replay as sweep

    use_compilation_cache()
    found = sweep.replay(folder, rep, method, settings_of("--at", at), config)
    shown = {"status": found.status.message, "true theta": found.instance.theta, "fitted theta": found.fit.theta}
    for name, value in (shown | {"policy": found.policy} | found.metrics).items():
        text = value if isinstance(value, str | None) else np.array2string(np.asarray(value), threshold=40, edgeitems=2)
        for line in f"{name}: {text}".splitlines():
            say(line)
    if save is not None:
        leaves = jax.tree.leaves_with_path(found)
        with save.open("xb") as stream:
            np.savez(stream, **{jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves})


def configs() -> None:
    """List the shipped configs, which run by name."""
    from rlhf_jax.sweep.config.loading import shipped_configs

    for name, path in shipped_configs().items():
        say(f"{name:24}{tomllib.loads(path.read_text(encoding='utf-8'))['title']}")
