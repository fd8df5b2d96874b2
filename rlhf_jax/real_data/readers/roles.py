"""Which column of a table plays which role, and so which layout the table has."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing, unknown
from rlhf_jax.real_data.readers.formats import TableSource, open_sheet
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import Sheet, plain_name

# Each role's usual headers, in order of preference.
ROLES = {
    "set": ("set", "prompt"),
    "item": ("item", "alternative", "alt"),
    "rank": ("rank",),
    "choice": ("choice", "chosen"),
    "score": ("score",),
    "weight": ("weight",),
    "available": ("available", "availability", "avail"),
    "model_a": ("model_a", "left"),
    "model_b": ("model_b", "right"),
    "winner": ("winner",),
    "winner_a": ("winner_a", "winner_model_a", "winner_left"),
    "winner_b": ("winner_b", "winner_model_b", "winner_right"),
    "tie": ("tie", "winner_tie", "draw"),
    "loser": ("loser",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "reference": ("reference",),
}


class Layout(NamedTuple):
    """A kind of table, by the roles that it needs. A long table starts with `set`; the others hold a pair per row."""

    name: str
    roles: tuple[str, ...]


RANKS = Layout("ranked lists", ("set", "item", "rank"))
CHOICES = Layout("choices from lists", ("set", "item", "choice"))
SCORES = Layout("scored lists, higher first", ("set", "item", "score"))
LISTS = Layout("unlabelled lists", ("set", "item"))
BATTLES = Layout("battles", ("model_a", "model_b", "winner"))
ONE_HOT = Layout("battles with a one-hot winner", ("model_a", "model_b", "winner_a", "winner_b"))
WIN_COUNTS = Layout("win counts", ONE_HOT.roles)  # told from ONE_HOT by a value above 1
WINNERS = Layout("winners and losers", ("winner", "loser"))
PREFERENCES = Layout("chosen and rejected", ("chosen", "rejected"))
PAIRS = Layout("unlabelled pairs", ("model_a", "model_b"))

LABELLED = (RANKS, BATTLES, ONE_HOT, CHOICES, SCORES, WINNERS, PREFERENCES)
# A pool's `score` is more often a model's prediction than a label, so it is an outcome only if the user maps it.
POOLS = (RANKS, CHOICES, LISTS, SCORES, BATTLES, ONE_HOT, WINNERS, PREFERENCES, PAIRS)


@dataclasses.dataclass
class Table:
    """A sheet whose layout is known. `columns` has every role that was found; only `set` can have several."""

    sheet: Sheet
    layout: Layout
    columns: dict[str, list[str]]
    options: ReadOptions

    def column(self, role: str) -> str | None:
        return self.columns[role][0] if role in self.columns else None

    def text(self, role: str, required: bool = True) -> pd.Series:
        return self.sheet.read_ids(self.columns[role][0], required)

    def take_rows(self, indices: Int[np.ndarray, " rows"]) -> "Table":
        return dataclasses.replace(self, sheet=self.sheet.take_rows(indices))

    def sets(self) -> tuple[Int[np.ndarray, " rows"], np.ndarray]:
        """Each row's set, numbered in order of appearance, and each set's name."""
        parts = [self.sheet.read_ids(name) for name in self.columns["set"]]
        set_of = pd.concat(parts, axis=1).groupby(self.columns["set"], sort=False).ngroup().to_numpy()
        first, *others = (part.iloc[np.unique(set_of, return_index=True)[1]] for part in parts)
        return set_of, np.asarray(first.str.cat(others, sep=" / ") if others else first)


def _given_roles(options: ReadOptions) -> dict[str, str]:
    """The user's mapping, where a role may go by any of its usual headers."""
    role_of = {name: role for role, names in ROLES.items() for name in names} | {role: role for role in ROLES}
    for key in options.columns:
        if plain_name(key) not in role_of:
            raise InputError(f"--column: {unknown('role', key, ROLES)}.")
    return {role_of[plain_name(key)]: name for key, name in options.columns.items()}


def open_table(source: TableSource, options: ReadOptions, layouts: Sequence[Layout]) -> Table:
    """The table, in the first of these layouts that it has the columns for. One with a mapped role goes first."""
    given = _given_roles(options)
    headers = ROLES | {role: (name, *name.split(",")) for role, name in given.items()}

    def match(names: set[str]) -> float:
        """The largest share of a layout's columns that are among these names."""
        found = {role for role in headers if not names.isdisjoint(map(plain_name, headers[role]))}
        return max(len(found.intersection(layout.roles)) / len(layout.roles) for layout in layouts)

    sheet = open_sheet(source, match, options)
    columns = {
        role: list(
            dict.fromkeys(map(sheet.column, name.split(",") if role == "set" and not sheet.find(name) else [name]))
        )
        for role, name in given.items()
    }
    taken = {*(name for names in columns.values() for name in names), *map(sheet.find, options.features or ())}
    for role, names in ROLES.items():
        if role not in given and (free := [name for name in map(sheet.find, names) if name and name not in taken]):
            columns[role] = free[:1]
    possible = [layout for layout in layouts if columns.keys() >= set(layout.roles)]
    if not possible:
        needed = ", ".join(f"({', '.join(layout.roles)})" for layout in layouts)
        raise InputError(
            f"{sheet.source} needs the columns of one of {needed}, but has: {listing(sheet.frame.columns, 20)}. "
            "Map other names with --column ROLE=NAME."
        )
    layout = max(possible, key=lambda layout: len(given.keys() & set(layout.roles)))
    outcome_columns = [name for role in ("winner_a", "winner_b", "tie") for name in columns.get(role, ())]
    if layout == ONE_HOT and any(map(sheet.holds_counts, outcome_columns)):
        layout = WIN_COUNTS
        if "tie" not in columns and (tie_column := sheet.find("ties", "draws")) and tie_column not in taken:
            columns["tie"] = [tie_column]
    if "available" in given and layout.roles[0] != "set":
        raise InputError(
            f"{sheet.source} has the layout '{layout.name}', but --column available needs a row for each item of a set."
        )
    # Under a usual header, a column that holds something else, such as a number of seats, is an ordinary column.
    if "available" in columns.keys() - given.keys() and not (
        layout.roles[0] == "set" and sheet.holds_flags(columns["available"][0])
    ):
        del columns["available"]
    return Table(sheet, layout, columns, options)
