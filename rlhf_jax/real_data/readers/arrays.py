"""`.npz` archives that hold the fields of `Rankings`."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing, unknown
from rlhf_jax.real_data.comparisons import Comparisons, Reading
from rlhf_jax.real_data.large_integers import compute_residuals
from rlhf_jax.real_data.readers.identifiers import ROUNDED_ID, find_rounded_floats
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import clean_text

_KEYS = ("features", "items", "size", "depth", "weight", "cluster", "feature_names", "item_names", "num_items")


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz archive of plain arrays: {error}") from error


def _load(path: Path, cluster: str | None) -> dict[str, np.ndarray]:
    arrays = load_arrays(path)
    for key in arrays.keys() - {*_KEYS, cluster}:
        raise InputError(f"{path}: {unknown('array', key, _KEYS)}.")
    if cluster not in (None, "set", *arrays):
        raise InputError(f"{path}: {unknown('array', cluster, arrays)}.")
    main = arrays.get("features", arrays.get("items"))
    if main is None or main.ndim != (3 if "features" in arrays else 2) or not main.size:
        raise InputError(f"{path} needs features [n, K, d] or items [n, K], with each row's items best first.")
    n, K = main.shape[:2]
    expected = {"features": (main.shape, "iufb"), "items": ((n, K), "iuU"), "size": ((n,), "iu"), "depth": ((n,), "iu")}
    expected |= {"weight": ((n,), "iuf"), cluster or "cluster": ((n,), "iufU"), "feature_names": (main.shape[2:], "U")}
    for key, (shape, kinds) in expected.items():
        if key in arrays and (arrays[key].shape != shape or arrays[key].dtype.kind not in kinds):
            found, wanted = arrays[key], "numbers" if "f" in kinds else "integers" if "i" in kinds else "strings"
            raise InputError(f"{path}: {key} must be {wanted} of shape {shape}, not {found.dtype} of {found.shape}.")
    return arrays


def read_arrays(path: Path, options: ReadOptions) -> Comparisons:
    """Without `items` there are no item names, and so no item effects."""
    arrays = _load(path, options.cluster)
    n, K = arrays.get("features", arrays.get("items", np.zeros(0))).shape[:2]
    size, depth, weight = (
        arrays.get(key, np.full(n, default)) for key, default in (("size", K), ("depth", K), ("weight", 1.0))
    )

    def forbid(rows: np.ndarray, problem: str) -> None:
        if len(rows):
            raise InputError(f"{path}, index {listing(dict.fromkeys(rows))}: {problem}.")

    forbid(np.flatnonzero((size < 1) | (size > K) | (depth < 0)), f"size must be 1 to {K} and depth not negative")
    forbid(np.flatnonzero(~(np.isfinite(weight) & (weight >= 0))), "the weight is negative or not finite")
    set_of, slot = np.nonzero(np.arange(K) < size[:, None])
    features = arrays["features"][set_of, slot] if "features" in arrays else np.zeros((len(slot), 0))
    names = [str(name) for name in arrays.get("feature_names", [f"x{index}" for index in range(features.shape[1])])]
    for name in set(options.features or ()) - set(names):
        raise InputError(f"{path}: {unknown('feature', name, names)}.")
    chosen = names if options.features is None else list(dict.fromkeys(options.features))
    exact_features = features if chosen is names else features[:, [names.index(name) for name in chosen]]
    features = exact_features.astype(float)
    residuals = compute_residuals(features, exact_features.item)
    for column in np.flatnonzero(~np.isfinite(features).all(axis=0)):
        forbid(set_of[~np.isfinite(features[:, column])], f"{chosen[column]} is missing or infinite")

    item, item_names = slot, []
    if "items" in arrays:
        ids = arrays["items"][set_of, slot]
        if ids.dtype.kind != "U":
            count = len(arrays["item_names"]) if "item_names" in arrays else arrays.get("num_items", np.inf)
            forbid(set_of[(ids < 0) | (ids >= count)], "an item id is out of range")
            ids = arrays["item_names"][ids] if "item_names" in arrays else ids
        item, found = pd.factorize(pd.Series(ids).map(clean_text) if ids.dtype.kind == "U" else ids, sort=True)
        item_names = [str(name) for name in found]
        forbid(set_of[pd.Series(set_of * len(found) + item).duplicated()], "an item appears twice")
    labels = arrays.get(options.cluster or "cluster", np.arange(n) if options.cluster else None)
    if labels is not None and labels.dtype.kind == "f":
        forbid(np.flatnonzero(find_rounded_floats(labels)), f"{options.cluster or 'cluster'} holds {ROUNDED_ID}")
    cluster = None if labels is None else pd.factorize(labels, use_na_sentinel=False)[0]
    left_out = {name: "not in --features" for name in names if name not in set(chosen)} if chosen is not names else {}
    rank = np.where(slot < depth[set_of], slot, np.inf)
    weight, reading = weight.astype(float), Reading("arrays", left_out=left_out)
    return Comparisons(
        set_of, item, rank, features, chosen, item_names, np.arange(n), weight, reading, cluster, residuals
    )
