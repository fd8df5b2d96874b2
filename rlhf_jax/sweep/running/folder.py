"""An output folder: its manifest, and the rules that keep different sweeps and simultaneous runs apart."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from rlhf_jax.base.errors import InputError
from rlhf_jax.output.writing import write_atomically
from rlhf_jax.sweep.config.describing import describe, digest, flatten
from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.code_identity import get_versions
from rlhf_jax.sweep.running.spans import Span

FORMAT, VERSION = "rlhf-jax sweep", 2
THEORY_REPS = 32

_LIBRARIES = ("rlhf-jax", "jax", "jaxlib", "numpy", "equinox", "optax", "pyarrow")
_LOCKS = ".locks"
_SHOWN_DIFFERENCES = 8
_EMPTY: Mapping[str, Any] = {}

Manifest = dict[str, Any]


def _path_from(start: Path, goal: Path) -> str:
    """Relative, so that both can be moved together. On Windows, no such path leads to another drive."""
    try:
        return os.path.relpath(goal, start)
    except ValueError:
        return str(goal)


def side_folder(kind: str, metrics: dict[str, Any]) -> str:
    """Predictions and maps are kept by what they are, so a config may change them between runs."""
    return f"{kind}/{digest(describe(metrics))}"


def _without_hashes(setting: Any) -> Any:
    """A function's name can carry a hash of its code. Whether it has changed is judged by what it computes."""
    if isinstance(setting, list):
        return list(map(_without_hashes, setting))
    return re.sub(r"^([\w<>]+)#[0-9a-f]{16}$", r"\1", setting) if isinstance(setting, str) else setting


def _manifest(config: Config, out: Path, ran_on: dict[str, list[str]], settings: dict[str, Any]) -> Manifest:
    header = config.header
    return {
        "format": FORMAT,
        # A release that knows only version 1 can read rows, but would take a folder of sums for an empty one.
        "version": 1 if header.store == "trials" else 2,
        "store": header.store,
        "name": config.name,
        "title": header.title or config.name,
        "reps": header.reps,
        "precision": header.precision,
        **ran_on,
        "libraries": get_versions(_LIBRARIES),
        "config": describe(config.table),
        "config_folder": _path_from(out.resolve(), config.folder.resolve()),
        "settings": settings,
        "keys": config.keys,
        "together": header.together,
        "metrics": list(config.metrics),
        "theory": {"folder": side_folder("theory", config.theory), "of": describe(config.theory)},
        "maps": {"folder": side_folder("maps", config.maps), "of": list(config.maps)},
        "targets": header.targets,
        "figures": [dataclasses.asdict(figure) | {"where": flatten(figure.where)} for figure in header.figures],
        "series": [one.entry for one in config.series],
    }


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def _manifest_path(self) -> Path:
        return self.path / "manifest.json"

    def manifest(self) -> Manifest:
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise InputError(f"{self.path} is not the folder of a sweep: it has no readable manifest.json of ours.")
        if manifest["version"] > VERSION:
            raise InputError(f"{self.path} has format version {manifest['version']}; upgrade rlhf-jax to open it.")
        return manifest

    def _previous(self) -> Manifest | None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; the output needs a folder.")
        # A run that is starting beside this one may have got as far as its locks and a partial manifest.
        others = [entry for entry in self.path.glob("*") if not entry.name.startswith((_LOCKS, ".manifest.json."))]
        if not others:
            return None
        try:
            return self.manifest()
        except InputError as error:
            raise InputError(
                f"{error} It holds {others[0].name}, so nothing was written; choose another --out."
            ) from error

    def check(self, config: Config) -> Manifest | None:
        """The manifest of the sweep that `config` continues, if any. A different sweep is refused."""
        previous = self._previous()
        stored, wanted = previous["settings"] if previous else {}, config.settings
        changes = [
            f"  {key}: was {stored[key]}, is now {wanted[key]}"
            for key in wanted
            if key in stored and _without_hashes(stored[key]) != _without_hashes(wanted[key])
        ]
        if changes:
            differences = "; ".join(change.strip() for change in changes[:_SHOWN_DIFFERENCES])
            raise InputError(
                f"{self.path} holds a different sweep: {differences}. Choose another --out, or delete that folder."
            )
        return previous

    def lock(self, name: str = "folder") -> filelock.BaseFileLock:
        (self.path / _LOCKS).mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.path / _LOCKS / name)

    def find_claim(self, span: Span) -> Span | None:
        """The replications of a live run that overlap `span`, if any. The caller holds `lock()`."""
        for path in (self.path / _LOCKS).glob("reps_*"):
            claimed = Span(*map(int, path.name.split("_")[1:]))
            try:
                if claimed.overlaps(span):
                    self.lock(path.name).acquire(blocking=False).lock.release()
            except filelock.Timeout:
                return claimed
        return None

    @contextlib.contextmanager
    def claim(
        self,
        config: Config,
        span: Span,
        device: str,
        data_passes: Sequence[str] = (),
        curves: Mapping[str, str] = _EMPTY,
        fingerprints: Mapping[str, Any] = _EMPTY,
    ) -> Iterator[None]:
        """Hold these replications against other runs. The system releases the claim if the process dies.

        The manifest adds the device, the forms of the data pass, the curves' x labels and the series' fingerprints to
        those of earlier runs.
        """
        self.check(config)
        with contextlib.ExitStack() as held:
            with self.lock():
                previous = self.check(config) or {"settings": {}}
                if (other := self.find_claim(span)) is not None:
                    raise InputError(
                        f"Another run is computing replications {other.start} to {other.stop - 1} in {self.path}. "
                        "Wait for it, or give each run its own --shard."
                    )
                if span.size:
                    held.enter_context(self.lock(f"reps_{span.start}_{span.stop}"))
                ran_on = {
                    key: list(dict.fromkeys([*previous.get(key, []), *new]))
                    for key, new in {"devices": [device], "data_passes": data_passes}.items()
                }
                manifest = _manifest(config, self.path, ran_on, previous["settings"] | config.settings)
                manifest["curves"] = {**previous.get("curves", {}), **curves}
                manifest["fingerprints"] = {**previous.get("fingerprints", {}), **fingerprints}
                write_atomically(self._manifest_path, json.dumps(manifest, indent=1))
            yield
