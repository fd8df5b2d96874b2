"""A user's own file as a problem: its features, with the reward fitted to it as the truth."""

import dataclasses
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from rlhf_jax.base.errors import InputError, SettingError
from rlhf_jax.base.settings import NonNegative, Positive
from rlhf_jax.likelihoods.rankings import PlackettLuce
from rlhf_jax.real_data.comparisons import Comparisons, require_size
from rlhf_jax.real_data.estimate import FitOptions, fit_comparisons, informative_part
from rlhf_jax.real_data.large_integers import subtract_rows
from rlhf_jax.real_data.readers.dispatch import read_comparisons
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.simulation.problems.base import Instance, Problem, Queries
from rlhf_jax.simulation.problems.empirical import Empirical

MAX_JUDGED_SETS = 1000


def _judged(comparisons: Comparisons, item_effects: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bandit that policies act in: evenly spaced sets of the file, or without features all items at once."""
    count = len(comparisons.item_names)
    if not comparisons.feature_names:
        return np.eye(count)[None], np.ones(1), np.ones((1, count), bool)
    sets = len(comparisons.weight)
    kept = comparisons.take(np.linspace(0, sets - 1, min(sets, MAX_JUDGED_SETS)).astype(int))
    entries = kept.padded()
    features = kept.features[entries]
    if item_effects:
        require_size(entries.size * count, "One indicator per item", "Turn item_effects off.")
        features = np.concatenate([features, np.eye(count)[kept.item[entries]]], axis=-1)
    return features, kept.weight / kept.weight.sum(), np.arange(entries.shape[1]) < kept.sizes[:, None]


class File(Problem):
    """Queries are K items of one of the file's sets, or with `lists = "across"` any K of its rows.

    The other settings are those of `rlhf-jax fit`, and decide the truth.
    """

    path: Path
    features: tuple[str, ...] | None = None
    item_effects: bool | None = None
    ridge: NonNegative = 0.0
    bound: Positive | None = None
    columns: dict[str, str] | None = None
    decimal: Literal[".", ","] | None = None
    lists: Literal["within", "across"] = "within"
    sheet: str | None = None
    unlisted: Literal["absent", "lost"] | None = None
    rank_zero: Literal["best", "absent", "lost"] | None = None

    def prepare(self, K: int) -> Problem:
        try:
            reading = self.decimal, self.sheet, self.unlisted, self.rank_zero
            read = read_comparisons(self.path, ReadOptions(self.features, self.columns or {}, None, *reading))
            with jax.enable_x64(True), read.reading.attach_notes_to_errors():
                fitted = fit_comparisons(
                    informative_part(read), self.item_effects, FitOptions(PlackettLuce(), self.bound, self.ridge)
                )
        except InputError as error:
            raise SettingError("problem", f"{error} In a config, --ridge is problem.ridge, and so on.") from error
        comparisons, item_effects = fitted.comparisons, fitted.merged.items is not None
        # Only differences matter, and float32 keeps them better without a large common part.
        if self.lists == "across":
            centered = subtract_rows(comparisons.features, comparisons.residuals, 0)
            centered -= centered.mean(axis=0)
        else:
            centered = comparisons.subtract_first_in_set()
        comparisons = dataclasses.replace(comparisons, features=centered, residuals=None)
        features, items, starts, sizes, weight = (
            comparisons.features,
            comparisons.item,
            comparisons.starts,
            comparisons.sizes,
            comparisons.weight,
        )
        if self.lists == "across":
            items = items if comparisons.feature_names else np.arange(len(comparisons.item_names))
            starts, sizes, weight = np.zeros(1, int), np.array([len(items)]), np.ones(1)
        if sizes.max() < K:
            advice = ', or set problem.lists = "across"' * (self.lists == "within")
            raise SettingError(
                "K", f"no list of {self.path.name} has {K} items; the nearest valid value is {sizes.max()}{advice}"
            )
        usable = sizes >= K
        return Empirical(
            np.asarray(fitted.fit.theta),
            features if comparisons.feature_names else None,
            items if item_effects else None,
            starts[usable],
            sizes[usable],
            weight[usable] / weight[usable].sum(),
            _judged(comparisons, item_effects),
        )

    def instance(self, key: PRNGKeyArray, n: int, K: int) -> Instance:
        return self.prepare(K).instance(key, n, K)

    def queries(self, key: PRNGKeyArray, instance: Instance, n: int, K: int) -> Queries:
        return self.prepare(K).queries(key, instance, n, K)
