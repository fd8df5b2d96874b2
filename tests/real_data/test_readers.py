import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import rlhf_jax as rj
from rlhf_jax.output.writing import write_table
from rlhf_jax.real_data.readers.dispatch import read_comparisons
from rlhf_jax.real_data.readers.options import ReadOptions

LONG = """set,item,rank,weight,price,note,age
a,NA,1,2,1.5,fine,30
a,007,2,2,-0.25,,30
a,=1+1,,2,1200,"so, so",30
b,<b>,2,0.5,3,good,41
b,NA,1,0.5,4e-1,bad,41
"""
BATTLES = "model_a,model_b,winner\nA,B,model_a\nB,A,model_a\nA,B,tie\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_comparisons(tmp_path / name, ReadOptions(**options))

    return read


def assert_is_the_long_table(found):
    assert [found.item_names[i] for i in found.item] == ["NA", "007", "=1+1", "NA", "<b>"]
    assert [name.lower() for name in found.feature_names] == ["price"]
    assert_array_equal(found.features[:, 0], [1.5, -0.25, 1200, 0.4, 3])
    assert_array_equal(found.rank, [1, 2, np.inf, 1, 2])
    assert_array_equal(found.weight, [2, 0.5])


def european(text):
    return text.replace(", ", "\0").replace(",", ";").replace(".", ",").replace("\0", ", ")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        european,
        lambda text: european(text).replace("1200", "1.200"),
        lambda text: text.replace("1200", '"1,200"'),
        lambda text: european(text).replace("1200", "1.200").replace(";", "\t"),
        lambda text: "sep=;\n" + european(text),
        lambda text: text.replace(", ", " ").replace(",", "\t"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("set,item,rank,weight,price", " Set , ITEM,Rank,Weight,Price"),
        lambda text: "\n" + text.replace("\nb", "\n\n,,,,,,\nb") + "\n\n",
        lambda text: "Survey of 2026, by set and item\nExported by a tool,,,\n\n" + text,
        lambda text: text.replace("\n", ",,\n"),
        lambda text: "".join(
            f"{number - 1 if number else ''},{line}\n" for number, line in enumerate(text.splitlines())
        ),
        lambda text: "".join(f"{number or 'id'},{line}\n" for number, line in enumerate(text.splitlines())),
        lambda text: text.replace("=1+1,,", "=1+1,NA,"),
    ],
)
def test_a_table_as_people_save_it_reads_the_same(read, save):
    assert_is_the_long_table(read(save(LONG)))


def test_frames_parquet_and_json_lines_read_the_same(read, tmp_path):
    (tmp_path / "clean.csv").write_text(LONG)
    frame = pd.read_csv(tmp_path / "clean.csv", dtype={"item": str}, keep_default_na=False, na_values={"rank": [""]})
    assert_is_the_long_table(read_comparisons(frame, ReadOptions()))
    assert_is_the_long_table(read(frame.to_parquet(), "data.parquet"))
    assert_is_the_long_table(read(frame.to_json(orient="records", lines=True), "data.jsonl"))
    assert_is_the_long_table(read(frame.to_json(orient="records", indent=1), "data.json"))
    mapped = read(LONG.replace("set,item", "query,response"), columns={"set": "Query", "item": "response"})
    assert_is_the_long_table(mapped)
    assert mapped.reading.left_out == {"note": "not numeric", "age": "constant within each set"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("-0.25", "", "row 3: price is missing"),
        ("-0.25", "inf", "row 3: price is infinite"),
        ("-0.25", "cheap", "row 3: price holds 'cheap'"),
        ("-0.25", "25%", "row 3: price holds '25%'"),
        ("-0.25", '"0,25"', "decimal mark"),
        ("b,<b>", "b,NA", "row 6: the item is already in its set"),
        ("b,<b>", "b,", "row 5: item is missing"),
        ("b,<b>", ",<b>", "row 5: set is missing"),
        ("007,2,2", "007,2nd,2", "row 3: rank holds '2nd'"),
        ("007,2,2", "007,2,-2", "row 3: weight is negative"),
        ("007,2,2", "007,2,3", "row 3: weight .* differs"),
        ("007,2,2", "007,-1,2", "row 3: rank is negative"),
        ("fine", '"fine', "row 2: a quote is not closed"),
        ("good,41", "good,41,7", "row 5"),
        ("rank", "place", "needs the columns .* --column"),
        ("note", "Price", "more than one column named price"),
    ],
)
def test_a_fault_is_named_with_its_row(read, old, new, words):
    with pytest.raises(rj.InputError, match=words):
        read(LONG.replace(old, new))


