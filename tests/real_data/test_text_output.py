"""Users' text stays text in CSV files, in the terminal, in HTML and in figures."""

import csv
import io
import re
import warnings

import pandas as pd
import pytest

from rlhf_jax.output.writing import csv_text
from tests.common import SMALL, cli

NAME = "p\rq\nr\x1bs\x9bt\u202eu\u2028v"
ESCAPED_NAME = r"p\rq\nr\x1bs\x9bt\u202eu\u2028v"
RAW_CONTROLS = re.compile("[\r\x1b\x9b\u202e\u2028]")


def parse_csv(text, separator=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("name", ["x\r=1+1", "x\n=1+1", "x\r\n@y", 'x"\r"', "x\r", "x,\ty", NAME], ids=ascii)
def test_csv_keeps_text_in_one_cell(name, separator):
    text = csv_text(pd.DataFrame({name: [name, "plain"], "value": [1, 2]}), separator)
    assert parse_csv(text, separator) == [[name, "value"], [name, "1"], ["plain", "2"]]
    assert text.endswith(f"1\nplain{separator}2\n")


@pytest.mark.parametrize("name", ["\r=1+1", "\n=1+1", "=1\r+1"], ids=ascii)
def test_csv_escapes_formula_beside_line_break(name):
    assert parse_csv(csv_text(pd.DataFrame({"name": [name]}))) == [["name"], [f"'{name}"]]


def test_fit_escapes_controls_in_table_notes_html_and_figures(tmp_path):
    votes = pd.DataFrame({"winner": [NAME, NAME, "z"], "loser": ["z", "z", NAME]})
    votes.to_parquet(tmp_path / "votes.parquet")
    outputs = ["--out", tmp_path / "table.csv", "--report", tmp_path / "fit.html"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")  # Matplotlib's warning contains the raw character
        result = cli("fit", tmp_path / "votes.parquet", "--folds", 0, "--reference-item", NAME, *outputs)
    for text in (result.out, (tmp_path / "fit.html").read_bytes().decode()):
        assert text.count(ESCAPED_NAME) == 2 and not RAW_CONTROLS.search(text)
    assert [row[0] for row in parse_csv((tmp_path / "table.csv").read_bytes().decode())] == ["name", NAME, "z"]


def test_error_message_is_one_escaped_line(tmp_path):
    pd.DataFrame({"winner": [NAME, "y", "z"], "loser": ["z", "z", "y"]}).to_parquet(tmp_path / "votes.parquet")
    result = cli("fit", tmp_path / "votes.parquet")
    assert result.code == 2 and ESCAPED_NAME in result.err and len(result.err.splitlines()) == 1


def test_sweep_escapes_controls_in_method_name(tmp_path):
    toml_key = "".join(f"\\u{ord(character):04x}" for character in NAME)
    (tmp_path / "sweep.toml").write_text(SMALL.replace("methods.mle", f'methods."{toml_key}"'))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        result = cli("run", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    for text in (result.out, (tmp_path / "out" / "report.html").read_bytes().decode()):
        assert ESCAPED_NAME in text and not RAW_CONTROLS.search(text)
    header, *rows = parse_csv((tmp_path / "out" / "summary.csv").read_bytes().decode())
    assert [row[header.index("method")] for row in rows] == [NAME, NAME]
