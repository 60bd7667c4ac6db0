"""Markdown that arrives in pieces."""

import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console

from mlx_dgemma.cli.chat.markdown import MarkdownStream, render

PIECES = [
    *("# Title\n", "text that is long enough to wrap once ", "**bold** ", "漢字 ", "\n", "\n\n", "---\n", "===\n"),
    *("- item\n", "  - nested\n", "1. step that is long enough to wrap\n", "9. nine\n", "> quote\n", "    indented\n"),
    *("```python\n", "```\n", "  ```\n", "x = 1\n", "| a | b |\n", "|---|---|\n", "[a]: b\n", "<div>\n", "\t", "\r\n"),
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
        ("[here](other.html)", ["here (other.html)"]),
        ("[red]x[/red] :smile:", ["[red]x[/red] :smile:"]),
        ("a&#x202e;&#13;b", ["ab"]),
        ("```nonesuch\n" + "x " * 40 + "y\n```", ["nonesuch", "x " * 40 + "y"]),
    ],
)
def test_what_the_model_wrote_is_shown(source, lines):
    assert plain(render(console(), source)) == lines


def test_a_narrow_table_loses_no_letter():
    shown = "".join(plain(render(console(), f"| a | b |\n|-|-|\n| {'x' * 40} | y<br>y |")))
    assert (shown.count("x"), shown.count("y")) == (40, 2) and "<br>" not in shown
