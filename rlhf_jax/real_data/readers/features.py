"""Which of a table's other columns are features, and their values."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from rlhf_jax.base.errors import InputError
from rlhf_jax.real_data.comparisons import require_size
from rlhf_jax.real_data.large_integers import stack_residuals, subtract_rows
from rlhf_jax.real_data.readers.layouts import Entries
from rlhf_jax.real_data.readers.roles import Table
from rlhf_jax.real_data.readers.sheet import Sheet, plain_name

OUTCOME = "gives away the outcome"

_OUTCOME_NAMES = re.compile(r"winner(_model|_a|_b|_tie)?|loser|choice|chosen|rejected|won")
_HINTS_OF_AN_OUTCOME = {"score", "scores", "rating", "rank", "points", "label", "win", "wins", "selected", "preferred"}
_SETS_THAT_PROVE_A_LEAK = 30  # a feature that is right nine times in ten gets this far in one file of 24
_MAX_CATEGORIES = 1000


class Features(NamedTuple):
    names: list[str]
    values: Float[np.ndarray, "entries d"]
    categories: dict[str, list[str]]  # by column, with the base category first
    left_out: dict[str, str]  # column, and why
    residuals: Float[np.ndarray, "entries d"] | None  # see `large_integers`


def dummy_names(column: str, categories: Sequence[str]) -> list[str]:
    return [f"{column}={category}" for category in categories]


def _gives_away_the_outcome(name: str, values: np.ndarray, entries: Entries) -> bool:
    """Whether the values never contradict the ranks, and either their name or their number of hits rules out luck."""
    order = np.lexsort((entries.rank, entries.set_of))
    set_of, rank, values = entries.set_of[order], entries.rank[order], values[order]
    # Entries of equal rank form a group, and every entry of a group is compared with every entry of the next.
    starts = np.flatnonzero(np.append(True, (set_of[:-1] != set_of[1:]) | (rank[:-1] != rank[1:])))
    set_of, rank = set_of[starts], rank[starts]
    minima, maxima = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    beats_next = (set_of[:-1] == set_of[1:]) & (rank[:-1] < rank[1:])
    extreme_differences = np.stack([minima[:-1] - maxima[1:], maxima[:-1] - minima[1:]])[:, beats_next]
    signs, sets = np.nan_to_num(np.sign(extreme_differences)), set_of[1:][beats_next]
    if not signs.any() or signs.min() < 0 < signs.max():
        return False
    decided = len(np.unique(sets[signs.all(axis=0)]))
    suspect = not _HINTS_OF_AN_OUTCOME.isdisjoint(plain_name(name).split("_"))
    return suspect or decided >= max(_SETS_THAT_PROVE_A_LEAK, len(np.unique(sets)))


def _reason_to_leave_out(sheet: Sheet, name: str, entries: Entries) -> str | None:
    columns = entries.attributes[name]
    if _OUTCOME_NAMES.fullmatch(plain_name(name)):
        return OUTCOME
    if not any(map(sheet.is_numeric, columns)):
        return "not numeric"
    for column in columns:
        sheet.require_cached_values(column, f" If {column} is not a feature, list the features in --features.")
    if any(map(sheet.holds_lists, columns)):
        return None
    cells = [sheet.frame[one] if sheet.is_typed(one) else sheet.text(one, required=False) for one in columns]
    if len({side.dtype for side in cells}) > 1:  # their common dtype may be float64, which rounds large integers
        cells = [side.astype(object) for side in cells]
    codes = pd.factorize(pd.concat(cells), use_na_sentinel=False)[0]
    first_in_set = np.unique(entries.set_of, return_index=True)[1][entries.set_of]
    if (codes == codes[first_in_set]).all():
        return "constant within each set"
    values, residuals = _read_sides(sheet, columns, lambda column: sheet.numbers(column, required=False))
    if len(values) > 4 and len(columns) == 1:
        steps = subtract_rows(values, residuals, np.arange(len(values)) - 1)[1:]
        if (steps == 1).all() or (steps == np.diff(sheet.frame.index)).all():
            return "row numbers"  # they would give away the ranks of a sorted file
    if residuals is not None:
        values = subtract_rows(np.nan_to_num(values), residuals, first_in_set)
    return OUTCOME if _gives_away_the_outcome(name, values, entries) else None


def _read_sides(
    sheet: Sheet, columns: Sequence[str], read_column: Callable[[str], np.ndarray]
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of an attribute's columns, one side after the other, and their residuals."""
    sides = [read_column(column) for column in columns]
    if len({side.shape for side in sides}) > 1:
        raise InputError(f"{sheet.source}: the lists in {' and '.join(columns)} differ in length.")
    residuals = [sheet.read_residuals(column, side) for column, side in zip(columns, sides, strict=True)]
    return np.concatenate(sides), stack_residuals(np.concatenate, sides, residuals)


