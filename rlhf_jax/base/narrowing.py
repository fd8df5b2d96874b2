"""What JAX's conversion of 64-bit NumPy arrays to 32 bits would destroy, and conversions that keep it."""

from typing import Any, TypeGuard

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from rlhf_jax.base.errors import InputError

_INT32 = np.iinfo(np.int32)
_MAX_HARMLESS_MAGNITUDE = 256  # float32 resolves differences of 3e-5 up to here
# A column is lost once more than this share of its differences would change by more than this relative error.
_MAX_DISTORTED_SHARE, _MAX_RELATIVE_ERROR = 0.05, 0.1
_FLOAT64_NOISE = 1e-14  # a smaller relative difference is rounding from computing the features


def is_narrowed(array: Any) -> TypeGuard[np.ndarray]:
    """Whether this is a NumPy array of numbers that JAX would convert to a narrower type."""
    is_numeric = isinstance(array, np.ndarray) and array.dtype.kind in "iuf"
    return is_numeric and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def overflows_int32(array: Any) -> bool:
    if not is_narrowed(array) or array.dtype.kind == "f":
        return False
    return bool(array.min(initial=0) < _INT32.min or array.max(initial=0) > _INT32.max)


def widen_integers(array: Any) -> Any:
    """As floats, if they are integers that would wrap around."""
    return array.astype(float) if overflows_int32(array) else array


def clip_indices(array: Any) -> Any:
    """Indices or counts that are out of range stay so, where they would wrap around to valid ones."""
    return np.clip(array.astype(float), _INT32.min, _INT32.max).astype(np.int32) if overflows_int32(array) else array


def are_ids_altered(ids: Any) -> bool:
    if not is_narrowed(ids):
        return False
    with np.errstate(over="ignore"):
        return not np.array_equal(ids.astype(jax.dtypes.canonicalize_dtype(ids.dtype)), ids, equal_nan=True)


def factorise_ids(ids: Shaped[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """The same groups in the same order, numbered from zero."""
    return np.unique(ids, return_inverse=True, equal_nan=False)[1].reshape(ids.shape).astype(np.int32)


def subtract_exactly(values: np.ndarray, offsets: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """The differences, taken in 64 bits without overflow, and only then rounded to `dtype`."""
    differences: np.ndarray = np.empty(np.broadcast_shapes(values.shape, offsets.shape), dtype)
    if np.result_type(values, offsets).kind not in "iu":
        return np.subtract(values, offsets, out=differences, dtype=np.float64)
    # The larger less the smaller is exact modulo 2^64, whatever the range and the signedness.
    magnitudes = np.maximum(values, offsets).astype(np.uint64) - np.minimum(values, offsets).astype(np.uint64)
    return np.multiply(magnitudes, np.where(values < offsets, -1.0, 1.0), out=differences)


def _subtract_first_item(features: Shaped[np.ndarray, "... K d"], dtype: type) -> Float[np.ndarray, "... K d"]:
    return subtract_exactly(features, features[..., :1, :], dtype)


def center_on_first_item(features: Shaped[np.ndarray, "n K d"]) -> Float[np.ndarray, "n K d"]:
    """Each item's features less those of its query's first item: subtracted in 64 bits, and then rounded to 32."""
    underflows = list[str]()
    with np.errstate(invalid="ignore", over="ignore", under="call", call=lambda kind, _: underflows.append(kind)):
        centered = _subtract_first_item(features, np.float32)
        if underflows:
            largest = np.fmax.reduce(np.abs(_subtract_first_item(features, np.float64)), axis=(0, 1))
            if len(columns := np.flatnonzero((largest > 0) & (largest < np.finfo(np.float32).tiny))):
                raise InputError(
                    f"features[..., {columns[0]}] has differences of at most {largest[columns[0]]:.3g}, which "
                    "underflow in float32. Rescale that column, or enable jax_enable_x64."
                )
    return centered


def are_differences_altered(features: Any) -> bool:
    """Whether narrowing `[..., K, d]` features as they are would distort the differences within their queries."""
    if not is_narrowed(features) or features.ndim < 3 or not features.size:
        return False
    if features.dtype.kind != "f":
        return overflows_int32(features)
    if not max(np.fmax.reduce(features, None), -np.fmin.reduce(features, None)) > _MAX_HARMLESS_MAGNITUDE:
        return False
    with np.errstate(all="ignore"):
        exact = _subtract_first_item(features, np.float64)
        errors = _subtract_first_item(features.astype(np.float32), np.float64) - exact
        is_nonzero = np.abs(exact) > _FLOAT64_NOISE * np.abs(features)
        is_distorted = is_nonzero & (np.abs(errors) > _MAX_RELATIVE_ERROR * np.abs(exact))
    axes = tuple(range(features.ndim - 1))
    # One tiny difference occurs by chance, even in a small sample.
    return bool(np.any(is_distorted.sum(axes) > 1 + _MAX_DISTORTED_SHARE * is_nonzero.sum(axes)))
