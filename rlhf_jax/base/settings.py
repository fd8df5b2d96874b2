"""The base of every configurable stage, and the ranges that its numbers may take."""

import dataclasses
import functools
import math
import typing
from typing import Annotated, Any, ClassVar

import equinox as eqx

from rlhf_jax.base.errors import SettingError


@dataclasses.dataclass(frozen=True)
class Range:
    """An interval for `typing.Annotated`; `ends` says which of its ends are included."""

    low: float
    high: float = math.inf
    ends: str = "[)"

    def check(self, key: str, value: float) -> None:
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        if above and below:
            return
        if not math.isfinite(value):
            raise SettingError(key, f"{value} is not a finite number")
        end, included = (self.high, self.ends[1] == "]") if above else (self.low, self.ends[0] == "[")
        nearest = f"{end}" if included else f"just {'below' if above else 'above'} {end}"
        interval = f"{self.ends[0]}{self.low}, {self.high}{self.ends[1]}"
        raise SettingError(key, f"{value} is outside {interval}; the nearest valid value is {nearest}")


Positive = Annotated[float, Range(0, ends="()")]
NonNegative = Annotated[float, Range(0)]
Probability = Annotated[float, Range(0, 1, "[]")]
FailureRate = Annotated[float, Range(0, 1, "()")]
Count = Annotated[int, Range(1, 2**31)]  # kernels hold counts as int32
Dimension = Annotated[int, Range(1, 8192, "[]")]
ArraySetting = Annotated[Any, "numbers"]  # a config gives it as nested lists, or in the .npz file of the key `path`
Seed = Annotated[int, Range(0, 2**31)]


def _ranges(hint: Any) -> list[Range]:
    if isinstance(hint, Range):
        return [hint]
    return [found for part in typing.get_args(hint) for found in _ranges(part)]


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    """The annotation of each constructor argument of a dataclass."""
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


class Stage(eqx.Module):
    """A replaceable step of the pipeline: a pytree whose fields are its settings.

    Python numbers are checked against the `Range` in their annotation. In a sweep, float fields are traced and
    everything else is static.

    Attributes:
        accepts_padding: promises that rows of weight zero change nothing, so that one compiled shape can serve every
            sample size. A subclass must repeat the promise, in its body or as a keyword beside its base.
    """

    accepts_padding: ClassVar[bool] = False

    def __init_subclass__(cls, accepts_padding: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # It is a promise about one class's code, so a subclass does not inherit it.
        cls.accepts_padding = vars(cls).get("accepts_padding", accepts_padding)

    def __check_init__(self) -> None:
        for name, hint in field_types(type(self)).items():
            value = getattr(self, name)
            if isinstance(value, int | float):
                for allowed in _ranges(hint):
                    allowed.check(name, value)
