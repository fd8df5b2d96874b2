"""Data sets of 64-bit NumPy arrays, converted on the host so that they keep their information in 32 bits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

from rlhf_jax.backend.specialising import Function
from rlhf_jax.base.narrowing import (
    are_ids_altered,
    center_on_first_item,
    clip_indices,
    factorise_ids,
    is_narrowed,
    widen_integers,
)
from rlhf_jax.data.demonstrations import Demonstrations
from rlhf_jax.data.ranking_table import with_gaps
from rlhf_jax.data.rankings import Rankings

_CONVERSIONS = {
    **dict.fromkeys(("items", "size", "depth", "states", "actions"), clip_indices),
    **dict.fromkeys(("features", "weight"), widen_integers),
    "cluster": lambda ids: factorise_ids(ids) if are_ids_altered(ids) else ids,
}


def _has_narrowed_features(data: Any) -> bool:
    return type(data) is Rankings and is_narrowed(data.features) and data.features.ndim == 3


def convert_host_data(data: Any, **replacements: Any) -> Any:
    """A data set or an array of features, with no integer that would wrap around. Any other value is unchanged."""
    if not isinstance(data, Rankings | Demonstrations):
        return widen_integers(data)
    for name, value in vars(data).items():
        is_convertible = name in _CONVERSIONS and name not in replacements and is_narrowed(value)
        if is_convertible and (converted := _CONVERSIONS[name](value)) is not value:
            replacements[name] = converted
    return dataclasses.replace(data, **replacements) if replacements else data


def center_host_data(data: Any) -> Any:
    """`convert_host_data`, for code that reads only the differences between the items of a query."""
    if not _has_narrowed_features(data):
        return convert_host_data(data)
    return convert_host_data(data, features=center_on_first_item(data.features))


def attach_host_differences(data: Any) -> Any:
    """`convert_host_data`, with exact differences beside the features, for code that reads both."""
    if not _has_narrowed_features(data):
        return convert_host_data(data)
    return with_gaps(convert_host_data(data), -center_on_first_item(data.features)[:, 1:])


def call_with_converted(
    kernel: Callable[..., Any], convert: Callable[[Any], Any], arguments: tuple, keywords: dict
) -> Any:
    return kernel(*map(convert, arguments), **{name: convert(value) for name, value in keywords.items()})


def accepts_host_features(kernel: Function) -> Function:
    """Apply `convert_host_data` to the arguments of a kernel that reads raw features, before JAX narrows them."""

    @functools.wraps(kernel)
    def call_kernel(*arguments: Any, **keywords: Any) -> Any:
        return call_with_converted(kernel, convert_host_data, arguments, keywords)

    return cast(Function, call_kernel)
