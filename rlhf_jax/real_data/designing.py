"""Which of a user's lists to have labelled next."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import pandas as pd

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Range
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.optimal_design import allocate, d_optimal
from rlhf_jax.real_data.comparisons import Comparisons, require_size
from rlhf_jax.real_data.readers.dispatch import read_comparisons
from rlhf_jax.real_data.readers.features import dummy_names
from rlhf_jax.real_data.readers.formats import TableSource
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import column_of, plain_name

MAX_DESIGN_COEFFICIENTS = 4096  # each step inverts a matrix of this size
_COPIES = 4  # of the dense lists, at the peak


def _named_features(comparisons: Comparisons, values: np.ndarray) -> pd.DataFrame:
    """With an indicator for the base category too, since two files need not have the same one."""
    table = pd.DataFrame(values, columns=comparisons.feature_names)
    for column, categories in comparisons.reading.categories.items():
        base, *others = dummy_names(column, categories)
        table[base] = 1 - table[others].sum(axis=1)
    # Headers match whatever their case, and categories only as they are typed.
    return table.rename(columns=lambda name: plain_name(name.partition("=")[0]) + "".join(name.partition("=")[1:]))


def _lists(parts: list[Comparisons], features: list[str], items: list[str], weighted: bool) -> Rankings | None:
    """Padded lists with dense features: these columns, and then one indicator for each of these items."""
    parts = [part for part in parts if len(part.weight)]
    if not parts:
        return None
    slots, blocks = max(2, *(part.sizes.max() for part in parts)), []
    for part in parts:
        entries = np.pad(part.padded(), ((0, 0), (0, slots - part.sizes.max())), "edge")
        require_size(_COPIES * entries.size * len(items), "One indicator per item", "Use fewer lists or items.")
        block = (
            _named_features(part, part.get_exact_features())
            .reindex(columns=features, fill_value=0.0)
            .to_numpy(float)[entries]
        )
        if items:
            place = pd.Index(items).get_indexer(part.item_names)[part.item[entries]]
            block = np.concatenate([block, place[..., None] == np.arange(len(items))], axis=-1)
        blocks.append(block)
    size, weight = (np.concatenate([getattr(part, name) for part in parts]) for name in ("sizes", "weight"))
    return Rankings(np.concatenate(blocks), size=size, weight=weight if weighted else None)  # type: ignore[arg-type]


def _ranked(comparisons: Comparisons) -> Comparisons:
    return comparisons.take(np.flatnonzero(comparisons.is_ranked()))


def _contents(comparisons: Comparisons, features: list[str]) -> list[tuple]:
    """What makes two lists the same: their name if they have one, and their items with their features in any order."""
    names = np.array(comparisons.item_names)[comparisons.item] if comparisons.item_names else 0 * comparisons.item
    values = (
        _named_features(comparisons, comparisons.features).reindex(columns=features, fill_value=0.0).to_numpy(float)
    )
    keys = list(map(np.ndarray.tobytes, values))
    if comparisons.residuals is not None:
        keys = [key + row[row != 0].tobytes() for key, row in zip(keys, comparisons.residuals, strict=True)]
    entries = list(zip(names.tolist(), keys, strict=True))
    spans = zip(comparisons.set_names, comparisons.starts, comparisons.sizes, strict=True)
    named = not comparisons.reading.sets_are_rows
    return [(str(name) * named, *sorted(entries[start : start + size])) for name, start, size in spans]


def _columns(comparisons: Comparisons) -> dict[str, int]:
    """The columns behind the features, and how many numbers each holds."""
    categories = comparisons.reading.categories
    dummies = {name for column in categories for name in dummy_names(column, categories[column])}
    widths = collections.Counter(column_of(name) for name in comparisons.feature_names if name not in dummies)
    return dict(widths) | dict.fromkeys(categories, 0)


def choose_lists(
    pool: TableSource,
    budget: int,
    *,
    labelled: TableSource | None = None,
    repeats: bool = True,
    features: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    rank_zero: str | None = None,
) -> pd.DataFrame:
    """The D-optimal use of `budget` more labels: a row for each chosen list, with how many labels it should get.

    Args:
        pool: a table of lists or of pairs. Those that have labels count as done, and are not chosen again.
        budget: how many labels to collect.
        labelled: more labelled lists, with the same features. The pool may hold them too.
        repeats: whether a list may get several independent labels.
        features: columns to use, as in `fit_table`.
        columns: the tables' own name for a role, as in `fit_table`.
        decimal: "." or ",", where a file leaves it in doubt.
        sheet: which sheet of the pool's workbook.
        rank_zero: "best", "absent" or "lost", for an item of rank 0.

    Returns:
        The columns `set` (for a table of pairs, the row's number), `labels` and `items`, most labels first.
    """
    Range(1, 10**9, "[]").check("budget", budget)
    options = ReadOptions(features, columns or {}, decimal=decimal, sheet=sheet, rank_zero=rank_zero)
    everything = read_comparisons(pool, options, pool=True)
    done = [_ranked(everything)]
    if labelled is not None:
        same_features = dataclasses.replace(options, features=list(_columns(everything)), sheet=None)
        done.append(_ranked(read_comparisons(labelled, same_features)))
        if list(_columns(done[-1]).values()) != list(_columns(everything).values()):
            raise InputError("The pool and the labelled lists differ in their number of features.")
    names = list(dict.fromkeys(name for part in done for name in _named_features(part, part.features)))
    open_lists = ~everything.is_ranked() & (everything.sizes > 1)
    # A bare pair of items is worth asking about again, however often it has been.
    if labelled is not None and (names or not everything.reading.sets_are_rows):
        answered = set(_contents(done[-1], names))
        open_lists &= np.array([content not in answered for content in _contents(everything, names)])
    free = everything.take(np.flatnonzero(open_lists))
    if not len(free.weight):
        with everything.reading.attach_notes_to_errors():
            raise InputError("The pool is empty: it has no unlabelled list of two or more items.")
    if not repeats:
        Range(1, len(free.weight), "[]").check("budget", budget)
    items = sorted({name for part in done for name in part.item_names}) if free.item_effects_by_default else []
    if (count := len(names) + len(items)) > MAX_DESIGN_COEFFICIENTS:
        raise InputError(
            f"A design has at most {MAX_DESIGN_COEFFICIENTS:,} features and items, and this has {count:,}."
        )
    lists, held = _lists([free], names, items, weighted=False), _lists(done, names, items, weighted=True)
    assert lists is not None
    with jax.enable_x64(True), everything.reading.attach_notes_to_errors():
        design = d_optimal(lists.features, lists.size, held, budget)
        if not design.converged or not design.rank:
            raise InputError(
                f"No design was found. {design.message if design.rank else 'No feature varies within a list.'}"
            )
        counts = np.asarray(allocate(lists, design.weights, budget, held, repeats))
    members = np.split(np.array(free.item_names)[free.item] if free.item_names else free.item, free.starts[1:])
    chosen = np.flatnonzero(counts)[np.argsort(-counts[counts > 0], kind="stable")]
    result = pd.DataFrame(
        {
            "set": free.set_names[chosen],
            "labels": counts[chosen],
            "items": [" | ".join(map(str, members[i])) for i in chosen],
        }
    )
    result.attrs = {
        "rank": int(design.rank),
        "certificate": float(design.certificate),
        "gap": float(design.gap),
        "features": free.feature_names,
        "item_effects": bool(items),
        "notes": [note for part in done for note in part.reading.notes],
    }
    return result
