"""Stored results must be those of the running code: their fingerprints are equal, or all of them are recomputed."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from rlhf_jax.base.errors import InputError
from rlhf_jax.simulation.guard import name_of
from rlhf_jax.sweep.config.describing import digest
from rlhf_jax.sweep.config.grid import Series
from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.code_identity import find_user_code
from rlhf_jax.sweep.running.comparing import FileComparer, Mismatch, StoredFile
from rlhf_jax.sweep.running.fingerprints import Fingerprint, Fingerprinter, Fingerprints
from rlhf_jax.sweep.running.folder import Folder
from rlhf_jax.sweep.running.grouping import grouped
from rlhf_jax.sweep.running.hardware import Hardware
from rlhf_jax.sweep.running.jobs import Output, compiled_jobs, count_workers
from rlhf_jax.sweep.running.recomputing import Recomputer
from rlhf_jax.sweep.running.spans import Span
from rlhf_jax.sweep.running.store import Store
from rlhf_jax.sweep.running.sum_store import SumStore
from rlhf_jax.sweep.running.threads import in_threads

_VERIFICATION_LOCK = "verification"
_SILENT_WAIT_SECONDS = 10.0  # a run that has nothing to recompute holds the lock for much less
_ALL_REPLICATIONS = Span(0, 2**63)  # a directory can hold more than the config's `reps`


class _PendingFile(NamedTuple):
    """A stored file, and those of its series that have to be recomputed."""

    file: StoredFile
    series: tuple[Series, ...]

    @property
    def trial_count(self) -> int:
        return self.file.span.size * len(self.series)


class VerificationCallbacks(NamedTuple):
    """How a verification reports its progress."""

    on_wait: Callable[[], None]  # another run is verifying the directory
    on_start: Callable[[int, str], None]  # receives the number of trials to recompute, and the reason
    on_progress: Callable[[int], None]  # receives each number of trials verified


class Verifier:
    """Decides whether the running code may use an output directory. Creating one traces the user's code."""

    def __init__(self, config: Config, folder: Folder, hardware: Hardware) -> None:
        self._config, self._folder, self._hardware = config, folder, hardware
        self._fingerprinter = Fingerprinter(config)
        self._recorded = self._read_fingerprints()
        self._running = self._fingerprinter.compute_fingerprints(self._recorded or {})

    def _read_fingerprints(self) -> Fingerprints | None:
        """None if the last run was of a release that records none."""
        manifest = self._folder.check(self._config)
        if manifest is None:
            return {}
        records = manifest.get("fingerprints")
        return records and {series_id: Fingerprint.from_json(record) for series_id, record in records.items()}

    def _get_recorded(self, series: Series) -> Fingerprint | None:
        return (self._recorded or {}).get(series.id)

    def _find_pending_files(self) -> list[_PendingFile]:
        unverified = {
            series.id: series
            for series in self._config.series
            if self._get_recorded(series) != self._running[series.id] or self._running[series.id].has_external_calls
        }
        if not unverified:
            return []
        rows = Store(self._folder.path / "trials", _ALL_REPLICATIONS)
        missing_rows = rows.missing([series.id for series in self._config.series], _ALL_REPLICATIONS)
        series_ids_by_file: list[tuple[StoredFile, set[str]]] = [(chunk, set(chunk.series)) for chunk in rows.chunks]
        for block in SumStore(self._folder.path / "sums", _ALL_REPLICATIONS).blocks:
            # Sums whose rows are stored are derived from those rows.
            series_ids = {one for one in block.places if any(map(block.span.overlaps, missing_rows.get(one, ())))}
            series_ids_by_file.append((block, series_ids))
        index_by_series_id = {series.id: index for index, series in enumerate(self._config.series)}
        pending = []
        for file, series_ids in series_ids_by_file:
            selected = series_ids & unverified.keys()
            # Methods share warm starts, so the bits of an edited one are reproduced only beside the others.
            if any(self._is_edited(unverified[series_id]) for series_id in selected):
                selected = series_ids & index_by_series_id.keys()
            if indices := sorted(index_by_series_id[series_id] for series_id in selected):
                pending.append(_PendingFile(file, tuple(self._config.series[index] for index in indices)))
        return pending

    def count_unverified_trials(self) -> int:
        """How many stored trials a run would recompute. This writes nothing."""
        return sum(pending.trial_count for pending in self._find_pending_files())

    def _explain_verification(self, series: Series) -> str:
        recorded, running = self._get_recorded(series), self._running[series.id]
        user_code = find_user_code([series.source, series.learner, series.decider, self._config.metrics])
        names = ", ".join(dict.fromkeys(map(name_of, user_code)))
        if recorded is None:
            return "The directory has no fingerprint of the code that computed it"
        if recorded.runtime != running.runtime:
            edit = f", and possibly the user code ({names})" if names else ""
            return f"The source of rlhf_jax, a library's version or a JAX option has changed{edit}"
        if recorded.user_code != running.user_code and names:
            return f"The user code ({names}), or a module, constant or file that it reads, has changed"
        if recorded != running:
            return "A setting or a data file has changed"
        return f"The user code ({names}) has a callback, which no fingerprint covers"

    def _create_mismatch_error(self, mismatch: Mismatch) -> InputError:
        cell = "".join(f", {key} = {value}" for key, value in mismatch.series.cell.items())
        return InputError(
            f"{self._folder.path} holds results that the running code does not give: for the method "
            f"{mismatch.series.method}{cell}, {mismatch.description}. {self._explain_verification(mismatch.series)}. "
            "Choose another --out, or delete that directory; `rlhf-jax report` still opens it."
        )

    def _require_no_run_of_other_code(self) -> None:
        """Such a run would add results after the verification, under a fingerprint that is no longer recorded."""
        recorded = self._recorded
        if recorded is not None and all(recorded.get(key, value) == value for key, value in self._running.items()):
            return
        with self._folder.lock():
            claimed = self._folder.find_claim(_ALL_REPLICATIONS)
        if claimed is not None:
            raise InputError(
                f"Another run is computing replications {claimed.start} to {claimed.stop - 1} in {self._folder.path} "
                "with different user code or library versions. Wait for it to end, or choose another --out."
            )

    def _is_edited(self, series: Series) -> bool:
        recorded = self._get_recorded(series)
        return recorded is not None and self._running[series.id].is_edit_of(recorded)

    def _recompute_files(self, pending_files: list[_PendingFile], on_verified: Callable[[_PendingFile], None]) -> None:
        """Series are grouped as they were in each file, which reproduces their warm starts and so their rounding."""
        config, cancelled = self._config, threading.Event()
        groups = [group[0].series for group in grouped(pending_files, lambda pending: pending.series)]
        requests = [
            (Output("trials", list(group), config.metrics, Span(0, 0)), {one.id: [Span(0, 1)] for one in group})
            for group in groups
        ]
        jobs = compiled_jobs(config, requests, self._hardware)
        comparers: dict[tuple[Series, ...], list[FileComparer]] = {group: [] for group in groups}
        for job in jobs:
            recomputer = Recomputer(config, job, self._hardware, cancelled)
            comparers[tuple(job.output.series)].append(FileComparer(recomputer, list(map(self._is_edited, job.series))))
        mismatches: dict[int, Mismatch] = {}  # by file index, so that the error does not depend on thread timing

        def verify_file(index: int) -> None:
            if index > min(list(mismatches), default=index):
                return
            pending = pending_files[index]
            for comparer in comparers[pending.series]:
                if (mismatch := comparer.find_mismatch(pending.file)) is not None:
                    mismatches[index] = mismatch
                    return
            on_verified(pending)

        with jax.enable_x64(config.header.precision == "float64"):
            in_threads(verify_file, range(len(pending_files)), count_workers(jobs, self._hardware), cancelled)
        if mismatches:
            raise self._create_mismatch_error(mismatches[min(mismatches)])

    def _verify_files(self, callbacks: VerificationCallbacks) -> None:
        pending_files = self._find_pending_files()
        if not pending_files:
            return
        checkpoint = _Checkpoint(self._folder, self._running)
        pending_files = [pending for pending in pending_files if not checkpoint.has_file(pending.file.path)]

        def record_progress(pending: _PendingFile) -> None:
            checkpoint.add_file(pending.file.path)
            callbacks.on_progress(pending.trial_count)

        if pending_files:
            trial_count = sum(pending.trial_count for pending in pending_files)
            callbacks.on_start(trial_count, self._explain_verification(pending_files[0].series[0]))
            try:
                self._recompute_files(pending_files, record_progress)
            except InputError:
                checkpoint.delete()
                raise
        checkpoint.delete()

    @contextlib.contextmanager
    def verify(self, callbacks: VerificationCallbacks) -> Iterator[dict[str, dict[str, Any]]]:
        """Raise `InputError` unless every stored trial is the running code's; yield the fingerprints to record.

        The caller records them and claims its replications within this context. Other runs wait for that, so only one
        of several shards recomputes.
        """
        lock = self._folder.lock(_VERIFICATION_LOCK)
        try:
            held_lock = lock.acquire(timeout=_SILENT_WAIT_SECONDS)
        except filelock.Timeout:
            callbacks.on_wait()
            held_lock = lock.acquire()
        with held_lock:
            if (recorded := self._read_fingerprints()) != self._recorded:  # another run has started meanwhile
                self._recorded = recorded
                self._running = self._fingerprinter.compute_fingerprints(recorded or {})
            self._require_no_run_of_other_code()
            self._verify_files(callbacks)
            yield {series_id: fingerprint.to_json() for series_id, fingerprint in self._running.items()}


class _Checkpoint:
    """The files verified so far, so that a killed verification continues. A file's name includes its checksum."""

    def __init__(self, folder: Folder, fingerprints: Fingerprints) -> None:
        self._path = folder.path / ".verified_files"
        self._key = digest({series_id: fingerprint.to_json() for series_id, fingerprint in fingerprints.items()})
        # A callback can have changed since the checkpoint, although the fingerprint has not.
        is_usable = self._path.exists() and not any(one.has_external_calls for one in fingerprints.values())
        self._entries = set(self._path.read_text(errors="replace").split() if is_usable else ())
        self._write_lock = threading.Lock()

    def has_file(self, path: Path) -> bool:
        return f"{self._key}/{path.name}" in self._entries

    def add_file(self, path: Path) -> None:
        with self._write_lock, self._path.open("a") as stream:
            stream.write(f"\n{self._key}/{path.name}\n")

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
