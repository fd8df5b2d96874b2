"""From comparisons to an estimate, or to the reason that there is none."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.data.ranking_table import MAX_COEFFICIENTS
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.fit import Fit, fit
from rlhf_jax.likelihoods.rankings import PairwiseSplit, PlackettLuce, RankingLikelihood
from rlhf_jax.likelihoods.ties import Davidson
from rlhf_jax.real_data import diagnosis
from rlhf_jax.real_data.comparisons import Comparisons, require_size
from rlhf_jax.real_data.ties import RankingRows, expand_ties, mark_ties, merge_equal, with_last_ties_unranked


class Fitted(NamedTuple):
    """A fit to `merged`, in which row i of `rows` is row `merged_row[i]`."""

    fit: Fit
    comparisons: Comparisons
    rows: RankingRows
    merged: Rankings
    merged_row: Int[np.ndarray, " n"]
    groups: list[list[str]]  # of items that are compared with each other

    @property
    def items(self) -> list[str]:
        """Those that have effects."""
        return [] if self.merged.items is None else self.comparisons.item_names

    @property
    def names(self) -> list[str]:
        return self.comparisons.feature_names + self.items

    def merged_weight(self, set_weight: Float[np.ndarray, " sets"]) -> Float[np.ndarray, " merged"]:
        return np.bincount(self.merged_row, set_weight[self.rows.set_of] * self.rows.share, self.merged.shape[0])

    def totals(self, per_set: Float[np.ndarray, " sets"]) -> Float[np.ndarray, " d"]:
        """For each coefficient, the sum over the sets that bear on it: where the feature varies or the item is."""
        comparisons = self.comparisons
        by_item = np.bincount(comparisons.item, per_set[comparisons.set_of] * ~comparisons.repeats_an_item())
        return np.concatenate([per_set @ comparisons.varying_features(), by_item[: len(self.items)]])


def _without_empty_sets(comparisons: Comparisons) -> Comparisons:
    """Without the sets that compare nothing, nor the items seen only in those."""
    empty = (comparisons.sizes < 2) | ~comparisons.is_ranked()
    against_itself = comparisons.any_in_set(comparisons.repeats_an_item()) & (not comparisons.feature_names)
    useful = ~empty & ~against_itself & (comparisons.weight > 0)
    if not useful.any():
        raise InputError("No set has two items, a rank and a positive weight, so there is nothing to fit.")
    for sets, why in ((empty, "have one item or no rank"), (against_itself, "compare an item with itself")):
        if votes := comparisons.votes[sets].sum():
            set_names = listing(dict.fromkeys(comparisons.set_names[sets]))
            place = f"{'row' if comparisons.reading.sets_are_rows else 'set'} {set_names}"
            comparisons.reading.notes.append(f"Left out {votes:,.0f} vote(s) that {why}: {place}.")
    kept = comparisons if useful.all() else comparisons.take(np.flatnonzero(useful))
    if not kept.item_names or np.bincount(kept.item, minlength=len(kept.item_names)).all():
        return kept
    seen, item = np.unique(kept.item, return_inverse=True)
    return dataclasses.replace(kept, item=item, item_names=[kept.item_names[i] for i in seen])


def _parameter_names(comparisons: Comparisons, item_effects: bool) -> list[str]:
    if not comparisons.feature_names and not item_effects:
        raise InputError("There are no features, and item effects are off, so there is nothing to fit.")
    if item_effects and not comparisons.item_names:
        raise InputError("Item effects need an `items` array.")
    names = comparisons.feature_names + (comparisons.item_names if item_effects else [])
    if len(names) > MAX_COEFFICIENTS:
        raise InputError(
            f"{len(names):,} coefficients exceed the limit of {MAX_COEFFICIENTS:,}. Use fewer columns or items."
        )
    if clashes := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"{listing(clashes)} names more than one feature or item; rename the column.")
    spellings = collections.Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        comparisons.reading.notes.append(f"These names differ only in case, and are fitted apart: {listing(alike)}.")
    return names


class FitOptions(NamedTuple):
    """As in `rj.fit`."""

    likelihood: RankingLikelihood
    bound: float | None = None
    ridge: float = 0.0
    firth: bool = False


def _estimate(comparisons: Comparisons, item_effects: bool, options: FitOptions) -> Fitted:
    (likelihood, bound, ridge, firth), notes = options, comparisons.reading.notes
    names, rows = _parameter_names(comparisons, item_effects), expand_ties(comparisons, item_effects)
    merged, merged_row = merge_equal(rows.data)
    wins = merged  # in which a tie links its items both ways
    if isinstance(likelihood, Davidson):
        rows = mark_ties(comparisons, item_effects)
        merged, merged_row = merge_equal(rows.data)
        if not firth and comparisons.has_tie().all():
            raise InputError("Every vote is a tie, so Davidson's model has no finite estimate. Set --firth.")
    n, K = merged.shape
    per_pair = len(comparisons.feature_names) + 1 if isinstance(likelihood, PairwiseSplit) else 1
    require_size(
        n * K * (K - 1) / 2 * per_pair, "All the pairs within sets", "Split the largest sets, or use fewer rows."
    )
    notes += diagnosis.check_availability_features(comparisons, is_penalized=bool(ridge or firth or bound is not None))
    groups = []
    if item_effects:
        groups = diagnosis.check_items(wins, comparisons.item_names, ridge, bound is not None or firth)
        if len(groups) > 1:
            notes.append(f"{diagnosis.disconnected(groups)} Compare effects within a group only.")
    if comparisons.feature_names and not ridge:
        diagnosis.check_columns(merged, names)
    found = fit(merged, likelihood, bound, ridge, firth=firth)
    diagnosis.check_fit(found, merged, names)
    if found.ball_active:
        notes.append("The estimate lies on the bound, which the standard errors ignore.")
    return Fitted(found, comparisons, rows, merged, merged_row, groups)


def informative_part(comparisons: Comparisons) -> Comparisons:
    """What a fit can use. The reading's notes say what was left out, or read in another way."""
    return with_last_ties_unranked(_without_empty_sets(comparisons))


def fit_comparisons(comparisons: Comparisons, item_effects: bool | None, options: FitOptions) -> Fitted:
    """The fit to an `informative_part`, or an error that says why there is none. Call it in float64."""
    with_effects = comparisons.item_effects_by_default if item_effects is None else item_effects
    if isinstance(options.likelihood, Davidson) and not comparisons.has_tie().any():
        comparisons.reading.notes.append("There are no ties, so Davidson's model is Bradley-Terry's.")
        options = options._replace(likelihood=PlackettLuce())
    try:
        return _estimate(comparisons, with_effects, options)
    except InputError as error:
        if with_effects and item_effects is None and comparisons.feature_names:
            raise InputError(f"{error} To fit the features alone, pass --no-item-effects.") from error
        raise
