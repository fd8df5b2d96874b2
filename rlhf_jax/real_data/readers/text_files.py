"""Reading a UTF-8 text file, which may be compressed."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rlhf_jax.base.errors import InputError

MAX_TEXT = 2**31  # characters, after decompression

_CHUNK_SIZE = 2**24
# zipfile raises RuntimeError for an encrypted member and for an unsupported compression method.
_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextlib.contextmanager
def _open_zip(path: Path, mode: str, encoding: str) -> Iterator[TextIO]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if len(names) != 1:
            raise ValueError(f"a .zip archive must contain one file, and this one contains {len(names)}.")
        with zipfile.Path(archive, names[0]).open("r", encoding=encoding) as stream:
            yield stream


_OPEN_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def read_text(path: Path) -> str:
    """UTF-8 text with Unix line ends, decompressed if the suffix says so."""
    open_file = _OPEN_BY_SUFFIX.get(path.suffix.lower(), open)
    max_chunk_count = MAX_TEXT // _CHUNK_SIZE
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as stream:
            chunks = list(itertools.islice(iter(lambda: stream.read(_CHUNK_SIZE), ""), max_chunk_count + 1))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, as a workbook or as Parquet.") from error
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if len(chunks) > max_chunk_count:
        raise InputError(f"{path} holds over {MAX_TEXT:,} characters, which is the limit for text. Use Parquet.")
    return "".join(chunks)
