"""What the reader decides about a column follows from all of its rows."""

import numpy as np
import pandas as pd
import pytest

import rlhf_jax as rj
from tests.real_data.common import read_table


def make_pairs(row_count, **columns):
    rows = np.arange(row_count)
    return pd.DataFrame({"set": rows // 2, "item": rows % 2, "rank": 1 + rows % 2, **columns})


@pytest.mark.parametrize(
    ("first_cell", "other_cell", "message"),
    [("pending", "1.5", "not a number"), ("", "[1, 2]", "not a whole list"), ([], [1, 2], "not a list of 2")],
)
def test_invalid_leading_rows_do_not_hide_feature(first_cell, other_cell, message):
    with pytest.raises(rj.InputError, match=message):
        read_table(make_pairs(3000, x=[first_cell] * 1001 + [other_cell] * 1999))


def make_answers(set_names, raters, ranks):
    sets = [pd.DataFrame({"set": name, "item": [*"abcd"], "rater": raters, "rank": ranks}) for name in set_names]
    return pd.concat(sets, ignore_index=True)


def test_merged_annotators_are_found_after_tied_sets():
    tied = make_answers(range(250), "u", [1, 1, 2, 3])
    with pytest.raises(rj.InputError, match=r"rows 1001, .* --column set=set,rater"):
        read_table(pd.concat([tied, make_answers([250], [*"uuvv"], [1, 2, 1, 2])]))


def test_merged_annotators_are_found_despite_tie_within_answer():
    tied = make_answers([0], [*"uuvv"], [1, 1, 1, 2])
    with pytest.raises(rj.InputError, match="--column set=set,rater"):
        read_table(pd.concat([tied, make_answers(range(1, 20), [*"uuvv"], [1, 2, 1, 2])]))


def test_outcome_check_compares_winner_with_every_loser():
    table = pd.DataFrame({"set": np.repeat(range(40), 3), "item": [*"abc"] * 40, "choice": [1, 0, 0] * 40})
    assert read_table(table.assign(x=[2, 1, 3] * 40)).feature_names == ["x"]
    assert read_table(table.assign(x=[4, 1, 3] * 40)).reading.left_out == {"x": "gives away the outcome"}
