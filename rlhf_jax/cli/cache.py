"""The command line's cache of compiled programs."""

import contextlib
import os
import re
import stat
import warnings
from pathlib import Path
from typing import Any

import jax
import platformdirs

from rlhf_jax.cli.printing import say

_MOST_BYTES = 2**30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def _trim(folder: Path) -> None:
    """Keep the entries that were used last. JAX's own limit takes a lock for each read, and shards would queue."""
    with contextlib.suppress(FileNotFoundError):  # another process is trimming it
        entries, kept = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
            if (kept := kept + entries[path].st_size) > _MOST_BYTES:
                path.unlink()


def _drop_unreadable_entries(folder: Path) -> None:
    """JAX only warns of an entry that was cut short, and never replaces it. Its warning names the program alone."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *rest: Any, **named: Any) -> None:
        if not (found := _UNREADABLE.match(str(message))):
            return show(message, *rest, **named)
        for path in folder.glob(f"{found[1]}-*cache"):
            path.unlink(missing_ok=True)

    warnings.showwarning = drop_or_show


def use_compilation_cache() -> None:
    """Whoever can write the cache can run code as the user, so only a private folder is used."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("RLHF_JAX_CACHE") or platformdirs.user_cache_dir("rlhf-jax"))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            about = folder.stat()
        except OSError as error:
            say(f"Compilations are not cached: {error}", aside=True)
            return
        if os.name == "posix" and (about.st_uid != os.getuid() or about.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            say(f"Compilations are not cached: other users can write to {folder}.", aside=True)
            return
        _trim(folder)
        _drop_unreadable_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
