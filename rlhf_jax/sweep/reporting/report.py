"""Writing a sweep's tables, figures and page."""

import dataclasses
import re
from collections.abc import Set
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from rlhf_jax.output import pages
from rlhf_jax.output.writing import csv_text, write_atomically
from rlhf_jax.sweep.reporting.curves import MAX_LINES, MAX_PANELS, draw_curves
from rlhf_jax.sweep.reporting.pictures import draw_covariances, draw_maps
from rlhf_jax.sweep.reporting.results import Results
from rlhf_jax.sweep.reporting.trends import describe_failures

_TITLES = {
    "targets": "Labels needed for each target",
    "summary": "Summary",
    "curves": "Curves",
    "pairs": "Methods compared in pairs",
    "slopes": "Log-log slopes",
    "covariance": "Covariances",
}


def _figures(results: Results) -> dict[str, Figure]:
    manifest, tables = results.manifest, results.tables
    figures: dict[str, Figure | None] = {}
    for spec in manifest["figures"] or [{"y": [name]} for name in manifest["metrics"]]:
        name = re.sub(r"\W+", "_", spec.get("name") or "_".join(spec["y"]) + "_ratio" * bool(spec.get("ratio_to")))
        # Each curve has an x of its own, so it cannot share a figure with the other metrics.
        curves = [metric for metric in spec["y"] if metric in manifest.get("curves", ())]
        for part in filter(None, [[metric for metric in spec["y"] if metric not in curves], curves]):
            figure = draw_curves(spec | {"y": part}, tables, manifest)
            figures[f"{name}_{len(figures) + 1}" if name in figures else name] = figure
    figures.setdefault("covariance", draw_covariances(tables.covariance))
    figures.setdefault("maps", draw_maps(results.side_table("maps"), manifest))
    return {name: figure for name, figure in figures.items() if figure is not None}


def _remove_old_figures(folder: Path, kept: Set[str]) -> None:
    """Only those that the last page showed, since the user may have saved others beside them."""
    page = folder / "report.html"
    for name in set(re.findall(r'<img alt="(\w+)"', page.read_text(encoding="utf-8")) if page.exists() else ()) - kept:
        for suffix in ("png", "pdf"):
            (folder / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)


def _each_pair_once(pairs: pd.DataFrame) -> pd.DataFrame:
    """Each method against those listed before it. The CSV file has both directions, for look-up."""
    if pairs.empty:
        return pairs
    order = {method: place for place, method in enumerate(pairs["method"].unique())}
    return pairs[pairs["method"].map(order) > pairs["against"].map(order)]


def _mark_failures(summary: pd.DataFrame) -> pd.DataFrame:
    """The table with each mean followed by its count of failed trials, if any trial failed."""
    marks = describe_failures(summary)
    if not any(marks):
        return summary
    means = zip(summary["mean"], marks, strict=True)
    return summary.assign(mean=[f"{mean:.4g} [{mark}]" if mark else f"{mean:.4g}" for mean, mark in means])


def write_report(results: Results) -> None:
    manifest, folder = results.manifest, results.folder
    parts = [pages.paragraph(warning, warning=True) for warning in results.warnings()]
    parts.append(
        pages.paragraph(
            f"{manifest['reps']:,} replications with seed {manifest['settings']['seed']}, in {manifest['precision']} "
            f"on {' and '.join(manifest['devices'])}. Bands and bars are 95% Monte-Carlo intervals of the mean over "
            f"the trials that did not fail. A figure shows at most {MAX_PANELS} panels and {MAX_LINES} lines."
        )
    )
    tables = {field.name: getattr(results.tables, field.name) for field in dataclasses.fields(results.tables)}
    for name, table in tables.items():
        if len(table) or name == "summary":
            write_atomically(folder / f"{name}.csv", csv_text(table))
        else:
            (folder / f"{name}.csv").unlink(missing_ok=True)  # an earlier run's table would now be stale
    tables["pairs"] = _each_pair_once(tables["pairs"])
    tables |= {name: _mark_failures(tables[name]) for name in ("summary", "curves")}
    figures = _figures(results)
    _remove_old_figures(folder, figures.keys())
    for name, figure in figures.items():
        png = pages.render(figure, "png")
        write_atomically(folder / "figures" / f"{name}.png", png)
        write_atomically(folder / "figures" / f"{name}.pdf", pages.render(figure, "pdf"))
        parts.append(pages.image(png, name))
    parts += [
        pages.table(title, tables[name], open=name == "targets") for name, title in _TITLES.items() if len(tables[name])
    ]
    settings = pd.DataFrame(
        {"setting": list(manifest["settings"]), "value": list(map(str, manifest["settings"].values()))}
    )
    write_atomically(folder / "report.html", pages.page(manifest["title"], [*parts, pages.table("Settings", settings)]))
