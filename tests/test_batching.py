"""The scheduler and `batch_generate`."""

import gc
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mlx_dgemma import PromptCache, SamplerConfig, Slot, batch_generate, complete, infill
from mlx_dgemma.api import make_request
from mlx_dgemma.engine import prefill, prompt_cache, scheduler
from mlx_dgemma.engine.infilling import InfillRequest
from mlx_dgemma.engine.responses import join
from mlx_dgemma.engine.scheduler import Scheduler
from mlx_dgemma.model.memory import key_value_bytes
from mlx_dgemma.model.segments import CausalSegment

from .test_generation import allow_cache_of

PICTURE = {"type": "image", "image": Image.new("RGB", (30, 30), "teal")}
# Shorter than the window, longer than it, and with an image.
PROMPTS = [[2, 40], "a longer question, past the sliding window", [{"role": "user", "content": [PICTURE]}], "hi"]
UNLIKE = {
    "seed": [1, 2, 3, 4],
    "max_tokens": [30, 9, 16, 20],
    "sampler": [
        None,
        SamplerConfig(canvas_length=7, t_max=1.5),
        SamplerConfig(max_denoising_steps=2),
        SamplerConfig(fast=True, max_denoising_steps=5),
    ],
}


def options_of(index):
    return {name: values[index] for name, values in UNLIKE.items()}


def gist(response):
    return response.tokens, response.denoising_steps, response.finish_reason


@pytest.fixture(scope="module")
def alone(pair):
    return [gist(complete(*pair[2:], prompt, **options_of(index))) for index, prompt in enumerate(PROMPTS)]


@pytest.fixture
def passes(pair, monkeypatch):
    """Of each pass, whether it is causal, and its segments."""
    seen, forward = [], type(pair.model).forward

    def watched(model, x, segments):
        assert len(x) == sum(segment.width for segment in segments)  # no row is padding
        seen.append((isinstance(segments[0], CausalSegment), segments))
        return forward(model, x, segments)

    monkeypatch.setattr(type(pair.model), "forward", watched)
    return seen


def start(pair, queue, prompt, **options):
    queue.add(request := make_request(*pair[2:], prompt, {"seed": 0, "max_tokens": 16} | options))
    return request


def finish(queue):
    events = []
    while queue:
        events += queue.advance()
    return events


@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_reply_is_the_same_alone_and_in_a_batch(pair, alone, each_path, passes, batch_size):
    batch = batch_generate(*pair[2:], PROMPTS, batch_size=batch_size, **UNLIKE)
    assert [gist(response) for response in batch.responses] == alone
    assert batch.texts == [response.text for response in batch.responses]
    sizes = [len(segments) for causal, segments in passes if not causal]
    assert max(sizes) == min(4, batch_size)
    assert sum(sizes) == sum(steps for _, steps, _ in alone)  # a finished one costs nothing more


@settings(max_examples=6)
@given(joins=st.lists(st.integers(0, 6), min_size=4, max_size=4), leaver=st.integers(0, 3), stay=st.integers(0, 3))
def test_requests_join_and_leave_at_any_step(pair, alone, joins, leaver, stay):
    queue, requests, events = Scheduler(pair.model, 3), {}, []
    for turn in range(10):
        for index in (index for index in range(4) if joins[index] == turn):
            requests[index] = start(pair, queue, PROMPTS[index], **options_of(index))
        if turn == joins[leaver] + stay:
            queue.remove(requests.pop(leaver))
        events += queue.advance()
    events += finish(queue)
    for index, request in requests.items():
        assert gist(join(outcome for own, outcome in events if own is request)) == alone[index]


def test_each_canvas_reads_its_own_cache_as_it_is(pair, passes):
    queue = Scheduler(pair.model)
    requests = [start(pair, queue, [5] * length) for length in (3, 90)]
    queue.advance()
    assert [segment.cache for segment in passes[-1][1]] == [request.context.cache for request in requests]
    assert [segment.cache.length for segment in passes[-1][1]] == [3, 90]


