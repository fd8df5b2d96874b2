"""Numbers beyond 2^53, such as nanosecond timestamps, which float64 rounds.

Such a number is kept as its rounded value and a residual, the exact value minus the rounded one. The residual is
added back only to differences, which are small enough to hold it. `None` stands for residuals that are all zero.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

MAX_EXACT_INTEGER = 2**53

# A number in scientific notation is a printed float, so its rounded value is all that there is.
_POSITIONAL_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")


def compute_residuals(values: np.ndarray, get_exact_value: Callable[..., Any]) -> np.ndarray | None:
    """`get_exact_value(*index)` gives the number or the text that was rounded to `values[index]`."""
    indices = np.argwhere((values >= MAX_EXACT_INTEGER) | (values <= -MAX_EXACT_INTEGER))
    if not len(indices):
        return None
    residuals = np.zeros(values.shape)
    for index in map(tuple, indices.tolist()):
        exact_value = get_exact_value(*index)
        if not isinstance(exact_value, float | np.floating) and _POSITIONAL_NUMBER.fullmatch(str(exact_value)):
            residuals[index] = Decimal(str(exact_value)) - Decimal(values[index])
    return residuals if residuals.any() else None


def stack_residuals(
    stack: Callable[[list[np.ndarray]], np.ndarray], values: list[np.ndarray], residuals: list[np.ndarray | None]
) -> np.ndarray | None:
    """The residuals of `stack(values)`."""
    if all(block is None for block in residuals):
        return None
    blocks = zip(values, residuals, strict=True)
    return stack([np.zeros(value.shape) if residual is None else residual for value, residual in blocks])


def subtract_rows(values: np.ndarray, residuals: np.ndarray | None, reference_rows: np.ndarray | int) -> np.ndarray:
    """`values - values[reference_rows]`, computed from the exact numbers."""
    differences = values - values[reference_rows]
    return differences if residuals is None else differences + (residuals - residuals[reference_rows])
