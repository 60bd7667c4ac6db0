"""The table reader gives the same rows for a file however it was saved, or names what is wrong with it."""

import csv
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.text.spreadsheets import open_spreadsheet

ROWS = [["Win money, now", "spam"], ["Hello Zoë", "ham"]]


def read(folder, content, name="rows.csv", columns=("text", "gold")):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_spreadsheet(folder / name, columns) as sheet:
        return [row.values for row in sheet.rows]


@pytest.mark.parametrize(
    "content",
    [
        'id,text,gold\n1,"Win money, now",spam\n2,Hello Zoë,ham',
        '\ufeffText,GOLD \r\n"Win money, now",spam\r\n\r\n  \r\nHello Zoë,ham\r\n,\r\n',
        'text,gold\r"Win money, now",spam\rHello Zoë,ham\r',
        "sep=;\ngold;text;\nspam;Win money, now;\nham;Hello Zoë;\n",
        "Inbox, March\nExported;today\n\ntext\tgold\nWin money, now\tspam\nHello Zoë\tham\n",
        'id, text, gold\n1, "Win money, now", spam\n2, Hello Zoë, ham\n',
        ',text,gold\n0,"Win money, now",spam,,\n1,Hello Zoë,ham\n',
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize("name", ["rows.JSONL", "rows"])
def test_json_is_read_by_line_or_as_an_array(tmp_path, name):
    records = [{"Text": text, "gold": gold} for text, gold in ROWS]
    assert read(tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), name) == ROWS
    assert read(tmp_path, json.dumps(records, indent=1), name) == ROWS


def test_blank_and_absent_values_are_none(tmp_path):
    assert read(tmp_path, "id,text,gold\n1, ,x\n2,a\n") == [[None, "x"], ["a", None]]
    assert read(tmp_path, '{"text": {"a": 1}, "gold": 0}\n{"text": " "}', "r.jsonl") == [[{"a": 1}, 0], [None, None]]


def test_the_first_object_may_leave_out_what_is_blank(tmp_path):
    assert read(tmp_path, '{"text": "a"}\n{"text": "b", "gold": 1}', "r.jsonl") == [["a", None], ["b", 1]]


def test_spaces_stay_in_cells_though_a_quoted_name_has_one_after_a_comma(tmp_path):
    assert read(tmp_path, 'text,gold,"a, b"\n x, y,z\n') == [[" x", " y"]]


def test_commas_are_text_in_a_table_of_one_column(tmp_path):
    assert read(tmp_path, 'text\nYes, please\n"two\nlines"\n', columns=["text"]) == [["Yes, please"], ["two\nlines"]]


def test_a_title_may_be_a_columns_name(tmp_path):
    assert read(tmp_path, "Text\n\nid,text\n1,a\n", columns=["text"]) == [["a"]]


def test_quotes_are_text_in_a_tsv_that_does_not_quote(tmp_path):
    assert read(tmp_path, 'text\tgold\n"Hi" he said\tham\nb\tspam\n') == [['"Hi" he said', "ham"], ["b", "spam"]]
    rows = [['"Open', "a"], ["plain", "b"], ['"So" he said', "c"], ['"Again', "d"], ["last", "e"]]
    assert read(tmp_path, "".join(f"{text}\t{gold}\n" for text, gold in [["text", "gold"], *rows])) == rows


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("\n", "r.csv", "is empty"),
        ("text,gold\né,x".encode("cp1252"), "r.csv", "not UTF-8"),
        ("text,gold\n".encode("utf-16"), "r.csv", "not UTF-8"),
        ("text;label\na;b\n", "r.csv", "no column 'gold'.*'text', 'label'"),
        ("text,gold,text\n", "r.csv", "2 columns named 'text'"),
        ("text,gold\na,b\nc, d,e\n", "r.csv", "line 3 has 3 cells"),
        ('text,gold\n"a,b\nc,d\n', "r.csv", "line 2, cannot be read"),
        ('text\tgold\nx\ty\n"Open\ta\nplain\tb\n5"\tc\n', "r.tsv", "lines 3 to 5, may be one row"),
        ('{"text": "a"}', "r.jsonl", "line 1 has no key 'gold'"),
        ('{"text": "a", "gold": 1}\n{"text', "r.jsonl", "line 2 is not JSON"),
        ('"a"', "r.jsonl", "not a JSON object"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, name)


def test_a_pipe_is_read(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"text;gold\na;b\n")
    os.close(writing)
    with open_spreadsheet(type(tmp_path)(f"/dev/fd/{reading}"), ["text"]) as sheet:
        assert (sheet.header, sheet.delimiter) == (["text", "gold"], ";")
        assert [(row.line, row.content) for row in sheet.rows] == [(2, ["a", "b"])]
    os.close(reading)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,;\t|"\n\ré').filter(str.strip), min_size=2, max_size=2), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([["text", "gold"], *rows])
    assert read(tmp_path_factory.getbasetemp(), written.getvalue()) == rows
