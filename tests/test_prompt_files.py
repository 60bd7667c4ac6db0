"""What kind of file `--prompts` is given."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma.measuring.shared.prompts import parse_tasks
from mlx_dgemma.text.prompt_files import read_prompts

PIPE = "/dev/fd/63"


def prompts(text, name, column=None):
    return [record.content["prompt"] for record in read_prompts(text, name, 5, column)]


@pytest.mark.parametrize(
    ("text", "name", "column"),
    [
        ('{"prompt": "a, b"}\n{"prompt": "c"}\n', PIPE, None),
        ('{"prompt": "a, b"}\n{"prompt": "c"}\n', "rows.txt", None),
        ('"a, b"\n"c"\n', PIPE, None),
        ('[\n  {"prompt": "a, b"},\n  "c"\n]\n', PIPE, None),
        ('{"Question": "a, b"}\n{"Question": "c"}\n', PIPE, "question"),
        ('id,Prompt\n1,"a, b"\n2,c\n', "rows.CSV", None),
        ('id,prompt\n1,"a, b"\n2,c\n', PIPE, None),
        ("id\tprompt\n1\ta, b\n2\tc\n", "rows.txt", None),
        ("My questions\n\nid;text\n1;a, b\n;\n2;c\n", PIPE, "text"),
        ("a, b\n\nc\n", PIPE, None),
    ],
)
def test_a_file_is_read_as_what_it_is(text, name, column):
    assert prompts(text, name, column) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('"To be" is whose?', PIPE),
        ("[1] Explain.", PIPE),
        ("Write a short, prompt, reply", PIPE),
        ('{"a": 1}', "p.txt"),
        ("a,b", PIPE),
    ],
)
def test_plain_prompts_that_look_a_little_like_something_else(line, name):
    assert prompts(f"{line}\nmore\n", name) == [line, "more"]


@pytest.mark.parametrize(
    ("text", "name", "column", "words"),
    [
        ("id,text\n1,a\n", "rows.csv", None, "no column 'prompt'. Its header seems to be: 'id', 'text'. .*--column"),
        ('id,text\n1,"a,\nb"\n\n2,c\n', PIPE, None, "a table, with the columns 'id', 'text'. .*--column"),
        ("\tReview text\n0\ta, b\n", "rows", None, "a table, with the columns '', 'Review text'"),
        ("id;text\n1;a\n", PIPE, None, "seems to be a table"),
        ("id,prompt\n1,a\n2,\n", "rows.csv", None, "line 3: the prompt is empty"),
        ("id,prompt\n", "rows.csv", None, "has no prompts"),
        ('{"question": "a"}\n', PIPE, None, "line 1: it needs either a prompt or messages"),
        ('{\n  "prompt": "a"\n}\n', PIPE, None, "line 1: this is not JSON .* on each line"),
        ('{"question": "a"}\n', PIPE, "text", "no key 'text', only 'question'"),
        ('{"question": "a", "prompt": "b"}\n', PIPE, "question", "beside 'question'"),
        ("a\n" * 6, PIPE, None, "more than 5 prompts"),
    ],
)
def test_what_cannot_be_read_is_named(text, name, column, words):
    with pytest.raises(ValueError, match=words):
        prompts(text, name, column)


@pytest.mark.parametrize(
    ("text", "name"),
    [("Hello, world\nBye, moon", PIPE), ("Is it more than 1,000\nOr 2,000", PIPE), ("a,b\n1,2", "p.txt")],
)
def test_lines_with_as_many_commas_are_not_always_a_table(text, name):
    assert prompts(text, name) == text.split("\n")


def test_bench_and_compare_refuse_a_row_that_is_answered_already():
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    with pytest.raises(ValueError, match="line 1: the messages end in the assistant's reply"):
        parse_tasks(json.dumps(row), PIPE)


@given(st.lists(st.text('a,;"{[\t\n é', min_size=1).filter(str.strip).map(str.strip), min_size=1, max_size=5))
def test_any_prompts_come_through_a_pipe_as_json_and_as_a_table(texts):
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows([("id", "prompt"), *enumerate(texts)])
    assert prompts(table.getvalue(), PIPE) == texts
    assert prompts("\n".join(json.dumps({"prompt": text}) for text in texts), PIPE) == texts
