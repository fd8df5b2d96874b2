"""The page that describes a fitted model."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from rlhf_jax.output import pages
from rlhf_jax.output.escaping import escape_controls
from rlhf_jax.real_data.model import RewardModel

_DRAWN = 100


def _intervals(table: pd.DataFrame, label: str, level: float) -> Figure:
    table = table.head(_DRAWN)
    names = [
        escape_controls(row.name[:60]) + (f" (group {row.group})" if pd.notna(getattr(row, "group", None)) else "")
        for row in table.itertuples()
    ]
    figure = Figure(figsize=(7, 1.0 + 0.19 * len(table)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"{label}, with {100 * level:g}% interval", ylim=(len(table) - 0.5, -0.5))
    pages.tidy(axes)
    axes.axvline(0, color="#555555", linewidth=0.8)
    axes.errorbar(
        table["coef"],
        np.arange(len(table)),
        xerr=table["high"] - table["coef"],
        fmt="o",
        markersize=3.5,
        color=pages.PALETTE[0],
    )
    axes.set_yticks(np.arange(len(table)), [pages.plain(name) for name in names], fontsize=8)
    return figure


def _calibration(bins: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(4.8, 4.2), layout="constrained")
    axes = figure.add_subplot(
        xlabel="predicted chance that the favourite wins", ylabel="share of held-out pairs that it won"
    )
    pages.tidy(axes)
    axes.plot([0.5, 1], [0.5, 1], color="#555555", linewidth=0.8)
    axes.scatter(
        bins["predicted"],
        bins["observed"],
        8 + 250 * bins["pairs"] / bins["pairs"].max(),
        color=pages.PALETTE[0],
        alpha=0.8,
    )
    axes.set_title("Calibration; area follows the number of pairs", fontsize=10)
    return figure


def fit_page(model: RewardModel, title: str, level: float) -> str:
    table, first = model.table(level), len(model.features)
    parts = [pages.paragraph(line) for line in model.description()]
    parts += [pages.paragraph(note, warning=True) for note in model.warnings()]
    figures = {
        label: _intervals(part, label, level)
        for label, part in (("coefficient", table[:first]), ("item effect", table[first:]))
        if len(part)
    }
    if len(bins := pd.DataFrame(model.details["calibration"])):
        figures["calibration"] = _calibration(bins)
    if max(first, len(model.items)) > _DRAWN:
        parts.append(pages.paragraph(f"Each interval plot shows its first {_DRAWN} rows."))
    parts += [pages.image(pages.render(figure, "png"), name) for name, figure in figures.items()]
    return pages.page(title, [*parts, pages.table("Coefficients", table.astype({"rank": float}), open=True)])
