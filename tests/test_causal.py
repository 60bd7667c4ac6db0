"""Causal tokens, speculation and probabilities, on random checkpoints against `transformers`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma import PromptCache, SamplerConfig, batch_generate, canvas_logits, complete, generate, score
from mlx_dgemma import stream_generate as stream
from mlx_dgemma.engine.responses import join
from mlx_dgemma.model.segments import CausalSegment
from mlx_dgemma.sampling.causal import position_noise
from mlx_dgemma.sampling.speculation import Speculator

from .checkpoints import END_TOKENS
from .oracle import TOLERANCE, as_numpy, random_ids
from .runners import script_replies
from .test_batching import PICTURE, finish, first_pass, new_engine, passes, start  # noqa: F401

CAUSAL = {"decoding": "causal", "retry_empty": False}


@torch.no_grad()
def reference_logprobs(reference, tokens):
    """The encoder with the head: a row for each token, of the one after it."""
    hidden = reference.model.encoder(input_ids=torch.tensor([tokens])).last_hidden_state[0]
    return torch.log_softmax(30 * torch.tanh(reference.lm_head(hidden) / 30), -1).numpy()


def written(pair, prompt, **options):
    """Every position, with the padding that a response leaves out."""
    task = start(engine := new_engine(pair), prompt, **CAUSAL | options)
    return task.context.written, join(outcome for _, outcome in finish(engine))


@pytest.mark.parametrize("shape", ["plain", "odd"])
def test_at_temperature_0_the_tokens_are_the_references_past_the_window(build_pair, shape, each_path):
    pair, prompt = build_pair(shape), random_ids(1, 9)
    tokens, reply = written(pair, prompt, temperature=0, max_tokens=30, logprobs=3)
    expected = reference_logprobs(pair.reference, prompt + tokens)[len(prompt) - 1 : -1]
    assert len(tokens) == 30 and tokens == expected.argmax(-1).tolist()
    assert [each.token for each in reply.logprobs] == reply.tokens
    for each, row in zip(reply.logprobs, expected[np.array(tokens) != 0], strict=True):
        assert [token for token, _ in each.top] == np.argsort(-row)[:3].tolist()
        assert each.logprob == pytest.approx(row.max(), abs=TOLERANCE) == each.top[0][1]


def test_score_is_the_references_over_several_passes(pair):
    prompt, continuation = random_ids(2, 1), random_ids(3, 300)
    result = score(*pair[2:], prompt, continuation, logprobs=1)
    expected = reference_logprobs(pair.reference, prompt + continuation)[:-1]
    np.testing.assert_allclose(result.logprobs, expected[np.arange(300), continuation], atol=TOLERANCE)
    assert result.total == sum(result.logprobs)
    assert [each.top[0][0] for each in result.tokens] == expected.argmax(-1).tolist()


def test_score_keeps_markers_in_text_as_text_unless_raw(pair):
    assert len(score(*pair[2:], "a", "<turn|>").logprobs) == 7
    assert len(score(*pair[2:], "a", "<turn|>", raw=True).logprobs) == 1


@pytest.mark.parametrize(
    ("continuation", "options", "words"),
    [
        ("", {}, "continuation is empty"),
        ([9999], {}, "token id"),
        ([5] * 4096, {}, "fit after"),
        ("a", {"seed": 0}, "seed"),
    ],
)
def test_score_names_bad_input(pair, continuation, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        score(*pair[2:], "hi", continuation, **options)


@pytest.mark.parametrize("rule", [{"temperature": 0}, {"temperature": 1.5}, {"top_p": 0.9, "top_k": 40, "min_p": 0.01}])
def test_a_guess_changes_the_passes_and_never_the_reply(pair, monkeypatch, rule):
    options = {"seed": 3, "max_tokens": 40, **rule}
    plain, alone = written(pair, "hi", speculate=False, **options)
    assert (alone.causal_passes, alone.speculated_tokens) == (len(plain), 0)
    edited = [*plain[:9], 77, *plain[9:25], *plain[27:]]  # an insertion and a deletion
    encode = pair.tokenizer.encode_text
    monkeypatch.setattr(pair.tokenizer, "encode_text", lambda text: edited if text == "P" else encode(text))
    guessed, reply = written(pair, "hi", prediction="P", **options)
    assert guessed == plain
    assert reply.causal_passes + reply.speculated_tokens == len(plain) > 2 * reply.causal_passes


@given(st.integers(0, 10**6), st.integers(1, 20), st.integers(0, 19))
def test_a_positions_noise_is_the_same_in_any_pass(position, rows, offset):
    key = np.array([1, 2], np.uint64)
    run, row = position_noise(key, position, rows), offset % rows
    assert (run[row] == position_noise(key, position + row, 1)[0]).all()
    assert ((run >= 0) & (run < 1)).all() and len(set(run.flat)) == 2 * rows


few_tokens = st.lists(st.integers(0, 3), max_size=40)


@settings(max_examples=40)
@given(few_tokens.filter(bool), few_tokens, few_tokens, st.integers(0, 70))
def test_a_guess_is_always_a_run_of_what_was_seen(prompt, draft, reply, limit):
    speculator = Speculator(np.array(prompt))
    speculator.offer(draft)
    for length, token in enumerate(reply, 1):
        speculator.observe([token])
        guess = bytes(speculator.guess(limit, lambda rows: 1.0))
        assert len(guess) <= limit and (guess in bytes(draft) or guess in bytes(prompt + reply[:length]))


def test_a_seed_fixes_a_causal_reply_and_the_default_temperature_is_t_min(pair):
    def reply(**options):
        return complete(*pair[2:], "hi", max_tokens=8, **CAUSAL, **options).tokens

    assert reply(seed=1, temperature=2) == reply(seed=1, sampler=SamplerConfig(t_min=2, t_max=2)) != reply(seed=1)
    assert reply(seed=1, temperature=2) != reply(seed=2, temperature=2)
    assert reply(temperature=2, top_k=1) == reply(temperature=2, min_p=1) == reply(temperature=2, top_p=1e-6)


def test_causal_rows_and_canvases_share_passes_and_each_reply_stays_the_same(pair, passes):  # noqa: F811
    prompts = ["hi", [{"role": "user", "content": [PICTURE]}], [2], "a longer question, past the window"]
    unlike = {"decoding": ["causal", "causal", "causal", "diffusion"], "temperature": [1.0, None, 0, None]}
    together = batch_generate(*pair[2:], prompts, seed=5, max_tokens=6, logprobs=0, **unlike).responses
    assert any(sum(isinstance(each, CausalSegment) for each in segments) == 3 < len(segments) for segments in passes)
    for index, reply in enumerate(together):
        own = {name: values[index] for name, values in unlike.items()}
        alone = complete(*pair[2:], prompts[index], seed=5, max_tokens=6, logprobs=0, **own)
        assert reply.tokens == alone.tokens
        assert [each.logprob for each in reply.logprobs] == pytest.approx(
            [each.logprob for each in alone.logprobs], abs=1e-4
        )


def test_a_snapshot_serves_causal_replies_that_branch_from_it(pair):
    store, options = PromptCache(), {"max_tokens": 30, "temperature": 2, **CAUSAL}
    replies = [complete(*pair[2:], "hi", seed=seed, prompt_cache=store, **options) for seed in (1, 2, 1)]
    assert replies[2].cached_tokens == replies[2].prompt_tokens - 1
    assert replies[0].tokens == replies[2].tokens == complete(*pair[2:], "hi", seed=1, **options).tokens


def test_it_streams_a_thought_text_and_a_call_token_by_token(pair, monkeypatch):
    script_replies(monkeypatch, pair, "<|channel>thought\nhm\n<channel|>Né!<|tool_call>call:f{n:2}<tool_call|><turn|>")
    tools = [{"type": "function", "function": {"name": "f"}}]
    responses = list(stream(*pair[2:], "hi", tools=tools, speculate=False, drafts=True, **CAUSAL))
    reply = join(responses)
    assert [len(response.tokens) for response in responses] == [1] * len(reply.tokens) + [0]
    assert (reply.reasoning, reply.text, reply.tool_calls[0].arguments) == ("hm", "Né!", {"n": 2})
    assert (reply.finish_reason, reply.denoising_steps, reply.causal_passes) == ("tool_calls", 0, len(responses))


@pytest.mark.parametrize(
    ("options", "text", "reason"), [({"stop": "ef"}, "abcd", "stop"), ({"max_tokens": 3}, "abc", "length")]
)
def test_a_run_of_guessed_tokens_is_cut_exactly(pair, monkeypatch, options, text, reason):
    script_replies(monkeypatch, pair, "abcdefgh<turn|>")
    reply = complete(*pair[2:], "hi", prediction="abcdefgh", logprobs=0, **CAUSAL, **options)
    assert (reply.text, reply.finish_reason, len(reply.logprobs)) == (text, reason, len(reply.tokens))
    assert reply.speculated_tokens


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
def test_a_turn_that_ends_inside_a_thought_goes_on_to_an_answer_once(pair, monkeypatch, decoding):
    script_replies(monkeypatch, pair, "<|channel>thought\nI now know the weather.<turn|>Sunny.<turn|>")
    reply = complete(*pair[2:], "hi", decoding=decoding)
    assert (reply.reasoning, reply.text, reply.retried) == ("I now know the weather.", "Sunny.", True)
    assert complete(*pair[2:], "hi", decoding=decoding, retry_empty=False).text == ""


def test_in_diffusion_temperature_0_takes_the_likeliest_and_repeats(pair):
    def drafts(**options):
        return [each.draft for each in stream(*pair[2:], "hi", max_tokens=16, drafts=True, **options) if each.draft]

    greedy, sampled = drafts(temperature=0), drafts(seed=0)
    assert greedy == drafts(temperature=0.0) and greedy[0] == sampled[0]  # the entropies keep their schedule
    engine = new_engine(pair)
    request = start(engine, "hi", temperature=0, sampler=SamplerConfig(entropy_bound=1e6, t_max=5))
    first_pass(engine)
    canvas = request.next_steps[0].state.canvas
    assert canvas.tokens.tolist() == canvas.likeliest


def test_in_diffusion_logprobs_are_the_last_steps_at_temperature_1(pair):
    engine, prompt = new_engine(pair), random_ids(4, 5)
    start(engine, prompt, logprobs=2, sampler=SamplerConfig(max_denoising_steps=1))
    ((_, reply),) = finish(engine)
    noise = np.random.default_rng(0).integers(0, 512, 16, dtype=np.int32)
    expected = torch.log_softmax(torch.tensor(as_numpy(canvas_logits(pair.model, prompt, noise))), -1).max(-1)
    kept = [(int(token), float(value)) for value, token in zip(*expected, strict=True) if token not in (0, *END_TOKENS)]
    assert [each.token for each in reply.logprobs] == reply.tokens == [token for token, _ in kept]
    assert [each.logprob for each in reply.logprobs] == pytest.approx([value for _, value in kept], abs=1e-4)


def test_fast_mode_has_a_logprob_for_every_token(pair):
    reply = complete(*pair[2:], "hi", seed=0, max_tokens=16, logprobs=1, sampler=SamplerConfig(fast=True))
    assert reply.tokens and [each.top[0][0] for each in reply.logprobs] == reply.tokens


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decoding": "greedy"}, "decoding must be"),
        ({"temperature": 0.7}, "temperature is for causal.*t_max"),
        ({"prediction": "a"}, "prediction is for causal"),
        ({"speculate": False}, "speculate is for causal"),
        ({"top_k": 0}, "top_k is for causal"),
        (CAUSAL | {"sampler": SamplerConfig(fast=True)}, "fast is for canvases"),
        (CAUSAL | {"sampler": SamplerConfig(t_min=0), "temperature": 1}, "t_min is for canvases"),
        (CAUSAL | {"temperature": float("nan")}, "temperature must"),
        (CAUSAL | {"top_p": 1.5}, "at most 1"),
        (CAUSAL | {"top_p": 0}, "above 0"),
        (CAUSAL | {"prediction": "a", "speculate": False}, "Use one of them"),
        (CAUSAL | {"prediction": [5]}, "prediction"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logprobs": True}, "whole number"),
    ],
)
def test_an_option_that_does_not_apply_is_named_at_the_call(pair, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        stream(*pair[2:], "hi", **options)


def test_generate_refuses_logprobs_that_it_would_lose(pair):
    with pytest.raises(ValueError, match="Use complete"):
        generate(*pair[2:], "hi", logprobs=0)
