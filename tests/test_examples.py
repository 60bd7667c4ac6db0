"""The examples run, on a model whose replies are scripted or random."""

import json
import re
import sys

import pytest
from PIL import Image

from examples import (
    ask_document,
    batch,
    describe_image,
    edit_file,
    infill,
    score_answers,
    server_clients,
    stream,
    tool_loop,
    triage,
    typed_output,
    web_page,
)

from . import ranked, scribe
from .runners import script_replies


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


def test_triage_leaves_to_a_person_what_a_random_model_cannot_answer(pair, capsys):
    triage.main(pair.folder)
    assert re.fullmatch(r"(Ticket \d goes to a person: urgent [\d.]+, anger [\d.]+ of 2\n){3}", capsys.readouterr().out)


def test_streaming(pair, monkeypatch, capsys):
    script_replies(monkeypatch, pair, "Blue scatters more than red.<turn|>")
    stream.main(pair.folder)
    assert capsys.readouterr().out == "Blue scatters more than red.\n26 tokens in 4 steps\n"


def test_an_edit_takes_fewer_passes_than_tokens(pair, monkeypatch, tmp_path, capsys):
    (file := tmp_path / "sum.py").write_text("x = first + second + third + fourth")
    script_replies(monkeypatch, pair, "y = first + second + third + fourth<turn|>")
    edit_file.main(file, "Rename x to y.", pair.folder)
    printed = capsys.readouterr()
    tokens, passes = map(int, re.findall(r"\d+", printed.err))
    assert printed.out == "y = first + second + third + fourth\n" and passes < tokens / 2


def test_typed_output_from_random_weights(pair, capsys):
    typed_output.main(pair.folder)
    assert re.fullmatch(r"(glad|cross|unsure) \*{1,5}\n", capsys.readouterr().out)


def test_the_batch(pair, capsys):
    batch.main(pair.folder)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == batch.COUNTRIES


def test_a_second_question_finds_the_document_in_the_cache(pair, monkeypatch, tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text("Otters hold hands. " * 10)
    script_replies(monkeypatch, pair, "Otters.<turn|>")
    for question in ("Who?", "Do what?"):
        ask_document.main(file, question, pair.folder)
    first, second = (int(line.split()[0]) for line in capsys.readouterr().err.splitlines())
    assert first == 0 and second > 150


def test_answers_are_ranked(pair, capsys):
    score_answers.main(pair.folder)
    totals, answers = zip(*map(str.split, capsys.readouterr().out.splitlines()), strict=True)
    assert sorted(answers) == sorted(score_answers.ANSWERS) and 0 > float(totals[0]) > float(totals[-1])


def test_an_image_is_described(pair, monkeypatch, tmp_path, capsys):
    Image.new("RGB", (40, 30), "teal").save(image := tmp_path / "teal.png")
    script_replies(monkeypatch, pair, "Teal.<turn|>")
    describe_image.main(image, pair.folder)
    assert capsys.readouterr().out == "Teal.\n"


def test_the_servers_clients(server, monkeypatch, capsys):
    monkeypatch.setattr(server_clients, "MESSAGES", [{"role": "user", "content": "SAY Air. END"}])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server_clients.main(server.url)
    assert capsys.readouterr().out == "Air.\n" * 3


def test_two_ranks_get_the_reply(tmp_path):
    task, program = scribe.draw("describe", 0), [sys.executable, "examples/several_macs.py"]
    with ranked.ranks(tmp_path, *[[scribe.FOLDER, task.prompt]] * 2, program=program) as ranks:
        assert ranked.statuses(ranks) == [0, 0]
    assert [rank.out.read_text() for rank in ranks] == [f"{task.answer}\n"] * 2
