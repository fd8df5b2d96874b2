"""One small adapter per layout. Each turns a table into entries: an item offered in a set, and its rank there."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.real_data.large_integers import MAX_EXACT_INTEGER
from rlhf_jax.real_data.readers import roles
from rlhf_jax.real_data.readers.availability import (
    check_unavailable_are_unranked,
    describe_unavailable,
    read_availability,
)
from rlhf_jax.real_data.readers.roles import Layout, Table
from rlhf_jax.real_data.readers.sheet import plain_name

UNRANKED, ABSENT = np.inf, np.nan  # as ranks: offered and beaten by every ranked item; no part of the comparison

_FIRST_WINS, _SECOND_WINS, _TIE, _UNLABELLED, _UNKNOWN = range(5)
_PAIR_RANKS = np.array([[0, 1], [1, 0], [0, 0], [UNRANKED, UNRANKED]])
_SIDES = {"model_a": _FIRST_WINS, "left": _FIRST_WINS, "model_b": _SECOND_WINS, "right": _SECOND_WINS}
_TIE_WORDS = re.compile(r"(tie|draw)(_?\(.*\))?|both_bad")
_SIDE_SUFFIXES = {
    "model_a": (("a", "b"), ("left", "right")),
    "winner": (("winner", "loser"),),
    "chosen": (("chosen", "rejected"),),
}


@dataclasses.dataclass
class Entries:
    """The long table. A table of pairs gives all its first sides, and then all its second sides.

    Attributes:
        attributes: what could be a feature, with the columns that hold it: one, or one for each side of a pair.
        notes: the readings that the file left open.
        counts: in a table of win counts, how many votes each set stands for.
        unavailable: the set and the item name of each row that was left out as unavailable.
    """

    set_of: Int[np.ndarray, " entries"]
    set_names: np.ndarray
    item: pd.Series
    rank: Float[np.ndarray, " entries"]
    attributes: dict[str, tuple[str, ...]]
    spare: list[str]  # the columns without a role
    notes: list[str]
    counts: Float[np.ndarray, " sets"] | None = None
    unavailable: tuple[Int[np.ndarray, " rows"], pd.Series] | None = None


def _ranks(table: Table, set_of: np.ndarray, notes: list[str]) -> np.ndarray:
    sheet, name, meaning = table.sheet, table.columns["rank"][0], table.options.rank_zero
    rank = sheet.read_sort_keys(name)
    sheet.forbid(rank < 0, f"{name} is negative; write 1 for the best item, and 2, 3, ... or nothing for the others")
    zero, ranked = rank == 0, ~np.isnan(rank)
    if meaning is None and zero.any():
        # Programmers count places from 0, while R's ranking packages write 0 for an item that was not ranked.
        settle = "Say what 0 means with --rank-zero best, absent or lost"
        zeros = np.bincount(set_of, zero)[set_of]
        if np.isin(rank[ranked], (0, 1)).all():
            doubt = f"{name} holds only 0 and 1, so either could be the winner"
            sheet.refuse(zero, f"{doubt}. If 1 marks the chosen item, pass --column choice={name}. {settle}")
        sheet.forbid(zero & (zeros > 1), f"{name} is 0 more than once in a set. {settle}")
        sheet.forbid(zero & (ranked & (zeros == 0)).any(), f"{name} is 0 in some sets only. {settle}")
        notes.append("Rank 0 was read as the best. If it marks an item that was not ranked, pass --rank-zero absent.")
    zero_as = {"absent": ABSENT, "lost": UNRANKED}.get(meaning or "best", 0)
    return np.select([zero, ranked], [zero_as, rank], UNRANKED)


def _choices(table: Table, set_of: np.ndarray, notes: list[str]) -> np.ndarray:
    name = table.columns["choice"][0]
    chosen = table.sheet.flags(name)
    share = np.bincount(set_of, chosen) / np.bincount(set_of)
    if chosen.any() and np.isin(share, (0, 1)).all():
        raise InputError(f"{table.sheet.source}: {name} never varies within a set. Write 1 in the chosen row alone.")
    return np.where(chosen, 0, UNRANKED)


def _scores(table: Table, set_of: np.ndarray, notes: list[str]) -> np.ndarray:
    score = table.sheet.read_sort_keys(table.columns["score"][0])
    labelled = np.bincount(set_of, ~np.isnan(score))[set_of] > 0
    if unscored := np.sum(np.isnan(score) & labelled & read_availability(table)):
        notes.append(f"{unscored:,} item(s) without a score were read as absent from their set, not as last.")
    return np.where(labelled, -score, UNRANKED)


def _named_winners(table: Table, pool: bool) -> np.ndarray:
    first, second = (table.text(role) for role in roles.PAIRS.roles)
    headers = [table.columns[role][0] for role in roles.PAIRS.roles]
    winner = table.text("winner", required=not pool)
    codes, labels = pd.factorize(winner)
    words = _SIDES | {plain_name(header): side for side, header in enumerate(headers)} | {"": _UNLABELLED}
    if not {"a", "b"} & {name.lower() for side in (first, second) for name in side.unique()}:
        words |= {"a": _FIRST_WINS, "b": _SECOND_WINS}
    by_word = np.array(
        [_TIE if _TIE_WORDS.fullmatch(word) else words.get(word, _UNKNOWN) for word in map(plain_name, labels)]
    )[codes]
    named = [(winner == side).to_numpy(bool) for side in (first, second)]
    by_name = np.select([*named, by_word >= _TIE], [_FIRST_WINS, _SECOND_WINS, by_word], _UNKNOWN)
    # An item may be called left, so the whole column is read one way.
    result = by_name if (by_name == _UNKNOWN).sum() <= (by_word == _UNKNOWN).sum() else by_word
    if (unknown := result == _UNKNOWN).any():
        expected = f"{headers[0]}, {headers[1]} or tie, or always the winner's name"
        table.sheet.refuse(unknown, f"the winner {winner[unknown].iloc[0]!r} is unknown; write {expected}")
    if result is by_name and table.options.features != [] and _paired_columns(table, _spare_columns(table)):
        table.sheet.forbid(named[0] & named[1], "both sides have the winner's name; name the side")
    return result


def _get_outcome_columns(table: Table) -> list[str]:
    """Of a one-hot table or one of win counts, in the order of `_FIRST_WINS`, `_SECOND_WINS` and `_TIE`."""
    return [name for role in ("winner_a", "winner_b", "tie") if (name := table.column(role))]


def _read_win_counts(table: Table, pool: bool, notes: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row index, the outcome and the count of each positive cell. A row of zeros is one unlabelled pair."""
    sheet, columns = table.sheet, []
    for name in _get_outcome_columns(table):
        columns.append(counts := np.nan_to_num(sheet.numbers(name, required=not pool)))
        if (invalid := (counts < 0) | (counts % 1 != 0) | (counts >= MAX_EXACT_INTEGER)).any():
            value = sheet.text(name)[invalid].iloc[0]
            sheet.refuse(invalid, f"{name} holds {value!r}, but a count must be a non-negative integer below 2^53")
    if weight := table.column("weight"):
        sheet.forbid(sheet.numbers(weight) % 1 != 0, f"{weight} must be an integer, since it multiplies the win counts")
    totals = np.sum(columns, axis=0)
    if np.mean(totals == 1) > 0.5:  # a code for a missing answer, such as 99, would be read as a count
        notes.append(
            "Most rows hold one vote, and the others were read as win counts: "
            f"row {listing(sheet.frame.index[totals != 1])}."
        )
    outcomes = np.array([*range(len(columns)), _UNLABELLED])
    counts = np.column_stack([*columns, totals == 0])
    rows, indices = np.nonzero(counts)
    return rows, outcomes[indices], counts[rows, indices] * ((outcomes[indices] != _UNLABELLED) | pool)