def _dummies(sheet: Sheet, name: str, columns: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The categories in alphabetical order, and an indicator for each but the first."""
    codes, categories = pd.factorize(pd.concat([sheet.read_ids(column) for column in columns]), sort=True)
    if not 1 < len(categories) <= _MAX_CATEGORIES:
        raise InputError(
            f"{sheet.source}: {name} is text with {len(categories):,} different value(s), and a categorical feature "
            f"needs 2 to {_MAX_CATEGORIES:,}."
        )
    require_size(len(codes) * len(categories), f"An indicator for each value of {name}", "Merge its rare values.")
    return list(categories), (codes[:, None] == np.arange(1, len(categories))).astype(float)


def _attribute_named(wanted: str, table: Table, entries: Entries) -> tuple[str, tuple[str, ...]]:
    if table.layout.roles[0] == "set":
        return table.sheet.column(wanted), (table.sheet.column(wanted),)
    if plain_name(wanted) not in entries.attributes:
        first, second = ("a", "b") if table.layout.roles[0] == "model_a" else table.layout.roles
        raise InputError(f"{table.sheet.source} has no pair of columns {wanted}_{first} and {wanted}_{second}.")
    return plain_name(wanted), entries.attributes[plain_name(wanted)]


def read_features(table: Table, entries: Entries) -> Features:
    """The columns that the user named, where text is categorical; or else those that can be told to be features."""
    sheet, wanted = table.sheet, table.options.features
    if wanted is None:
        reasons = {name: _reason_to_leave_out(sheet, name, entries) for name in entries.attributes}
        chosen = {name: entries.attributes[name] for name, reason in reasons.items() if reason is None}
        why = {column: reason for name, reason in reasons.items() if reason for column in entries.attributes[name]}
    else:
        chosen, why = dict(_attribute_named(name, table, entries) for name in wanted), {}
    used = {column for columns in chosen.values() for column in columns}
    otherwise = "not one of a pair of columns, one for each side" if wanted is None else "not in --features"
    left_out = {column: why.get(column, otherwise) for column in entries.spare if column not in used}

    names, parts, categories = [], [np.zeros((len(entries.rank), 0))], {}
    residual_parts: list[np.ndarray | None] = [None]
    for name, columns in chosen.items():
        if any(sheet.is_numeric(column) or sheet.holds_lists(column) for column in columns):
            values, residuals = _read_sides(sheet, columns, sheet.vectors)
            is_list = sheet.holds_lists(columns[0])
            names += [f"{name}[{index}]" for index in range(values.shape[1])] if is_list else [name]
        else:
            (categories[name], values), residuals = _dummies(sheet, name, columns), None
            names += dummy_names(name, categories[name][1:])
        parts.append(values)
        residual_parts.append(residuals)
    residuals = stack_residuals(np.hstack, parts, residual_parts)
    return Features(names, np.hstack(parts), categories, left_out | sheet.nameless, residuals)
