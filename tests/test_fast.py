"""`fast` mode on a trained model, whose rows settle."""

import pytest

from mlx_dgemma import SamplerConfig, batch_generate, complete, load

from . import scribe

FAST = SamplerConfig(fast=True)


@pytest.fixture(scope="module")
def loaded():
    return load(scribe.FOLDER)


@pytest.fixture
def widths(loaded, monkeypatch):
    """The rows of each step."""
    seen, head = [], loaded[0].network.head
    monkeypatch.setattr(type(loaded[0].network), "head", lambda _, hidden: seen.append(len(hidden)) or head(hidden))
    return seen


@pytest.mark.parametrize("kind", ["count", "replace", "describe"])
def test_it_gives_the_right_answers_from_fewer_rows(loaded, widths, kind):
    rows = []
    for sampler in (SamplerConfig(), FAST):
        for seed in range(3):
            prompt, answer = scribe.draw(kind, seed)
            assert complete(*loaded, prompt, seed=seed, sampler=sampler).text == answer
        rows.append(sum(widths))
        widths.clear()
    assert rows[1] < rows[0]


def test_the_rows_after_an_accepted_end_token_are_dropped(loaded, widths):
    prompt, answer = scribe.count(78)
    assert complete(*loaded, prompt, seed=0, sampler=FAST).text == answer
    assert widths[0] == scribe.CANVAS and widths[-1] <= 4


def test_partial_passes_keep_their_logprobs_and_share_a_batch(loaded, widths):
    prompts = [scribe.count(start).prompt for start in (55, 75)]
    alone = [complete(*loaded, prompt, seed=1, sampler=FAST, logprobs=1) for prompt in prompts]
    assert min(widths) < scribe.CANVAS
    assert all([each.top[0][0] for each in reply.logprobs] == reply.tokens for reply in alone)
    assert batch_generate(*loaded, prompts, seed=[1, 1], sampler=FAST).texts == [reply.text for reply in alone]
