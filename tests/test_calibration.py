"""Fitting temperatures and thresholds, `mlx-dgemma calibrate`, and its file."""

import csv
import json
import math
import re
import stat
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.engine.calibration import QuestionFit, read_calibration, read_calibrations
from mlx_dgemma.measuring.calibrate import fitting
from mlx_dgemma.measuring.calibrate.fitting import Labelled, binomial_cdf, cross_validate, fit, rows_needed
from mlx_dgemma.measuring.calibrate.report import calibration_error, reliability
from mlx_dgemma.text.labelled import find_option
from mlx_dgemma.text.questions import read_questions

from . import scribe
from .samples.make import SAMPLES
from .test_adapters import write_adapter

SAMPLE = SAMPLES / "calibration-1.json"
ANIMAL = {"type": "choice", "instructions": "Which animal?", "criteria": {"cat": None, "dog": None}}
FLAGS = ["--column=text", "--label-column=gold", "--instructions=Which animal?", "--choices=cat,dog", "-o", "c.json"]


def draw(seed, count, distortion=0.0):
    """An overconfident model's rows, and their true probabilities. No temperature undoes a `distortion`."""
    random = np.random.default_rng(seed)
    logits = 3 * random.standard_normal((count, 3))
    truth = QuestionFit(1).apply(np.exp(logits))
    labels = (truth.cumsum(axis=1) < random.random((count, 1))).sum(axis=1)
    seen = logits + distortion * random.standard_normal((count, 3))
    return Labelled(QuestionFit(1 / 2.5).apply(np.exp(seen)), labels), truth


def test_the_temperature_is_found_and_mends_the_calibration_error():
    rows, _ = draw(0, 4000)
    assert fit(rows, None).temperature == pytest.approx(2.5, rel=0.07)
    calibrated, is_answered = cross_validate(rows, None)
    assert calibration_error(reliability(rows)) > 0.08 and is_answered.all()
    assert calibration_error(reliability(Labelled(calibrated, rows.labels))) < 0.025


def test_rows_that_are_all_right_fit_no_certainty():
    rows = Labelled(np.tile([0.7, 0.3], (98, 1)), np.zeros(98, int))
    assert fit(rows, None).apply(rows.probabilities)[0] == pytest.approx([0.99, 0.01], abs=1e-3)


def held_in_200_draws(distortion):
    """How often the true error of the answers is within the bound, and the mean share that is answered."""
    everyone, truth = draw(1000, 20_000, distortion)
    errors = 1 - truth[np.arange(len(truth)), everyone.probabilities.argmax(axis=1)]
    held, shares = 0, []
    for seed in range(200):
        fitted = fit(draw(seed, 600, distortion)[0], 0.1)
        is_answered = fitted.answers(fitted.apply(everyone.probabilities))
        held += errors[is_answered].sum() <= 0.1 * is_answered.sum()
        shares.append(is_answered.mean())
    return held, np.mean(shares)


@pytest.mark.parametrize(("distortion", "least_share"), [(0, 0.5), (1, 0.25)])
def test_the_error_bound_holds_as_often_as_promised_and_not_by_abstaining_always(distortion, least_share):
    held, share = held_in_200_draws(distortion)
    assert held >= 190 and share > least_share


def test_a_threshold_without_a_margin_would_fail_that_test(monkeypatch):
    monkeypatch.setattr(fitting, "binomial_cdf", lambda errors, rows, chance: float(errors > chance * rows))
    assert held_in_200_draws(0)[0] < 150


def test_no_row_is_scored_by_a_fit_that_saw_its_label():
    rows, _ = draw(0, 200)
    before, changed = cross_validate(rows, None)[0], rows.labels.copy()
    changed[0] = rows.probabilities[0].argmin()
    is_same = (cross_validate(Labelled(rows.probabilities, changed), None)[0] == before).all(axis=1)
    assert is_same[0] and is_same.sum() == 40


