"""Stages as plain data, to tell when two are the same and to say how they differ."""

import dataclasses
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

from rlhf_jax.sweep.config.catalogue import NAMES

MODULE_PREFIX = "plugin_"  # the hashes of a plug-in's content and path follow


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    if path.is_dir():  # of Parquet files
        return digest({str(one.relative_to(path)): file_digest(one) for one in path.rglob("*.parquet")})
    about = path.stat()
    return _file_digest(path.resolve(), about.st_size, about.st_mtime_ns, about.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _file_digest(path: Path, *stamp: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _name(value: Any) -> str:
    """What a function does is not judged here, but by the fingerprint of its trace."""
    name, module = getattr(value, "__name__", type(value).__name__), getattr(value, "__module__", None) or ""
    if module.startswith(MODULE_PREFIX):
        names = [key for key, member in vars(sys.modules[module]).items() if member is value]
        return f"{(names or [name])[0]}#{module.split('_')[1]}"
    return NAMES.get(value, name) if isinstance(value, type) else name


def describe(value: Any, identify: Callable[[Any], Any] = _name) -> Any:
    """A value as JSON data. `identify` stands in for a class or a function."""
    if isinstance(value, dict):
        return {key: describe(item, identify) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item, identify) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: describe(getattr(value, field.name), identify) for field in dataclasses.fields(value)}
        return {"kind": identify(type(value))} | fields
    if isinstance(value, np.generic):
        return value.item()
    if eqx.is_array(value):
        return f"array{value.shape}#{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]}"
    if isinstance(value, Path):
        return f"{value.name}#{file_digest(value)[:16]}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return identify(value)


def flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    if not isinstance(data, dict):
        return {prefix: data}
    return {
        key: leaf for name, item in data.items() for key, leaf in flatten(item, f"{prefix}.{name}".lstrip(".")).items()
    }


def label(data: Any) -> Any:
    """A swept value as one entry of a table."""
    if isinstance(data, list):
        return f"[{', '.join(str(label(item)) for item in data)}]"
    if not isinstance(data, dict):
        return data
    settings = ", ".join(f"{key}={label(item)}" for key, item in data.items() if key != "kind" and item is not None)
    return f"{data.get('kind', '')}({settings})" if settings else str(data.get("kind", ""))


def label_among(value: Any, labels: list[Any]) -> Any:
    """A value as it appears among a swept key's labels, which are all text if their types differ."""
    entry = label(describe(value))
    return str(entry) if str(entry) in labels else entry
