"""What a follow-up turn reuses, and that reuse changes nothing."""

import numpy as np
import pytest
from PIL import Image

import mlx_dgemma
from mlx_dgemma import PromptCache, SamplerConfig
from mlx_dgemma.engine import ledger
from mlx_dgemma.model import cache as cache_module
from mlx_dgemma.model.memory import global_bytes, key_value_bytes, window_bytes

from .oracle import random_ids

SYSTEM = {"role": "system", "content": "You answer briefly, and in plain words."}
ONE_STEP = SamplerConfig(max_denoising_steps=1)


def turn(role, content):
    return {"role": role, "content": content}


def first_step(pair, messages, **options):
    stream = mlx_dgemma.stream_generate(*pair[2:], messages, drafts=True, seed=0, sampler=ONE_STEP, **options)
    return next(stream)


def cached_tokens(pair, messages, store, **options):
    """Also checks the step against a cold start's. Each entropy depends on all of a row's logits."""
    warm, cold = first_step(pair, messages, prompt_cache=store, **options), first_step(pair, messages, **options)
    assert warm.draft.tokens == cold.draft.tokens
    np.testing.assert_allclose(warm.draft.entropy, cold.draft.entropy, atol=5e-5)
    assert (cold.cached_tokens, warm.prompt_tokens) == (0, cold.prompt_tokens)
    return warm.cached_tokens, warm.prompt_tokens


@pytest.mark.parametrize("thinking", [False, True])
def test_each_turn_prefills_only_the_last_reply_and_the_new_message(pair, thinking):
    store, messages, earlier = PromptCache(), [SYSTEM], 0
    for number in range(4):  # far past the window of 24
        messages.append(turn("user", f"question {number}"))
        cached, total = cached_tokens(pair, messages, store, enable_thinking=thinking)
        assert cached == earlier
        assert cached_tokens(pair, messages, store, enable_thinking=thinking) == (total, total)  # a retry
        messages.append(turn("assistant", f"answer {number}"))
        earlier = total


def test_a_prompt_ending_in_an_empty_thought_is_reused_up_to_the_models_turn(folder, pair):
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text() + "{{ '<|channel>thought\\n<channel|>' if add_generation_prompt }}")
    pair = pair._replace(tokenizer=mlx_dgemma.load(folder, lazy=True)[1])
    store, messages = PromptCache(), [turn("user", "one")]
    cached_tokens(pair, messages, store)
    cached, _ = cached_tokens(pair, [*messages, turn("assistant", "two"), turn("user", "three")], store)
    assert cached == len(pair.tokenizer.apply_chat_template(messages)) + len(
        pair.tokenizer.encode("<|turn>model\n", add_special_tokens=False)
    )


def test_the_system_turn_outlasts_a_long_conversation(pair):
    store, messages = PromptCache(), [SYSTEM]
    for number in range(6):
        first_step(pair, [*messages, turn("user", "more")], prompt_cache=store)
        messages += [turn("user", "more"), turn("assistant", str(number))]
    assert len(store.snapshots.copy()) == 5
    cached, _ = cached_tokens(pair, [SYSTEM, turn("user", "something else")], store)
    assert cached >= len(pair.tokenizer.apply_chat_template([SYSTEM]))


def test_snapshots_share_the_global_layers_blocks(pair, monkeypatch):
    monkeypatch.setattr(cache_module, "BLOCK_TOKENS", 64)
    store, config = PromptCache(), pair.model.config.text
    for length in (400, 500, 600):
        first_step(pair, [40] * length, prompt_cache=store)
    windows = window_bytes(config, pair.model.network.dtype, 400 + 500 + 600, lookback=1500)
    assert store.nbytes == global_bytes(config, pair.model.network.dtype, 600 + 400 % 64 + 500 % 64) + windows
    store.clear()
    assert store.nbytes == 0


def test_the_bound_holds_and_the_least_recently_used_goes_first(pair):
    one = key_value_bytes(pair.model.config.text, pair.model.network.dtype, 50, lookback=50)
    store = PromptCache(max_bytes=2 * one)
    for token in (40, 41, 40, 42):
        first_step(pair, [token] * 50, prompt_cache=store)
        assert store.nbytes <= store.max_bytes
    first_step(pair, [43] * 500, prompt_cache=store)  # too large to keep, so it pushes nothing out
    assert [first_step(pair, [token] * 50, prompt_cache=store).cached_tokens for token in (40, 42, 41)] == [50, 50, 0]
    with pytest.raises(ValueError, match="max_bytes"):
        PromptCache(max_bytes=-1)


