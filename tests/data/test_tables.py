import json
import warnings

import pandas as pd
import pytest

from hf_cbamr.data.readers.tables import read_table

CLEAN = 'text,label\n"Fine, really",1\nCafé; cold,2\n"A ""good"" one",3\n'
SEMICOLONS = 'text;label\nFine, really;1\n"Café; cold";2\n"A ""good"" one";3\n'
TABS = 'text\tlabel\nFine, really\t1\nCafé; cold\t2\nA "good" one\t3\n'
ROWS = [
    {"text": "Fine, really", "label": "1"},
    {"text": "Café; cold", "label": "2"},
    {"text": 'A "good" one', "label": "3"},
]
JSON_LINES = "\n".join(json.dumps({**row, "label": float(row["label"])}) for row in ROWS)
FORMS = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": TABS.encode("utf-16"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "excel_hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": TABS,
    "titles.csv": "Reviews, 2024\nExported on Monday,\n\n" + CLEAN,
    "titles_and_semicolons.csv": "Reviews, graded;\n;\n" + SEMICOLONS,
    "empty_rows.csv": CLEAN.replace("1\n", "1\n\n,\n  \n") + ",\n",
    "empty_columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces.csv": CLEAN.replace('",', '" , ').replace("text,", " text , "),
    "joined.csv": CLEAN.replace("1\n", "1\n\ufefftext,label\n"),
    "lines.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name, expected=["text", "label"]).to_dict("records")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_rows(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == ROWS


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CLEAN + "Total,6\n", "line 5"),
        (SEMICOLONS, "';' between"),
        (FORMS["titles.csv"], "line 4 was taken as the header"),
        (FORMS["joined.csv"], "line 3: left out a repeat"),
    ],
)
def test_guesses_are_announced(tmp_path, content, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read(tmp_path, "a.csv", content) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "utf-16-be", "utf-16-le", "mac_roman"])
def test_another_encoding_is_refused_until_it_is_named(encoding, tmp_path):
    with pytest.raises(ValueError, match="--encoding"):
        read(tmp_path, "a.csv", CLEAN.encode(encoding))
    assert read_table(tmp_path / "a.csv", encoding=encoding).to_dict("records") == ROWS


@pytest.mark.parametrize(("text", "encoding"), [("Привет", "cp1251"), ("映画", "shift_jis"), ("电影", "gbk")])
def test_other_scripts_are_never_garbled(text, encoding, tmp_path):
    with pytest.raises(ValueError, match="line 2"):
        read(tmp_path, "a.csv", f"text,label\n{text},1\n".encode(encoding))
    assert read_table(tmp_path / "a.csv", encoding=encoding)["text"].tolist() == [text]
    (tmp_path / "a.csv").write_text(f"text,label\n{text},1\n", encoding="utf-16")
    assert read_table(tmp_path / "a.csv", encoding=encoding)["text"].tolist() == [text]  # a byte order mark decides


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("name", ["crlf.CSV", "cr.csv", "utf16.csv", "lines.jsonl"])
def test_a_block_may_end_anywhere(name, size, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_cbamr.data.readers.text.BLOCK_BYTES", size)
    with warnings.catch_warnings(action="ignore"):
        assert read(tmp_path, name, FORMS[name]) == ROWS


@pytest.mark.filterwarnings("error")
def test_a_regular_file_needs_no_guess(tmp_path):
    assert read(tmp_path, "a.csv", CLEAN) == ROWS
    assert read_table(tmp_path / "a.csv").index.tolist() == [2, 3, 4]


def test_cells_are_kept_as_typed(tmp_path):
    rows = read(tmp_path, "a.csv", 'text,label\nNA,None\n007,null\n"two\nlines",1\nTotal,4\n')
    assert [tuple(row.values()) for row in rows] == [
        ("NA", "None"),
        ("007", "null"),
        ("two\nlines", "1"),
        ("Total", "4"),
    ]


def test_bare_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    rows = read(tmp_path, "a.tsv", 'text\tlabel\n"Open\t1\nmiddle\t2\nclosed"\t3\n')
    assert [row["text"] for row in rows] == ['"Open', "middle", 'closed"']


def test_a_single_column_keeps_its_quoted_lines_and_bare_commas(tmp_path):
    rows = read(tmp_path, "a.csv", 'words\n"good, ""great""\nfilm"\nbad, dull\n')
    assert rows == [{"words": 'good, "great"\nfilm'}, {"words": "bad, dull"}]
    assert read(tmp_path, "a.csv", "text\na, b\nc, d\n") == [{"text": "a, b"}, {"text": "c, d"}]


def test_parquet_numbers_read_as_they_were_written(tmp_path):
    pd.DataFrame({"x": pd.Series([0.1, 2, None], dtype="float32"), "y": [[1], [], []]}).to_parquet(
        tmp_path / "a.parquet"
    )
    assert read_table(tmp_path / "a.parquet").to_dict("list") == {"x": ["0.1", "2", ""]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "no, quotes,4\n", "line 5: 3 cells"),
        ("a.csv", CLEAN + '"never closed,4\nnext,5\n', "line 5: a double quote"),
        ("a.csv", CLEAN.encode() + "é,4".encode("cp1252"), "not valid UTF-8 at line 5"),
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.jsonl", JSON_LINES + "\n{", "line 4"),
        ("a.jsonl", JSON_LINES + "\n[1]", "not so at 4"),
        ("a.parquet", "text", "not a whole Parquet"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)