def test_numbers_that_could_be_thousands_need_the_decimal_mark(read):
    text = "set;item;rank;x\n1;a;1;1,234\n1;b;2;2,000\n"
    with pytest.raises(rj.InputError, match="--decimal"):
        read(text)
    assert read(text, decimal=",").features[:, 0].tolist() == [1.234, 2]
    assert read(text, decimal=".").features[:, 0].tolist() == [1234, 2000]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        (LONG.encode("utf-16"), "data.csv", "not UTF-8"),
        ("", "data.csv", "empty"),
        ("set,item,rank\n", "data.csv", "no rows"),
        ("{]", "data.jsonl", "row 1: not valid JSON"),
        ("text", "data.parquet", "not a readable Parquet"),
        ("text", "data.xlsx", "not a readable workbook"),
        ("text", "data.csv.gz", "cannot be read"),
        pytest.param(gzip.compress(LONG.encode(), mtime=0)[:-20], "data.csv.gz", "cannot be read", id="truncated-gzip"),
        ("# NUMBER VOTERS: 5\n3: 1,2", "data.soc", "promises 5 voters, but the file has 3"),
        ("# NUMBER UNIQUE ORDERS: 2\n3: 1,2", "data.soc", "promises 2 unique orders"),
        ("text", "data.npz", "not an .npz"),
        ("1: 1,2\n2: 1,1", "data.soc", "row 2: an alternative is listed twice"),
        ("1: 1 2", "data.soc", "row 1: expected a vote"),
        ("2: {1,2},{3}", "data.cat", r"type \.cat \(categorical preferences\) is unsupported"),
        ("1,2,0.5", "data.WMD.gz", r"type \.wmd .* is unsupported"),
        ("4,1,2", "data.pwg", r"type \.pwg .* is unsupported"),
        ("# DATA TYPE: cat\n2: {1,2},{3}", "data.toc", r"type \.cat .* is unsupported"),
        ("text", "data.csv.zip", "cannot be read"),
        pytest.param(b"PK\x05\x06" + bytes(18), "data.zip", "must contain one file", id="empty-zip"),
    ],
)
def test_an_unreadable_file_is_named(read, content, name, words):
    with pytest.raises(rj.InputError, match=words):
        read(content, name)


