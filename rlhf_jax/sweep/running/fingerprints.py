"""The fingerprint of a series: digests of all the code and settings that determine its trials."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from rlhf_jax.backend.target import Target
from rlhf_jax.backend.trace_digest import TraceDigest, hash_array, hash_trace
from rlhf_jax.real_data.file_problem import File
from rlhf_jax.simulation.guard import name_of
from rlhf_jax.simulation.replication import Measures
from rlhf_jax.simulation.source import Source
from rlhf_jax.sweep.config.describing import describe, digest
from rlhf_jax.sweep.config.grid import Series
from rlhf_jax.sweep.config.loading import Config
from rlhf_jax.sweep.running.allowance import usable_cores
from rlhf_jax.sweep.running.code_identity import find_user_code, get_versions, hash_runtime, is_builtin
from rlhf_jax.sweep.running.grouping import get_identity, plan_replication, with_arrays
from rlhf_jax.sweep.running.programs import Shape, trace_replication

_FILE_READER_LIBRARIES = ("pandas", "pyarrow")
_TRACE_TARGET = Target("cpu")  # on every device, so that the device does not affect the digest


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Two runs with equal fingerprints compute the same trials, up to rounding, unless `has_external_calls`.

    Attributes:
        runtime: the digest of the built-in code and the libraries.
        settings: the digest of the series' settings and data files.
        user_code: the digest of the trace of a series that has a user's stage or metric; otherwise empty.
        sample_sizes: the values of n in that trace. Later runs trace the same ones, whatever their grid is.
        has_external_calls: whether that trace calls code that `user_code` does not cover.
        hosts: the kinds of host that have produced `user_code`. Another kind can round a constant differently.
    """

    runtime: str
    settings: str
    user_code: str = ""
    sample_sizes: tuple[int, ...] = ()
    has_external_calls: bool = False
    hosts: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Fingerprint":
        """Fields that a later release has added are ignored; its `runtime` differs anyway."""
        values = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record}
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in values.items()}
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def is_edit_of(self, recorded: "Fingerprint") -> bool:
        """Whether only an edit of the user's code explains the difference from `recorded`, and rounding cannot."""
        is_same_environment = self.runtime == recorded.runtime and not set(self.hosts).isdisjoint(recorded.hosts)
        return is_same_environment and self.user_code != recorded.user_code


Fingerprints = dict[str, Fingerprint]  # by series id


def _hash_host() -> str:
    cpu_features = np.show_config(mode="dicts").get("SIMD Extensions")
    return digest([jax.local_devices()[0].device_kind, usable_cores(), cpu_features])


class Fingerprinter:
    """Computes the fingerprints of one config. Series that differ only in float settings share one trace."""

    def __init__(self, config: Config) -> None:
        self._config, self._runtime = config, hash_runtime()
        self._measures = Measures(tuple(config.metrics[name] for name in sorted(config.metrics)))
        self._has_user_metric = bool(find_user_code(self._measures.metrics))
        self._prepared_sources: dict[str, Source] = {}
        self._trace_digests: dict[Shape, TraceDigest] = {}
        self._user_code_digests: dict[tuple, TraceDigest] = {}

    @functools.cached_property
    def _host(self) -> str:
        return _hash_host()

    @functools.cached_property
    def _sample_sizes_by_series_id(self) -> dict[str, list[int]]:
        """For each series, every n that the grid combines with its other settings."""
        groups, sample_sizes = collections.defaultdict[str, list[int]](list), {}
        for series in self._config.series:
            sample_sizes[series.id] = groups[digest([series.method, series.cell | {"n": None}])]
            sample_sizes[series.id].append(series.n)
        return sample_sizes

    def _hash_user_code(self, series: Series, sample_sizes: tuple[int, ...]) -> TraceDigest:
        source_identity = get_identity(series.source)
        if source_identity not in self._prepared_sources:
            self._prepared_sources[source_identity] = with_arrays(series.source.prepared())
        source = self._prepared_sources[source_identity]
        replication = plan_replication(source, series, sample_sizes, self._measures)
        shape = Shape.of(replication)
        if shape not in self._trace_digests:
            self._trace_digests[shape] = hash_trace(trace_replication(shape, _TRACE_TARGET))
        trace = self._trace_digests[shape]
        # Arrays in stages are the trace's arguments. Those from a built-in `prepare` follow from the settings, and
        # their rounding depends on the device.
        has_user_preparation = find_user_code([series.source.problem, series.source.queries])
        stages = source if has_user_preparation else series.source, replication.branches, replication.measures
        arguments = [hash_array(leaf) for leaf in jax.tree.leaves(stages) if eqx.is_array(leaf)]
        return trace._replace(digest=digest([trace.digest, arguments]))

    def _compute_fingerprint(self, series: Series, recorded: Fingerprint | None) -> Fingerprint:
        has_user_code = self._has_user_metric

        def identify(code: Any) -> str | None:
            nonlocal has_user_code
            if is_builtin(code):
                return name_of(code)
            has_user_code = True
            return None

        header, stages = self._config.header, [series.source, series.learner, series.decider]
        readers = get_versions(_FILE_READER_LIBRARIES) if isinstance(series.source.problem, File) else {}
        description = describe([stages, self._measures.metrics], identify)
        settings = digest([description, series.n, header.seed, header.precision, readers])
        if not has_user_code:
            return Fingerprint(self._runtime, settings)
        recorded_sizes = recorded.sample_sizes if recorded else ()
        sample_sizes = recorded_sizes or tuple(sorted(set(self._sample_sizes_by_series_id[series.id])))
        key = get_identity(stages), sample_sizes
        if key not in self._user_code_digests:
            self._user_code_digests[key] = self._hash_user_code(series, sample_sizes)
        user_code, has_external_calls = self._user_code_digests[key]
        fingerprint = Fingerprint(self._runtime, settings, user_code, sample_sizes, has_external_calls, (self._host,))
        if recorded is None or recorded != fingerprint:
            return fingerprint
        return dataclasses.replace(fingerprint, hosts=tuple(sorted({*recorded.hosts, self._host})))

    def compute_fingerprints(self, recorded: Fingerprints) -> Fingerprints:
        """The running code's fingerprints, comparable with those in `recorded`."""
        with jax.enable_x64(self._config.header.precision == "float64"):
            return {
                series.id: self._compute_fingerprint(series, recorded.get(series.id)) for series in self._config.series
            }
