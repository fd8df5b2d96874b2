"""From comparisons that may hold ties to the weighted `Rankings` that the kernels fit."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.data.rankings import TIED, Rankings
from rlhf_jax.real_data.comparisons import Comparisons, equal_rows, require_size

MAX_EXACT_TIE = 5


def with_last_ties_unranked(comparisons: Comparisons) -> Comparisons:
    """Items that share last place, below ranked ones, become unranked.

    Ranks 1, 2, 2 are how people write a single choice. Read as a tie, they would add the claim that the losers are
    equally good, which pulls every coefficient towards zero.
    """
    rank, set_of, first = comparisons.rank, comparisons.set_of, comparisons.starts
    last = first + comparisons.sizes - 1
    shared = np.isfinite(rank[last]) & (rank[last] == rank[last - 1]) & (rank[first] < rank[last])
    if not shared.any():
        return comparisons
    votes = comparisons.votes[shared].sum()
    comparisons.reading.notes.append(f"In {votes:,.0f} vote(s), the items tied for last place were read as unranked.")
    return dataclasses.replace(comparisons, rank=np.where(shared[set_of] & (rank == rank[last][set_of]), np.inf, rank))


def _orders(tied: int) -> list[tuple[int, ...]]:
    """All orders of a small tie. For a large one, its rotations and their reversals.

    Those put every item in every place equally often, and split every pair evenly.
    """
    if tied <= MAX_EXACT_TIE:
        return list(itertools.permutations(range(tied)))
    rotations = [(*range(shift, tied), *range(shift)) for shift in range(tied)]
    return rotations + [order[::-1] for order in rotations]


def _rows_of(places: np.ndarray, size: int) -> Iterator[tuple[list[int], int, float]]:
    """(slots, depth, share) of the rows that stand for one set, given the place of each ranked item.

    The loss is a sum over positions, so each tie is averaged by itself and the rows add up instead of multiplying.
    """
    start = 0
    groups = [len(list(run)) for _, run in itertools.groupby(places)]
    for is_tie, run in itertools.groupby(groups, key=lambda count: count > 1):
        counts = list(run)
        for depth in counts if is_tie else [len(counts)]:
            orders = _orders(depth) if is_tie else [tuple(range(depth))]
            if start < size - 1:
                yield from (
                    ([start + i for i in order] + list(range(start + depth, size)), depth, 1 / len(orders))
                    for order in orders
                )
            start += depth


class RankingRows(NamedTuple):
    """Rankings for the kernels, with the set that each row stands for and its share of that set's weight."""

    data: Rankings
    set_of: Int[np.ndarray, " n"]
    share: Float[np.ndarray, " n"]


def expand_ties(comparisons: Comparisons, item_effects: bool) -> RankingRows:
    """Every set must have a ranked item and a rival."""
    entries, sizes = comparisons.padded(), comparisons.sizes
    slots, rank = entries.shape[1], comparisons.rank[entries]
    ranked = np.isfinite(rank) & (np.arange(slots) < sizes[:, None])
    places = np.where(ranked, np.cumsum(np.pad(rank[:, 1:] != rank[:, :-1], ((0, 0), (1, 0))), axis=1), -1)
    patterns = pd.DataFrame(places).assign(size=sizes)
    parts, count = [], 0
    for sets in patterns.groupby(list(patterns)).indices.values():
        rows = list(_rows_of(places[sets[0]][ranked[sets[0]]], sizes[sets[0]]))
        count += len(rows) * len(sets)
        require_size(
            count * slots * max(len(comparisons.feature_names), 1),
            "Averaging over the ties",
            "Use fewer rows or features.",
        )
        orders = np.array([order + order[-1:] * (slots - len(order)) for order, _, _ in rows])
        about = np.tile([(len(order), depth, share) for order, depth, share in rows], (len(sets), 1))
        parts.append((entries[sets][:, orders].reshape(-1, slots), np.repeat(sets, len(rows)), about))
    entries, set_of, about = map(np.concatenate, zip(*parts, strict=True))
    size, depth, share = about[:, 0].astype(int), about[:, 1].astype(int), about[:, 2]
    data = comparisons.rankings(
        entries,
        item_effects,
        size=size if (size < slots).any() else None,
        depth=depth if (depth < size - 1).any() else None,
        weight=comparisons.weight[set_of] * share,
    )
    return RankingRows(data, set_of, share)


def mark_ties(comparisons: Comparisons, item_effects: bool) -> RankingRows:
    """A row for each pair, with its tie marked for a likelihood that has ties as outcomes."""
    if (longer := comparisons.sizes > 2).any():
        raise InputError(
            f"--ties davidson is a model of pairs, and these sets are longer: {listing(comparisons.set_names[longer])}."
        )
    data = comparisons.rankings(comparisons.padded(), item_effects, weight=comparisons.weight)
    sets = np.arange(len(comparisons.weight))
    return RankingRows(data.with_extras(**{TIED: comparisons.has_tie()}), sets, np.ones(len(sets)))


def merge_equal(data: Rankings) -> tuple[Rankings, Int[np.ndarray, " n"]]:
    """Rows without features that are alike become one, so a fit's cost stops growing with n. Also where each went."""
    if data.features is not None:
        return data, np.arange(data.shape[0])
    target, kept = equal_rows(*np.column_stack(jax.tree.leaves((data.items, data.size, data.depth, data.extras))).T)
    merged = jax.tree.map(lambda column: column[kept], data)
    return dataclasses.replace(merged, weight=np.bincount(target, data.weight)), target
