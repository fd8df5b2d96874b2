"""Choosing among new candidates with a fitted model."""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.confidence.ellipsoid import Ellipsoid
from rlhf_jax.confidence.region import lower_bounds_on_axes
from rlhf_jax.real_data.large_integers import stack_residuals, subtract_rows
from rlhf_jax.real_data.model import RewardModel
from rlhf_jax.real_data.readers import roles
from rlhf_jax.real_data.readers.availability import describe_unavailable, read_availability
from rlhf_jax.real_data.readers.features import dummy_names
from rlhf_jax.real_data.readers.formats import TableSource
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.roles import Table
from rlhf_jax.real_data.readers.sheet import clean_text, column_of

_VALUES_PER_BLOCK = 2**20


class _Directions(NamedTuple):
    """Each candidate less its prompt's reference. Among many items these are only ever formed a block at a time."""

    features: Float[np.ndarray, "rows features"]
    items: scipy.sparse.csr_array  # [rows, items]: each candidate's indicator
    reference_items: scipy.sparse.csr_array  # [prompts, items]
    prompt: Int[np.ndarray, " rows"]

    def map(self, function: Callable[[np.ndarray], np.ndarray | Array]) -> np.ndarray:
        """A value for each candidate, from a function of [block, d] directions. Every block has one shape."""
        count = len(self.prompt)
        size = min(count, max(_VALUES_PER_BLOCK // (self.features.shape[1] + self.items.shape[1]), 1))
        values = []
        for start in range(0, count, size):
            rows = np.minimum(np.arange(start, start + size), count - 1)
            effects = (self.items[rows] - self.reference_items[self.prompt[rows]]).toarray()
            values.append(np.asarray(function(np.hstack([self.features[rows], effects]))))
        return np.concatenate(values)[:count]


def _feature_columns(model: RewardModel) -> list[str]:
    """The column behind each feature."""
    categories = model.details.get("categories", {})
    of_dummy = {name: column for column in categories for name in dummy_names(column, categories[column])}
    return [of_dummy.get(name, name) for name in model.features]


def _drop_unavailable(table: Table) -> tuple[Table, list[str]]:
    """The table of the available candidates, and a note on the others."""
    available = read_availability(table)
    if available.all():
        return table, []
    prompt = table.sets()[0]
    table.sheet.forbid(np.bincount(prompt, available)[prompt] == 0, "the prompt has no available candidate")
    return table.take_rows(np.flatnonzero(available)), describe_unavailable(table, available)


def _features(model: RewardModel, table: Table) -> tuple[Float[np.ndarray, "rows features"], np.ndarray | None]:
    """The values, and their residuals; see `large_integers`."""
    sheet, categories = table.sheet, model.details.get("categories", {})
    parts = [np.zeros((len(sheet.frame), 0))]
    residuals: list[np.ndarray | None] = [None]
    widths = collections.Counter(name if sheet.find(name) else column_of(name) for name in _feature_columns(model))
    for name, width in widths.items():
        if name in categories:
            codes = pd.Index(categories[name]).get_indexer(sheet.text(sheet.column(name)))
            sheet.forbid(codes < 0, f"the model knows {name} only as {listing(categories[name])}")
            parts.append(codes[:, None] == np.arange(1, width + 1))
            residuals.append(None)
            continue
        parts.append(sheet.vectors(sheet.column(name)))
        residuals.append(sheet.read_residuals(sheet.column(name), parts[-1]))
        if (found := parts[-1].shape[1]) != width:
            raise InputError(f"{sheet.source} has {found} feature values per row in {name}, and the model has {width}.")
    return np.hstack(parts), stack_residuals(np.hstack, parts, residuals)


def _item_indicators(model: RewardModel, table: Table, prompt: np.ndarray) -> scipy.sparse.csr_array:
    if not model.items:
        return scipy.sparse.csr_array((len(prompt), 0))
    names = table.text("item")
    item = names.map({clean_text(name): place for place, name in enumerate(model.items)})
    table.sheet.forbid(item.isna(), "the model has no effect for this item")
    if model.details["groups"] and not model.features:
        group = names.map({clean_text(one): i for i, members in enumerate(model.details["groups"]) for one in members})
        table.sheet.forbid(
            group.groupby(prompt).transform("nunique") > 1, "this prompt's items are disconnected in the data"
        )
    return scipy.sparse.eye_array(len(model.items), format="csr")[item.to_numpy(int)]


def _reference_weights(table: Table, prompt: np.ndarray, reference: str | None) -> tuple[np.ndarray, str]:
    """Each row's share in its prompt's reference, and what that reference is."""
    sheet, column = table.sheet, table.column("reference")
    if reference is not None:
        marked, meaning = (table.text("item") == clean_text(reference)).to_numpy(bool), f"the item {reference}"
    elif column is not None:
        marked, meaning = np.nan_to_num(sheet.numbers(column, required=False)) != 0, f"the row marked in {column}"
    else:
        return 1 / np.bincount(prompt)[prompt], "the mean of the prompt's candidates"
    sheet.forbid(
        np.bincount(prompt, marked)[prompt] != 1, f"the prompt needs exactly one available reference, {meaning}"
    )
    return marked.astype(float), meaning


def _bounds_over(region: Ellipsoid, directions: _Directions) -> Float[np.ndarray, " rows"]:
    axes = jax.jit(Ellipsoid.axes)(region)
    return directions.map(lambda block: lower_bounds_on_axes(region, axes, block))


def _standard_errors(model: RewardModel, directions: _Directions) -> Float[np.ndarray, " rows"]:
    """Of each gain. It is infinite if the gain involves a coefficient that has none."""
    known = np.isfinite(np.diag(model.covariance))
    covariance = np.where(known & known[:, None], model.covariance, 0)

    def variances(block: np.ndarray) -> np.ndarray:
        return np.where(block[:, ~known].any(axis=1), np.inf, np.sum(block @ covariance * block, axis=1))

    return np.sqrt(np.maximum(directions.map(variances), 0))


def _lower_bounds(
    model: RewardModel, region: Ellipsoid, directions: _Directions, gain: np.ndarray, standard_errors: float | None
) -> Float[np.ndarray, " rows"]:
    # A file that does not list its unsupported coefficients may give them a variance of zero, so its set is used.
    if not standard_errors or "unsupported" not in model.details:
        return _bounds_over(region, directions)
    # Few clusters give each gain a standard error, even where they are too few for a set.
    bounds = gain - standard_errors * _standard_errors(model, directions)
    return bounds if model.bound is None else np.maximum(bounds, _bounds_over(region, directions))


def _why_unbounded(model: RewardModel, region: Ellipsoid) -> str:
    sandwich, unsupported = model.details.get("sandwich"), model.details.get("unsupported")
    if sandwich and np.isinf(region.radius):
        units = f"{sandwich['units']:,.0f} {'clusters' if model.details['read']['clusters'] else 'votes'}"
        return f"{units} are too few to bound {model.free_coefficients} coefficients at once; try --standard-errors 2"
    if unsupported:
        return f"the gain has no lower bound, since there is no standard error for {listing(unsupported)}"
    return "the data, or too few clusters, leave the gain without a lower bound"


def _best_in_prompt(prompt: np.ndarray, score: np.ndarray, gain: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Among equal scores the higher gain wins. Unlike the reward, it loses no digits to a feature's offset."""
    order = np.lexsort((-gain, -score, prompt))
    return np.isin(np.arange(len(prompt)), order[np.unique(prompt[order], return_index=True)[1]])


def select(
    model: RewardModel,
    candidates: TableSource,
    *,
    reference: str | None = None,
    delta: float = 0.05,
    standard_errors: float | None = None,
    columns: Mapping[str, str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Each candidate's reward, its gain over the prompt's reference with a lower bound, and both choices.

    Args:
        model: from `fit_table` or `load_model`.
        candidates: a table with `prompt` (or `set`), `item` and the model's features. A row with 0 in an
            `available` column is not a candidate.
        reference: the item to beat in every prompt. By default it is the row with a 1 in a `reference` column,
            or without that column the mean of the prompt's candidates.
        delta: the chance that any of the bounds fails: in large samples, or after a ridge under its prior.
        standard_errors: instead, put each bound this many standard errors below its gain.
        columns: the table's own name for a role, as in `fit_table`.
        decimal: "." or ",", where the file leaves it in doubt.
        sheet: which sheet of a workbook.

    Returns:
        A row per candidate: `prompt`, `item`, `reward`, `gain`, `lower_bound`, `greedy`, `pessimistic` and `reason`.
        Where the pessimistic choice falls back on the reference, or has no bound, its `reason` says why.
    """
    options = ReadOptions(_feature_columns(model), columns or {}, decimal=decimal, sheet=sheet)
    table = roles.open_table(candidates, options, [roles.LISTS])
    table, notes = _drop_unavailable(table)
    prompt, prompt_names = table.sets()
    result = pd.DataFrame({"prompt": prompt, "item": table.text("item").array})
    table.sheet.forbid(result.duplicated(), "the item is already among the prompt's candidates")
    (features, residuals), items = _features(model, table), _item_indicators(model, table, prompt)
    share, meaning = _reference_weights(table, prompt, reference)
    to_reference = scipy.sparse.csr_array((share, (prompt, np.arange(len(prompt)))))
    # Measured from one of its own rows, a feature that is constant within a prompt gives an exact zero.
    gaps = subtract_rows(features, residuals, np.unique(prompt, return_index=True)[1][prompt])
    directions = _Directions(gaps - (to_reference @ gaps)[prompt], items, to_reference @ items, prompt)

    coef, effects = np.split(model.coef.to_numpy(), [len(model.features)])
    reward, gain = features @ coef + items @ effects, directions.map(lambda block: block @ model.theta)
    with jax.enable_x64(True):
        region = model.region(delta, standard_errors)
        bound = _lower_bounds(model, region, directions, gain, standard_errors)
    greedy, pessimistic = (_best_in_prompt(prompt, score, gain) for score in (gain, bound))

    greedy_is_unbounded = np.bincount(prompt, greedy & np.isneginf(bound))[prompt] > 0
    falls_back = pessimistic & (share == 1) & ~greedy
    reasons = ["", "no other candidate's gain has a lower bound above zero", _why_unbounded(model, region)]
    reason = np.select([pessimistic & greedy_is_unbounded, falls_back], [2, 1], 0)
    result = result.assign(
        prompt=pd.array(prompt_names, "string")[prompt],
        reward=reward,
        gain=gain,
        lower_bound=bound,
        greedy=greedy,
        pessimistic=pessimistic,
        reason=np.array(reasons, object)[reason],
    )
    result.attrs["reference"] = meaning
    result.attrs["notes"] = notes
    result.attrs["bounds"] = model.region_kind if standard_errors is None else f"{standard_errors:g} standard error(s)"
    return result
