"""Ids and features beyond 2^53 keep their information, or are refused by name."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlhf_jax as rj
from rlhf_jax.real_data.file_problem import File
from tests import oracles
from tests.real_data.common import fit, long_table, read_table

OFFSET = 2**60
SOURCE_KINDS = [
    "parquet",
    "parquet_directory",
    "jsonl",
    "csv",
    "Int64",
    "UInt64",
    "int64[pyarrow]",
    "category",
    "object",
]


def make_source(kind, columns, directory):
    """These columns of Python values, followed by a row of nulls."""
    columns = {name: [*values, None] for name, values in columns.items()}
    rows, path = list(zip(*columns.values(), strict=True)), directory / f"votes.{kind}"
    if kind == "parquet":
        pq.write_table(pa.table(columns), path)
    elif kind == "parquet_directory":
        pq.write_to_dataset(pa.table(columns), path)
    elif kind == "jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows[:-1]) + "\n{}")
    elif kind == "csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([list(columns), *rows])
    else:
        return pd.DataFrame(columns, dtype=object).astype(kind)
    return path


def add_offset(*values):
    return [OFFSET + value for value in values]


@pytest.mark.parametrize("kind", SOURCE_KINDS)
def test_large_integers_beside_null_stay_distinct(tmp_path, kind):
    columns = {"set": add_offset(0, 0, 1, 1), "item": add_offset(0, 1, 2, 3), "score": add_offset(1, 2, 4, 3)}
    columns |= {"rater": add_offset(5, 5, 6, 6), "time": add_offset(3, 10, 1, 0)}
    comparisons = read_table(make_source(kind, columns, tmp_path), cluster="rater", features=["time"])
    assert comparisons.set_names.tolist() == list(map(str, add_offset(0, 1)))
    assert comparisons.item_names == list(map(str, columns["item"])) and comparisons.cluster.tolist() == [0, 1]
    assert comparisons.item.tolist() == [1, 0, 2, 3] and not comparisons.has_tie().any()
    assert comparisons.get_exact_features().tolist() == [[0], [-7], [0], [-1]]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_lists_of_large_integers_keep_differences(tmp_path, kind):
    columns = {"winner": ["a"], "loser": ["b"], "v_winner": [add_offset(1, 2)], "v_loser": [add_offset(4, 0)]}
    assert read_table(make_source(kind, columns, tmp_path)).get_exact_features().tolist() == [[0, 0], [3, -2]]


def test_signed_and_unsigned_sides_keep_differences():
    table = pd.DataFrame({"winner": ["a"], "loser": ["b"], "x_winner": [2**63 - 1], "x_loser": [2**63 + 1]})
    assert read_table(table).get_exact_features().tolist() == [[0], [2]]


def test_large_ranks_keep_order():
    table = pd.DataFrame({"set": 1, "item": [*"abc"], "rank": pd.array([*add_offset(2, 1), None], "Int64")})
    comparisons = read_table(table)
    assert comparisons.item.tolist() == [1, 0, 2] and np.isinf(comparisons.rank).tolist() == [False, False, True]


def test_npz_keeps_large_integers(tmp_path):
    path, values = tmp_path / "votes.npz", np.array([add_offset(0, 1), add_offset(3, 1)])
    np.savez(path, features=values[..., None], items=values, cluster=values[:, 0])
    comparisons = read_table(path)
    assert comparisons.get_exact_features().tolist() == [[0], [1], [0], [-2]]
    assert comparisons.item.tolist() == [0, 1, 2, 1] and comparisons.cluster.tolist() == [0, 1]
    np.savez(path, items=values, cluster=values[:, 0].astype(float))
    with pytest.raises(rj.InputError, match="cluster holds an id that was stored as a floating-point number"):
        read_table(path)


@pytest.mark.parametrize("column", ["set", "item", "rater"])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *((2.0**53, dtype) for dtype in ("float64", "Float64", "double[pyarrow]", "object", "category")),
        *((2.0**24, dtype) for dtype in ("float32", "Float32")),
        *((text, "string") for text in ("9007199254740992.0", "1.152921504606847e+18", "1.23457E+11")),
    ],
)
def test_rounded_id_is_refused(column, value, dtype):
    table = pd.DataFrame({"set": 1, "item": [1, 2], "rank": [1, 2], "rater": 1})
    with pytest.raises(rj.InputError, match=f"rows 1, 2: {column} holds .* floating-point"):
        read_table(table.assign(**{column: pd.Series([value] * 2, dtype=dtype)}), cluster="rater")


def test_preflib_keeps_ids_beyond_int64(tmp_path):
    (tmp_path / "votes.soc").write_text(f"1: {2**63},{2**63 + 1}")
    assert read_table(tmp_path / "votes.soc").item_names == [str(2**63), str(2**63 + 1)]


def test_exact_names_in_float_notation_are_kept():
    names = ["1000000000000001.0", "1e+05", "1e+21", "32e45"]
    assert read_table(pd.DataFrame({"set": 1.0, "item": names, "rank": [1, 2, 3, 4]})).item_names == names


@pytest.mark.parametrize(("offset", "scale"), [(OFFSET, 1), (2**52, 1), (1_700_000_000, 1), (0, 10**17)])
def test_offset_and_range_change_no_result(rng, tmp_path, offset, scale):
    features = np.round(4 * oracles.ranked(rng, 40, 2, 1)).astype(np.int64)
    plain, shifted = long_table(features), long_table(features * scale + offset)
    theta, root = oracles.logistic_fit((features[:, 0] - features[:, 1]).astype(float))
    expected, model = rj.fit_table(plain, folds=2), rj.fit_table(shifted, folds=2)
    assert_allclose([model.coef["x0"] * scale, model.se["x0"] * scale], [theta[0], 1 / abs(root[0, 0])], rtol=1e-5)
    assert_allclose(model.details["held_out"]["log_loss"], expected.details["held_out"]["log_loss"])
    assert_allclose(fit(shifted, cluster="set").se * scale, fit(plain, cluster="set").se)

    columns = ["gain", "lower_bound", "greedy", "pessimistic"]
    pd.testing.assert_frame_equal(rj.select(model, shifted)[columns], rj.select(expected, plain)[columns])
    designs = [rj.choose_lists(table.drop(columns="rank"), 3, labelled=table[:10]) for table in (shifted, plain)]
    pd.testing.assert_frame_equal(*designs)

    for name, table in {"plain": plain, "shifted": shifted}.items():
        table.to_parquet(tmp_path / f"{name}.parquet")
    for lists in ("within", "across"):
        problems = [File(tmp_path / f"{name}.parquet", lists=lists).prepare(2) for name in ("shifted", "plain")]
        assert_allclose(problems[0].features / scale, problems[1].features, atol=1e-12)
        assert_array_equal(problems[0].sizes, problems[1].sizes)


def test_weight_beyond_int64_is_refused_for_folds():
    with pytest.raises(rj.InputError, match="too many votes to split into folds"):
        rj.fit_table(pd.DataFrame({"winner": ["a", "b"], "loser": ["b", "a"], "weight": [1e19, 2e19]}))
