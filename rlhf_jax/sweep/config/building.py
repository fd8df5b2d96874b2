"""From TOML tables to stages, strictly: 2.7 is no integer, and an unknown key is an error."""

import contextlib
import dataclasses
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import cattrs
import jax
import numpy as np

from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import ArraySetting, Stage, field_types
from rlhf_jax.base.suggest import unknown
from rlhf_jax.real_data.readers.arrays import load_arrays
from rlhf_jax.sweep.config.catalogue import KINDS, function_kind
from rlhf_jax.sweep.config.plugins import Inputs, is_plugin

Built = TypeVar("Built")

ReferenceSetting = Literal["problem", "zero", "uniform"] | tuple[float, ...]

SEQUENCE_TYPES = list | tuple | range | np.ndarray | jax.Array

_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


@contextlib.contextmanager
def under(key: str) -> Iterator[None]:
    """Put `key` in front of the key of any fault."""
    try:
        yield
    except SettingError as error:
        raise error.under(key) from error.__cause__


def unwrap_scalar(value: Any) -> Any:
    """A zero-dimensional NumPy or JAX number as a Python number; any other value unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim
    return value.item() if is_scalar and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value


def _require_exact_float(value: Any) -> None:
    """Raise `SettingError` for an integer that conversion to float64 would change."""
    if isinstance(value, int) and not (abs(value) <= sys.float_info.max and float(value) == value):
        raise SettingError(
            "", f"the integer {value} is not representable in float64; subtract a common offset, or write it as a float"
        )


def _scalar(value: Any, kind: type) -> Any:
    value = unwrap_scalar(value)
    # 1e6 is how people write a million.
    whole = kind is int and type(value) is float and value.is_integer()
    if not (type(value) is kind or whole or (kind is float and type(value) is int)):
        raise SettingError("", f"{value!r} has the wrong type: it must be {_WORDS[kind]}")
    if value != value:
        raise SettingError("", "nan is not a number")
    if kind is float:
        _require_exact_float(value)
    return kind(value)


def _literal(value: Any, hint: Any) -> str:
    if value not in typing.get_args(hint):
        raise SettingError("", unknown("value", value, typing.get_args(hint)))
    return value


def _is_array(hint: Any) -> bool:
    return ArraySetting in (hint, *typing.get_args(hint))


def _array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise SettingError("", "its rows differ in length") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise SettingError("", "it must be a list of numbers, or of such lists")
    floats = array.astype(float)
    if (is_large := np.abs(floats) >= _MAX_EXACT_INTEGER).any():
        for entry in np.asarray(value, object)[is_large]:
            _require_exact_float(unwrap_scalar(entry))
    return floats


def _load_arrays(path: Path, hints: dict[str, Any]) -> dict[str, Any]:
    """Settings from an .npz file. The config's own take precedence."""
    arrays = load_arrays(path)
    for name in arrays.keys() - hints.keys():
        raise SettingError("", unknown(f"array in {path.name}", name, hints))
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}


def require_table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SettingError("", f"{value!r} has the wrong type: it must be a table")
    return value


def require_list(value: Any) -> list[Any]:
    if not isinstance(value := unwrap_scalar(value), SEQUENCE_TYPES):
        raise SettingError("", f"{value!r} has the wrong type: it must be a list")
    return value.tolist() if isinstance(value, np.ndarray | jax.Array) else list(value)


def as_table(value: Any) -> dict[str, Any]:
    """A stage as a table, whether it was given by name, as a table or as a Python object."""
    if isinstance(value, Stage):
        return {"kind": type(value)} | {name: getattr(value, name) for name in field_types(type(value))}
    return dict(value) if isinstance(value, dict) else {"kind": value}


class Builder:
    """Builds dataclasses from tables. Stages are found by kind, and files relative to the config."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        # A type with no hook is a plug-in's own business.
        self.converter = converter = cattrs.Converter(
            detailed_validation=False, structure_fallback_factory=lambda _: lambda value, _: value
        )
        for kind in _WORDS:
            converter.register_structure_hook(kind, _scalar)
        converter.register_structure_hook(Path, lambda value, _: inputs.file(_scalar(str(value), str)))
        converter.register_structure_hook(ReferenceSetting, self._reference)
        for applies, hook in (
            (lambda hint: isinstance(hint, type) and issubclass(hint, Stage), self._stage),
            (lambda hint: typing.get_origin(hint) is Literal, _literal),
            (lambda hint: typing.get_origin(hint) is tuple, self._tuple),
            (lambda hint: typing.get_origin(hint) is dict, self._dict),
        ):
            converter.register_structure_hook_func(applies, hook)

    def _tuple(self, value: Any, hint: Any) -> tuple:
        return tuple(self.converter.structure(item, typing.get_args(hint)[0]) for item in require_list(value))

    def _dict(self, value: Any, hint: Any) -> dict[str, Any]:
        return {key: self.value(key, item, typing.get_args(hint)[1]) for key, item in require_table(value).items()}

    def _reference(self, value: Any, hint: Any) -> Any:
        return self.converter.structure(value, typing.get_args(hint)[0 if isinstance(value, str) else 1])

    def _stage(self, value: Any, role: type) -> Any:
        if isinstance(value, role):
            return value
        if role not in KINDS:
            return self.build(role, require_table(value))
        table = as_table(value)
        kind = table.pop("kind", next(iter(KINDS[role])))
        if is_plugin(kind):
            kind = self.inputs.load(kind)
        elif not callable(kind):
            if not isinstance(kind, str) or kind not in KINDS[role]:
                raise SettingError("kind" if isinstance(value, dict) else "", unknown("kind", kind, KINDS[role]))
            kind = KINDS[role][kind]
        if isinstance(kind, role):
            table = as_table(kind) | table
            kind = table.pop("kind")
        if isinstance(kind, type) and issubclass(kind, role):
            return self.build(kind, table)
        adapter = function_kind(role)
        if adapter is None or isinstance(kind, type | Stage) or not callable(kind):
            wanted = f"a subclass of {role.__name__}" + ("" if adapter is None else " or a function")
            raise SettingError("", f"{getattr(kind, '__name__', type(kind).__name__)} is not {wanted}")
        return self.build(adapter, table | {"function": kind})

    def value(self, key: str, value: Any, hint: Any) -> Any:
        with under(key):
            if _is_array(hint):
                return None if value is None else _array(value)
            return self.converter.structure(value, hint)

    def build(self, cls: type[Built], table: dict[str, Any]) -> Built:
        hints = field_types(typing.cast(type, cls))
        if "path" in table and "path" not in hints and any(map(_is_array, hints.values())):
            with under("path"):
                stored = _load_arrays(self.converter.structure(table["path"], Path), hints)
            table = stored | {key: value for key, value in table.items() if key != "path"}
        for key in table:
            if key not in hints:
                raise SettingError(key, unknown("key", key, hints))
        for field in dataclasses.fields(cls):  # type: ignore[arg-type]
            if (
                field.name in hints.keys() - table.keys()
                and field.default is field.default_factory is dataclasses.MISSING
            ):
                raise SettingError(field.name, "this setting is required")
        if missing := getattr(cls, "__abstractmethods__", None):
            raise SettingError("", f"{cls.__name__} must define {', '.join(sorted(missing))}")
        return cls(**{key: self.value(key, value, hints[key]) for key, value in table.items()})
