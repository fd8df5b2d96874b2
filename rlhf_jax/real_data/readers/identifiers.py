"""Finding ids that were rounded before they reached the reader, so that distinct ids may have become equal."""

from typing import Any

import numpy as np
import pandas as pd

from rlhf_jax.real_data.large_integers import MAX_EXACT_INTEGER

ROUNDED_ID = (
    "an id that was stored as a floating-point number, which can merge distinct ids; "
    "store ids as text, or as integers outside a workbook"
)

_MAX_WORKBOOK_INTEGER = 10**15  # a spreadsheet keeps 15 significant digits
_PRINTED_FLOAT = r"-?([0-9]{16,}\.0|[0-9]\.[0-9]{5,}e\+[0-9]+)"
_SPREADSHEET_EXPORT = r"-?\d[.,]\d{1,5}E\+(1[1-9]|[2-9]\d)"  # a number of 12 or more digits, rounded to 6


def find_rounded_floats(values: np.ndarray) -> np.ndarray:
    """Where an array of floats is too large for its dtype to tell consecutive integers apart."""
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)


def find_rounded_ids(cells: pd.Series, text: pd.Series, is_workbook: bool) -> np.ndarray:
    """`text` is the column `cells` as strings."""

    def is_rounded(cell: Any) -> bool:
        if is_workbook:
            return isinstance(cell, int | float) and abs(cell) >= _MAX_WORKBOOK_INTEGER
        return isinstance(cell, float | np.floating) and abs(float(cell)) >= MAX_EXACT_INTEGER

    if cells.dtype.kind == "f" and not is_workbook:
        return find_rounded_floats(cells.fillna(0).to_numpy())
    rounded = text.str.fullmatch(_PRINTED_FLOAT).to_numpy(bool, copy=True)
    rounded[rounded] = find_rounded_floats(text[rounded].to_numpy(object).astype(float))
    rounded |= text.str.fullmatch(_SPREADSHEET_EXPORT).to_numpy(bool)
    if is_workbook or cells.dtype == object:
        return rounded | np.fromiter(map(is_rounded, cells), bool)
    return rounded