def _one_hot_winners(table: Table, pool: bool) -> np.ndarray:
    names = _get_outcome_columns(table)
    flags = np.stack([table.sheet.flags(name) for name in names], axis=1)
    marks = flags.sum(axis=1)
    table.sheet.forbid((marks > 1) | (marks == 0) & (not pool), f"exactly one of {', '.join(names)} must be 1")
    return np.where(marks, flags.argmax(axis=1), _UNLABELLED)


def _first_wins(table: Table, pool: bool) -> np.ndarray:
    tie = table.column("tie")
    return np.where(table.sheet.flags(tie), _TIE, _FIRST_WINS) if tie else np.full(len(table.sheet.frame), _FIRST_WINS)


_RANKS_IN_LISTS: dict[Layout, Callable[[Table, np.ndarray, list[str]], np.ndarray]] = {
    roles.RANKS: _ranks,
    roles.CHOICES: _choices,
    roles.SCORES: _scores,
    roles.LISTS: lambda table, set_of, notes: np.full(len(set_of), UNRANKED),
}
_RESULTS_OF_PAIRS: dict[Layout, Callable[[Table, bool], np.ndarray]] = {
    roles.BATTLES: _named_winners,
    roles.ONE_HOT: _one_hot_winners,
    roles.WINNERS: _first_wins,
    roles.PREFERENCES: _first_wins,
    roles.PAIRS: lambda table, pool: np.full(len(table.sheet.frame), _UNLABELLED),
}


