"""`mlx-dgemma decide`."""

import csv
import io
import json
import re
import sqlite3
import stat
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma import Answer, Decision, decide
from mlx_dgemma.batch import decisions
from mlx_dgemma.batch.answer_columns import AnswerColumns, RowWriter
from mlx_dgemma.cli import main
from mlx_dgemma.engine.decisions import Decider
from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.text.questions import read_questions
from mlx_dgemma.text.spreadsheets import SheetRow, Spreadsheet

from .served import ROOT, until

TABLE = ("--column", "text", "--choices", "spam, ham", "--reads", "1")
SPAM = {"answer": {"type": "choice", "criteria": {"spam": None, "ham": None}}}
ADDED = ["choice", "confidence", "coverage", "p_spam", "p_ham"]


@pytest.fixture
def run(pair, tmp_path, monkeypatch):
    """Its result's `asked` lists the states that went to the model."""
    monkeypatch.chdir(tmp_path)
    asked, request = [], Decider.request
    monkeypatch.setattr(
        Decider, "request", lambda self, state, *rest: asked.append(state) or request(self, state, *rest)
    )

    def run(*arguments, code=0, **files):
        asked.clear()
        stdin = files.pop("stdin", None)
        for suffix, content in files.items():
            Path(f"in.{suffix}").write_bytes(content.encode())
        result = CliRunner().invoke(main, ["decide", f"--model={pair.folder}", "--dtype=float32", *arguments], stdin)
        assert result.exit_code == code and isinstance(result.exception, SystemExit | None), result.output
        result.asked = asked
        return result

    return run


def spam_share(pair, state):
    return decide(*pair[2:], state, SPAM, reads=1).answers["answer"].probabilities["spam"]


def test_one_text_from_the_line_or_from_stdin(run, pair):
    printed = json.loads(run("Buy now", *TABLE[2:], "--json").stdout)
    assert printed["answers"]["answer"]["probabilities"]["spam"] == pytest.approx(spam_share(pair, "Buy now"))
    shown = (result := run(*TABLE[2:], stdin="Buy now")).stdout
    assert "wanted none of the options" in result.stderr
    assert re.match(r"answer: (spam|ham) \(confidence 0\.\d\d, coverage 0\.\d\d, spread 0\.00\)\n", shown)
    assert f"spam  {spam_share(pair, 'Buy now'):.3f}" in shown
    assert "\n  true " in run("hi", "--instructions", "Spam?").stdout
    assert re.search(r"score \d.*\n  0 calm .*\n  1 so, so ", run("hi", "--levels", 'calm,"so, so"').stdout)


def test_a_table_comes_back_as_it_was_saved_with_the_answers_for_its_owner_alone(run, pair):
    saved = '\ufeffInbox\r\n\r\nID;Text\r\n1;"Buy; now"\r\n;\r\n2;\r\n3;"Zoë\r\nwrote"\r\n'
    result = run("in.csv", *TABLE, "-o", "out.csv", csv=saved)
    written = Path("out.csv").read_bytes().decode()
    header, *rows = csv.reader(io.StringIO(written, newline=""), delimiter=";")
    assert header == ["\ufeffID", "Text", *ADDED]
    assert [row[:2] for row in rows] == [["1", "Buy; now"], ["2", ""], ["3", "Zoë\r\nwrote"]]
    assert rows[1][2:] == [""] * 5 and "1 with no text" in result.stderr and "3/3" in result.stderr
    for row, state in ((rows[0], "Buy; now"), (rows[2], "Zoë\nwrote")):
        assert float(row[5]) == pytest.approx(spam_share(pair, state), abs=1e-4)
        assert row[2] == ("spam" if float(row[5]) > 0.5 else "ham")
    assert stat.S_IMODE(Path("out.csv").stat().st_mode) == 0o600
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_jsonl_with_several_questions_to_stdout(run):
    questions = {"urgent": {"type": "noul"}, "anger": {"type": "score", "criteria": ["calm", "angry"]}}
    records = '{"text": {"a": [1]}, "note": "\\ud83d"}\n{"text": 12}\n'
    result = run("in.jsonl", "--column=text", "--questions=in.json", jsonl=records, json=json.dumps(questions))
    first, _ = map(json.loads, result.stdout.splitlines())
    assert result.asked == [{"a": [1]}, "12"] and (first["text"], first["note"]) == ({"a": [1]}, "\ud83d")
    assert first["urgent_p_true"] + first["urgent_p_false"] == pytest.approx(1, abs=1e-5)
    assert first["anger_score"] == first["anger_p_1"] and first["anger_choice"] in ("0", "1")


