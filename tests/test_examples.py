"""The examples run, on a model whose replies are scripted or random."""

import json

import pytest

from examples import infill, tool_loop, web_page

from .scripted_logits import script_replies


def test_the_tool_loop(pair, monkeypatch, capsys):
    call = '<|tool_call>call:days_between{start:<|"|>2020-01-01<|"|>,end:<|"|>2020-03-01<|"|>}<tool_call|>'
    wrong = "<|tool_call>call:tomorrow{}<tool_call|>"
    script_replies(monkeypatch, pair, f"{call}{wrong}<|tool_response>", "so<channel|>60 days.<turn|>")
    tool_loop.main(pair.folder)
    printed = capsys.readouterr()
    assert printed.out == "60 days.\n"
    assert "gave '60'" in printed.err and "KeyError" in printed.err


def test_the_web_page(pair, monkeypatch, tmp_path):
    page, file = "<!DOCTYPE html><html><p>25:00</p></html>", tmp_path / "page.html"
    script_replies(monkeypatch, pair, f"```html\n{page}\n```<turn|>")
    web_page.main(pair.folder, file)
    assert file.read_text() == page + "\n"
    with pytest.raises(SystemExit, match="already exists"):
        web_page.main(pair.folder, file)


def test_the_infill_examples(pair, capsys):
    infill.main(pair.folder)
    record, *lines = capsys.readouterr().out.split("\n")
    assert list(json.loads(record)) == ["from", "to", "takes_dogs"]
    assert all(line.startswith(question) for line, question in zip(lines[:10], infill.QUESTIONS, strict=True))
    assert lines[-3:] == ["    return ordered[len(ordered) // 2]", "", ""]