def test_another_models_keys_are_never_served(pair, build_pair):
    store = PromptCache()
    first_step(pair, "hello", prompt_cache=store)
    assert cached_tokens(build_pair(embedding_std=1.0), "hello", store)[0] == 0


def test_an_image_in_a_later_turn_reuses_the_prefix_and_no_other_images_keys(pair):
    def asking_about(colour):
        parts = [{"type": "image", "image": Image.new("RGB", (40, 30), colour)}, {"type": "text", "text": "And this?"}]
        return [*opening, turn("assistant", "Hello."), turn("user", parts)]

    store, opening = PromptCache(), [SYSTEM, turn("user", "Hi")]
    _, before = cached_tokens(pair, opening, store)
    cached, with_image = cached_tokens(pair, asking_about("red"), store)
    assert cached == before
    image = pair.tokenizer.apply_chat_template(asking_about("blue")).index(pair.model.config.vision.image_token)
    assert cached_tokens(pair, asking_about("blue"), store) == (image + 1, with_image)  # and its opening marker
    third = [*asking_about("red"), turn("assistant", "Red."), turn("user", "Sure?")]
    assert cached_tokens(pair, third, store)[0] == with_image


def hits(pair, prompts, store, **options):
    return [first_step(pair, prompt, prompt_cache=store, **options).cached_tokens for prompt in prompts]


def test_a_prompt_that_differs_anywhere_in_the_last_thousand_tokens_reuses_all_that_it_shares(pair):
    store, file = PromptCache(), random_ids(0, 1100)
    edits = [[*file[:place], 401] for place in (1090, 100, 600)]
    assert hits(pair, [file, *edits], store) == [0, 1090, 100, 600]
    assert cached_tokens(pair, [*file[:150], 402, 403], store)[0] == 150


@pytest.mark.parametrize("memory", ["ample", "short"])
def test_long_questions_about_one_document_hit_from_the_third_on(pair, monkeypatch, memory):
    monkeypatch.setattr(ledger, "LOOKBACK", 64)
    monkeypatch.setattr(cache_module, "BLOCK_TOKENS", 48)
    if memory == "short":  # for a contiguous copy
        monkeypatch.setattr(ledger, "growth_bytes", lambda *_: 1 << 60)
    store, document = PromptCache(), random_ids(0, 100)
    prompts = [[*document, *[401 + number] * 80] for number in range(3)]
    assert hits(pair, prompts[:2], store) == [0, 0]
    assert cached_tokens(pair, prompts[2], store)[0] == 100
    assert hits(pair, [[*document[:97], 9]], store) == [97]


def test_causal_and_diffusion_requests_share_snapshots(pair):
    store, prompt = PromptCache(), random_ids(0, 40)
    options = {"decoding": "causal", "max_tokens": 3, "temperature": 0}
    cold = mlx_dgemma.complete(*pair[2:], prompt, **options)
    assert hits(pair, [prompt], store) == [0]
    for _ in range(2):
        warm = mlx_dgemma.complete(*pair[2:], prompt, prompt_cache=store, **options)
        assert (warm.cached_tokens, warm.tokens) == (39, cold.tokens)
    assert len(store.snapshots.copy()) == 1


def test_a_tool_loop_with_thinking_prefills_each_round_once_and_keeps_five_snapshots(pair):
    """Each prompt ends by opening a thought, which the next one's history lacks."""
    store, messages, earlier = PromptCache(), [SYSTEM, turn("user", "go")], 0
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    opening = len(pair.tokenizer.encode("<|channel>thought\n", add_special_tokens=False))
    for number in range(8):
        response = first_step(pair, messages, prompt_cache=store, enable_thinking=True)
        assert response.cached_tokens == earlier
        earlier = response.prompt_tokens - (opening if number else 0)
        messages += [call, turn("tool", str(number))]
    assert len(store.snapshots.copy()) == 5
    assert cached_tokens(pair, messages, store, enable_thinking=True)[0] == earlier
    # A reply in place of the whole loop branches off where the model's turn began.
    start = len(pair.tokenizer.apply_chat_template(messages[:2], add_generation_prompt=True, enable_thinking=True))
    assert sorted(map(len, store.snapshots.copy()))[1] == start
