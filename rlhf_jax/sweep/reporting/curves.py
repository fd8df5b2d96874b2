"""Figures of means against a swept key, with 95% Monte-Carlo bands and any prediction."""

import fnmatch
import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rlhf_jax.output.pages import PALETTE, plain, tidy
from rlhf_jax.sweep.config.catalogue import METRICS
from rlhf_jax.sweep.config.describing import label_among
from rlhf_jax.sweep.config.schema import FAILED
from rlhf_jax.sweep.reporting.summary import Tables
from rlhf_jax.sweep.reporting.trends import MOST_FAILED, is_biased
from rlhf_jax.sweep.running.folder import Manifest

MAX_PANELS, MAX_LINES = 12, 16

_COLUMNS = 4
_MARKERS = "os^DvPX*<>"
_BAND = 1.96
_BIASED: dict[str, Any] = {"color": "#B00020", "linestyle": "none", "marker": "x", "markersize": 10, "zorder": 3}

Spec = dict[str, Any]


def metric_label(name: str) -> str:
    return METRICS[name].label if name in METRICS else "share of trials that failed" if name == FAILED else name


def _key_label(key: str) -> str:
    return "n (queries)" if key == "n" else key.rpartition(".")[2]


def _caption(keys: list[str], values: tuple) -> str:
    return ", ".join(f"{key.rpartition('.')[2]} = {value:g}" if isinstance(value, float) else
                     str(value) if isinstance(value, str) else f"{key.rpartition('.')[2]} = {value}"
                     for key, value in zip(keys, values, strict=True))  # fmt: skip


def _groups(rows: pd.DataFrame, keys: list[str], limit: int) -> list[tuple[tuple, pd.DataFrame]]:
    return list(rows.groupby(keys, sort=False))[:limit] if keys else [((), rows)]


def _spans_decades(values: pd.Series, factor: float) -> bool:
    values = values[np.isfinite(values)]
    return bool(len(values) and values.min() > 0 and values.max() >= factor * values.min())


def _ratios(summary: pd.DataFrame, pairs: pd.DataFrame, keys: list[str], baseline: str) -> pd.DataFrame:
    """Paired ratios in the columns of a summary."""
    by_series, rows = summary.set_index([*keys, "metric", "method"]), pairs[pairs["against"] == baseline]
    top, bottom = (
        by_series.reindex(pd.MultiIndex.from_frame(rows[[*keys, "metric", side]])) for side in ("method", "against")
    )
    predicted = top["predicted"].to_numpy() / bottom["predicted"].replace(0, np.nan).to_numpy()
    biased = top["biased"].to_numpy(bool) | bottom["biased"].to_numpy(bool)
    return rows.assign(mean=rows["ratio"], se=rows["ratio_se"], predicted=predicted, biased=biased)


def _with_failures(summary: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The summary, with each series' share of failed trials as one more metric."""
    rows = summary.sort_values("failed", kind="stable").drop_duplicates([*keys, "method"]).sort_index()
    share = rows["failed"] / rows["reps"]
    se = np.sqrt(share * (1 - share) / rows["reps"])
    return pd.concat([summary, rows.assign(metric=FAILED, mean=share, se=se, predicted=np.nan, biased=False)])


def _draw_line(axes: Axes, line: pd.DataFrame, style: dict[str, Any], joined: bool) -> None:
    x, mean, margin = line["x"].to_numpy(), line["mean"].to_numpy(), _BAND * line["se"].to_numpy()
    if joined:
        axes.plot(x, mean, **style)
        axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.2, linewidth=0)
        axes.plot(x, line["predicted"], color=style["color"], linestyle="--", linewidth=1.1)
    else:
        axes.errorbar(x, mean, margin, linestyle="none", **style)
        axes.plot(x, line["predicted"], color=style["color"], linestyle="none", marker="_", markersize=14)
    if (biased := line["biased"].to_numpy()).any():
        axes.plot(x[biased], mean[biased], **_BIASED)


def _use_log_scale(axes: Axes, which: str, values: pd.Series) -> None:
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    few = values.nunique() <= 7 and which == "x"
    axis.set_major_locator(
        ticker.FixedLocator(values.unique())
        if few
        else ticker.LogLocator(subs=(1,) if _spans_decades(values, 100) else (1, 2, 5))
    )
    axis.set_major_formatter(
        ticker.FuncFormatter(
            lambda value, _: re.sub(
                r"e\+?(-?)0?", r"e\1", f"{value:.5g}" if value in (1e5, 1e6, 1e7) else f"{value:.7g}"
            )
        )
    )
    axis.set_minor_locator(ticker.NullLocator())


def _legend(
    figure: Figure,
    spec: Spec,
    styles: dict[tuple, dict],
    keys: list[str],
    predictions: list[str],
    biased: bool,
    drawn_lines: set[tuple],
) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    names = spec.get("labels", {})
    labels = [_caption(keys, (names.get(method, method), *others)) for method, *others in styles]
    labels = [
        label if line in drawn_lines else f"{label} (no finite mean)"
        for label, line in zip(labels, styles, strict=True)
    ]
    if predictions:
        handles.append(Line2D([], [], color="#555555", linestyle="--", linewidth=1.1))
        labels.append(names.get("theory", predictions[0] if len(predictions) == 1 else "theory"))
    if biased:
        handles.append(Line2D([], [], **_BIASED))
        labels.append(f"biased: over {MOST_FAILED:.0%} of the trials failed")
    per_row = max(int(figure.get_figwidth() * 13 / (max(map(len, labels)) + 8)), 1)
    figure.legend(
        handles,
        [plain(label) for label in labels],
        loc="outside lower center",
        ncols=per_row,
        frameon=False,
        fontsize=9,
    )
    if not spec.get("size"):
        figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // per_row))


