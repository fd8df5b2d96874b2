"""Short axes written out in Python, so that a formula compiles to straight-line code that stays in registers."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array


def _entrywise(operation: Callable[[Any, Any], Any]) -> Callable[["Unrolled", "Unrolled"], "Unrolled"]:
    return lambda left, right: Unrolled(*(operation(a, b) for a, b in zip(left, right, strict=True)))


class Unrolled:
    """One axis of an array, as separate values. Slicing and arithmetic work as they do on the array."""

    def __init__(self, *entries: Any) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Any:
        return iter(self.entries)

    def __getitem__(self, index: int | slice) -> Any:
        return Unrolled(*self.entries[index]) if isinstance(index, slice) else self.entries[index]

    def __neg__(self) -> "Unrolled":
        return Unrolled(*map(operator.neg, self))

    __sub__, __mul__, __truediv__ = map(_entrywise, (operator.sub, operator.mul, operator.truediv))


def read_unrolled(read: Callable[[tuple[int, ...]], Array], shape: Sequence[int], index: tuple[int, ...] = ()) -> Any:
    """`read` at every index of `shape`, nested as its axes are."""
    if len(index) == len(shape):
        return read(index)
    return Unrolled(*(read_unrolled(read, shape, (*index, i)) for i in range(shape[len(index)])))


def unrolled(tree: Any, kept_axes: int) -> Any:
    """Each array with all but its last `kept_axes` axes unrolled."""
    return jax.tree.map(lambda leaf: read_unrolled(leaf.__getitem__, leaf.shape[: leaf.ndim - kept_axes]), tree)