def test_the_binomial_tail_and_the_fewest_rows():
    assert binomial_cdf(3, 40, 0.2) == pytest.approx(sum(math.comb(40, k) * 0.2**k * 0.8 ** (40 - k) for k in range(4)))
    assert (binomial_cdf(0, 0, 0.1), binomial_cdf(5, 5, 0.1)) == (1, pytest.approx(1))
    for max_error in (0.01, 0.05):
        needed = rows_needed(max_error)
        perfect = Labelled(np.tile([0.9, 0.1], (needed, 1)), np.zeros(needed, int))
        assert cross_validate(perfect, max_error)[1].all()
        assert not cross_validate(perfect.of(np.arange(needed - 3)), max_error)[1].any()


@pytest.mark.parametrize(
    ("question", "cells"),
    [
        ({"type": "noul"}, {"Yes ": 0, True: 0, "1.0": 0, "FALSE": 1, "0": 1, "maybe": None}),
        ({"type": "choice", "criteria": {"a": "", "Café": "", "A": ""}}, {"cafe\u0301 ": 1, "A": 2, " a": None}),
        ({"type": "score", "criteria": ["calm", "angry"]}, {"Angry": 1, 0: 0, "1,0": 1, "2": None}),
        ({"type": "score", "criteria": ["1", "2", "3"]}, {"1": 0, 3.0: 2, "0": None}),
    ],
)
def test_labels_are_read_as_people_write_them(question, cells):
    (read,) = read_questions({"a": question}).values()
    for cell, number in cells.items():
        if number is None:
            with pytest.raises(ValueError, match="not one of the options"):
                find_option(read, cell)
        else:
            assert find_option(read, cell) == number


@pytest.fixture(scope="module")
def loaded():
    return mlx_dgemma.load(scribe.FOLDER, dtype="float32")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *flags, rows=None, code=0):
        if rows is not None:
            Path("rows.csv").write_text("".join(f"{text};{label}\n" for text, label in [("Text", "Gold"), *rows]))
        arguments = [command, "rows.csv", f"--model={scribe.FOLDER}", "--dtype=float32", *flags]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == code and isinstance(result.exception, SystemExit | None), result.output
        return result

    return run


def test_the_command_fits_reports_and_draws_and_decide_takes_its_file(run, loaded):
    texts = [f"{scribe.WORDS[number % 8]} {number}" for number in range(90)]
    raw = [each.answers["a"] for each in mlx_dgemma.batch_decide(*loaded, texts, {"a": ANIMAL}, reads=1)]
    median = np.median([answer.confidence for answer in raw])
    # The model is right about its surer half, and wrong about the other.
    labels = [each.choice if each.confidence > median else {"cat": "DOG", "dog": "CAT"}[each.choice] for each in raw]
    rows = [*zip(texts, labels, strict=True), ("no label", "")]
    result = run("calibrate", *FLAGS, "--max-error=0.3", "--reads=1", rows=rows)
    assert re.search(r"Labelled rows +90\nAccuracy +50.0%\n", result.stdout) and "left out 1 row with" in result.stderr
    assert re.search(r"before +0\.\d+\nCalibration error after +0\.\d+\n.*\nShare answered +\d", result.stdout)
    plot = ElementTree.parse("c.reliability.svg").getroot()
    assert len(plot.findall(".//{*}polyline")) == 2 and stat.S_IMODE(Path("c.json").stat().st_mode) == 0o600

    fitted = read_calibration("c.json").questions["answer"].fit
    written = list(
        csv.DictReader(run("decide", "--column=text", "--calibration=c.json").stdout.split("\n"), delimiter=";")
    )
    assert {row["abstained"] for row in written[:90]} == {"true", "false"}
    for row, answer in zip(written, raw, strict=False):
        weights = np.array(list(answer.probabilities.values())) ** (1 / fitted.temperature)
        assert float(row["p_cat"]) == pytest.approx(weights[0] / weights.sum(), abs=1e-4)
        assert row["choice"] == ("" if row["abstained"] == "true" else answer.choice)
        assert row["choice"] or answer.confidence <= median


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([("a", "cat")] * 49, [], "too few labelled rows: 49, where a temperature needs at least 50"),
        ([("a", "cat")] * 100, ["--max-error=0.05"], "100, where an error of at most 0.05 needs at least 112"),
        ([("a", "cat"), ("b", "cow")], [], "line 3: the label 'cow' is not one of the options \\('cat', 'dog'\\)"),
        ([("a", "")], [], "no row with both"),
    ],
)
def test_too_few_rows_and_bad_labels_are_named(run, rows, flags, words):
    assert re.search(words, run("calibrate", *FLAGS, *flags, rows=rows, code=1).stderr)
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--questions=q.json", "--label-column=gold", "-o", "q.json"], 1, "would overwrite"),
        (["--questions=q.json", "--label-column=Text", "-o", "c.json"], 2, "both the text and its right answer"),
        ([*FLAGS, "--plot=plot.png"], 2, "End --plot with .svg"),
        ([*FLAGS, "--max-error=nan"], 1, "--max-error must be a finite number"),
    ],
)
def test_flags_that_would_lose_a_file_or_mislead_are_refused(run, flags, code, words):
    Path("q.json").write_text(json.dumps({"a": ANIMAL}))
    assert words in run("calibrate", "--column=text", *flags, rows=[("a", "cat")] * 50, code=code).stderr


