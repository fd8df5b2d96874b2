"""The grid: every combination of swept values, and the methods in each."""

import collections
import dataclasses
import fnmatch
import functools
import itertools
import math
import re
from typing import Any

from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import field_types
from rlhf_jax.base.suggest import unknown
from rlhf_jax.data.mdp import VECTOR_REFERENCE_WITH_OFFSET
from rlhf_jax.simulation.annotators import Luce
from rlhf_jax.simulation.fitter import Fitter
from rlhf_jax.simulation.guard import call
from rlhf_jax.simulation.problems.given import GivenBandit, GivenMDP
from rlhf_jax.simulation.source import Source
from rlhf_jax.simulation.trial import Decider, Learner
from rlhf_jax.sweep.config.building import Builder, as_table, require_list, require_table, under
from rlhf_jax.sweep.config.describing import describe, digest, flatten, label
from rlhf_jax.sweep.config.schema import Cell, Header, Method

MAX_SERIES = 20_000
MAX_METHODS = 500
MAX_TABLE_ROWS = 2_000_000
MAX_COVARIANCE_ENTRIES = 64
SWEPT = "swept by "

TomlTable = dict[str, Any]
Route = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One method in one cell: the thing that is replicated."""

    cell: dict[str, Any]
    method: str
    n: int
    source: Source
    learner: Learner
    decider: Decider

    @functools.cached_property
    def id(self) -> str:
        return digest([self.cell, self.method])

    @functools.cached_property
    def family(self) -> str:
        """Series of different families never share a file, nor are they ever paired."""
        return digest(describe([self.source.problem, self.source.K, self.source.annotator]))

    @property
    def entry(self) -> dict[str, Any]:
        """As a folder's manifest lists it."""
        return {"id": self.id, "family": self.family, "cell": self.cell, "method": self.method}


def has_covariance(shape: list[int]) -> bool:
    """Whether a metric of this shape gets a table of covariances."""
    return len(shape) == 1 and shape[0] <= MAX_COVARIANCE_ENTRIES


def require_small_tables(series: list[Series], shapes: list[list[int]]) -> None:
    """`shapes` are the metrics'. Each two methods make a row of pairs, and each two entries one of covariances."""
    methods, rows = len({one.method for one in series}), 0
    for shape in shapes:
        rows += len(series) * (
            math.prod(shape) * (shape[0] + 3) // 2 if has_covariance(shape) else math.prod(shape or [methods])
        )
    if rows > MAX_TABLE_ROWS:
        raise SettingError(
            "sweep",
            f"its tables would have {rows:,} rows, over the limit of {MAX_TABLE_ROWS:,}; use fewer methods or metrics",
        )


def is_partial_table(value: Any) -> bool:
    """Whether `value` is a table without a `kind`, which updates the settings that it lists and keeps the others."""
    return isinstance(value, dict) and "kind" not in value


def merge_setting(existing: Any, value: Any) -> Any:
    """`value`, merged recursively into the `existing` setting if it is a partial table."""
    if existing is None or not is_partial_table(value):
        return value
    table = as_table(existing)
    return table | {key: merge_setting(table.get(key), item) for key, item in value.items()}


def assign(table: TomlTable, route: Route, value: Any) -> TomlTable:
    """A copy of the table with `value` merged into one setting. A stage that was given by name becomes a table."""
    name, inner_route = route[0], route[1:]
    if inner_route:
        return table | {name: assign(as_table(table.get(name, {})), inner_route, value)}
    return table | {name: merge_setting(table.get(name), value)}


def routes(key: str, methods: TomlTable) -> list[Route]:
    """The settings that a dotted key names. In `methods.NAME`, the name may have wildcards."""
    route = tuple(key.split("."))
    if route[0] != "methods" or len(route) < 3:
        return [route]
    matched = [name for name in methods if fnmatch.fnmatchcase(name, route[1])]
    if not matched:
        raise SettingError(key, unknown("method", route[1], methods))
    return [("methods", name, *route[2:]) for name in matched]


def _swept_routes(key: str, own_settings: TomlTable) -> list[Route]:
    first, *rest = key.split(".")
    if first == "defaults" and rest:
        inherited = [("methods", name, *rest) for name, own in own_settings.items() if rest[0] not in own]
        if not inherited:
            raise SettingError(
                f"sweep.{key}", f"every method sets {rest[0]} itself, so this sweep would change nothing"
            )
        return inherited
    if first not in field_types(Cell) or (first == "methods" and len(rest) < 2):
        valid = ["n", "K", "problem", "annotator", *(f"methods.*.{name}" for name in field_types(Method))]
        raise SettingError(f"sweep.{key}", unknown("setting to sweep", key, valid))
    with under("sweep"):
        return routes(key, own_settings)


def _axes(header: Header) -> list[list[TomlTable]]:
    """For each axis of the grid, the values that each of its points sets."""
    sweep = {}
    for key, values in flatten(header.sweep).items():
        with under(f"sweep.{key}"):
            sweep[key] = require_list(values)
            if not sweep[key]:
                raise SettingError("", "the list is empty")
    linked = [key for group in header.together for key in group]
    for key in linked:
        if key not in sweep or linked.count(key) > 1:
            raise SettingError(
                "together", f"{key!r} appears twice" if key in sweep else unknown("swept key", key, sweep)
            )
    axes = []
    for group in [*filter(None, header.together), *((key,) for key in sweep if key not in linked)]:
        if len({len(sweep[key]) for key in group}) > 1:
            raise SettingError("together", f"the lists of {' and '.join(group)} differ in length")
        axes.append(
            [dict(zip(group, point, strict=True)) for point in zip(*(sweep[key] for key in group), strict=True)]
        )
    return axes


