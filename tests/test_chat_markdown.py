"""Markdown that arrives in pieces."""

import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console

from mlx_dgemma.cli.chat.markdown import MarkdownStream, render

from .written import EMPHASIZED, MARKED_UP, VERBATIM

PIECES = [
    *("# Title\n", "text that is long enough to wrap once ", "**bold** ", "漢字 ", "\n", "\n\n", "---\n", "===\n"),
    *("- item\n", "  - nested\n", "1. step that is long enough to wrap\n", "9. nine\n", "> quote\n", "    indented\n"),
    *("```python\n", "```\n", "  ```\n", "x = 1\n", "| a | b |\n", "|---|---|\n", "[a]: b\n", "<div>\n", "\t", "\r\n"),
    *("$$\n", "\\[\n", "\\]\n", "+ plus\n", "2*3*4 ", "-\n", ">>> "),
]


def console(width=30):
    return Console(file=io.StringIO(), width=width)


def plain(lines):
    return [line.plain for line in lines]


@example("# Title\n```\nafter an empty block\n", 1)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.integers(1, 20))
def test_pieces_give_the_lines_of_the_whole(source, size):
    stream = MarkdownStream(console())
    lines = [line for start in range(0, len(source), size) for line in stream.add(source[start : start + size])]
    whole = plain(render(console(), source))
    assert plain([*lines, *stream.pending()]) == whole
    assert plain([*lines, *stream.add("", last=True)]) == whole


@pytest.mark.parametrize(
    ("source", "settled"),
    [
        ("one\n\ntwo\n", ["one"]),
        ("```\na\n\nb", ["a", ""]),
        ("- a\n- b\n", [" • a"]),
        ("| a |\n|---|\n| b |\n", []),
    ],
)
def test_lines_settle_before_their_block_ends_where_they_can(source, settled):
    assert plain(MarkdownStream(console()).add(source)) == settled


def test_long_code_keeps_its_colours_across_pieces():
    code = "x = 1\n\n" * 30 + '"""\n' + "if this is a string\n" * 50 + '"""\n' + "import os\n" * 30
    source, stream = f"```python\n{code}```\n\nDone.", MarkdownStream(console())
    lines = [line for start in range(0, len(source), 100) for line in stream.add(source[start : start + 100])]
    assert [*lines, *stream.add("", last=True)] == render(console(), source)
    assert plain(lines)[1:] == code.splitlines() and lines[-1].spans


def test_a_change_of_width_neither_loses_nor_repeats_a_line():
    stream = MarkdownStream(screen := console(12))
    lines = stream.add("- one two three four\n- five\n")
    screen.width = 80
    assert plain([*lines, *stream.add("- six", last=True)]) == [
        " • one two",
        "   three",
        "   four",
        " • five",
        " • six",
    ]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("a List<String> of", ["a List<String> of"]),
        ("<div>\nhello\n</div>", ["<div>", "hello", "</div>"]),
        ("[1]: notes.txt", ["[1]: notes.txt"]),
        ("roses are red\nviolets are blue", ["roses are red", "violets are blue"]),
        ("[here](other.html)", ["[here](other.html)"]),
        ('[a](http://b/é "c")', ['a (http://b/é "c")']),
        ("![a](http://b/c.png)", ["!a (http://b/c.png)"]),
        ("1. a\n1. b\n7. c", [" 1. a", " 1. b", " 7. c"]),
        ("- old\n+ new", [" • old", "", " + new"]),
        ("\\(x^2\\) $a^*b^*$ $x_1 y_2$", ["\\(x^2\\) $a^*b^*$ $x_1 y_2$"]),
        ("$$\na \\\\\n- b\n$$", ["$$", "a \\\\", "- b", "$$"]),
        ("[red]x[/red] :smile:", ["[red]x[/red] :smile:"]),
        ("[a](http://b&#x202e;&#13;c)", ["a (http://bc)"]),
        ("```nonesuch\n" + "x " * 40 + "y\n```", ["nonesuch", "x " * 40 + "y"]),
    ],
)
def test_what_the_model_wrote_is_shown(source, lines):
    assert plain(render(console(), source)) == lines


def test_what_only_looks_like_markup_is_shown_as_written():
    assert ["\n".join(plain(render(console(80), source))) for source in VERBATIM] == VERBATIM


@pytest.mark.parametrize("source", MARKED_UP, ids=range(len(MARKED_UP)))
def test_markup_hides_no_word(source):
    assert re.findall(r"\w+", " ".join(plain(render(console(80), source)))) == re.findall(r"\w+", source)


@pytest.mark.parametrize(("source", "words"), EMPHASIZED.items())
def test_emphasis_is_still_emphasis(source, words):
    (line,) = render(console(80), source)
    assert [line.plain[span.start : span.end] for span in line.spans] == words


@given(st.lists(st.sampled_from([*PIECES, *"*_\\[]()<>|`$&#;!~ ", "x", "7"]), max_size=20).map("".join))
def test_no_letter_or_digit_is_ever_lost(source):
    shown = "".join(plain(render(console(80), source)))
    assert sorted(filter(str.isalnum, shown)) == sorted(filter(str.isalnum, source))


@pytest.mark.parametrize("columns", [4, 5, 6, 20])
def test_a_table_with_many_columns_loses_none(columns):
    shown = "".join(plain(render(console(), f"{'|漢字' * columns}\n{'|-' * columns}\n{'|x' * columns}")))
    assert (shown.count("字"), shown.count("x")) == (columns, columns)


def test_a_narrow_table_loses_no_letter():
    shown = "".join(plain(render(console(), f"| a | b |\n|-|-|\n| {'x' * 40} | y<br>y |")))
    assert (shown.count("x"), shown.count("y")) == (40, 2) and "<br>" not in shown
