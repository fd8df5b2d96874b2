"""Opening a delimited, JSON Lines or Parquet file, a workbook or a DataFrame, as a `Sheet`."""

import contextlib
import csv
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.worksheet.cell_range import CellRange

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing, unknown
from rlhf_jax.output.writing import COMPRESSION_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import FORMULA_ERROR, Sheet, clean_text, describe_uncached_cell, plain_name
from rlhf_jax.real_data.readers.text_files import read_text
from rlhf_jax.real_data.readers.workbook_xml import read_sheet_structure

TableSource: TypeAlias = str | os.PathLike | pd.DataFrame
Match: TypeAlias = Callable[[set[str]], float]  # how much of a known layout some plain names hold, from 0 to 1

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50


def format_suffix(path: Path) -> str:
    """The suffix that names the format, under any compression: `.csv` for `votes.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def _find_header(lines: list[str], match: Match) -> tuple[int, str]:
    """The line and the delimiter under which most of the wanted columns appear. That skips any title."""

    def rate(candidate: tuple[int, str]) -> tuple[float, int]:
        names = next(
            csv.reader([lines[candidate[0]][: csv.field_size_limit()]], delimiter=candidate[1], skipinitialspace=True),
            [],
        )
        return match(set(map(plain_name, names))), len(names)

    return max(((line, delimiter) for line in range(len(lines)) for delimiter in _DELIMITERS), key=rate)


def _check_quotes(path: Path, body: str, delimiter: str, first: int) -> None:
    """pandas would read from a stray quote to the next one as a single cell, and lose the rows between."""
    row = first
    try:
        for _ in csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True):
            row += 1
    except csv.Error as error:
        if "field limit" not in str(error):
            raise InputError(f"{path}, row {row + 1}: a quote is not closed at the end of its cell.") from error


def _delimited(path: Path, match: Match, decimal: str | None) -> Sheet:
    text = read_text(path)
    if "\0" in text or not text.strip():
        raise InputError(f"{path} is {'not UTF-8 text' if text.strip() else 'empty'}.")
    lines = text.split("\n", _LINES_BEFORE_HEADER)
    first, delimiter = _find_header(lines[:_LINES_BEFORE_HEADER], match)
    body = "\n".join(lines[first:])
    if '"' in body:
        _check_quotes(path, body, delimiter, first)
    try:
        frame = pd.read_csv(
            io.StringIO(body), sep=delimiter, header=None, dtype="string", na_filter=False,
            skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        cause = re.sub(
            r"(line|row) (\d+)", lambda found: f"row {int(found[2]) + first}", str(error).rpartition("error: ")[2]
        )
        raise InputError(f"{path} is not a regular table. {cause.strip()}.") from error
    frame.index += first + 1
    return Sheet(str(path), frame.iloc[1:].set_axis(list(frame.iloc[0]), axis=1), decimal, delimiter == ";")


def _json_lines(path: Path, decimal: str | None) -> Sheet:
    text, records = read_text(path), {}
    if text.lstrip().startswith("["):  # one array instead of one object per line
        with contextlib.suppress(ValueError):
            text = "\n".join(map(json.dumps, json.loads(text)))
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except ValueError as error:
                raise InputError(
                    f"{path}, row {number}: not valid JSON ({error}). Each line must be one object."
                ) from error
            if not isinstance(records[number], dict):
                raise InputError(f"{path}, row {number}: each line must be one JSON object.")
    return Sheet(str(path), pd.DataFrame(list(records.values()), list(records), dtype=object), decimal)


@contextlib.contextmanager
def _translate_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as .xlsx.") from error


def _find_uncached_cells(
    source: str, cells: pd.DataFrame, header_number: int, ranges: list[CellRange]
) -> dict[str, str]:
    """The first uncached formula below each header. One in the header row is an error: it may name a role."""
    headers = [] if cells.empty else list(map(clean_text, cells.iloc[header_number - 1]))
    uncached_cells: dict[str, str] = {}
    for cell_range in ranges:
        coordinate = cell_range.coord.partition(":")[0]
        if not headers or cell_range.min_row <= header_number <= cell_range.max_row:
            raise InputError(f"{source}: {describe_uncached_cell(coordinate)}.")
        if cell_range.min_row > header_number:
            for header in headers[cell_range.min_col - 1 : cell_range.max_col]:
                uncached_cells.setdefault(header, coordinate)
    return uncached_cells


def _workbook(path: Path, match: Match, options: ReadOptions) -> Sheet:
    """The one sheet that holds a table of comparisons, from its header down."""
    with _translate_workbook_errors(path):
        sheets = pd.read_excel(path.absolute(), None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    if options.sheet is not None and options.sheet not in sheets:
        raise InputError(f"{path}: {unknown('sheet', options.sheet, sheets)}.")
    matches = {
        name: [match(set(map(plain_name, row))) for row in cells.head(_LINES_BEFORE_HEADER).to_numpy()] or [-1]
        for name, cells in sheets.items()
        if options.sheet in (None, name)
    }
    if not matches:
        raise InputError(f"{path} is empty.")
    if len(usable := [name for name, rows in matches.items() if max(rows) == 1]) > 1:
        raise InputError(f"{path} has such a table on several sheets: {listing(usable)}. Name one with --sheet.")
    name = max(matches, key=lambda name: max(matches[name]))
    source = f"{path}, sheet {name}" if len(sheets) > 1 else str(path)
    header_number, cells = matches[name].index(max(matches[name])) + 1, sheets[name]
    with _translate_workbook_errors(path):
        structure = read_sheet_structure(path, name)

    if cells.empty and not structure.uncached_ranges:
        raise InputError(f"{path} is empty.")
    uncached_cells = _find_uncached_cells(source, cells, header_number, structure.uncached_ranges)
    # A merged range stores its value in its first cell, and displays it in each of its rows.
    for cell_range in structure.merged_ranges:
        if header_number < cell_range.min_row <= len(cells) and cell_range.min_col <= cells.shape[1]:
            first_row, column = cell_range.min_row - 1, cell_range.min_col - 1
            cells.iloc[first_row : cell_range.max_row, column] = cells.iloc[first_row, column]

    body = cells.iloc[header_number:].set_axis(list(cells.iloc[header_number - 1]), axis=1)
    # A formula's error arrives as NaN, and must not pass for an empty cell.
    body = body.mask(body.isna(), FORMULA_ERROR).mask(body == "").set_axis(body.index + 1)
    body = body.dropna(how="all").infer_objects()  # an empty row would turn integers into floats
    return Sheet(source, body, options.decimal, is_workbook=True, uncached_cells=uncached_cells)


def _read_parquet(path: Path) -> pd.DataFrame:
    """Integer columns keep their type. By default one with a null becomes float64, which rounds beyond 2^53."""
    table = pq.read_table(path.absolute(), use_pandas_metadata=True)
    return table.to_pandas(types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None)


def open_sheet(source: TableSource, match: Match, options: ReadOptions) -> Sheet:
    """The table in a file, whose suffix names its format, or in a folder of Parquet files."""
    if isinstance(source, pd.DataFrame):
        name, frame = "The DataFrame", source
    elif (path := Path(source)).is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        try:
            name, frame = str(path), _read_parquet(path)
        except (pa.ArrowException, OSError) as error:
            kind = "folder of Parquet files alone" if path.is_dir() else "Parquet file"
            raise InputError(f"{path} is not a readable {kind}: {error}") from error
    elif path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _workbook(path, match, options)
    elif format_suffix(path) in JSON_SUFFIXES:
        return _json_lines(path, options.decimal)
    else:
        return _delimited(path, match, options.decimal)
    frame = frame.reset_index([level for level in frame.index.names if level is not None and level not in frame])
    return Sheet(name, frame.set_axis(range(1, len(frame) + 1)), options.decimal)