@pytest.mark.parametrize(
    "text",
    [
        BATTLES,
        BATTLES.replace("model_a", "Model_A").replace("tie", "tie (bothbad)"),
        BATTLES.replace("model_a", "left").replace("model_b", "right"),
        "model_a,model_b,winner\nA,B,A\nB,A,B\nA,B,draw\n",
    ],
)
def test_battles(read, text):
    found = read(text)
    assert found.item.tolist() == [0, 1, 1, 0, 0, 1] and found.rank.tolist() == [0, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(("row", "words"), [("A,B,", "winner is missing"), ("A,B,both", "'both' is unknown")])
def test_a_bad_battle_is_never_a_silent_tie(read, row, words):
    with pytest.raises(rj.InputError, match=f"row 5: .*{words}"):
        read(BATTLES + row)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("set,item,rank\n1,a,1\n1,b,0\n", "either could be the winner"),
        ("set,item,rank\n1,a,0\n1,b,0\n1,c,2\n", "0 more than once in a set. .* --rank-zero"),
        ("set,item,rank\n1,a,0\n1,b,2\n2,a,1\n2,b,2\n", "0 in some sets only"),
        ("set,item,choice\n1,0,1\n1,1,1\n2,0,0\n2,1,0\n", "choice never varies within a set"),
        ("set,item,choice\n1,a,2\n1,b,0\n", "row 2: choice holds '2'"),
        ("left,right,winner_left,winner_right\na,b,1,1\n", "row 2: exactly one of"),
        ("left,right,winner_left,winner_right\na,b,0,0\n", "row 2: exactly one of"),
        ("set,rater,item,rank\n1,7,a,1\n1,7,b,2\n1,8,c,1\n1,8,d,2\n", "--column set=set,rater"),
        ("set,who,item,score\n1,u,a,5\n1,u,b,2\n1,v,a,1\n1,v,b,3\n", "--column set=set,who"),
        ('set,item,rank,v\n1,a,1,"[1, 2, ..., 9]"\n1,b,2,"[1, 2]"\n', "row 2: v is not a whole list"),
        ("set,item,rank\n1,a,TRUE\n1,b,FALSE\n", "either could be the winner"),
        ("model_a,model_b,winner\nA,B,a\nB,A,A\nB,A,B\n", "row 2: the winner 'a' is unknown"),
        ("model_a,model_b,winner,x_a,x_b\nm,m,m,1,0\n", "both sides have the winner's name"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(read, text, words):
    with pytest.raises(rj.InputError, match=words):
        read(text)


def test_a_no_break_space_does_not_split_an_item(read):
    assert read("left,right,winner\nGPT 4,x,left\nGPT\u00a04,x,right\n").item_names == ["GPT 4", "x"]


def test_unpaired_surrogate_in_name_is_escaped(read):
    assert read(r'{"winner": "a\ud83d", "loser": "b"}', "data.jsonl").item_names == [r"a\ud83d", "b"]


def test_a_binary_column_is_left_out():
    frame = pd.DataFrame({"set": 1, "item": ["a", "b"], "rank": [1, 2], "image": [b"\xff\x00", b"\xfe"]})
    assert read_comparisons(frame, ReadOptions()).reading.left_out == {"image": "not numeric"}


def test_paired_columns_and_lists_become_features(read):
    row = {
        "model_a": "x",
        "model_b": "y",
        "winner": "model_b",
        "length_a": 1,
        "length_b": 2,
        "v_a": [3, 4],
        "v_b": [5, 6],
        "turn": 1,
    }
    found = read(json.dumps(row), "data.jsonl")
    assert found.feature_names == ["length", "v[0]", "v[1]"] and found.features.tolist() == [[2, 5, 6], [1, 3, 4]]


def test_preflib_votes(read):
    found = read(
        "# ALTERNATIVE NAME 1: b\n# ALTERNATIVE NAME 2: a: x\n# ALTERNATIVE NAME 3: c\n4: 3, {1, 2}\n\n1: 2,1\n",
        "v.toi",
    )
    assert [found.item_names[i] for i in found.item] == ["c", "a: x", "b", "a: x", "b"]
    assert found.rank.tolist() == [0, 1, 1, 0, 1] and found.weight.tolist() == [4, 1]


def test_arrays_and_never_a_pickle(tmp_path):
    path, features = tmp_path / "data.npz", np.array([[[1.0], [2], [np.nan]], [[3], [4], [5]]])
    np.savez(path, features=features, size=[2, 3], depth=[2, 1])
    found = read_comparisons(path, ReadOptions())
    assert found.features[:, 0].tolist() == [1, 2, 3, 4, 5] and found.rank.tolist() == [0, 1, 0, np.inf, np.inf]
    for arrays, words in [
        ({"features": features}, "index 0: x0 is missing"),
        ({"features": features, "weights": [1, 1]}, "'weight'"),
        ({"items": [[0, 0]]}, "appears twice"),
        ({"items": np.array([[0, 1]], object)}, "plain arrays"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(rj.InputError, match=words):
            read_comparisons(path, ReadOptions())


def test_a_battle_table_reports_a_column_without_a_header(read):
    assert read("left,right,winner,\nA,B,left,3\n").reading.left_out == {"column 4": "no header"}


@pytest.mark.parametrize("suffix", [".pq", ".parquet", ".ndjson", ".jsonl", ".json", ".tsv"])
def test_a_written_table_is_in_the_format_of_its_suffix(tmp_path, suffix):
    path = tmp_path / f"battles{suffix}"
    write_table(path, pd.DataFrame({"left": ["A", "A"], "right": ["B", "C"], "winner": ["left", "right"]}))
    assert sorted(read_comparisons(path, ReadOptions()).item_names) == ["A", "B", "C"]


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table(tmp_path):
    path, frame = tmp_path / "data.xlsx", pd.read_csv(io.StringIO(LONG), dtype={"item": str}, keep_default_na=False)

    def save(*sheets):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["our survey"]}).to_excel(book, sheet_name="Notes")
            for name, table in sheets:
                table.to_excel(book, sheet_name=name, startrow=2, startcol=1, index=False)
                book.sheets[name]["A1"] = "Votes of 2026"
                book.sheets[name]["C6"].data_type = "s"  # the item =1+1 is text

    save(("Votes", frame))
    assert_is_the_long_table(read_comparisons(path, ReadOptions()))
    save(("Votes", frame), ("Draft", frame.assign(price=["x", 1, 2, 3, 4])))
    with pytest.raises(rj.InputError, match=r"several sheets: Votes, Draft\. Name one with --sheet"):
        read_comparisons(path, ReadOptions())
    assert_is_the_long_table(read_comparisons(path, ReadOptions(sheet="Votes")))
    with pytest.raises(rj.InputError, match="sheet Draft, row 4: price holds 'x'"):
        read_comparisons(path, ReadOptions(sheet="Draft"))
    save(("Votes", frame.assign(rank=[1, "#N/A", None, 2, 1])))
    with pytest.raises(rj.InputError, match="row 5: rank holds '#ERROR'"):
        read_comparisons(path, ReadOptions())


def test_names_that_differ_only_in_their_unicode_form_are_one_item(read, tmp_path):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    text = f"left,right,winner\n{composed},x,{decomposed}\n{decomposed},x,x\n"
    assert read(text).item_names == [composed, "x"]
    assert rj.fit_table(tmp_path / "data.csv", reference_item=decomposed, folds=0).coef[composed] == 0
    np.savez(tmp_path / "data.npz", items=[[composed, "x"], ["x", decomposed]])
    assert read_comparisons(tmp_path / "data.npz", ReadOptions()).item_names == [composed, "x"]


def test_only_what_a_spreadsheet_would_run_is_quoted(tmp_path):
    write_table(tmp_path / "out.csv", pd.DataFrame({"id": ["-7", "+1.5e3", "-7+A1", "=1", "@x", "-"]}))
    assert (tmp_path / "out.csv").read_text().split() == ["id", "-7", "+1.5e3", "'-7+A1", "'=1", "'@x", "'-"]
