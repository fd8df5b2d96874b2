"""Comparisons as every reader returns them."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from rlhf_jax.base.errors import InputError, SettingError
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.real_data.large_integers import subtract_rows

MAX_VALUES = 2**28  # 2 GB of float64


def require_size(values: float, what: str, advice: str) -> None:
    if values > MAX_VALUES:
        raise InputError(f"{what} would take {values:.3g} numbers, and the limit is {MAX_VALUES:.3g}. {advice}")


def row_codes(*columns: np.ndarray) -> Int[np.ndarray, " rows"]:
    """A number for each row, equal where rows are, and ordered by the first column, then the second, and so on."""
    codes, bound = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        small = column.dtype.kind in "bi" and column.min(initial=0) >= 0 and column.max(initial=0) < len(column)
        own = column if small else pd.factorize(column, sort=True)[0]
        size = int(own.max(initial=0)) + 1
        if bound * size >= 2**63:
            codes, bound = pd.factorize(codes, sort=True)[0], len(codes)
        codes, bound = codes * size + own, bound * size
    return codes


def equal_rows(*columns: np.ndarray) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " groups"]]:
    """Each row's group of equal rows, numbered in their sorted order, and the first row of each group."""
    group, distinct = pd.factorize(row_codes(*columns), sort=True)
    first = np.full(len(distinct), len(group))
    np.minimum.at(first, group, np.arange(len(group)))
    return group, first


@dataclasses.dataclass
class Reading:
    """How a file was understood.

    Attributes:
        notes: for the user, on each reading that the file left open and each part that was set aside.
        left_out: the columns that were not used, and why.
        categories: of each categorical feature, with its base category first.
        lasting_items: whether the items are players, which get effects by default even beside features.
        sets_are_rows: whether the sets have no names but their row numbers.
    """

    layout: str
    notes: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    lasting_items: bool = False
    sets_are_rows: bool = False

    @contextlib.contextmanager
    def attach_notes_to_errors(self) -> Iterator[None]:
        """Append the notes to an `InputError` raised inside the block, since one of them may explain it."""
        try:
            yield
        except InputError as error:
            if self.notes:
                suffix = "." * (not str(error).endswith(".")) + "".join(f" Note: {note}" for note in self.notes)
                error.args = (f"{error}{suffix}",)
                if isinstance(error, SettingError):
                    error.problem += suffix
            raise


