"""A table with the row numbers that its author sees, and columns read as text or as numbers."""

import copy
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing, unknown
from rlhf_jax.real_data.comparisons import row_codes
from rlhf_jax.real_data.large_integers import MAX_EXACT_INTEGER, compute_residuals
from rlhf_jax.real_data.readers.identifiers import ROUNDED_ID, find_rounded_ids

FORMULA_ERROR = "#ERROR"  # stands for a workbook cell that holds an error value, such as #N/A

_TRUTH = {"true": "1", "false": "0"}
_FLAG_WORDS = _TRUTH | {"yes": "1", "no": "0"}
_MISSING_FLAGS = ("", "na")
_WRITTEN_LIST = r"\[\s*[-+]?\.?\d[^][]*\]"  # as Python, JSON and NumPy print one
_LOOKS_NUMERIC = (
    r"[-+\u2212(]?[$\u00a3\u20ac\u00a5]?\s?[-+]?[.,]?\d[\d.,'\s\u00a0\u202f]*(?:[eE][-+]?\d+)?\s?[%$\u00a3\u20ac)]?"
)


def clean_text(value: Any) -> str:
    """Texts that look the same become equal: accents are composed, and spaces are plain and trimmed."""
    text = str(value).encode(errors="backslashreplace").decode()  # JSON can hold unpaired surrogates, and Arrow cannot
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def plain_name(name: Any) -> str:
    """Headers match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", clean_text(name).lower())


def column_of(feature: str) -> str:
    """The column that a feature came from: `embedding` for `embedding[3]`."""
    return re.sub(r"\[\d+\]$", "", feature)


def describe_uncached_cell(coordinate: str) -> str:
    return (
        f"cell {coordinate} is a formula with no cached value. Recalculate and save the workbook in a spreadsheet "
        "program, or replace its formulas by their values"
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _split_list(cell: Any) -> Any:
    """The entries of a list in written form. Any other cell is returned unchanged."""
    if isinstance(cell, str) and re.fullmatch(_WRITTEN_LIST, cell := cell.strip()):
        return cell[1:-1].split("," if "," in cell else None)
    return cell


def _numbers_listed(cell: Any) -> np.ndarray | None:
    """The numbers in a list, or in its written form. None for anything else, such as a list with an ellipsis."""
    try:
        values = np.array(_split_list(cell), float)
    except (TypeError, ValueError, OverflowError):
        return None
    return values if values.ndim == 1 else None


@dataclasses.dataclass
class Sheet:
    """`frame` is indexed by row number. `decimal` is the decimal mark, if the user has said.

    `uncached_cells` gives, by column of a workbook, the coordinate of its first formula with no cached value.
    Reading such a column is an error.
    """

    source: str
    frame: pd.DataFrame
    decimal: str | None = None
    semicolons: bool = False
    is_workbook: bool = False
    uncached_cells: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.frame = self.frame.rename(columns=clean_text)
        plain = [plain_name(name) for name in self.frame.columns]
        if repeated := [name for name in dict.fromkeys(plain) if name and plain.count(name) > 1]:
            raise InputError(f"{self.source} has more than one column named {listing(repeated)}.")
        # A column without a header holds row numbers, or nothing.
        named = [bool(name) and not re.fullmatch(r"unnamed:_\d+", name) for name in plain]
        unnamed = {i + 1: self._as_text(self.frame.iloc[:, i]) for i, has_name in enumerate(named) if not has_name}
        self.nameless = {f"column {place}": "no header" for place, text in unnamed.items() if (text != "").any()}
        self.frame = self.frame.loc[:, named]
        self._names = {plain_name(name): name for name in self.frame.columns}
        self._texts: dict[str, pd.Series] = {}
        self._holds_lists: dict[str, bool] = {}
        kinds = pd.ArrowDtype | pd.CategoricalDtype  # their cells may be lists
        wrapped = [name for name in self.frame if isinstance(self.frame[name].dtype, kinds) and not self.is_typed(name)]
        self.frame = self.frame.astype(dict.fromkeys(wrapped, object)) if wrapped else self.frame
        blank = pd.Series(True, self.frame.index)
        for name in self.frame.columns:
            if blank.any():
                blank[blank] = self._as_text(self.frame.loc[blank, name]) == ""
        self.frame = self.frame[~blank]
        if self.frame.empty:
            for name in self.uncached_cells:
                self.require_cached_values(name)
            raise InputError(f"{self.source} has no rows of data.")

    def take_rows(self, indices: np.ndarray) -> "Sheet":
        """The rows at these positions, which may repeat. They keep their row numbers."""
        sheet = copy.copy(self)
        sheet.frame, sheet._texts, sheet._holds_lists = self.frame.iloc[indices], {}, {}
        return sheet

    def require_cached_values(self, name: str, advice: str = "") -> None:
        if name in self.uncached_cells:
            raise InputError(
                f"{self.source}, column {name}: {describe_uncached_cell(self.uncached_cells[name])}.{advice}"
            )

    def find(self, *names: str) -> str | None:
        return next((self._names[plain_name(name)] for name in names if plain_name(name) in self._names), None)

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise InputError(f"{self.source}: {unknown('column', name, self.frame.columns)}.")
        return found

    def refuse(self, rows: Any, problem: str) -> NoReturn:
        numbers = self.frame.index[np.asarray(rows)].unique()
        raise InputError(f"{self.source}, row{'s' * (len(numbers) > 1)} {listing(numbers)}: {problem}.")

    def forbid(self, rows: Any, problem: str) -> None:
        if np.any(rows):
            self.refuse(rows, problem)

    @staticmethod
    def _as_text(values: pd.Series) -> pd.Series:
        if values.dtype.kind == "f":
            floats = values.to_numpy(float, na_value=np.nan)
            if (np.isnan(floats) | (floats == np.round(floats)) & (np.abs(floats) <= MAX_EXACT_INTEGER)).all():
                # Whole numbers become floats beside a missing value.
                values = pd.Series(floats, values.index, name=values.name).astype("Int64")
        if values.dtype == object:  # its cells may be lists, which cannot be hashed
            values = pd.Series(list(map(str, values)), values.index, object, values.name).where(values.notna())
        codes, distinct = pd.factorize(values)
        cleaned = pd.array([*map(clean_text, distinct.to_numpy(object)), ""], "string")  # a missing cell's code is -1
        return pd.Series(cleaned[codes], values.index, name=values.name)

    def _get_text(self, name: str) -> pd.Series:
        """The column as strings, unchecked, for deciding what kind of column it is."""
        if name not in self._texts:
            self._texts[name] = self._as_text(self.frame[name])
        return self._texts[name]

    def text(self, name: str, required: bool = True) -> pd.Series:
        self.require_cached_values(name)
        text = self._get_text(name)
        if required:
            self.forbid(text == "", f"{name} is missing")
        return text

    def read_ids(self, name: str, required: bool = True) -> pd.Series:
        """A column that identifies sets, items, clusters or categories. Ids that may have been merged are refused."""
        text = self.text(name, required)
        if self.is_workbook:
            self.forbid(text == FORMULA_ERROR, f"{name} holds an error value, such as #N/A")
        if (rounded := find_rounded_ids(self.frame[name], text, self.is_workbook)).any():
            self.refuse(rounded, f"{name} holds {text[rounded].iloc[0]}, {ROUNDED_ID}")
        return text

    def is_typed(self, name: str) -> bool:
        """Whether the file itself stores the column as numbers."""
        return self.frame[name].dtype.kind in "iufb"

    def holds_lists(self, name: str) -> bool:
        if self.is_typed(name):
            return False
        if name not in self._holds_lists:
            cells = self.frame[name]
            has_list_cells = cells.dtype == object and any(map(_is_list, cells))
            self._holds_lists[name] = has_list_cells or self._get_text(name).str.fullmatch(_WRITTEN_LIST).mean() >= 0.5
        return bool(self._holds_lists[name])

    def is_numeric(self, name: str) -> bool:
        """Whether the column is meant as numbers. One bad cell must not turn a feature into text unnoticed."""
        if name in self.uncached_cells and self.frame[name].isna().all():
            return True
        if self.is_typed(name):
            return bool(self.frame[name].notna().any())
        if self.holds_lists(name):
            lists = [cell for cell in self.frame[name] if _is_list(cell)]
            return not lists or any(len(cell) > 0 and isinstance(cell[0], int | float | np.number) for cell in lists)
        text = self._get_text(name)
        words = text.str.lower()
        is_present = ~words.isin(["", "na", "n/a", "nan", "null", "none", "-"])
        looks_numeric = text.str.fullmatch(re.compile(_LOOKS_NUMERIC)) | words.isin(_TRUTH)
        return bool(is_present.any() and looks_numeric[is_present].mean() >= 0.5)

    @functools.cached_property
    def _marks_shown(self) -> set[str]:
        """The decimal marks that some cell proves: one that cannot be grouping thousands."""
        texts = [self._get_text(name) for name in self.frame if not self.is_typed(name)]
        proofs = {
            mark: rf"[-+]?(\d*[{mark}](\d\d?|\d{{4,}})|(0|\d{{4,}})?[{mark}]\d+|\d+[{mark}]\d+[eE][-+]?\d+)"
            for mark in ".,"
        }
        return {mark for mark, proof in proofs.items() if any(text.str.fullmatch(proof).any() for text in texts)}

    def _with_decimal_points(self, name: str, text: pd.Series) -> pd.Series:
        mark = self.decimal
        if mark is None:
            commas, points = (text.str.contains(sign, regex=False) for sign in ",.")
            if not commas.any():
                # 1.200 is twelve hundred only where the file shows decimal commas, or its separator hints at them.
                could_group = points.any() and text[points].str.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+").all()
                if not (could_group and (self.semicolons or "," in self._marks_shown)):
                    return text
            if len(self._marks_shown) != 1:
                doubtful = commas if commas.any() else points
                doubt = "the file does not show whether its decimal mark is a comma or a point; say so with --decimal"
                self.refuse(doubtful, f"{name} holds {text[doubtful].iloc[0]!r}, and {doubt}")
            (mark,) = self._marks_shown
        grouping = "." if mark == "," else ","
        grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d*)?")
        stray = text.str.contains(grouping, regex=False) & ~grouped
        if stray.any():
            self.refuse(stray, f"{name} holds {text[stray].iloc[0]!r}, but the decimal mark is {mark!r}")
        return text.str.replace(grouping, "", regex=False).str.replace(",", ".", regex=False)

    def _normalize_numbers(self, name: str) -> pd.Series:
        """A text column in the spelling that `float` parses."""
        given = self.text(name, required=False)
        text = self._with_decimal_points(name, given.str.lower().replace(_TRUTH).str.replace("\u2212", "-"))
        text = text.mask(text.isin(["", "na", "nan"]), "nan")
        bad = ~text.str.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)").to_numpy(bool)
        if bad.any():
            self.refuse(bad, f"{name} holds {given[bad].iloc[0]!r}, which is not a number")
        return text

    def numbers(self, name: str, required: bool = True) -> np.ndarray:
        """Finite numbers; NaN for an empty cell, if those are allowed."""
        self.require_cached_values(name)
        if self.is_typed(name):
            values = self.frame[name].to_numpy(float, na_value=np.nan)
        else:
            values = self._normalize_numbers(name).to_numpy(object).astype(float)
        self.forbid(np.isinf(values), f"{name} is infinite")
        self.forbid(required & np.isnan(values), f"{name} is missing")
        return values

    def read_residuals(self, name: str, values: np.ndarray) -> np.ndarray | None:
        """What float64 rounded off `values`, which came from `numbers` or `vectors`. See `large_integers`."""

        @functools.cache
        def get_cells() -> list[Any]:
            if self.holds_lists(name):
                return list(map(_split_list, self.frame[name]))
            return [[cell] for cell in (self.frame[name] if self.is_typed(name) else self._normalize_numbers(name))]

        return compute_residuals(values, lambda row, index=0: get_cells()[row][index])

    def read_sort_keys(self, name: str) -> np.ndarray:
        """`numbers`, with empty cells allowed, in a form that keeps the sign and the exact order of large integers."""
        values = self.numbers(name, required=False)
        residuals = self.read_residuals(name, values)
        if residuals is None:
            return values
        return np.sign(values) * (
            1 + row_codes(np.nan_to_num(np.abs(values)), np.nan_to_num(np.sign(values)) * residuals)
        )

    def _parse_flags(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each cell as a number, with 1 for true or yes and NaN for other text; and whether it is missing."""
        codes, words = pd.factorize(self._get_text(name).str.lower())
        numbers = pd.to_numeric([_FLAG_WORDS.get(word, word.replace(",", ".")) for word in words], errors="coerce")
        return numbers.astype(float)[codes], words.isin(_MISSING_FLAGS)[codes]

    def holds_flags(self, name: str) -> bool:
        """Whether the column is meant for `flags`: at least half of its non-empty cells are flags."""
        numbers, is_missing = self._parse_flags(name)
        if is_missing.all():
            return name in self.uncached_cells
        return bool(np.isin(numbers[~is_missing], (0, 1)).mean() >= 0.5)

    def holds_counts(self, name: str) -> bool:
        """Whether some cell is a number above 1."""
        return bool((self._parse_flags(name)[0] > 1).any())

    def flags(self, name: str, required: bool = False) -> np.ndarray:
        """A column of 1 and 0, true and false, or yes and no. An empty cell is a no, unless `required`."""
        given = self.text(name, required=False)
        numbers, is_missing = self._parse_flags(name)
        self.forbid(required & is_missing, f"{name} is missing; write 1 or 0, or true or false")
        if (bad := ~np.isin(numbers, (0, 1)) & ~is_missing).any():
            self.refuse(bad, f"{name} holds {given[bad].iloc[0]!r}; write 1 or 0, or true or false")
        return numbers == 1

    def vectors(self, name: str) -> np.ndarray:
        """A column's numbers as [rows, width]. Lists, such as embeddings, have a width above one."""
        self.require_cached_values(name)
        if not self.holds_lists(name):
            return self.numbers(name)[:, None]
        lists = [_numbers_listed(cell) for cell in self.frame[name]]
        self.forbid([cell is None for cell in lists], f"{name} is not a whole list of numbers")
        lengths = pd.Series([len(cell) for cell in lists if cell is not None])
        width = int(lengths.mode().max())
        self.forbid(lengths != width, f"{name} is not a list of {width} numbers, as it is elsewhere")
        values = np.array(lists)
        self.forbid(~np.isfinite(values).all(axis=1), f"{name} holds a missing or infinite number")
        return values

    def others(self, used: Iterable[str | None]) -> list[str]:
        return [name for name in self.frame.columns if name not in set(used)]