def test_more_canvases_than_a_pass_holds_take_turns(pair, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PASS_ROWS", 32)
    queue = Scheduler(pair.model)
    for _ in range(3):
        start(pair, queue, "hi")
    finish(queue)
    assert (queue.steps, queue.passes) == (12, 6)  # every pass is full


def test_steps_go_on_between_the_chunks_of_a_long_prefill(pair, passes):
    queue = Scheduler(pair.model)
    long = start(pair, queue, [5] * 2100)
    short = start(pair, queue, [6] * 5, sampler=SamplerConfig(max_denoising_steps=2))
    assert [request for request, _ in finish(queue)] == [short, long]
    kinds = [segments[0].width if causal else "step" for causal, segments in passes]
    assert kinds[:7] == [5, 1024, "step", 1024, "step", 52, "step"]


def test_a_prefill_whose_chunks_have_shrunk_still_takes_one_a_turn(pair, passes, monkeypatch):
    monkeypatch.setattr(prefill, "MAX_QUERY_KEY_PAIRS", 1)
    queue = Scheduler(pair.model)
    start(pair, queue, [5] * 1600)
    start(pair, queue, [6] * 5)
    finish(queue)
    kinds = [segments[0].width if causal else "step" for causal, segments in passes]
    assert kinds[:7] == [5, 1024, "step", 256, "step", 256, "step"]


def test_an_infill_shares_passes_with_a_reply(pair, alone, passes):
    template, queue = ["a", Slot(max_tokens=3)], Scheduler(pair.model)
    queue.add(InfillRequest(*pair[2:], "hi", template, {"seed": 0}))
    other = start(pair, queue, PROMPTS[0], **options_of(0))
    events = finish(queue)
    assert [len(segments) for causal, segments in passes if not causal][:4] == [2] * 4
    assert [outcome for request, outcome in events if request is not other] == [
        infill(*pair[2:], "hi", template, seed=0)
    ]
    assert gist(join(outcome for request, outcome in events if request is other)) == alone[0]


def test_a_shared_system_prompt_is_prefilled_once_for_requests_that_come_together(pair, passes):
    system = {"role": "system", "content": "z" * 1100}
    prompts = [[system, {"role": "user", "content": question}] for question in ("a", "bb", "a")]
    progress = []
    options = {"prompt_cache": PromptCache(), "prompt_progress_callback": lambda *each: progress.append(each)}
    replies = batch_generate(*pair[2:], prompts, max_tokens=1, **options).responses
    computed = sum(segments[0].width for causal, segments in passes if causal)
    assert 1100 < computed == sum(reply.prompt_tokens - reply.cached_tokens for reply in replies) < 1200
    total = sum(reply.prompt_tokens for reply in replies)
    assert progress == sorted(progress) and progress[-1] == (total, total)


def test_the_prompt_cache_keeps_only_so_many_snapshots(pair, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_SNAPSHOTS", 2)
    store = PromptCache()
    batch_generate(*pair[2:], [[5], [6], [7]], max_tokens=1, prompt_cache=store)
    assert store.nbytes == 2 * key_value_bytes(pair.model.config.text, pair.model.network.dtype, 1)


def test_a_request_waits_until_the_memory_that_it_will_need_is_free(pair, monkeypatch):
    allow_cache_of(monkeypatch, pair.model, 1750)  # two short caches, which are mostly spare room
    queue = Scheduler(pair.model)
    requests = [start(pair, queue, [5] * 10, max_tokens=limit) for limit in (16, 16, 300, 16)]
    queue.advance()
    assert (queue.running, list(queue.waiting)) == (requests[:2], requests[2:])
    queue.remove(requests[0])
    queue.remove(requests[1])
    queue.advance()
    assert (queue.running, list(queue.waiting)) == ([requests[2]], [requests[3]])


@pytest.mark.parametrize("place", ["extend", "next_step", "pass", "finish_step"])
def test_one_requests_failure_harms_no_other(pair, alone, place):
    queue = Scheduler(pair.model)
    failing, other = start(pair, queue, "hi"), start(pair, queue, PROMPTS[0], **options_of(0))
    if place == "pass":  # NaN in its rows of the shared pass
        step, poison = failing.next_step, mx.full((16, 64), np.nan)
        failing.next_step = lambda: (own := step())._replace(state=own.state._replace(conditioning=poison))
    else:
        setattr(failing, place, lambda *_: 1 / 0)
    events = finish(queue)
    (error,) = [outcome for request, outcome in events if request is failing]
    assert isinstance(error, ValueError if place == "pass" else ZeroDivisionError)
    assert gist(join(outcome for request, outcome in events if request is other)) == alone[0]


def test_a_request_that_has_left_holds_no_memory(pair, request):
    # A buffer that MLX reuses can be larger than its array.
    request.addfinalizer(partial(mx.set_cache_limit, mx.set_cache_limit(0)))
    mx.clear_cache()
    gc.collect()

    def held():
        mx.synchronize()
        return mx.get_active_memory()

    queue, before = Scheduler(pair.model), held()
    leaver = start(pair, queue, [5] * 200, sampler=SamplerConfig(fast=True))
    queue.advance()
    assert before < held() <= before + leaver.memory
    queue.remove(leaver)
    assert held() <= before


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ("hi", {}, "list of prompts"),
        ([{"role": "user", "content": "hi"}], {}, "list of prompts"),
        (["hi", " "], {}, r"prompts\[1\].*empty"),
        (["hi", "ho"], {"seed": [1]}, "seed has 1 entries for 2"),
        (["hi", "ho"], {"max_tokens": [1, 0]}, r"prompts\[1\].*max_tokens"),
        (["hi"], {"batch_size": 0}, "batch_size"),
        (["hi"], {"images": ["a.png"]}, "messages"),
        (["hi"], {"drafts": True}, "stream_generate"),
        ([], {"top_p": 0.9}, "top_p"),
    ],
)
def test_bad_input_is_named_before_anything_runs(pair, passes, prompts, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        batch_generate(*pair[2:], prompts, **options)
    assert passes == []


def test_no_prompts_get_no_replies(pair):
    assert batch_generate(*pair[2:], []).texts == []