@dataclasses.dataclass
class Comparisons:
    """One entry per item offered, grouped by set and best first. An unranked item has an infinite rank.

    `residuals` holds what float64 rounded off `features`; see `large_integers`.
    """

    set_of: Int[np.ndarray, " entries"]
    item: Int[np.ndarray, " entries"]
    rank: Float[np.ndarray, " entries"]
    features: Float[np.ndarray, "entries d"]
    feature_names: list[str]
    item_names: list[str]
    set_names: np.ndarray
    weight: Float[np.ndarray, " sets"]
    reading: Reading
    cluster: Int[np.ndarray, " sets"] | None = None
    residuals: Float[np.ndarray, "entries d"] | None = None

    def __post_init__(self) -> None:
        # Items are numbered in the order of their names, so the order of a file's rows changes nothing.
        order = np.argsort(row_codes(self.set_of, self.rank, self.item), kind="stable")
        self.set_of, self.item, self.rank, self.features = (
            self.set_of[order],
            self.item[order],
            self.rank[order],
            self.features[order],
        )
        self.residuals = None if self.residuals is None else self.residuals[order]

    @property
    def sizes(self) -> Int[np.ndarray, " sets"]:
        return np.bincount(self.set_of, minlength=len(self.weight))

    @property
    def starts(self) -> Int[np.ndarray, " sets"]:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def has_counts(self) -> bool:
        return bool((self.weight == np.floor(self.weight)).all())

    @property
    def votes(self) -> Float[np.ndarray, " sets"]:
        """How many answers each set stands for. A weight that is not a count weighs one answer."""
        return self.weight if self.has_counts else (self.weight > 0).astype(float)

    @property
    def item_effects_by_default(self) -> bool:
        return not self.feature_names or self.reading.lasting_items

    def subtract_first_in_set(self) -> Float[np.ndarray, "entries d"]:
        """Each entry's features minus those of the first entry of its set."""
        return subtract_rows(self.features, self.residuals, self.starts[self.set_of])

    def get_exact_features(self) -> Float[np.ndarray, "entries d"]:
        """Features whose differences within a set are exact. Columns with residuals are shifted within each set."""
        if self.residuals is None:
            return self.features
        return np.where(self.residuals.any(axis=0), self.subtract_first_in_set(), self.features)

    def any_in_set(self, marked: Bool[np.ndarray, " entries"]) -> Bool[np.ndarray, " sets"]:
        return np.bincount(self.set_of, marked, len(self.weight)) > 0

    def repeats_an_item(self) -> Bool[np.ndarray, " entries"]:
        """The second side of each battle of an item against itself."""
        return np.append(False, (np.diff(self.set_of) == 0) & (np.diff(self.item) == 0))

    def is_ranked(self) -> Bool[np.ndarray, " sets"]:
        return self.any_in_set(np.isfinite(self.rank))

    def has_tie(self) -> Bool[np.ndarray, " sets"]:
        like_next = (self.set_of[:-1] == self.set_of[1:]) & (self.rank[:-1] == self.rank[1:])
        return self.any_in_set(np.append(like_next, False) & np.isfinite(self.rank))

    def varying_features(self) -> Bool[np.ndarray, "sets d"]:
        """Which features differ within each set. No set may be empty."""
        if not self.feature_names:
            return np.zeros((len(self.weight), 0), bool)
        return np.logical_or.reduceat(self.subtract_first_in_set() != 0, self.starts)

    def with_unlisted_losing(self, absent: tuple[np.ndarray, np.ndarray] | None = None) -> "Comparisons":
        """Every set offers every item, except the `absent` (set, item) indices. Those it did not list are unranked."""
        sets, items = len(self.weight), len(self.item_names)
        if self.feature_names or not items:
            raise InputError("--unlisted lost needs named items and no features, since an unlisted item has none.")
        require_size(8 * sets * items, "Offering every item in every set", "Pass --unlisted absent.")
        rank = np.full((sets, items), np.inf)
        rank[self.set_of, self.item] = self.rank
        if absent is not None:
            rank[absent] = np.nan
        set_of, item = np.nonzero(~np.isnan(rank))
        return dataclasses.replace(
            self, set_of=set_of, item=item, rank=rank[set_of, item], features=np.zeros((len(item), 0))
        )

    def take(self, sets: Int[np.ndarray, " chosen"]) -> "Comparisons":
        """These sets only. One may be named several times."""
        sizes = self.sizes[sets]
        set_of = np.repeat(np.arange(len(sets)), sizes)
        entries = np.arange(len(set_of)) + (self.starts[sets] - (np.cumsum(sizes) - sizes))[set_of]
        return dataclasses.replace(
            self,
            set_of=set_of,
            item=self.item[entries],
            rank=self.rank[entries],
            features=self.features[entries],
            residuals=None if self.residuals is None else self.residuals[entries],
            set_names=self.set_names[sets],
            weight=self.weight[sets],
            cluster=None if self.cluster is None else self.cluster[sets],
        )

    def counted(self) -> "Comparisons":
        """With equal pairs of plain items as one set, whose weight counts them. Any other data stay as they are."""
        if self.feature_names or self.cluster is not None or not self.has_counts or (self.sizes != 2).any():
            return self
        group, first = equal_rows(self.item[::2], self.item[1::2], self.rank[::2], self.rank[1::2])
        return dataclasses.replace(self.take(first), weight=np.bincount(group, self.weight))

    def padded(self) -> Int[np.ndarray, "sets K"]:
        """Each set's entries, with its last one repeated as padding."""
        sizes = self.sizes
        require_size(
            len(sizes) * sizes.max() * max(len(self.feature_names), 1),
            "Padding every set to the largest",
            "Split the largest sets, or use fewer rows or features.",
        )
        return self.starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)

    def rankings(self, entries: Int[np.ndarray, "n K"], item_effects: bool, **columns: np.ndarray | None) -> Rankings:
        features = self.get_exact_features()[entries] if self.feature_names else None
        items, count = (self.item[entries], len(self.item_names)) if item_effects else (None, None)
        return Rankings(features, items, count, **columns)  # type: ignore[arg-type]
