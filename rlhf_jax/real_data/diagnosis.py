"""Why an estimate does not exist, in terms of the user's own items and columns."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from rlhf_jax.backend.algebra.subspace import spectrum
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.status import Status
from rlhf_jax.base.suggest import listing
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.estimation.fit import Fit, identification, sigma_d
from rlhf_jax.real_data.comparisons import Comparisons

_REGULARISE = "Set --ridge (say 1), --firth or --bound"


def _groups(data: Rankings, names: list[str], connection: str) -> list[list[str]]:
    """The components of the graph of who beat whom, largest first."""
    items, slot = np.asarray(data.items), np.arange(1, data.shape[1])
    # Each item loses to the one before it, or to the last ranked one. The other wins follow by transitivity.
    above = np.broadcast_to(
        slot - 1 if data.depth is None else np.minimum(slot, np.asarray(data.depth)[:, None]) - 1, items[:, 1:].shape
    )
    real = np.broadcast_to(True if data.size is None else slot < np.asarray(data.size)[:, None], above.shape)
    winners, losers = np.take_along_axis(items, above, axis=1)[real], items[:, 1:][real]
    graph = scipy.sparse.coo_array((np.ones(len(winners)), (winners, losers)), (len(names),) * 2)
    count, labels = scipy.sparse.csgraph.connected_components(graph, connection=connection)
    return sorted(
        ([names[i] for i in np.flatnonzero(labels == label)] for label in range(count)),
        key=lambda group: (-len(group), group),
    )


def disconnected(groups: list[list[str]]) -> str:
    shown = listing((f"[{listing(group)}]" for group in groups), 6)
    return f"The items are disconnected: {len(groups)} groups are never compared with each other: {shown}."


def check_items(data: Rankings, names: list[str], ridge: float, always_finite: bool) -> list[list[str]]:
    """The groups of items that are compared with each other. Raises if the graph allows no estimate."""
    connected = _groups(data, names, "weak")
    if len(connected) > 1 and not ridge:
        raise InputError(
            f"{disconnected(connected)} Add comparisons between the groups, or set --ridge (say 1) to rank each "
            "group by itself."
        )
    if not (ridge or always_finite) and len(groups := _groups(data, names, "strong")) > 1:
        outside = [name for group in groups[len(groups[0]) > 1 :] for name in group]
        raise InputError(
            f"No finite estimate exists: these items only ever win, or only ever lose, against the rest: "
            f"{listing(outside, 20)}. {_REGULARISE}, or leave them out."
        )
    return connected


def check_availability_features(comparisons: Comparisons, is_penalized: bool) -> list[str]:
    """Find features that behave like an `available` column: 1 for every ranked item, and 0 for only some others.

    Their coefficient has no finite estimate, which is an error. A penalty hides that, so the result is then a note.
    """
    is_ranked = np.isfinite(comparisons.rank)
    if comparisons.reading.sets_are_rows or is_ranked.all():
        return []
    is_one, is_zero = comparisons.features == 1, comparisons.features == 0
    matches = (is_one | is_zero).all(axis=0) & is_one[is_ranked].all(axis=0)
    matches &= is_one[~is_ranked].any(axis=0) & is_zero.any(axis=0)
    # An indicator of a category, or an entry of a list, is not a column that a role can name.
    names = [
        name
        for name, match in zip(comparisons.feature_names, matches, strict=True)
        if match and not {"=", "["} & set(name)
    ]
    if not names:
        return []
    note = (
        f"No item with {names[0]} = 0 is ever chosen or ranked. If those items were not offered, "
        f"pass --column available={names[0]}."
    )
    if is_penalized:
        return [note]
    raise InputError(f"No finite estimate exists. {note} Only if they were offered and always lost, set --firth.")


def check_columns(data: Rankings, names: list[str]) -> None:
    found = identification(data)
    if np.any(found.unidentified):
        free = [name for name, unidentified in zip(names, np.asarray(found.unidentified), strict=True) if unidentified]
        raise InputError(
            f"These coefficients cannot be identified: {listing(free, 20)}. Each is constant within every set or a "
            f"combination of the others (rank {found.rank}). Drop one with --features, or set --ridge (say 1)."
        )


def check_fit(fit: Fit, data: Rankings, names: list[str]) -> None:
    if fit.status == Status.NO_FINITE_ESTIMATE:
        spread = np.ones(len(names))
        if data.features is not None:
            spread[: data.features.shape[2]] = np.ptp(np.asarray(data.features), axis=1).max(axis=0)
        # The solver stops far out along the direction that never loses.
        effect = np.abs(np.asarray(fit.reward)) * spread
        culprits = [names[i] for i in np.argsort(-effect) if effect[i] >= effect.max() / 4]
        raise InputError(
            f"No finite estimate exists: {listing(culprits, 20)} can order some of the sets without a single mistake. "
            f"{_REGULARISE}, or check that no column gives away the rank."
        )
    if fit.status == Status.ILL_CONDITIONED:
        normal = None if fit.normal is None else fit.normal[: len(fit.reward)]
        is_collinear = np.any(spectrum(sigma_d(data), normal).null_vectors != 0, axis=1)
        if collinear := [name for name, flag in zip(names, np.asarray(is_collinear), strict=True) if flag]:
            raise InputError(
                f"These coefficients cannot be identified: {listing(collinear, 20)}. Their columns are collinear to "
                "about six digits. Drop one with --features, or set a larger --ridge (say 1)."
            )
    if not fit.converged:
        raise InputError(f"The fit failed. {fit.message}")
