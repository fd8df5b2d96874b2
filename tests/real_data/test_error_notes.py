"""An error carries the notes on the file, since one of them may explain it."""

import pytest

import rlhf_jax as rj
from rlhf_jax.real_data.file_problem import File
from tests.real_data.common import csv, fit

MISSPELLED = "winner,loser ash,elm elm,ash ASH,elm"


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (MISSPELLED, {}, r"No finite estimate exists.* Note: These names differ only in case.*ASH, ash\.$"),
        (MISSPELLED, {"ridge": 1, "reference_item": "oak"}, r"^reference_item: .* Note: .*ASH, ash"),
        ("set,item,score 1,a,3 1,b,", {}, r"nothing to fit\. Note: 1 item\(s\) without a score"),
    ],
)
def test_fit_error_includes_notes(table, options, message):
    with pytest.raises(rj.InputError, match=message):
        fit(table, **options)


def test_file_problem_error_includes_notes(tmp_path):
    csv(MISSPELLED).to_csv(tmp_path / "votes.csv", index=False)
    with pytest.raises(rj.InputError, match="differ only in case"):
        File(tmp_path / "votes.csv").prepare(2)


def test_design_error_includes_notes():
    with pytest.raises(rj.InputError, match=r"pool is empty.* Note: Left out 1 row"):
        rj.choose_lists(csv("set,item,available 1,a,1 1,b,0"), 1)
