"""`mlx-dgemma edit`."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma import api
from mlx_dgemma.cli import main
from mlx_dgemma.cli.edit.rewriting import Original, as_diff
from mlx_dgemma.cli.shared.defaults import config_path

from .runners import ScriptedLogits, give_runner, script_replies

OLD, NEW = "  x = 1\n\fy = 2", "  x = 3\n\fy = 2"


@pytest.fixture
def edit(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(reply, *arguments, stdin=None):
        if reply is not None:
            script_replies(monkeypatch, pair, reply)
        arguments = ["edit", f"--model={pair.folder}", *arguments]
        return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)

    return run


def fenced(text):
    return f"````\n{text}\n````<turn|>"


def test_it_prints_a_diff_and_writes_only_when_told(edit):
    Path("a.py").write_text(OLD + "\n")
    result = edit(fenced(NEW), "a.py", "Make x 3.")
    assert result.stdout == "--- a.py\n+++ a.py\n@@ -1,2 +1,2 @@\n-  x = 1\n+  x = 3\n \fy = 2\n"
    assert Path("a.py").read_text() == OLD + "\n" and "--write applies" in result.stderr
    assert "changed nothing" in edit(fenced(OLD), "a.py", "Keep it.", "--write").stderr
    assert "causally" in edit(None, "--help").stdout


def test_the_file_is_the_prediction_so_passes_are_few(edit):
    lines = [f"value_{number} = {number * number}" for number in range(20)]
    Path("a.py").write_text(text := "\n".join(lines))
    summary = edit(fenced(text.replace("= 49", "= 0")), "a.py", "Zero the seventh.").stderr
    tokens, passes = map(int, re.search(r"Generation: (\d+) tokens.* (\d+) causal passes", summary).groups())
    assert passes < tokens / 4


def test_write_keeps_the_mode_the_link_the_bom_and_the_line_endings(edit):
    def as_saved(text):
        return f"\ufeff{text}".replace("\n", "\r\n").encode()

    (real := Path("real.py")).write_bytes(as_saved(OLD))
    real.chmod(0o750)
    Path("a.py").symlink_to(real)
    assert edit(fenced(NEW), "a.py", "Make x 3.", "--write", "--quiet").stderr == ""
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (as_saved(NEW), 0o750)
    assert Path("a.py").is_symlink() and len(list(Path().iterdir())) == 2


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="Python has no extended attributes here")
def test_write_keeps_extended_attributes(edit):
    Path("a.py").write_text(OLD)
    os.setxattr("a.py", "user.tag", b"red")
    assert edit(fenced(NEW), "a.py", "Make x 3.", "--write").exit_code == 0
    assert (Path("a.py").read_text(), os.getxattr("a.py", "user.tag")) == (NEW, b"red")


def test_write_does_not_part_a_file_from_its_hard_links(edit):
    Path("a.py").write_text(OLD)
    Path("b.py").hardlink_to("a.py")
    assert "hard links" in edit(fenced(NEW), "a.py", "Make x 3.", "--write").stderr
    assert Path("a.py").read_text() == OLD and Path("a.py").samefile("b.py")


@pytest.mark.parametrize(
    ("reply", "flags", "words"),
    [
        (fenced(NEW), ["-m5"], "cut off at 5 tokens"),
        ("<turn|>", [], "is empty"),
        (f"Here:\n```\n{NEW}\n```<turn|>", [], "code fence"),
    ],
)
def test_a_bad_reply_changes_no_file_and_a_filter_gives_its_text_back(edit, reply, flags, words):
    Path("a.py").write_text(OLD)
    result = edit(reply, "a.py", "Make x 3.", "--write", *flags)
    assert (result.exit_code, result.stdout, Path("a.py").read_text()) == (1, "", OLD) and words in result.stderr
    result = edit(reply, "-", "Make x 3.", *flags, stdin=OLD)
    assert (result.exit_code, result.stdout) == (1, OLD)


@pytest.mark.parametrize(
    ("arguments", "config"),
    [(["Go.", "--top-p=1"], ""), ([], ""), (["Go."], "not TOML"), (["Go."], 'adapter-path = "absent"')],
)
def test_a_filter_gives_its_text_back_after_a_mistake_in_its_flags(tmp_path, monkeypatch, arguments, config):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    config_path().parent.mkdir()
    config_path().write_text(config)
    result = CliRunner().invoke(main, ["edit", "-", *arguments], input=OLD, catch_exceptions=False)
    assert result.exit_code and result.stdout == OLD and "Error: " in result.stderr


def test_a_filter_keeps_the_notices_of_loading_out_of_the_text(edit, monkeypatch):
    load = api.load
    monkeypatch.setattr(api, "load", lambda *given, **named: print("Hm.", file=sys.stderr) or load(*given, **named))
    assert edit(fenced(NEW), "-", "Make x 3.", stdin=OLD).output == NEW


def test_a_filter_prints_the_text_and_nothing_else(edit):
    result = edit(fenced(NEW), "-", "Make x 3.", stdin=f"\n{OLD}\n\n")
    assert (result.exit_code, result.stdout, result.stderr) == (0, f"\n{NEW}\n\n", "")


def test_a_file_that_changed_meanwhile_is_left_alone_and_the_diff_is_shown(edit, pair, monkeypatch):
    class Meddling(ScriptedLogits):
        def run(self, network, works):
            Path("a.py").write_text("theirs")
            return super().run(network, works)

    Path("a.py").write_text(OLD)
    give_runner(monkeypatch, Meddling([pair.tokenizer.encode(fenced(NEW))]))
    result = edit(None, "a.py", "Make x 3.", "--write")
    assert result.exit_code == 1 and "changed while" in result.stderr and "+  x = 3" in result.stdout
    assert [path.read_text() for path in Path().iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (b"\n", ["a.py", "Go."], "is empty"),
        (b"caf\xe9", ["a.py", "Go."], "not UTF-8"),
        (b"%PDF-1.7", ["a.py", "Go."], "is a PDF"),
        (b"x" * 3000, ["a.py", "Go."], "must hold it twice"),
        (b"x", ["a.py", " "], "instruction is empty"),
        (b"x", ["absent.py", "Go."], "does not exist"),
        (b"x", ["/dev/null", "Go.", "--write"], "not writable"),
        (b"x", ["-", "Go.", "--write"], "--write does not apply"),
    ],
)
def test_bad_input(edit, content, arguments, words):
    Path("a.py").write_bytes(content)
    result = edit(None, *arguments)
    assert result.exit_code in (1, 2) and words in result.stderr


BLOCK = "```sh\nls\n```"


@pytest.mark.parametrize(
    ("name", "old", "reply", "new"),
    [
        ("a.py", "a\n", "```python\nb\n```\n", "b\n"),
        ("a.py", "a\n", "~~~\nb\n~~~", "b\n"),
        ("a.py", "a\n", "````\nb\n```", "b\n"),
        ("a.py", "a\n", "Here it is:\n````py\nb\n````\nAnything else?", "b\n"),
        ("a.py", "a", "b\n", "b"),
        ("a.py", "    a\n    b\n", "a\n    c", "    a\n    c\n"),
        ("a.py", "a\r\nb\nc\r\nd\r\n", "new\na\nb\nc", "new\r\na\r\nb\nc\r\n"),
        ("a.md", BLOCK, BLOCK.replace("ls", "pwd"), BLOCK.replace("ls", "pwd")),
        ("a.md", BLOCK, f"```md\n{BLOCK}\n```", BLOCK),
        ("a.md", "Use:\n", f"````\nUse:\n{BLOCK}\n````", f"Use:\n{BLOCK}\n"),
    ],
)
def test_what_a_reply_makes_of_a_file(name, old, reply, new):
    assert Original(old, Path(name)).rewritten(reply) == new


@pytest.mark.parametrize(
    ("name", "old", "reply", "words"),
    [
        ("a.py", "a", "````\nb", "not whole"),
        ("a.md", f"a\n{BLOCK}\nb", f"````\na\n{BLOCK}", "not whole"),
        ("a.py", "a", "```\nb", "code fence"),
        ("a.py", "a", "````\nb````", "not whole"),
        ("a.py", "a", "```\nb\n```\nDone.", "code fence"),
        ("a.py", "a", f"````\na\n{BLOCK}\n````", "code fence"),
        ("a.md", "a", f"````\n{BLOCK}\n````", "code fence"),
        ("a.md", "a", f"Here:\n{BLOCK}", "code fence"),
        ("a.py", "a", "````\n \n````", "empty"),
        ("a.py", "a\nb\nc\nd\ne", "I cannot do that.", "It begins: I cannot"),
    ],
)
def test_replies_that_are_refused(name, old, reply, words):
    with pytest.raises(ValueError, match=words):
        Original(old, Path(name)).rewritten(reply)


_PIECES = st.sampled_from(["a", "b", " ", "\n", "\r\n", "\r", "\f", "\u2028", "```", "````", "~~~", "é"])
_FILES = st.tuples(st.sampled_from(["", "\ufeff"]), st.lists(_PIECES).map("".join).filter(str.strip)).map("".join)


@settings(max_examples=300)
@given(_FILES)
def test_any_file_that_the_model_repeats_stays_the_same(text):
    original = Original(text, Path("a.txt"))
    assert original.rewritten(original.prediction) == text


@settings(max_examples=25)
@given(_FILES, _FILES)
def test_git_applies_any_diff(tmp_path_factory, old, new):
    (path := tmp_path_factory.mktemp("patch") / "my file").write_bytes(old.encode())
    if diff := as_diff(old, new, path.name):
        subprocess.run(["git", "apply", "-p0", "--whitespace=nowarn"], input=diff.encode(), cwd=path.parent, check=True)
    assert path.read_bytes() == new.encode()
