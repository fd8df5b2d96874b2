"""Large common offsets in host arrays, which are subtracted in 64 bits before conversion to the device's precision.

Comparisons and policies depend only on differences within a group of alternatives, such as the actions of a state.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, DTypeLike, Shaped

from rlhf_jax.base.errors import is_concrete
from rlhf_jax.base.narrowing import subtract_exactly

# An offset is large if its unit in the last place exceeds this fraction of a typical difference. In float32 that is a
# ratio of 4,096. A smaller offset is kept, so that ordinary arrays are bitwise unchanged.
_MAX_RELATIVE_ROUNDING = 2.0**-11
# The same limit for differences far below one, where two ordinary values would often meet the stricter limit by chance.
_MAX_SMALL_SCALE_ROUNDING = 2.0**-6
_NOISE_ULPS = 4  # host floats that differ by no more than this are treated as equal when estimating a scale

Grouped = Shaped[np.ndarray, "*groups alternatives d"]


def get_device_dtype(values: np.ndarray) -> np.dtype:
    """The floating-point type that kernels compute these values in."""
    is_single = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize <= 4
    return np.dtype(np.float32 if is_single else jnp.result_type(float))


def _find_medians(values: Grouped, is_valid: Bool[np.ndarray, "*groups alternatives d"]) -> Grouped:
    """The lower median of each group's valid entries. It is one of the entries, and so is exact."""
    largest = np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    sorted_values = np.sort(np.where(is_valid, values, values.dtype.type(largest)), axis=-2)
    median_rank = np.maximum(is_valid.sum(axis=-2, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(sorted_values, median_rank, axis=-2)


def _estimate_scales(deviations: Grouped) -> Grouped:
    """A typical difference for each group and column, from absolute deviations that are NaN where they are zero."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a constant column has no deviation
        column_scales = np.nanmedian(deviations.reshape(-1, deviations.shape[-1]), axis=0)
    # A constant column adds its rounding error to rewards, whose differences come from the other columns.
    column_scales = np.where(np.isnan(column_scales), np.fmax.reduce(column_scales), column_scales)
    return np.fmax(column_scales, np.fmin.reduce(deviations, axis=-2, keepdims=True))


def remove_large_offsets(
    values: Any, available: ArrayLike | None = None, dtype: DTypeLike | None = None
) -> Grouped | None:
    """`values` `[..., alternatives, d]` in float64, less each group's median in the columns with a large offset.

    Args:
        values: any array. A traced one cannot be inspected.
        available: `[..., alternatives]`, the entries that determine the medians and the scales.
        dtype: the precision that `values` will be converted to; by default `get_device_dtype(values)`.

    Returns:
        None if no column has a large offset.
    """
    if not is_concrete(values) or (values := np.asarray(values)).ndim < 2 or not values.size:
        return None
    if values.dtype.kind not in "iuf":
        return None
    is_valid = np.isfinite(values)
    if available is not None and is_concrete(available) and np.shape(available) == values.shape[:-1]:
        is_valid &= np.asarray(available, bool)[..., None]
    medians = np.where(is_valid.any(axis=-2, keepdims=True), _find_medians(values, is_valid), 0)
    centered, magnitudes = subtract_exactly(values, medians), np.abs(medians.astype(float))
    noise = _NOISE_ULPS * float(np.finfo(values.dtype).eps) * magnitudes if values.dtype.kind == "f" else 0
    scales = _estimate_scales(np.where(is_valid & (np.abs(centered) > noise), np.abs(centered), np.nan))
    rounding_errors = float(jnp.finfo(dtype or get_device_dtype(values)).eps) * magnitudes
    allowed_errors = np.minimum(_MAX_RELATIVE_ROUNDING * np.maximum(scales, 1), _MAX_SMALL_SCALE_ROUNDING * scales)
    is_large = rounding_errors > allowed_errors
    has_offset = is_large.reshape(-1, values.shape[-1]).any(axis=0)
    return np.where(has_offset, centered, values) if has_offset.any() else None


def center_host_array(values: Any, available: ArrayLike | None = None) -> Any:
    """`remove_large_offsets` for a NumPy array that has any; otherwise `values` unchanged."""
    centered = remove_large_offsets(values, available) if isinstance(values, np.ndarray) else None
    return values if centered is None else centered.astype(get_device_dtype(values))


def remove_env_offsets(
    table: Any, horizon: int, available: ArrayLike | None = None, dtype: DTypeLike | None = None
) -> Shaped[np.ndarray, "*batch S A d"] | None:
    """`remove_large_offsets` for a table `[..., S, A, d]`.

    In a bandit each state has its own offset. Over several steps, only one that all states share leaves policies
    unchanged.
    """
    if not is_concrete(table) or (table := np.asarray(table)).ndim < 3 or not table.size:
        return None
    if horizon == 1:
        return remove_large_offsets(table, available, dtype)
    flat_table = table.reshape(*table.shape[:-3], -1, table.shape[-1])
    has_mask = available is not None and is_concrete(available) and np.shape(available) == table.shape[:-1]
    flat_mask = np.reshape(np.asarray(available), flat_table.shape[:-1]) if has_mask else None
    centered = remove_large_offsets(flat_table, flat_mask, dtype)
    return None if centered is None else centered.reshape(table.shape)


def loses_differences(values: np.ndarray) -> bool:
    """Whether passing this 64-bit host array to `jit` wraps an integer or erases differences beside a large offset."""
    device_dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if device_dtype == values.dtype or values.dtype.kind not in "iuf" or not values.size or not values.ndim:
        return False
    if values.dtype.kind != "f":
        return bool((values.astype(device_dtype) != values).any())
    columns = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    columns = np.where(np.isfinite(columns), columns, np.nan)
    ranges = np.fmax.reduce(columns) - np.fmin.reduce(columns)
    with np.errstate(over="ignore"):
        errors = np.fmax.reduce(np.abs(columns.astype(device_dtype) - columns))
    # The error must also be large in absolute terms, since probabilities may differ by less than float32 resolves.
    is_noise = ranges <= _NOISE_ULPS * np.finfo(values.dtype).eps * np.fmax.reduce(np.abs(columns))
    return bool((~is_noise & (errors > _MAX_RELATIVE_ROUNDING * np.maximum(ranges, 1))).any())
