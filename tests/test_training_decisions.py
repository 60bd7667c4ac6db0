"""`finetune` on a labelled table."""

import json

import numpy as np
import pytest

import mlx_dgemma
from mlx_dgemma.text.labelled import LabelledRow
from mlx_dgemma.text.questions import read_questions
from mlx_dgemma.training.batches import draw_training, make_batch
from mlx_dgemma.training.decisions import encode_decisions
from mlx_dgemma.training.loss import measure

from . import scribe
from .runners import Watching, give_runner
from .test_calibration import ANIMAL
from .test_decide import QUESTIONS
from .test_training_runs import finetune, rehearse

TABLE = ["--column", "text", "--label-column", "gold", "--instructions", "Which animal?", "--choices", "cat,dog"]


def test_the_loss_is_that_of_the_labels_as_decide_reads_them(pair, monkeypatch):
    watch, config = give_runner(monkeypatch, Watching()), pair.model.config
    answers = mlx_dgemma.decide(*pair[2:], "<turn|> hi", QUESTIONS, reads=1).answers
    (work,) = watch.works
    row = LabelledRow("here", "<turn|> hi", {"team": 2, "anger": 1})
    dataset = encode_decisions([row], read_questions(QUESTIONS), config, pair.tokenizer, 4096)
    noised, read = draw_training(dataset.examples, config, 0, 0), work.steps[0].tokens
    assert noised.tokens[: noised.start].tolist() == work.tokens and not noised.conditioned
    assert np.flatnonzero(noised.canvas != read).tolist() == [start for start, _ in work.steps[0].blanks]
    assert list(dataset.notes) == ["'spam' has no label, and is not trained."]

    batch = make_batch([noised._replace(canvas=read)])
    right = [
        answers[name].probabilities[option] * answers[name].coverage
        for name, option in (("team", "sales"), ("anger", "1"))
    ]
    assert float(measure(pair.model.network, batch)[1]) == pytest.approx(-np.log(right).mean(), abs=1e-3)
    assert (np.array(batch.causal.weights) == 0).sum() == 1  # the token that stands in for the missing label


def test_an_adapter_learns_a_table(tmp_path):
    (tmp_path / "rows.csv").write_text("\ufeffText;Gold\nowl;Dog\nant;dog\nbee;\n")
    flags = ["--model", scribe.FOLDER, "--data", tmp_path / "rows.csv", *TABLE, "--output", tmp_path / "out"]
    shown = rehearse(*flags)
    assert "<channel|>q1: ⟦B⟧<turn|><pad>" in shown and "2 rows, 2 replies" in shown and "in 2 canvases" in shown
    recipe = ["--iters=8", "--warmup-steps=1", "--learning-rate=2e-2", "--grad-accumulation-steps=1", "--mask-prompt"]
    result = finetune(*flags, *recipe, "--valid-data", tmp_path / "rows.csv")
    assert "left out 1 row" in result.stderr and "mlx-dgemma decide --adapter-path" in result.stderr
    before, after = (
        mlx_dgemma.decide(*mlx_dgemma.load(scribe.FOLDER, adapter_path=path), "owl", {"a": ANIMAL}).answers["a"]
        for path in (None, tmp_path / "out")
    )
    assert after.choice == "dog" and after.coverage > 100 * before.coverage
    finetune(
        *flags, *recipe, "--valid-data", tmp_path / "rows.csv", "--resume", "--choices=dog,cat", error="training data"
    )


def test_a_table_without_its_flags_and_a_long_row_are_named(tmp_path):
    (tmp_path / "rows.csv").write_text("text,gold\nowl,dog\n")
    (tmp_path / "q.json").write_text(json.dumps({"gold": ANIMAL, "size": {"type": "noul"}}))
    flags = ["--model", scribe.FOLDER, "--data", tmp_path / "rows.csv", "--output", tmp_path / "out"]
    finetune(*flags, error="add --column")
    finetune(*flags, "--column=text", error="no question")
    finetune(*flags, "--column=text", "--choices=a,b", error="--label-column gold")
    finetune(*flags, "--column=text", "--questions", tmp_path / "q.json", error="no column 'size'")
    finetune(*flags, "--column=text", "--questions", tmp_path / "q.json", "--label-column=x", error="ID=COLUMN")
    finetune(*flags, *TABLE, "--max-seq-length=100", error="line 2: it takes")