def _own_settings(table: TomlTable) -> TomlTable:
    with under("methods"):
        methods = require_table(table.get("methods", {}))
        if not methods:
            raise SettingError("", "at least one method is needed, such as [methods.mle]")
        if len(methods) > MAX_METHODS:
            raise SettingError(
                "",
                f"there are {len(methods):,} and the limit is {MAX_METHODS}, since every two are compared; sweep a "
                "setting of one method instead",
            )
        for name, settings in methods.items():
            with under(name):
                require_table(settings)
                if "." in name or not name:
                    raise SettingError("", "a method's name must not be empty or hold a dot")
    return methods


def _labels(values: list[Any]) -> dict[int, Any]:
    """Of each value of a swept key, by its `id`. Different functions of one name are numbered."""
    labels, namesakes = {}, collections.defaultdict[Any, list](list)
    for value in values:
        text, identity = label(describe(value)), describe(value, id)
        namesakes[text] += [] if identity in namesakes[text] else [identity]
        number = namesakes[text].index(identity)
        labels[id(value)] = f"{text} ({number + 1})" if number else text
    return labels


def _require_used_settings(cells: list[Cell]) -> None:
    """Some query rules make their own answers. If all of them do, a `K` or an annotator would change nothing."""
    rules = [method.queries for cell in cells for method in cell.methods.values()]
    for key in ("K", "annotator"):
        given = any(
            cell.K != Cell.K if key == "K" else type(cell.annotator) is not Luce or cell.annotator.depth
            for cell in cells
        )
        if given and all(key in rule.ignores for rule in rules):
            raise SettingError(key, f"it has no effect on the query rule {describe(rules[0])['kind']}; leave it out")


def _require_comparable_references(cell: Cell, precision: str) -> None:
    """A reference vector includes the offset that a `bandit` or `mdp` problem subtracts from its features."""
    names = [name for name, method in cell.methods.items() if method.reference not in ("problem", "uniform")]
    if names and isinstance(cell.problem, GivenBandit | GivenMDP) and cell.problem.has_feature_offset(precision):
        raise SettingError(f"methods.{names[0]}.reference", VECTOR_REFERENCE_WITH_OFFSET)


def expand(header: Header, table: TomlTable, builder: Builder) -> tuple[list[Series], TomlTable]:
    """Every series, and the resolved settings by dotted key, with a marker in place of each swept one."""
    own_settings, axes = _own_settings(table), _axes(header)
    count = math.prod(map(len, axes)) * len(own_settings)
    if count > MAX_SERIES:
        raise SettingError(
            "sweep", f"the grid has {count:,} cells times methods, and the limit is {MAX_SERIES:,}; shorten a list"
        )
    swept = {key: _swept_routes(key, own_settings) for key in flatten(header.sweep)}
    base = table | {"methods": {name: header.defaults | own for name, own in own_settings.items()}}
    builder.value("defaults", header.defaults, Method)
    markers = {".".join(route): SWEPT + key for key in swept for route in swept[key]}
    governed = re.compile("|".join(re.escape(path) + r"(\.|$)" for path in markers) or "$^")

    named = {key: _labels([point[key] for point in axis]) for axis in axes for key in axis[0]}
    series, cells, settings = [], [], dict[str, Any]()
    for points in itertools.product(*axes):
        values, cell_table = {key: value for point in points for key, value in point.items()}, base
        for key in sorted(swept, key=lambda key: len(swept[key][0])):  # a whole stage before its settings
            for route in swept[key]:
                cell_table = assign(cell_table, route, values[key])
        cell = builder.build(Cell, cell_table)
        call("problem", cell.problem.check, cell.n, cell.K)
        _require_comparable_references(cell, header.precision)
        resolved = flatten({key: value for key, value in describe(cell).items() if key != "kind"})
        settings |= {key: value for key, value in resolved.items() if not governed.match(key) and key not in settings}
        cells.append(cell)
        # A number takes the type of its setting, so that ridge = 1 and ridge = 1.0 are one cell.
        labels = {
            key: resolved[".".join(swept[key][0])]
            if isinstance(values[key], int | float)
            else named[key][id(values[key])]
            for key in swept
        }
        for name, method in cell.methods.items():
            fitting = method.likelihood, method.bound, method.ridge, method.sum_zero, method.firth
            given = (Fitter(*fitting), method.confidence) if method.queries.learns else ()
            source = Source(cell.problem, cell.K, method.queries, cell.annotator, *given)
            with under(f"methods.{name}"):
                call("query rule", method.queries.check, source)
            decider = Decider(method.confidence, method.policy, method.reference)
            series.append(Series(labels, name, cell.n, source, Learner(*fitting, method.estimator), decider))
    _require_used_settings(cells)
    for key in swept:  # a column has one type
        if len({type(one.cell[key]) for one in series}) > 1:
            series = [dataclasses.replace(one, cell=one.cell | {key: str(one.cell[key])}) for one in series]
    if len({one.id for one in series}) < len(series):
        raise SettingError("sweep", "a value is listed twice")
    return series, settings | markers
