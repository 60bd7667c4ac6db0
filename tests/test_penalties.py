"""`logit_bias` and the penalties, and what people who come from mlx-lm are told."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from transformers import RepetitionPenaltyLogitsProcessor

from mlx_dgemma import complete, stream_generate
from mlx_dgemma.model.transformer import softcapped
from mlx_dgemma.sampling.penalties import WIDE_SOFTCAP, Penalties, adjusted

from .test_auto import cheap_canvases  # noqa: F401
from .test_causal import CAUSAL, written

tokens = st.lists(st.integers(0, 15), max_size=12)
penalty = st.floats(-2, 2)


@settings(max_examples=40)
@given(
    tokens,
    tokens,
    tokens,
    st.dictionaries(st.integers(0, 15), st.floats(-100, 100)),
    st.floats(0.5, 2),
    penalty,
    penalty,
)
def test_each_row_is_adjusted_as_if_the_guess_before_it_were_written(
    prompt, reply, guess, bias, repetition, presence, frequency
):
    penalties = Penalties(np.array([3, *prompt]), bias | {0: 1.0}, repetition, presence, frequency)
    penalties.observe(reply)
    logits = mx.array(np.random.default_rng(0).normal(0, 30, (len(guess) + 1, 32))).astype(mx.bfloat16)
    found = softcapped(adjusted(logits, 30.0, *map(mx.array, penalties.adjustment(guess))), WIDE_SOFTCAP)
    for row, capped in enumerate(np.array(softcapped(logits, 30.0))):
        text = [*reply, *guess[:row]]
        theirs = RepetitionPenaltyLogitsProcessor(repetition)
        expected = theirs(torch.tensor([[3, *prompt, *text]]), torch.tensor(capped[None]))[0].numpy()
        for token in range(32):
            expected[token] += (
                (bias | {0: 1.0}).get(token, 0) - presence * (token in text) - frequency * text.count(token)
            )
        np.testing.assert_allclose(found[row], expected, atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.8}, {"presence_penalty": -2}, {"frequency_penalty": -0.5, "logit_bias": {"40": 3}}],
    ids=str,
)
def test_a_guess_never_changes_a_reply_under_penalties(pair, monkeypatch, options):
    base = {"seed": 3, "max_tokens": 24, "temperature": 1.0, "top_k": 30}
    plain, _ = written(pair, "hi", speculate=False, **base, **options)
    assert plain != written(pair, "hi", speculate=False, **base)[0]
    encode = pair.tokenizer.encode_text
    monkeypatch.setattr(pair.tokenizer, "encode_text", lambda text: plain if text == "P" else encode(text))
    guessed, reply = written(pair, "hi", prediction="P", **base, **options)
    assert guessed == plain and reply.speculated_tokens > len(plain) / 2


def test_a_bias_forces_or_bans_a_token_and_leaves_the_logprobs_alone(pair):
    options = CAUSAL | {"temperature": 0, "max_tokens": 3, "logprobs": 2}
    plain = complete(*pair[2:], "hi", **options)
    first, second = plain.logprobs[0].top
    assert complete(*pair[2:], "hi", logit_bias={77: 100}, **options).tokens == [77] * 3
    banned = complete(*pair[2:], "hi", logit_bias={first[0]: -100}, **options).logprobs[0]
    assert (banned.token, banned.logprob) == pytest.approx(second)


def test_auto_takes_no_canvas_that_would_pass_a_bias_by(pair, cheap_canvases):  # noqa: F811
    options = {"decoding": "auto", "max_tokens": 28, "temperature": 9, "speculate": False, "seed": 0}
    assert complete(*pair[2:], "hi", presence_penalty=0, repetition_penalty=1, logit_bias={}, **options).canvases
    assert not complete(*pair[2:], "hi", logit_bias={77: 1}, **options).denoising_steps


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"presence_penalty": 1}, "presence_penalty is for causal"),
        ({"logit_bias": {5: 1}}, "logit_bias is for causal"),
        (CAUSAL | {"logit_bias": {512: 1}}, "token id in logit_bias must be from 0 to 511"),
        (CAUSAL | {"logit_bias": {"the": 1}}, "token id in logit_bias"),
        (CAUSAL | {"logit_bias": {5: 101}}, "from -100 to 100"),
        (CAUSAL | {"logit_bias": [5]}, "dict of token id"),
        (CAUSAL | {"frequency_penalty": float("nan")}, "from -2 to 2"),
        (CAUSAL | {"repetition_penalty": 0}, "above 0"),
        ({"sampler": make_sampler(temp=0.7)}, "temperature=.*decoding="),
        ({"logits_processors": make_logits_processors(repetition_penalty=1.1)}, "repetition_penalty="),
        ({"temp": 0.7}, "temperature="),
        ({"draft_model": object()}, "prediction="),
        ({"prompt_cache": [object()]}, r"PromptCache\(\)"),
    ],
)
def test_bad_input_and_mlx_lms_options_are_told_our_way(pair, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        stream_generate(*pair[2:], "hi", **options)
