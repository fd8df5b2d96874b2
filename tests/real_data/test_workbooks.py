"""Workbook cells whose stored value is not the one that a spreadsheet displays."""

import zipfile

import numpy as np
import openpyxl
import pytest
from openpyxl.worksheet.formula import ArrayFormula

import rlhf_jax as rj
from tests.real_data.common import fit, read_table

RANKS = [["set", "item", "rank", "size"], [1, "a", 1, 4], [1, "b", 2, 7], [1, "c", 3, 5]]
UNCACHED_CELL = b'<c r="C3"><f>1+1</f><v /></c>'


def write_workbook(directory, rows, cells=(), merged_ranges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for coordinate, value in dict(cells).items():
        book.active[coordinate] = value
    for cell_range in merged_ranges:
        book.active.merge_cells(cell_range)
    book.save(directory / "votes.xlsx")
    return directory / "votes.xlsx"


def replace_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).replace(b"<v></v>", b"<v />") for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (RANKS, {}),
        ([["set", "item", "choice", "weight", "avail"], [1, "a", 1, 2, 1], [1, "b", 0, 2, 1]], {}),
        ([["set", "item", "score", "rater"], [1, "a", 1, 2], [1, "b", 0, 2]], {"cluster": "rater"}),
        ([["left", "right", "winner", "x_a", "x_b"], ["a", "b", "a", 1, 2], ["a", "b", "b", 1, 2]], {}),
        ([["left", "right", "winner_a", "winner_b", "tie"], ["a", "b", 1, 0, 0], ["a", "b", 0, 1, 0]], {}),
        ([["left", "right", "winner_a", "winner_b"], ["a", "b", 5, 3], ["a", "c", 2, 4]], {}),
        ([["winner", "loser", "draw"], ["a", "b", 0], ["b", "a", 1]], {}),
    ],
)
def test_uncached_formula_in_any_used_column_is_refused(tmp_path, rows, options):
    for letter in "ABCDE"[: len(rows[0])]:
        for row_numbers in ([1], [3], range(2, len(rows) + 1)):
            path = write_workbook(tmp_path, rows, {f"{letter}{number}": "=1+1" for number in row_numbers})
            with pytest.raises(rj.InputError, match=f"cell {letter}{row_numbers[0]} is a formula with no cached value"):
                read_table(path, **options)


@pytest.mark.parametrize("header", [RANKS[0], ["=1"] * 4])
def test_sheet_of_only_uncached_formulas_is_refused(tmp_path, header):
    with pytest.raises(rj.InputError, match=r"cell A[12] is a formula"):
        read_table(write_workbook(tmp_path, [header, ["=1"] * 4]))


def test_uncached_array_formula_covers_its_range(tmp_path):
    rows = [["set", "item", "note", "rank"], [1, "a"], [1, "b"]]
    with pytest.raises(rj.InputError, match="column rank: cell C2"):
        read_table(write_workbook(tmp_path, rows, {"C2": ArrayFormula("C2:D3", "=F2:G3")}), features=[])


def test_uncached_formula_in_unused_cell_is_ignored(tmp_path):
    path = write_workbook(tmp_path, [["=TODAY()"], *RANKS], {"D3": "=1+1", "D9": "=1+1", "G4": "=SUM(C3:C5)"})
    assert read_table(path, features=[]).rank.tolist() == [1, 2, 3]


def test_select_refuses_uncached_reference(tmp_path):
    path = write_workbook(tmp_path, [["prompt", "item", "reference"], [1, "a", 1], [1, "b", "=1"]])
    with pytest.raises(rj.InputError, match="cell C3"):
        rj.select(fit("winner,loser a,b b,a"), path)


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [(b'<c r="C3"><f>1+1</f><v>2</v></c>', [1, 2, 3]), (b'<c r="C3" t="str"><f>""</f><v></v></c>', [1, 3, np.inf])],
)
def test_cached_formula_is_read(tmp_path, cell_xml, expected):
    replace_xml(path := write_workbook(tmp_path, RANKS, {"C3": "=1+1"}), UNCACHED_CELL, cell_xml)
    assert read_table(path).rank.tolist() == expected


@pytest.mark.parametrize("cell_xml", [b'<c r="C3" t="str"><f>1+1</f></c>', b"<c><f>1+1</f></c>"])
def test_formula_without_value_element_is_refused(tmp_path, cell_xml):
    replace_xml(path := write_workbook(tmp_path, RANKS, {"C3": "=1+1"}), UNCACHED_CELL, cell_xml)
    with pytest.raises(rj.InputError, match="cell C3"):
        read_table(path)


def test_cached_zero_is_placeholder_only_if_workbook_needs_recalculation(tmp_path):
    path = write_workbook(tmp_path, RANKS, {"C3": "=1+1"})
    replace_xml(path, UNCACHED_CELL, b'<c r="C3"><f>1-1</f><v>0</v></c>')
    with pytest.raises(rj.InputError, match="cell C3"):
        read_table(path)
    replace_xml(path, b'fullCalcOnLoad="1"', b"")
    assert read_table(path).rank.tolist() == [0, 1, 3]


def test_merged_cell_applies_to_each_row(tmp_path):
    comparisons = read_table(write_workbook(tmp_path, RANKS, merged_ranges=["A2:A4", "C2:C3"]))
    assert comparisons.rank.tolist() == [1, 1, 3] and comparisons.sizes.tolist() == [3]


def test_error_value_is_not_an_id(tmp_path):
    with pytest.raises(rj.InputError, match="row 3: item holds an error value"):
        read_table(write_workbook(tmp_path, RANKS, {"B3": "#N/A"}))


def test_numeric_id_beyond_15_digits_is_refused(tmp_path):
    with pytest.raises(rj.InputError, match=r"row 3: item holds .* store ids as text"):
        read_table(write_workbook(tmp_path, RANKS, {"B3": 2**53 + 1}))
    assert str(2**53 + 1) in read_table(write_workbook(tmp_path, RANKS, {"B3": str(2**53 + 1)})).item_names
