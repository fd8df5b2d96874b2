"""From a user's table to a reward model, on the same kernels as the simulations."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rlhf_jax.backend.devices import find_devices
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Range, field_types
from rlhf_jax.base.suggest import unknown
from rlhf_jax.confidence.rules import of_reward_alone
from rlhf_jax.likelihoods.rankings import RANKING_LIKELIHOODS, PairwiseSplit, PlackettLuce, RankingLikelihood
from rlhf_jax.likelihoods.ties import Davidson
from rlhf_jax.real_data.comparisons import Comparisons
from rlhf_jax.real_data.estimate import FitOptions, fit_comparisons, informative_part
from rlhf_jax.real_data.model import RewardModel
from rlhf_jax.real_data.readers.dispatch import read_comparisons
from rlhf_jax.real_data.readers.formats import TableSource
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import clean_text
from rlhf_jax.real_data.uncertainty import uncertainty
from rlhf_jax.real_data.validation import held_out

LIKELIHOODS: dict[str, RankingLikelihood] = {
    name: kind() for name, kind in RANKING_LIKELIHOODS.items() if not field_types(kind)
}


def _what_was_read(comparisons: Comparisons, cluster: str | None) -> dict[str, Any]:
    votes = comparisons.votes
    return {
        "layout": comparisons.reading.layout,
        "votes": int(votes.sum()),
        "tie_share": float(votes[comparisons.has_tie()].sum() / votes.sum()),
        "clusters": None if comparisons.cluster is None else len(np.unique(comparisons.cluster)),
        "clustered_by": cluster,
    }


def fit_table(
    source: TableSource,
    *,
    features: Sequence[str] | None = None,
    item_effects: bool | None = None,
    reference_item: str | None = None,
    likelihood: str | RankingLikelihood = "plackett_luce",
    ties: str = "half",
    firth: bool = False,
    ridge: float = 0.0,
    bound: float | None = None,
    cluster: str | None = None,
    bootstrap: int = 0,
    folds: int = 5,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    unlisted: str | None = None,
    rank_zero: str | None = None,
    device: str = "auto",
) -> RewardModel:
    """Fit a reward to a file or a DataFrame of comparisons, in float64. The options are those of `rlhf-jax fit`.

    Args:
        source: a file, a folder of Parquet files or a DataFrame, in any layout of the manual.
        features: columns to use, and `[]` for none; by default the other numeric ones that vary within a set.
        item_effects: by default, on when there are no features, and for battles between items that recur.
        reference_item: report the effects relative to this item, not to their mean.
        likelihood: "plackett_luce", "pairwise_split" or a `RankingLikelihood`.
        ties: "half" counts a tie as half a win each way. "davidson" fits ties between pairs as outcomes of their own.
        firth: add Firth's penalty, which gives a finite and less biased estimate with no scale to choose.
        ridge: adds ridge/2 |theta|^2 to the summed loss.
        bound: keeps |theta| within this radius.
        cluster: the column that marks votes which are not independent.
        bootstrap: take the standard errors from so many resamples.
        folds: of the cross-validation; 0 for none.
        seed: of the folds and the resamples.
        columns: the table's own name for a role, such as `{"item": "model", "set": "person,question"}`.
        decimal: "." or ",", where the file leaves it in doubt.
        sheet: which sheet of a workbook, if several hold comparisons.
        unlisted: "absent" or "lost", for the items that a vote does not list.
        rank_zero: "best", "absent" or "lost", for an item of rank 0.
        device: the kind to compute on; "auto" is JAX's default device. An absent one is an error.

    Returns:
        The model, whose `details` say what was read, the held-out scores and any notes.
    """
    for key, value, allowed in (
        ("ridge", ridge, Range(0)),
        ("bound", bound, Range(0, ends="()")),
        ("seed", seed, Range(0, 2**31)),
    ):
        if value is not None:
            allowed.check(key, value)
    for key, count, most in (("bootstrap", bootstrap, 10**6), ("folds", folds, 100)):
        Range(2, most, "[]").check(key, count or 2)
    if isinstance(likelihood, str):
        if likelihood.replace("-", "_") not in LIKELIHOODS:
            raise SettingError("likelihood", unknown("likelihood", likelihood, LIKELIHOODS))
        likelihood = LIKELIHOODS[likelihood.replace("-", "_")]
    if likelihood.extra_count:
        raise SettingError(
            "likelihood", "a loss with parameters of its own can be fitted by `rj.fit`, and not from a file"
        )
    if ties not in ("half", "davidson"):
        raise SettingError("ties", unknown("treatment of ties", ties, ("half", "davidson")))
    if ties == "davidson" and not isinstance(likelihood, PlackettLuce | PairwiseSplit):
        raise SettingError("ties", "Davidson's model is a likelihood of its own, so it cannot go with another")
    options = FitOptions(Davidson() if ties == "davidson" else likelihood, bound, ridge, firth)
    features = [features] if isinstance(features, str) else features
    reference_item = None if reference_item is None else clean_text(reference_item)
    placed = contextlib.nullcontext() if device == "auto" else jax.default_device(find_devices(device)[0])
    reading_options = ReadOptions(features, columns or {}, cluster, decimal, sheet, unlisted, rank_zero)
    comparisons = read_comparisons(source, reading_options)
    reading = comparisons.reading

    with jax.enable_x64(True), placed, reading.attach_notes_to_errors():
        comparisons = informative_part(comparisons)
        fitted = fit_comparisons(comparisons.counted(), item_effects, options)
        items, used, count = fitted.items, fitted.fit.likelihood, len(fitted.names)
        if reference_item is not None and reference_item not in items:
            raise SettingError(
                "reference_item", unknown("item", reference_item, items) if items else "it needs --item-effects"
            )
        with used.as_it_is_now(fitted.merged):
            errors = uncertainty(fitted, bootstrap, seed)
            loglik = -float(jax.jit(type(used).loss)(used, fitted.fit.theta, fitted.merged))
        precision = (
            np.asarray(of_reward_alone(jax.device_put(errors.precision), count))
            if used.extra_count
            else errors.precision
        )
        scores, calibration = held_out(fitted, folds, seed) if folds else (None, None)
    if scores and scores["failed_folds"]:
        reading.notes.append(
            f"The held-out scores lack {scores['failed_folds']} of {folds} folds that had no estimate; a ridge helps."
        )
    theta, names = np.asarray(fitted.fit.theta), comparisons.feature_names
    details = {
        "likelihood": type(used).__name__,
        "ridge": ridge,
        "firth": firth,
        "ties": {"eta": float(theta[-1]), "se": float(errors.covariance[-1, -1] ** 0.5)} if used.extra_count else None,
        "sets": len(comparisons.weight),
        "read": _what_was_read(fitted.comparisons, cluster),
        "votes": dict(zip(fitted.names, map(int, fitted.totals(fitted.comparisons.votes)), strict=True)),
        "categories": reading.categories,
        "groups": fitted.groups if len(fitted.groups) > 1 else None,
        "errors": errors.method,
        "sandwich": errors.sandwich,
        "unsupported": errors.unsupported,
        "left_out": reading.left_out,
        "held_out": scores,
        "calibration": None if calibration is None else calibration.to_dict("list"),
        "notes": reading.notes,
    }
    covariance = errors.covariance[:count, :count]
    return RewardModel(names, items, theta[:count], covariance, precision, bound, reference_item, loglik, details)
