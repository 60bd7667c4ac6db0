"""Causal and automatic decoding on a trained model, whose replies have a right answer."""

import pytest

import mlx_dgemma
from mlx_dgemma import PromptCache, batch_generate, complete, score
from mlx_dgemma.config.tuning import Latencies
from mlx_dgemma.sampling import auto

from . import scribe

GREEDY = {"decoding": "causal", "temperature": 0}


@pytest.fixture(scope="module")
def loaded():
    return mlx_dgemma.load(scribe.FOLDER, dtype="float32")


def test_a_causal_batch_counts_edits_and_writes_json(loaded):
    tasks = [scribe.draw(kind, seed) for kind in ("count", "replace", "describe") for seed in range(2)]
    replies = batch_generate(*loaded, [task.prompt for task in tasks], **GREEDY).responses
    assert [(reply.text, reply.finish_reason) for reply in replies] == [(task.answer, "stop") for task in tasks]


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_an_edit_with_its_original_as_the_prediction_takes_fewer_passes(loaded, temperature):
    task = scribe.draw("replace", 0)
    options = {"decoding": "causal", "temperature": temperature, "seed": 1, "max_tokens": 40}
    plain = complete(*loaded, task.prompt, speculate=False, **options)
    guessed = complete(*loaded, task.prompt, prediction=task.prompt.partition(" in ")[2], **options)
    assert guessed.tokens == plain.tokens
    assert guessed.causal_passes + guessed.speculated_tokens == plain.causal_passes
    assert guessed.causal_passes < plain.causal_passes * 2 / 3


def test_auto_hands_a_count_to_canvases_and_it_stays_right(loaded, monkeypatch):
    monkeypatch.setattr(loaded[0], "latencies", Latencies([1, scribe.CANVAS], [10.0, 11.0]))
    monkeypatch.setattr(auto, "SHORT_REPLY", 4)
    task = scribe.count(30)
    reply = complete(*loaded, task.prompt, decoding="auto", temperature=0)
    assert reply.text == task.answer and reply.causal_passes and reply.canvases


@pytest.mark.parametrize("decoding", ["causal", "diffusion"])
def test_a_begun_answer_is_continued(loaded, decoding):
    task = scribe.count(50)
    begun = " ".join(task.answer.split()[: scribe.CANVAS]) + " "
    messages = [{"role": "user", "content": task.prompt}, {"role": "assistant", "content": begun}]
    reply = complete(*loaded, messages, continue_final_message=True, decoding=decoding, temperature=0)
    assert begun + reply.text == task.answer


def test_it_thinks_stops_at_a_string_and_reuses_its_prompt(loaded):
    options = GREEDY | {"enable_thinking": True, "stop": "75", "prompt_cache": PromptCache()}
    first, again = (complete(*loaded, scribe.count(70).prompt, **options) for _ in range(2))
    assert (first.reasoning, first.text) == (again.reasoning, again.text) == (scribe.THOUGHT, "70 71 72 73 74 ")
    assert again.cached_tokens > first.cached_tokens


def test_the_right_continuation_scores_higher(loaded):
    right, wrong = (score(*loaded, scribe.count(70).prompt, text).total for text in ("70 71 72 ", "70 72 71 "))
    assert wrong + 3 < right > -1