def test_line_ends_and_the_digits_of_json_stay_as_they_were(run):
    written = run("in.csv", *TABLE, "-o", "-", csv='text\n"a\rb"\n').stdout_bytes
    assert written.count(b"\r") == 1 and b'p_ham\n"a\rb",' in written and not Path("-").exists()
    own = '{"text": "a", "price": 1.10, "id": 12345678901234567890.5'
    first, second = run("in.json", *TABLE, json=f"[{own}\n }}, {{}}]").stdout.splitlines()
    assert first.startswith(f'{own}, "choice": ') and json.loads(second) == dict.fromkeys(ADDED)


def test_a_row_that_fails_is_named_and_a_rerun_asks_only_what_is_new(run):
    result = run("in.csv", *TABLE, "-o", "out.csv", code=1, csv=f"text\na\n{'x' * 5000}\nb\n")
    assert "in.csv, line 3: The prompt has" in result.stderr
    before = Path("out.csv").read_text().splitlines()
    assert before[2].endswith("x,,,,,") and stat.S_IMODE(Path("out.csv.progress").stat().st_mode) == 0o600
    saved = Path("out.csv.progress").read_bytes()
    assert run("in.csv", *TABLE, "-o", "out.csv", csv="text\nb\nshort\na\n").asked == ["short"]
    assert Path("out.csv").read_text().splitlines()[1::2] == [before[3], before[1]]
    for other in (["--seed=1"], ["--instructions=Spam?"], [f"--model={ROOT / 'tests/samples/scribe'}"]):
        Path("out.csv.progress").write_bytes(saved)
        assert run("in.csv", *TABLE, "-o", "out.csv", *other).asked == ["b", "short", "a"]


def test_it_goes_on_after_a_kill(run, pair, tmp_path):
    def saved():
        with closing(sqlite3.connect(f"file:{tmp_path}/out.csv.progress?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM answers").fetchone()[0]

    (tmp_path / "in.csv").write_text("\n".join(["text", *map(str, range(40))]))
    # The answers are saved at once, and the process stalls for good in its fourth pass.
    stalling = (
        "import time; from mlx_dgemma.cli import main; from mlx_dgemma.batch import saved_answers as saved;"
        "from mlx_dgemma.engine.runner import Runner; saved._COMMIT_SECONDS, run, passes = -1, Runner.run, [1, 1];"
        "Runner.run = lambda *all: run(*all) if passes and passes.pop() else (open(r'STALLED', 'w'), time.sleep(99));"
        "main()"
    ).replace("STALLED", str(tmp_path / "stalled"))
    flags = [tmp_path / "in.csv", *TABLE, "-o", tmp_path / "out.csv", f"--model={pair.folder}", "--dtype=float32"]
    with subprocess.Popen([sys.executable, "-c", stalling, "decide", *flags], cwd=ROOT) as process:
        try:
            until(lambda: (tmp_path / "stalled").exists() or process.poll() is not None)
            assert "Another run is writing" in run("in.csv", *TABLE, "-o", "out.csv", code=1).stderr
        finally:
            process.kill()
    done = saved()
    assert 0 < done < 40 and not Path("out.csv").exists()
    assert len(run("in.csv", *TABLE, "-o", "out.csv").asked) == 40 - done
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["text"] for row in rows if row["choice"]] == list(map(str, range(40)))
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv", "stalled"]


