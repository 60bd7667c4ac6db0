"""The public generating calls: options, limits, endings, threads."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_dgemma
from mlx_dgemma import PromptCache, SamplerConfig, canvas_logits, complete, generate, stream_generate
from mlx_dgemma.model.memory import cache_bytes, key_value_bytes, workspace_bytes

from .checkpoints import ID, edit_json
from .runners import ScriptedLogits, give_runner, script_replies

SHORT = {"seed": 1, "max_tokens": 32}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {}}}}


def on_a_new_thread(function, *arguments, **keywords):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def test_with_no_options_the_checkpoints_settings_apply(pair):
    own = {"max_denoising_steps": 4, "entropy_bound": 0.2, "t_max": 0.9, "t_min": 0.3, "confidence_threshold": 0.01}

    def steps(**options):
        return [each.draft for each in stream_generate(*pair[2:], "hi", drafts=True, **SHORT, **options)]

    assert steps() == steps(sampler=SamplerConfig(**own, stability_threshold=1, canvas_length=16))
    for change in ({"max_denoising_steps": 5}, {"entropy_bound": 20.0}, {"t_max": 0.8}, {"t_min": 0.4}):
        assert steps() != steps(sampler=SamplerConfig(**change))


@pytest.mark.parametrize(
    "setting",
    [
        {"max_denoising_steps": 0},
        {"max_denoising_steps": -3},
        {"max_denoising_steps": 2.5},
        {"t_max": float("nan")},
        {"t_max": 0},
        {"t_min": -1},
        {"t_min": 0.9, "t_max": 0.1},
        {"entropy_bound": float("inf")},
        {"confidence_threshold": "low"},
        {"stability_threshold": -1},
        {"canvas_length": 10**6},
        {"fast": "yes"},
        {"top_p": 0.9},
    ],
    ids=str,
)
def test_a_bad_sampler_setting_is_named(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        SamplerConfig(**setting)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_p": 0.9}, "top_p.*'causal' or 'auto'"),
        ({"max_token": 5}, "'max_token'.*Did you mean 'max_tokens'"),
        ({"t_max": 0.5}, r"SamplerConfig\(t_max"),
        ({"seed": -1}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stop": [3]}, "stop"),
        ({"sampler": {"t_max": 1}}, "sampler"),
        ({"sampler": SamplerConfig(t_min=1.0)}, "t_min"),
        ({"prompt_cache": []}, "prompt_cache"),
        ({"prompt_progress_callback": 1}, "prompt_progress_callback"),
        ({"raw": True, "enable_thinking": True}, "enable_thinking"),
        ({"drafts": 1}, "drafts"),
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_the_call(pair, option, words):
    with pytest.raises((ValueError, TypeError), match=words):
        stream_generate(pair.model, pair.tokenizer, "hi", **option)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([2, 99999999], "99999999"),
        ([2, -5], "-5"),
        ([2, 1.5], "float"),
        ([], "empty"),
        (" \n", "empty"),
        (["two", "prompts"], "str"),
        (None, "NoneType"),
        ([5] * 4096, "4,096"),
        ("x" * 200_000, "characters"),
        ("x" * 30_000, "characters"),
        ("<bos>hi", "raw=True"),
        ("\udc3c", "Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_at_the_call(pair, prompt, words):
    with pytest.raises((ValueError, TypeError), match=words):
        stream_generate(pair.model, pair.tokenizer, prompt)


def test_canvas_logits_checks_its_input(pair):
    for arguments, keywords, words in [
        (([2], [99999999]), {}, "canvas_ids"),
        (([-5], [1]), {}, "-5"),
        (([2] * 4090, [1] * 16), {}, "at most 6 fit"),
        (([2], [1]), {"self_conditioning_logits": np.zeros((2, 512))}, "shape"),
        (([2], [1]), {"self_conditioning_logits": np.full((1, 512), np.nan)}, "NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            canvas_logits(pair.model, *arguments, **keywords)


def test_string_chat_raw_and_token_prompts_agree(pair):
    messages = [{"role": "user", "content": "hi there"}]
    ids = pair.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    expected = complete(*pair[2:], "hi there", **SHORT).tokens
    for prompt in (messages, ids, np.array(ids), mx.array([ids])):
        assert complete(*pair[2:], prompt, **SHORT).tokens == expected
    assert complete(*pair[2:], pair.tokenizer.decode(ids), raw=True, **SHORT).tokens == expected


def test_a_seed_fixes_the_reply_whatever_else_happens(pair, capsys):
    expected = generate(*pair[2:], "hi", **SHORT)
    streamed = ""
    for response in stream_generate(*pair[2:], "hi", drafts=True, **SHORT):
        mx.eval(mx.random.normal((3,)))
        np.random.seed(0)
        streamed += response.text
    assert streamed == expected == generate(*pair[2:], "hi", verbose=True, **SHORT)
    assert "steps per canvas" in capsys.readouterr().err
    assert generate(*pair[2:], "hi", seed=2, max_tokens=32) != expected
    assert generate(*pair[2:], "hi", max_tokens=32) != generate(*pair[2:], "hi", max_tokens=32)


def test_generating_leaves_the_global_random_state_alone(pair):
    mx.random.seed(5)
    expected = mx.random.uniform().item()
    mx.random.seed(5)
    generate(*pair[2:], "hi", max_tokens=16)
    assert mx.random.uniform().item() == expected


def test_a_long_reply_is_not_cut_at_the_checkpoints_max_new_tokens(pair, monkeypatch):
    script_replies(monkeypatch, pair, "a" * 600 + "<turn|>")
    reply = complete(*pair[2:], "hi", sampler=SamplerConfig(canvas_length=128))
    assert (reply.text, reply.generation_tokens, reply.finish_reason) == ("a" * 600, 600, "stop")
    assert (reply.canvases, reply.denoising_steps, reply.converged, reply.retried) == (5, 10, True, False)
    assert min(reply.prompt_tps, reply.generation_tps, reply.peak_memory) > 0


@pytest.mark.parametrize(
    ("script", "options", "text", "reason"),
    [
        ("abcdefghijklmnopqrstuvwxyz<eos>", {"max_tokens": 19}, "abcdefghijklmnopqrs", "length"),
        ("abc<turn|>def", {"max_tokens": -1}, "abc", "stop"),
        ("abc<|tool_response>def", {}, "abc", "stop"),
        ("a<pad>b<eos>", {}, "ab", "stop"),
        ("abcdefghijklmnopqrstuvwxyz<eos>", {"stop": ["zz", "opqr"]}, "abcdefghijklmn", "stop"),
        ("abcdefghijklmnopqrstuvwxyz<eos>", {"stop": "yz!"}, "abcdefghijklmnopqrstuvwxyz", "stop"),
        ("abc<eos>", {"stop": "a"}, "", "stop"),
        ("", {"max_tokens": 40}, "", "length"),
    ],
)
def test_how_a_reply_ends(pair, monkeypatch, script, options, text, reason):
    script_replies(monkeypatch, pair, script)
    responses = list(stream_generate(*pair[2:], "hi", **options))
    assert "".join(response.text for response in responses) == text
    assert [response.finish_reason for response in responses] == [None] * (len(responses) - 1) + [reason]
    assert not responses[-1].retried


def test_the_last_canvas_narrows_to_the_context(folder, pair, monkeypatch):
    edit_json(folder / "config.json", lambda config: config["text_config"].update(max_position_embeddings=30))
    steps = script_replies(monkeypatch, pair, "a" * 100)
    reply = complete(*mlx_dgemma.load(folder), [5] * 9)
    assert (reply.text, reply.finish_reason, steps[-1]) == ("a" * 21, "length", (16, 5))


def test_the_last_canvas_is_never_committed(pair, monkeypatch):
    runner = give_runner(monkeypatch, ScriptedLogits([pair.tokenizer.encode("a" * 40 + "<eos>")]))
    assert complete(*pair[2:], [5] * 3).canvases == 3
    assert [len(work.tokens) for work in runner.works if work.tokens] == [3, 16, 16]


def test_without_a_generation_config_the_turn_still_ends(folder, pair, monkeypatch):
    (folder / "generation_config.json").unlink()
    script_replies(monkeypatch, pair, "abc<turn|>def")
    assert generate(*mlx_dgemma.load(folder), "hi") == "abc"


def test_a_canvas_at_the_step_cap_is_reported(pair):
    reply = complete(*pair[2:], "hi", seed=0, max_tokens=16)
    assert (reply.denoising_steps, reply.converged) == (4, False)


@pytest.mark.parametrize("empty", ["<turn|>", "<|channel>thought\n<channel|>\n<turn|>"])
def test_an_empty_reply_is_retried_once_on_a_narrower_canvas(pair, monkeypatch, empty):
    steps = script_replies(monkeypatch, pair, empty, "a" * 12 + "<turn|>", empty, "<turn|>", empty)
    reply = complete(*pair[2:], "hi")
    assert (reply.text, reply.retried, steps[::2]) == ("a" * 12, True, [(0, 16), (0, 8), (8, 16)])
    reply = complete(*pair[2:], "hi")
    assert (reply.text, reply.retried, reply.canvases, reply.finish_reason) == ("", True, 2, "stop")
    reply = complete(*pair[2:], "hi", retry_empty=False)
    assert (reply.retried, reply.canvases) == (False, 1)


def test_drafts_show_every_step(pair, monkeypatch):
    script_replies(monkeypatch, pair, "a" * 20 + "<eos>")
    responses = list(stream_generate(*pair[2:], "hi", drafts=True))
    drafts = [response.draft for response in responses if response.draft]
    assert [(draft.offset, draft.step) for draft in drafts] == [(0, 1), (0, 2), (16, 1), (16, 2)]
    assert drafts[-1].tokens == pair.tokenizer.encode("aaaa<eos>") + [0] * 11
    assert drafts[-1].accepted == [True] * 16
    assert max(drafts[-1].entropy) < 1e-6
    assert not any(response.draft for response in stream_generate(*pair[2:], "hi"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        responses[0].text = ""
    with pytest.raises(TypeError, match="stream_generate"):
        complete(*pair[2:], "hi", drafts=True)


@pytest.mark.parametrize("tools", [None, []])
def test_a_call_is_text_where_no_tool_was_offered(pair, monkeypatch, tools):
    script_replies(monkeypatch, pair, '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>')
    reply = complete(*pair[2:], "Weather?", tools=tools, seed=0)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ('call:weather{city:"Oslo"}', [], "stop")
    assert generate(*pair[2:], "Weather?", seed=0) == reply.text


def test_a_tool_loop(pair, monkeypatch):
    asks = (
        '<|channel>thought\nlook\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'
    )
    script_replies(monkeypatch, pair, asks, "so cold\n<channel|>Snow.<turn|>")
    messages, options = [{"role": "user", "content": "Weather?"}], {"tools": [WEATHER], "enable_thinking": True}
    first = complete(*pair[2:], messages, **options)
    (call,) = first.tool_calls
    assert (first.reasoning, first.text, first.finish_reason) == ("look", "", "tool_calls")
    assert (call.name, json.dumps(call.arguments)) == ("weather", '{"city": "Oslo"}')
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": "-5"},
    ]
    second = complete(*pair[2:], messages, **options)  # this prompt ends inside a thought
    assert (second.reasoning, second.text, second.finish_reason) == ("so cold", "Snow.", "stop")
    with pytest.raises(ValueError, match="complete"):
        generate(*pair[2:], messages, **options)


def test_prefill_reports_its_progress(pair):
    seen = []
    complete(*pair[2:], [5] * 1100, max_tokens=1, prompt_progress_callback=lambda *progress: seen.append(progress))
    assert seen == [(0, 1100), (1024, 1100), (1100, 1100)]


@pytest.mark.parametrize("lazy", [False, True])
def test_load_on_one_thread_and_generate_on_others(pair, lazy):
    expected = generate(*pair[2:], "hi", **SHORT)
    model, tokenizer = on_a_new_thread(mlx_dgemma.load, pair.folder, lazy=lazy, dtype="float32")
    assert on_a_new_thread(generate, model, tokenizer, "hi", **SHORT) == expected


@pytest.mark.parametrize("fast", [False, True])
def test_each_step_may_run_on_another_thread(pair, fast):
    options = {"sampler": SamplerConfig(fast=fast), **SHORT}
    stream, text = stream_generate(*pair[2:], "hi", drafts=True, **options), ""
    while response := on_a_new_thread(next, stream, None):
        text += response.text
    assert text == generate(*pair[2:], "hi", **options)


def test_two_threads_share_one_model_and_prompt_cache(pair):
    system = {"role": "system", "content": "Be brief, and be kind to all."}
    prompts = [[system, {"role": "user", "content": f"question {number % 4}"}] for number in range(8)]
    store = PromptCache()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda prompt: generate(*pair[2:], prompt, prompt_cache=store, **SHORT), prompts))
    assert together == [generate(*pair[2:], prompt, **SHORT) for prompt in prompts]


@pytest.mark.parametrize("poison", [float("nan"), 6e4])
def test_logits_that_are_not_finite_are_an_error_that_names_dtype(pair, poison):
    model, tokenizer = mlx_dgemma.load(pair.folder, dtype="float16")
    model.network.decoder.norm.weight = mx.full((64,), poison, mx.float16)
    with pytest.raises(ValueError, match="dtype float16.*bfloat16"):
        generate(model, tokenizer, "hi")
    with pytest.raises(ValueError, match="dtype float16"):
        canvas_logits(model, [2], [5, 6])


def allow_cache_of(monkeypatch, model, tokens):
    config = model.config.text
    needed = (
        model.weights.held_bytes()
        + workspace_bytes(config, model.network.dtype, 16)
        + cache_bytes(config, model.network.dtype, tokens)
    )
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", str((needed + 8) / 1e9))


def test_a_prompt_whose_cache_does_not_fit_is_refused_before_prefill(pair, monkeypatch):
    store = PromptCache()
    complete(*pair[2:], [5] * 90, max_tokens=1, prompt_cache=store)
    allow_cache_of(monkeypatch, pair.model, 100)
    with pytest.raises(ValueError, match="101 tokens, but only 100 fit"):
        stream_generate(*pair[2:], [5] * 101, prompt_cache=store)
    assert complete(*pair[2:], [5] * 100, max_tokens=1, prompt_cache=store).cached_tokens == 90


def test_a_reply_ends_where_its_cache_would_not_fit(pair, monkeypatch):
    script_replies(monkeypatch, pair, "a" * 500)
    allow_cache_of(monkeypatch, pair.model, 100)
    reply = complete(*pair[2:], [5] * 80)
    assert (len(reply.text), reply.finish_reason) == (32, "length")


def test_stored_prompts_give_way_when_memory_is_short(pair, monkeypatch):
    store = PromptCache()
    complete(*pair[2:], [6] * 90, max_tokens=1, prompt_cache=store)
    allow_cache_of(monkeypatch, pair.model, 240)  # a running cache and one snapshot
    complete(*pair[2:], [7] * 90, max_tokens=1, prompt_cache=store)
    assert store.nbytes == key_value_bytes(pair.model.config.text, pair.model.network.dtype, 90)


def test_fifty_replies_leave_nothing_behind(pair):
    def held_after(length):
        generate(*pair[2:], [5] * length, max_tokens=1, sampler=SamplerConfig(max_denoising_steps=2))
        mx.synchronize()
        return mx.get_active_memory()

    first = held_after(10)
    assert max(held_after(3 + 7 * index % 60) for index in range(50)) <= first


def test_a_raw_prompt_keeps_its_markers(pair):
    assert complete(*pair[2:], "<bos><|turn>a", raw=True, max_tokens=1).prompt_tokens == 3
    assert pair.tokenizer.encode("<bos><|turn>") == [ID["<bos>"], ID["<|turn>"]]
