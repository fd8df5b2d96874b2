"""Escaping control characters in text that is displayed: in the terminal, in HTML and in figures."""

import re

# C0, DEL and C1; the line and paragraph separators; the bidirectional controls; unpaired surrogates.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(text: str) -> str:
    """Replace each control character by its Python escape sequence. The result is one line."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