def _spare_columns(table: Table) -> list[str]:
    reads_tie = table.layout in (roles.ONE_HOT, roles.WIN_COUNTS, roles.WINNERS, roles.PREFERENCES)
    used = [
        name
        for role in (*table.layout.roles, "weight", "available", *["tie"] * reads_tie)
        for name in table.columns.get(role, ())
    ]
    return table.sheet.others([*used, table.sheet.find(table.options.cluster or "")])


def _paired_columns(table: Table, spare: list[str]) -> dict[str, tuple[str, ...]]:
    """Columns such as NAME_a and NAME_b, or NAME_chosen and NAME_rejected, give each side the attribute NAME."""
    by_plain_name = {plain_name(name): name for name in spare}
    return {
        stem: (name, by_plain_name[f"{stem}_{second}"])
        for plain, name in by_plain_name.items()
        for first, second in _SIDE_SUFFIXES[table.layout.roles[0]]
        if (stem := plain.removesuffix(f"_{first}")) != plain and f"{stem}_{second}" in by_plain_name
    }


def _read_list_entries(table: Table) -> tuple[Table, Entries]:
    spare, notes = _spare_columns(table), list[str]()
    set_of, set_names = table.sets()
    item, available = table.text("item"), read_availability(table)
    rank = _RANKS_IN_LISTS[table.layout](table, set_of, notes)
    check_unavailable_are_unranked(table, set_of, rank, available)
    notes += describe_unavailable(table, available)
    attributes: dict[str, tuple[str, ...]] = {name: (name,) for name in spare}
    if available.all():
        return table, Entries(set_of, set_names, item, rank, attributes, spare, notes)
    kept_sets = pd.Index(pd.unique(set_of[available]))
    set_of = kept_sets.get_indexer(set_of)  # -1 for a set with no available item
    entries = Entries(
        set_of[available], set_names[kept_sets], item[available], rank[available], attributes, spare, notes
    )
    entries.unavailable = set_of[~available], item[~available]
    return table.take_rows(np.flatnonzero(available)), entries


def _read_pair_entries(table: Table, pool: bool) -> tuple[Table, Entries]:
    notes: list[str] = []
    if table.layout == roles.WIN_COUNTS:
        indices, outcomes, counts = _read_win_counts(table, pool, notes)
        table = table.take_rows(indices)
    else:
        outcomes, counts = _RESULTS_OF_PAIRS[table.layout](table, pool), None
    rows, item = table.sheet.frame.index.to_numpy(), pd.concat([table.text(role) for role in table.layout.roles[:2]])
    set_of, rank, spare = np.tile(np.arange(len(rows)), 2), _PAIR_RANKS[outcomes].T.ravel(), _spare_columns(table)
    return table, Entries(set_of, rows, item, rank, _paired_columns(table, spare), spare, notes, counts)


def read_entries(table: Table, pool: bool) -> tuple[Table, Entries]:
    """The entries, and the table whose rows align with them. In a pool, a pair may lack its winner.

    The returned table lacks the unavailable rows, and repeats a row of win counts once for each of its outcomes.
    """
    return _read_list_entries(table) if table.layout in _RANKS_IN_LISTS else _read_pair_entries(table, pool)