def draw_curves(spec: Spec, tables: Tables, manifest: Manifest) -> Figure | None:
    """None if no stored row belongs in the figure."""
    keys, baseline = manifest["keys"], spec.get("ratio_to")
    own_x = manifest.get("curves", {})
    is_curve = spec["y"][0] in own_x
    baseline = None if is_curve else baseline
    if baseline and tables.pairs.empty:
        return None
    summary = tables.curves if is_curve else tables.summary
    summary = summary.assign(biased=is_biased(summary))
    summary = summary if is_curve or FAILED in manifest["metrics"] else _with_failures(summary, keys)
    rows = _ratios(summary, tables.pairs, keys, baseline) if baseline else summary
    for key, value in spec.get("where", {}).items():
        rows = rows[rows[key] == label_among(value, list(rows[key]))]
    patterns = spec.get("methods") or ["*"]
    rows = rows[
        rows["method"].isin([name for one in patterns for name in fnmatch.filter(rows["method"].unique(), one)])
    ]
    varied = [key for key in keys if rows[key].nunique() > 1]
    x = "x" if is_curve else spec.get("x") or ("n" if "n" in varied else next(iter(varied), "method"))
    along = (
        x
        if x in rows
        else next((key for key in varied if key not in ("n", spec.get("lines"))), next(iter(varied), "method"))
    )
    if x in rows:
        rows = rows.assign(x=rows[x])
    else:
        positions = tables.summary[tables.summary["metric"] == x]
        rows = rows.merge(positions[[*keys, "method"]].assign(x=positions["mean"]))
    # A vector metric gets a row of panels for each of its first entries.
    shown = [
        name
        for one in spec["y"]
        for name in (one, *(f"{one}[{i}]" for i in range(_COLUMNS)))
        if (rows["metric"] == name).any()
    ]
    rows = rows[rows["metric"].isin(shown)]
    if rows.empty:
        return None
    numeric = rows["x"].dtype.kind in "if"
    rows = rows.sort_values(along, kind="stable") if numeric else rows.assign(x=rows["x"].map(plain))

    linked = next((group for group in manifest["together"] if along in group), [along])
    line_keys = ["method", *filter(None, [spec.get("lines")])]
    panel_keys = [key for key in varied if key not in (*linked, *line_keys)]
    styles = {
        values: {
            "color": PALETTE[i % len(PALETTE)],
            "marker": _MARKERS[i % len(_MARKERS)],
            "markevery": points // 10 if is_curve and (points := rows["x"].nunique()) > 25 else 1,
            "markersize": 4.5,
            "markerfacecolor": "none",
            "linewidth": 1.5,
        }
        for i, (values, _) in enumerate(_groups(rows, line_keys, MAX_LINES))
    }
    panels = _groups(rows, panel_keys, MAX_PANELS)
    cells = [(metric, *panel) for metric in shown for panel in panels]
    columns = min(len(panels) if len(panels) > 1 else len(cells), _COLUMNS)
    height = -(-len(cells) // columns)
    figure = Figure(figsize=spec.get("size") or (max(3.9 * columns, 5.6), 3.2 * height + 0.3), layout="constrained")
    shared: dict[str, Axes] = {}
    for place, (metric, values, panel) in enumerate(cells, start=1):
        axes = figure.add_subplot(height, columns, place, sharey=shared.get(metric))
        shared.setdefault(metric, axes)
        tidy(axes)
        for line_values, line in _groups(panel[panel["metric"] == metric], line_keys, len(panel)):
            if line_values in styles:
                _draw_line(axes, line, styles[line_values], numeric and len(line) > 1)
        if numeric and (x in keys and _spans_decades(rows["x"], 4) if spec.get("log_x") is None else spec["log_x"]):
            _use_log_scale(axes, "x", rows["x"])
        heights = pd.concat([rows.loc[rows["metric"] == metric, column] for column in ("mean", "predicted")]).dropna()
        suits_log = not baseline and metric in METRICS and METRICS[metric].log_scale and _spans_decades(heights, 3)
        if suits_log if spec.get("log_y") is None else spec["log_y"] and (heights > 0).any():
            _use_log_scale(axes, "y", heights)
        if baseline:
            axes.axhline(1, color="#555555", linewidth=0.8)
        if not numeric:
            axes.tick_params("x", labelrotation=20, labelsize=8)
        axes.set_title(plain(_caption(panel_keys, values)), fontsize=10)
        x_label = own_x[metric] if is_curve else _key_label(x) if x in (*keys, "method") else metric_label(x)
        y_label = spec.get("labels", {}).get(metric, metric_label(metric)) + (
            f", relative to {baseline}" if baseline else ""
        )
        axes.set(xlabel=plain(spec.get("x_label") or x_label), ylabel=plain(spec.get("y_label") or y_label))
        axes.set(**{f"{axis}lim": spec[f"{axis}_limits"] for axis in "xy" if spec.get(f"{axis}_limits")})
    # The legend lists only what is drawn. A prediction of another quantity than the mean, such as a covariance, is not.
    theory = manifest["theory"]["of"]
    predicted_metrics = {name.partition("[")[0] for name in rows.loc[np.isfinite(rows["predicted"]), "metric"]}
    has_mean = np.isfinite(rows["mean"])
    drawn_lines = {values for values, _ in _groups(rows[has_mean], line_keys, len(rows))}
    _legend(
        figure,
        spec,
        styles,
        line_keys,
        [metric_label(theory[name].partition("#")[0]) for name in spec["y"] if name in predicted_metrics],
        bool(rows.loc[has_mean, "biased"].any()),
        drawn_lines,
    )
    if spec.get("title"):
        figure.suptitle(plain(spec["title"]), fontsize=11)
    return figure
