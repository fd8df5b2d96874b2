"""How well a fit to real data predicts the votes that it has not seen."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

from rlhf_jax.base.errors import InputError
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.bootstrap import refit
from rlhf_jax.estimation.prediction import pair_scores
from rlhf_jax.real_data.estimate import Fitted
from rlhf_jax.real_data.units import units_of

_BINS = 10


@jax.jit
def _pair_sums(theta: Array, data: Rankings) -> tuple[Array, Array]:
    """Over the ordered pairs: total weight, log-loss and hits; and weight, confidence and hits by confidence bin."""
    table = tabulate(data)
    weight, margin, log_loss, hit = pair_scores(table.rewards(theta), table)
    confidence = jax.nn.sigmoid(jnp.abs(margin))
    bins = jnp.minimum((2 * confidence - 1) * _BINS, _BINS - 1).astype(int)
    totals = jnp.stack([jnp.sum(weight * value) for value in (1, log_loss, hit)])
    return totals, jnp.stack([jnp.zeros(_BINS).at[bins].add(weight * value) for value in (1, confidence, hit)])


def held_out(fitted: Fitted, folds: int, seed: int) -> tuple[dict[str, Any], pd.DataFrame]:
    """Cross-validated log-loss and accuracy per ordered pair, and the calibration of the favourite's chance.

    Clusters stay whole. A whole-number weight is that many observations, which are dealt out one by one.
    """
    comparisons, rng = fitted.comparisons, np.random.default_rng(seed)
    units = units_of(comparisons)
    if units.are_votes:
        if (max_count := comparisons.weight.max()) >= 2**63:
            raise InputError(f"A weight of {max_count:.3g} is too many votes to split into folds. Pass --folds 0.")
        tested = rng.multinomial(comparisons.weight.astype(np.int64), np.full(folds, 1 / folds)).T.astype(float)
    else:
        fold = rng.permutation(len(units.copies))[units.of_set] % folds
        tested = (fold == np.arange(folds)[:, None]) * comparisons.weight
    totals, by_bin, failed = np.zeros(3), np.zeros((3, _BINS)), 0
    for weight in tested:
        found = refit(fitted.fit, fitted.merged, fitted.merged_weight(comparisons.weight - weight))
        if found.converged:
            sums = _pair_sums(
                found.theta, dataclasses.replace(fitted.merged, weight=jnp.asarray(fitted.merged_weight(weight)))
            )
            totals, by_bin = totals + np.asarray(sums[0]), by_bin + np.asarray(sums[1])
        failed += not found.converged
    log_loss, accuracy = (float(value / totals[0]) if totals[0] else None for value in totals[1:])
    pairs, confidence, hits = by_bin[:, by_bin[0] > 0]
    scores = {
        "log_loss": log_loss,
        "accuracy": accuracy,
        "pairs": float(totals[0]),
        "folds": folds,
        "failed_folds": failed,
    }
    return scores, pd.DataFrame({"predicted": confidence / pairs, "observed": hits / pairs, "pairs": pairs})
