"""Self-contained HTML pages and the look of their figures. Users' text is escaped here and nowhere else."""

import base64
import html
import io
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlhf_jax.output.escaping import escape_controls
from rlhf_jax.output.writing import map_text

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MAX_TABLE_ROWS = 1000

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #1a1a1a; }
img { max-width: 100%; } summary { cursor: pointer; font-weight: 600; margin: .8rem 0; } details { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #ddd; }
.warning { background: #fff3cd; padding: .6rem 1rem; }
"""


def plain(text: Any) -> str:
    """Escape control characters, and the dollar signs that Matplotlib reads as mathtext. Newlines break the label."""
    return "\n".join(map(escape_controls, str(text).split("\n"))).replace("$", r"\$")


def _escape_html(text: str) -> str:
    return html.escape(escape_controls(text))


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e5e5", linewidth=0.6)
    axes.set_axisbelow(True)


def render(figure: Figure, format: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3 fonts
        figure.savefig(buffer, format=format, dpi=150)
    # The layout is solved once, however many formats follow.
    figure.set_layout_engine("none")
    return buffer.getvalue()


def paragraph(text: str, warning: bool = False) -> str:
    return ('<p class="warning">' if warning else "<p>") + _escape_html(text) + "</p>"


def image(png: bytes, description: str) -> str:
    return (
        f'<p><img alt="{_escape_html(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}"></p>'
    )


def table(title: str, frame: pd.DataFrame, open: bool = False) -> str:
    rows = map_text(frame.head(MAX_TABLE_ROWS), escape_controls)
    body = rows.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
    cut = paragraph(f"The first {MAX_TABLE_ROWS} of {len(frame)} rows.") if len(frame) > MAX_TABLE_ROWS else ""
    return f"<details{' open' * open}><summary>{_escape_html(title)}</summary>{cut}{body}</details>"


def page(title: str, parts: list[str]) -> str:
    head = f'<meta charset="utf-8"><title>{_escape_html(title)}</title><style>{_STYLE}</style>'
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><head>{head}</head><body><h1>{_escape_html(title)}</h1>',
            *parts,
            "</body></html>",
        ]
    )