def test_other_questions_are_refused_before_the_model_is_looked_for(run):
    flags = ["--column=text", "--choices=a,b", f"--calibration={scribe.FOLDER.parent / 'calibration-1.json'}"]
    assert "other questions" in run("decide", *flags, "--model=./nowhere", rows=[("a", "cat")], code=1).stderr


def test_it_says_so_where_no_threshold_keeps_the_bound(run, loaded):
    rows = [("a", "cat"), ("a", "dog")] * 30
    assert "every answer abstains" in run("calibrate", *FLAGS, "--max-error=0.1", "--reads=1", rows=rows).stdout
    assert mlx_dgemma.decide(*loaded, "b", {"a": ANIMAL}, calibration="c.json").answers["a"].abstained


def test_a_file_of_format_1_applies_under_any_id(loaded):
    stored = json.loads(SAMPLE.read_text())["questions"]["answer"]["fit"]
    plain = mlx_dgemma.decide(*loaded, "cat", {"x": ANIMAL}, reads=1).answers["x"]
    (decision,) = mlx_dgemma.batch_decide(*loaded, ["cat"], {"x": ANIMAL}, calibration=SAMPLE)
    weights = np.array(list(plain.probabilities.values())) ** (1 / stored["temperature"])
    assert list(decision.answers["x"].probabilities.values()) == pytest.approx(weights / weights.sum(), abs=1e-5)
    assert decision.answers["x"].abstained == (weights.max() / weights.sum() < stored["threshold"])


def test_anothers_file_is_refused(loaded, pair, tmp_path):
    def refused(words, model=loaded, questions=None, change=dict, **options):
        (tmp_path / "c.json").write_text(json.dumps(change(json.loads(SAMPLE.read_text()))))
        with pytest.raises(ValueError, match=words):
            mlx_dgemma.decide(*model, "a", questions or {"a": ANIMAL}, calibration=tmp_path / "c.json", **options)

    refused("other weights or another adapter, those of scribe", pair[2:])
    refused("other questions", questions={"a": ANIMAL | {"criteria": {"dog": None, "cat": None}}})
    refused("other questions", questions={"a": ANIMAL, "b": {"type": "noul"}})
    refused("another number of reads", reads=4)
    refused("newer mlx-dgemma", change=lambda content: content | {"format_version": 2})
    refused("prompt of another release", change=lambda content: content | {"form_version": 0})
    refused("damaged", change=lambda content: content | {"questions": {}})
    refused("not an mlx-dgemma calibration", change=lambda _: {"a": ANIMAL})
    with pytest.raises(ValueError, match="same questions"):
        read_calibrations([SAMPLE, SAMPLE])


def test_an_adapter_changes_the_fingerprint(pair, tmp_path):
    write_adapter(tmp_path / "adapter", pair.folder)
    adapted, _ = mlx_dgemma.load(pair.folder, adapter_path=tmp_path / "adapter", lazy=True)
    assert pair.model.fingerprint == mlx_dgemma.load(pair.folder, lazy=True)[0].fingerprint != adapted.fingerprint
