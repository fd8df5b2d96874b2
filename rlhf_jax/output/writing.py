"""Writing files so that a crash leaves the old one or the new one, and text stays text."""

import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

PARTIAL_SUFFIX = ".partial"
PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")

# A signed number, such as the id -7, runs nothing, and an apostrophe would break joins on it.
_FORMULA = re.compile(r"(?![-+][0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?\Z)[-=+@\t\r\n]")
_QUOTED_TEXT_OR_CARRIAGE_RETURN = re.compile(r'("[^"]*")|\r')


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The dot hides it from readers of a Parquet folder.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def map_text(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    """Apply `escape` to every string in `table`, headers included."""

    def escape_cell(value: Any) -> Any:
        return escape(value) if isinstance(value, str) else value

    columns = {name: table[name].map(escape_cell) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**columns).rename(columns=escape_cell)


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def csv_text(table: pd.DataFrame, separator: str = ",") -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    # Before Python 3.13, `csv` quotes a cell for a CR only if the line terminator contains one. So the rows are
    # written with CRLF, and each CR outside quotes is then removed.
    content = map_text(table, _escape_formula).to_csv(sep=separator, index=False, lineterminator="\r\n")
    return _QUOTED_TEXT_OR_CARRIAGE_RETURN.sub(r"\1", content)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """In the format that the suffix names; CSV by default."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        write_atomically(path, table.to_parquet(index=False))
    elif suffix in JSON_SUFFIXES:
        write_atomically(path, table.to_json(orient="records", lines=suffix != ".json", double_precision=15))
    else:
        write_atomically(path, csv_text(table, "\t" if suffix == ".tsv" else ","))
