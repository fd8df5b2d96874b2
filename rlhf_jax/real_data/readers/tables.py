"""From a table in any layout to `Comparisons`, with the checks that every layout shares."""

import numpy as np
import pandas as pd

from rlhf_jax.real_data.comparisons import Comparisons, Reading
from rlhf_jax.real_data.large_integers import subtract_rows
from rlhf_jax.real_data.readers import roles
from rlhf_jax.real_data.readers.features import Features, read_features
from rlhf_jax.real_data.readers.layouts import Entries, read_entries
from rlhf_jax.real_data.readers.roles import Table
from rlhf_jax.real_data.readers.sheet import Sheet, plain_name

_NAMES_OF_COUNTS = ("count", "counts", "n", "freq", "frequency", "votes", "voters", "weights", "games")
_MIN_SHARE_OF_SPLIT_SETS = 0.9  # below 1, since an annotator's answer can itself have a tie for first place


def _per_set(sheet: Sheet, name: str, values: np.ndarray, set_of: np.ndarray) -> np.ndarray:
    firsts = values[np.unique(set_of, return_index=True)[1]]
    sheet.forbid(
        values != firsts[set_of], f"{name} differs from the first row of the same set, but belongs to the whole set"
    )
    return firsts


def _weights_and_clusters(table: Table, entries: Entries) -> tuple[np.ndarray, np.ndarray | None]:
    set_of = entries.set_of[: len(table.sheet.frame)]
    sheet, name, cluster = table.sheet, table.column("weight"), table.options.cluster
    weight = np.ones(set_of.max() + 1)
    if name is not None:
        sheet.forbid(sheet.numbers(name) < 0, f"{name} is negative")
        weight = _per_set(sheet, f"{name} (to use it as a feature, name it in --features)", sheet.numbers(name), set_of)
    if entries.counts is not None:
        weight = weight * entries.counts
    if cluster is None:
        return weight, None
    if plain_name(cluster) == "set" and sheet.find(cluster) is None:
        return weight, np.arange(len(weight)) if entries.counts is None else pd.factorize(entries.set_names)[0]
    return weight, _per_set(sheet, cluster, pd.factorize(sheet.read_ids(sheet.column(cluster)))[0], set_of)


def _find_split_sets(rows: pd.DataFrame, cells: pd.Series, has_repeats: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each set: whether `cells` varies within it, and whether it splits the set into complete answers."""
    set_of, codes = rows["set"].to_numpy(), pd.factorize(cells, use_na_sentinel=False)[0]
    part_of = pd.factorize(set_of * len(codes) + codes)[0]
    is_complete = np.bincount(part_of) > 1
    if has_repeats:
        is_complete &= np.bincount(part_of, rows.assign(part=part_of).duplicated(["part", "item"])) == 0
    else:
        is_complete &= np.bincount(part_of, rows["first"]) == 1
    varies = np.bincount(set_of, ~pd.Series(part_of).duplicated()) > 1
    return varies, varies & (np.bincount(set_of, ~is_complete[part_of]) == 0)


def _refuse_merged_sets(table: Table, entries: Entries, item: np.ndarray) -> None:
    """Refuse a set that holds an item twice, or that another column splits into complete answers.

    Two annotators' answers to one prompt would otherwise be read as one ranking, with ties.
    """
    rows = pd.DataFrame({"set": entries.set_of, "item": item, "rank": entries.rank})
    repeated = rows.duplicated(["set", "item"]).to_numpy()
    rows["first"] = (rows["rank"] == rows.groupby("set")["rank"].transform("min")) & np.isfinite(rows["rank"])
    suspects = np.unique(entries.set_of[repeated | (rows["first"] & rows.duplicated(["set", "first"])).to_numpy()])
    sheet, named = table.sheet, set(map(table.sheet.find, table.options.features or ()))
    for name in [*entries.spare, sheet.find(table.options.cluster or "")] if len(suspects) else ():
        if name is None or name in named or sheet.holds_lists(name):
            continue
        cells = sheet.frame[name].astype(str) if sheet.frame[name].dtype == object else sheet.frame[name]
        varies, is_split = _find_split_sets(rows, cells, bool(repeated.any()))
        if is_split[suspects].all() or is_split[suspects].sum() > _MIN_SHARE_OF_SPLIT_SETS * varies.sum():
            joined = ",".join([*table.columns["set"], name])
            sheet.refuse(
                entries.set_of == suspects[is_split[suspects]][0],
                f"this set holds a separate answer for each {name}. Pass --column set={joined} to keep them apart, "
                f"or if {name} describes the items, name it in --features",
            )
    sheet.forbid(repeated, "the item is already in its set. If several columns name a set, pass --column set=A,B")


def _has_lasting_items(table: Table, item: np.ndarray, features: Features) -> bool:
    """Whether the sides are players that recur, with features that vary from one of their battles to the next.

    One-off responses cannot have effects, and features that a player always has cannot be told from its effect.
    """
    if table.layout.roles[0] in ("set", roles.PREFERENCES.roles[0]) or not features.names:
        return False
    first_seen, battles = np.unique(item, return_index=True, return_counts=True)[1:]
    varies = subtract_rows(features.values, features.residuals, first_seen[item]).any()
    return bool(len(battles) > 1 and np.median(battles) > 1 and varies)


def _find_absent_items(entries: Entries, item_names: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The set index and the item index of each row that says its item took no part."""
    is_absent = np.isnan(entries.rank)
    set_of, names = entries.set_of[is_absent], entries.item[is_absent]
    if entries.unavailable is not None:
        set_of, names = np.append(set_of, entries.unavailable[0]), pd.concat([names, entries.unavailable[1]])
    item = item_names.get_indexer(names)
    is_known = (set_of >= 0) & (item >= 0)
    return set_of[is_known], item[is_known]


def table_comparisons(table: Table, pool: bool) -> Comparisons:
    """In a pool, the sets that have no labels are kept with every item unranked."""
    table, entries = read_entries(table, pool)
    is_long = table.layout.roles[0] == "set"
    item, item_names = pd.factorize(entries.item, sort=True)
    if is_long:
        _refuse_merged_sets(table, entries, item)
    features = read_features(table, entries)
    weight, cluster = _weights_and_clusters(table, entries)
    counts = table.sheet.find(*_NAMES_OF_COUNTS)
    is_unweighted = table.column("weight") is None and entries.counts is None
    if is_unweighted and counts in features.left_out and table.sheet.is_numeric(counts):
        entries.notes.append(f"Each set counts once. If {counts} says how often, pass --column weight={counts}.")
    reading = Reading(
        table.layout.name,
        entries.notes,
        features.left_out,
        features.categories,
        lasting_items=_has_lasting_items(table, item, features),
        sets_are_rows=not is_long,
    )
    offered = ~np.isnan(entries.rank)
    set_of, item, rank, values = (part[offered] for part in (entries.set_of, item, entries.rank, features.values))
    residuals = None if features.residuals is None else features.residuals[offered]
    comparisons = Comparisons(
        set_of,
        item,
        rank,
        values,
        features.names,
        list(item_names),
        entries.set_names,
        weight,
        reading,
        cluster,
        residuals,
    )
    if table.options.unlisted != "lost":
        return comparisons
    return comparisons.with_unlisted_losing(_find_absent_items(entries, item_names))