def test_memory_does_not_grow_with_the_table(run, monkeypatch):
    """The model is left out here. `benchmarks/decisions.py` has it in."""
    answer = Answer(probabilities={"spam": 1.0, "ham": 0.0}, choice="spam", confidence=1.0, coverage=1.0, spread=0.0)
    decision = Decision(answers={"answer": answer}, passes=1, prompt_tokens=1, cached_tokens=0)
    monkeypatch.setattr(Decider, "request", lambda _, state: None)
    monkeypatch.setattr(Engine, "prepare", lambda *_: None)
    monkeypatch.setattr(Engine, "run", lambda _, tasks, size: ((index, decision) for index, _ in enumerate(tasks)))
    monkeypatch.setattr(decisions, "GROUP_ROWS", 16)
    started, peaks = decisions.TableDecider.run, []
    monkeypatch.setattr(decisions.TableDecider, "run", lambda *given: tracemalloc.start() or started(*given))
    for count in (100, 1000):
        run("in.csv", *TABLE, "-o", "out.csv", csv="text\n" + "".join(f"{n:2000}x\n" for n in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 300_000  # the further rows take 1.8 MB


@given(st.text("=+-@ \t\r\n,;\"'1a", min_size=1, max_size=6).filter(str.strip), st.sampled_from(",;\t"))
def test_nothing_that_is_added_can_become_a_formula(name, delimiter):
    questions = read_questions({name: {"type": "choice", "criteria": {name: None, "b": None}}, "z": {"type": "noul"}})
    answer = Answer(probabilities={name: 1.0, "b": 1e-9}, choice=name, confidence=1.0, coverage=1.0, spread=0.0)
    other = Answer(probabilities={"true": 1.0, "false": 0.0}, choice="true", confidence=1.0, coverage=1.0, spread=0.0)
    lines = []
    sheet = Spreadsheet(["text"], delimiter, False, iter(()))
    RowWriter(lines.append, sheet, AnswerColumns(questions, "", True), "").add(
        SheetRow(2, "", [], ["x"]), {name: answer, "z": other}
    )
    for cell in re.split(r"[,;\t\r\n]", "".join(lines)):
        cell = cell.lstrip(' "')
        assert not cell.startswith(tuple("=+-@")) or re.fullmatch(r"[+-]\d+", cell)


@pytest.mark.parametrize(
    ("arguments", "files", "words"),
    [
        (["hi"], {}, "no question"),
        (["hi", "--choices=a"], {}, "from 2 to 255 options"),
        (["hi", "--choices=a,a"], {}, "same name twice"),
        (["hi", "--choices=a,b", "--levels=a,b"], {}, "one of --choices and --levels"),
        (["hi", "--choices=a,b", "-o", "out.csv"], {}, "--output does not apply"),
        (["hi", "--choices=a,b", "--reads=0"], {}, "--reads must be from 1 to 64"),
        (["hi", "--questions=in.json"], {"json": '{"a": {}, "a": {}}'}, "'a' stands twice"),
        (["hi", "--questions=in.json"], {"json": '{"a": {"type": "bool"}}'}, r"in.json: questions\['a'\]: type"),
        (["rows.csv", "--choices=a,b"], {}, "add --column"),
        (["rows.csv", *TABLE], {}, "no file rows.csv"),
        (["in.csv", *TABLE], {"csv": "text\n"}, "no rows"),
        (["in.csv", *TABLE, "--json"], {"csv": "text\na"}, "--json does not apply"),
        (["in.csv", *TABLE, "-o", "in.csv"], {"csv": "text\na"}, "would overwrite"),
        (["in.csv", *TABLE, "-o", "out.jsonl"], {"csv": "text\na"}, "End --output with .csv"),
        (["in.json", *TABLE, "-o", "out.json"], {"json": '[{"text": "a"}]'}, "End --output with .jsonl"),
        (
            ["in.jsonl", "--column=a", "--questions=in.json", "-o", "in.json"],
            {"jsonl": '{"a": "b"}', "json": json.dumps(SPAM)},
            "would overwrite",
        ),
        (["in.csv", *TABLE], {"csv": "text,Choice\na,b"}, "'Choice' already. Add --prefix"),
        (["in.csv", *TABLE], {"csv": "text,id\n" + "a,1\n" * 600 + "a,b,c"}, "line 602 has 3 cells"),
        (["in.jsonl", *TABLE], {"jsonl": '{"text": "a"}\n{"text": "b", "p_ham": 1}'}, "line 2 has a column 'p_ham'"),
        (["in.csv", *TABLE, "-o", "in"], {"csv": "text\na", "progress": "my notes " * 99}, "cut off or damaged"),
    ],
)
def test_bad_input_is_named_before_anything_is_asked(run, arguments, files, words):
    is_usage_error = not files or words.startswith("--json")
    code = 2 if is_usage_error and not words.startswith(("--reads", "no file")) else 1
    result = run(*arguments, code=code, **files)
    assert re.search(words, result.stderr) and not result.asked
    assert all(Path(f"in.{suffix}").read_text() == content for suffix, content in files.items())
