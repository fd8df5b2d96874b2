"""Text and tables for the terminal. Whatever came from a user's file is shown, and never obeyed."""

import io
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text

from rlhf_jax.output.escaping import escape_controls

_MOST_ALIGNED_ROWS = 2000  # aligning holds every cell in memory


def escape_what_cannot_be_encoded() -> None:
    """A redirected stream on Windows has no code for most of Unicode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str, aside: bool = False) -> None:
    """Print `text` as one line, with control characters escaped. With `aside=True` it goes to stderr."""
    print(escape_controls(text), file=sys.stderr if aside else sys.stdout)


def _cell(value: Any) -> str:
    return escape_controls(f"{value:.6g}" if isinstance(value, float) else str(value))


def show_table(header: Sequence[Any], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Cells are printed as typed, never read as markup, and never cut short. A long table is tab-separated."""
    rows = iter(rows)
    first_rows = list(itertools.islice(rows, _MOST_ALIGNED_ROWS + 1))
    if len(first_rows) > _MOST_ALIGNED_ROWS:
        sys.stdout.writelines("\t".join(map(_cell, row)) + "\n" for row in itertools.chain([header], first_rows, rows))
        return
    table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, title=title and rich.text.Text(_cell(title)), title_justify="left", pad_edge=False
    )
    for name in header:
        table.add_column(rich.text.Text(_cell(name)), justify="right", overflow="fold")
    for row in first_rows:
        table.add_row(*(rich.text.Text(_cell(value)) for value in row))
    console = rich.console.Console()
    rich.console.Console(width=None if console.is_terminal else 10_000).print(table)
