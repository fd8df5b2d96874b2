"""A config, found, read and checked."""

import dataclasses
import fnmatch
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from rlhf_jax.base.errors import InputError, SettingError
from rlhf_jax.base.settings import Stage, field_types
from rlhf_jax.base.suggest import listing, unknown
from rlhf_jax.simulation.metrics import Metric
from rlhf_jax.sweep.config.building import Builder, require_table, under, unwrap_scalar
from rlhf_jax.sweep.config.catalogue import METRICS
from rlhf_jax.sweep.config.describing import describe, flatten, label_among
from rlhf_jax.sweep.config.grid import Series, TomlTable, expand
from rlhf_jax.sweep.config.overrides import apply_overrides, require_effective_overrides
from rlhf_jax.sweep.config.plugins import Inputs, is_plugin
from rlhf_jax.sweep.config.schema import FAILED, Cell, Header

ConfigLike = str | os.PathLike | Mapping[str, Any]

_SHIPPED = ("configs", "examples")
_RESERVED_COLUMNS = ("method", "rep", "status")


@dataclasses.dataclass(frozen=True)
class Config:
    name: str
    folder: Path  # what plug-in and data paths are relative to
    table: TomlTable  # as written, with overrides
    header: Header
    series: list[Series]
    metrics: dict[str, Metric]
    theory: dict[str, Metric]  # by the metric that each predicts
    maps: dict[str, Metric]
    settings: TomlTable  # all that decides the stored rows, by dotted key

    @property
    def has_user_code(self) -> bool:
        """Whether the config names a plug-in, or holds a Python object that is not plain data."""
        values = jax.tree.leaves(self.table, is_leaf=lambda value: not isinstance(value, dict | list | tuple))
        return any(is_plugin(value) or callable(value) or isinstance(value, Stage) for value in values)

    @property
    def keys(self) -> list[str]:
        return list(self.series[0].cell)


def shipped_configs() -> dict[str, Path]:
    """They are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[2]
    root = package if (package / "configs").is_dir() else package.parent
    return {path.stem: path for folder in _SHIPPED for path in sorted((root / folder).glob("*.toml"))}


def _read(name: str | os.PathLike) -> tuple[Path, TomlTable]:
    path, shipped = Path(name), shipped_configs()
    if not path.is_file():
        if path.parent not in (Path(), *map(Path, _SHIPPED)) or path.stem not in shipped:
            raise InputError(f"There is no file {path}, and {unknown('shipped config', path.stem, shipped)}.")
        path = shipped[path.stem]
    try:
        return path, tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error


def _normalize_values(value: Any) -> Any:
    """Nested tables and lists with paths as strings and zero-dimensional arrays as Python numbers."""
    if isinstance(value, dict):
        return {key: _normalize_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_values(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else unwrap_scalar(value)


def _metric(given: Any, inputs: Inputs) -> tuple[str, Metric]:
    if is_plugin(given):
        name, function = given.rpartition(":")[2], inputs.load(given)
    elif callable(given):
        name, function = getattr(given, "__name__", type(given).__name__), given
    elif isinstance(given, str) and given in METRICS:
        name, function = given, METRICS[given].function
    else:
        raise SettingError("", unknown("metric", given, METRICS))
    if not callable(function):
        raise SettingError("", f"{name} is not a function")
    return name, function


def _metrics(key: str, given: tuple[Any, ...], inputs: Inputs, taken: tuple[str, ...]) -> dict[str, Metric]:
    with under(key):
        named = [_metric(one, inputs) for one in given]
        names = [*taken, *(name for name, _ in named)]
        for name in names:
            if names.count(name) > 1:
                raise SettingError("", f"the name {name!r} is used twice, or is that of another column")
    return dict(named)


def _require_among(key: str, what: str, given: Any, valid: Any) -> None:
    for name in given:
        if name is not None and name not in valid:
            raise SettingError(key, unknown(what, name, valid))


def _check_report(header: Header, metrics: list[str], series: list[Series]) -> None:
    keys, methods = list(series[0].cell), list(dict.fromkeys(one.method for one in series))
    _require_among("theory", "metric of this config", header.theory, metrics)
    _require_among("targets", "metric of this config", header.targets, metrics)
    if header.targets and "n" not in keys:
        raise SettingError("targets", "reading off the labels needed takes a sweep over n")
    for figure in header.figures:
        if not figure.y:
            raise SettingError("figures.y", "the list is empty")
        _require_among("figures.y", "metric of this config", figure.y, [*metrics, FAILED])
        _require_among("figures.x", "swept key or metric", [figure.x], keys + metrics)
        _require_among("figures.lines", "swept key", [figure.lines], keys)
        _require_among("figures.where", "swept key", flatten(figure.where), keys)
        rows = series
        for key, value in flatten(figure.where).items():
            labels = list(dict.fromkeys(one.cell[key] for one in rows))
            if (wanted := label_among(value, labels)) not in labels:
                raise SettingError(f"figures.where.{key}", f"no cell has {wanted!r}; there are: {listing(labels)}")
            rows = [one for one in rows if one.cell[key] == wanted]
        unmatched = [pattern for pattern in figure.methods or () if not fnmatch.filter(methods, pattern)]
        _require_among("figures.methods", "method", unmatched, methods)
        _require_among("figures.labels", "method or metric", figure.labels, [*methods, *metrics, "theory"])
        _require_among("figures.ratio_to", "method", [figure.ratio_to], methods)


def load_config(config: ConfigLike, overrides: Mapping[str, Any] | None = None, folder: Path | None = None) -> Config:
    """Read a file, a shipped config by name, or a table, and check every cell of it."""
    path, table = (Path("sweep"), dict(config)) if isinstance(config, Mapping) else _read(config)
    for key in ("methods", "defaults"):
        with under(key):
            require_table(table.get(key, {}))
    table, overridden_keys = apply_overrides(table, overrides or {})
    table = _normalize_values(table)
    valid = [*field_types(Header), *field_types(Cell)]
    for key in table:
        _require_among(key, "key", [key], valid)

    inputs = Inputs(folder or path.parent)
    builder = Builder(inputs)
    header = builder.build(Header, {key: value for key, value in table.items() if key in field_types(Header)})
    series, settings = expand(header, {key: value for key, value in table.items() if key in field_types(Cell)}, builder)
    require_effective_overrides(overridden_keys, table, settings)
    columns = (*_RESERVED_COLUMNS, *series[0].cell)
    metrics = _metrics("metrics", header.metrics, inputs, columns)
    if not metrics:
        raise SettingError("metrics", "the list is empty")
    with under("theory"):
        theory = {name: _metric(given, inputs)[1] for name, given in header.theory.items()}
    maps = _metrics("maps", header.maps, inputs, columns)
    _check_report(header, list(metrics), series)
    settings |= {
        "seed": header.seed,
        "precision": header.precision,
        "metrics": sorted(map(describe, metrics.values())),
        "the swept keys": sorted(series[0].cell),
        **{f"the content of {name}": content for name, content in inputs.hashes.items()},
    }
    return Config(path.stem, inputs.folder, table, header, series, metrics, theory, maps, settings)
