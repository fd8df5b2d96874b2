"""Parsing option values."""

import contextlib
import re
import tomllib
from typing import Any

from rlhf_jax.base.errors import InputError, SettingError

_PYTHON_LITERAL = re.compile(
    r"""
    "(?:[^"\\]|\\.)*" | '[^']*'  # quoted strings are matched so that their content is skipped
    | (?<![\w.])
      (?: (?P<number> (?:\d+\.\d*|\.\d+) (?:[eE][+-]?\d+)? ) | (?P<boolean> True|False ) )
      (?= \s* (?:[,\]}]|$) )  # a value ends here, whereas a key continues with "="
    """,
    re.VERBOSE,
)


def assignments(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [[part.strip() for part in text.split("=", 1)] for text in texts or []]
    for pair in pairs:
        if len(pair) < 2 or not pair[0]:
            raise InputError(f"{option} needs KEY=VALUE, not {'='.join(pair)!r}.")
    return dict(pairs)


def _convert_python_literal(match: re.Match[str]) -> str:
    """The TOML spelling of a match of `_PYTHON_LITERAL`."""
    if match["number"]:
        return repr(float(match["number"]))
    return match["boolean"].lower() if match["boolean"] else match[0]


def _parse_value(text: str) -> Any:
    """`text` as a TOML value that may contain Python's float and boolean literals; otherwise `text` itself."""
    for candidate in (text, _PYTHON_LITERAL.sub(_convert_python_literal, text)):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {candidate}")["value"]
    return text


def settings_of(option: str, texts: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs, each value as TOML or else as a bare word."""
    return {key: _parse_value(text) for key, text in assignments(option, texts).items()}


def part_of(option: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise SettingError(option, f"{text!r} is not I/N with 0 <= I < N")
    return int(match[1]), int(match[2])
