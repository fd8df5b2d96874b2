"""Overrides of a config by dotted key, from `--set` or from the `overrides` argument of `rj.run`."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import field_types
from rlhf_jax.sweep.config.building import SEQUENCE_TYPES, require_table, under, unwrap_scalar
from rlhf_jax.sweep.config.describing import flatten
from rlhf_jax.sweep.config.grid import SWEPT, TomlTable, assign, is_partial_table, routes
from rlhf_jax.sweep.config.schema import Method

# These tables list named entries, not settings. They are replaced, since a merge could not remove an entry.
_COLLECTION_KEYS = ("methods", "sweep", "theory", "targets")


def _get_sweep(table: TomlTable) -> TomlTable:
    return flatten(table["sweep"]) if isinstance(table.get("sweep"), dict) else {}


def _is_swept(table: TomlTable, key: str) -> bool:
    return key in _get_sweep(table) or key.startswith("sweep.")


def _expand_override(table: TomlTable, key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A partial table as one override per entry, so that `problem={d=4}` is equivalent to `problem.d=4`."""
    if not is_partial_table(value) or not value or key in _COLLECTION_KEYS or _is_swept(table, key):
        yield key, value
        return
    parent, _, name = key.partition(".")
    is_new_method = parent == "methods" and "." not in name and not fnmatch.filter(table.get("methods", {}), name)
    if is_new_method or any("." in str(entry) for entry in value):  # a dot would be read as a separator
        yield key, value
        return
    for entry, item in value.items():
        yield from _expand_override(table, f"{key}.{entry}", item)


def _apply_override(table: TomlTable, key: str, value: Any) -> TomlTable:
    """`n = [1, 2]` and `sweep.n = [1, 2]` both replace a swept list; a single value leaves one point."""
    if _is_swept(table, key):
        values = value if isinstance(unwrap_scalar(value), SEQUENCE_TYPES) else [value]
        return table | {"sweep": _get_sweep(table) | {key.removeprefix("sweep."): values}}
    if key.partition(".")[0] in field_types(Method):
        raise SettingError(key, f"this is a setting of a method; the nearest valid key is 'methods.*.{key}'")
    if key in ("methods", "defaults") or (key.startswith("methods.") and key.count(".") == 1):
        with under(key):
            require_table(value)
    if key in _COLLECTION_KEYS:
        return table | {key: value}
    for route in routes(key, table.get("methods", {})):
        inherited = table.get("defaults", {}).get(route[2]) if route[0] == "methods" and len(route) > 2 else None
        if inherited is not None and route[2] not in table["methods"][route[1]]:
            table = assign(table, route[:3], inherited)
        table = assign(table, route, value)
    return table


def apply_overrides(table: TomlTable, overrides: Mapping[str, Any]) -> tuple[TomlTable, list[str]]:
    """The table after each override in order, and the dotted keys that were set."""
    overridden_keys = []
    for override in overrides.items():
        for key, value in _expand_override(table, *override):
            table = _apply_override(table, key, value)
            overridden_keys.append(key)
    return table, overridden_keys


def require_effective_overrides(overridden_keys: list[str], table: TomlTable, settings: TomlTable) -> None:
    """Raise `SettingError` for an override that a sweep or every method replaces, and that therefore has no effect."""
    methods = table["methods"]
    for key in set(overridden_keys) - _get_sweep(table).keys():
        first, *rest = key.split(".")
        if first == "defaults" and rest and all(rest[0] in own for own in methods.values()):
            raise SettingError(
                key, f"every method sets {rest[0]} itself, so this changes nothing; try methods.*.{rest[0]}"
            )
        reached = routes(key, methods) if first != "defaults" else [("methods", name, *rest) for name in methods]
        paths = [".".join(route[:end]) for route in reached for end in range(1, len(route) + 1)]
        if swept := [settings[path] for path in paths if str(settings.get(path)).startswith(SWEPT)]:
            raise SettingError(key, f"it is {swept[0]}, which would replace this value; set that key instead")
