"""The scheduler and `batch_generate`."""

import gc
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mlx_dgemma import PromptCache, SamplerConfig, Slot, batch_generate, complete, infill
from mlx_dgemma.engine import prefill
from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.engine.options import read_options
from mlx_dgemma.engine.prompt_cache import snapshots
from mlx_dgemma.engine.requests import InfillRequest, make_reply_request
from mlx_dgemma.engine.responses import Progress, join
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.model.memory import key_value_bytes
from mlx_dgemma.model.segments import CausalSegment
from mlx_dgemma.text.prompt import build_prompt

from .runners import give_runner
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
    """The segments of each pass."""
    seen, forward = [], type(pair.model.network).forward

    def watched(network, x, segments, eager=False):
        assert len(x) == sum(segment.width for segment in segments)  # no row is padding
        seen.append(segments)
        return forward(network, x, segments, eager)

    monkeypatch.setattr(type(pair.model.network), "forward", watched)
    return seen


def canvases(segments):
    return [each for each in segments if not isinstance(each, CausalSegment)]


def widths(passes):
    """Of each pass, its causal segments' rows, and "step" for each canvas."""
    return [[each.width if isinstance(each, CausalSegment) else "step" for each in segments] for segments in passes]


def new_engine(pair, max_running=None):
    """With the same weights, and a scheduler that the test has to itself."""
    engine = Engine(pair.model.weights, pair.tokenizer, pair.model.latencies)
    engine.max_running = max_running
    return engine


def start(engine, prompt, **options):
    checked = read_options({"seed": 0, "max_tokens": 16} | options)
    request = make_reply_request(engine.config, engine.tokenizer, prompt, checked)
    engine.submit(task := engine.prepare(request, checked.prompt_cache))
    return task


def advance(engine):
    """One turn. Gives each output but the progress, with its task."""
    tasks, events = engine.scheduler.tasks, []
    engine.advance()
    for task in tasks:
        events += [(task, output) for output in task.outputs if not isinstance(output, Progress)]
        task.outputs.clear()
    return events


def first_pass(engine):
    """The first turn only admits."""
    return advance(engine) + advance(engine)


def finish(engine):
    events = []
    while engine.scheduler.tasks:
        events += advance(engine)
    return events


@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_reply_is_the_same_alone_and_in_a_batch(pair, alone, each_path, passes, batch_size):
    batch = batch_generate(*pair[2:], PROMPTS, batch_size=batch_size, **UNLIKE)
    assert [gist(response) for response in batch.responses] == alone
    assert batch.texts == [response.text for response in batch.responses]
    sizes = [len(canvases(segments)) for segments in passes]
    assert max(sizes) == min(4, batch_size)
    assert sum(sizes) == sum(steps for _, steps, _ in alone)  # a finished one costs nothing more


@settings(max_examples=6)
@given(joins=st.lists(st.integers(0, 6), min_size=4, max_size=4), leaver=st.integers(0, 3), stay=st.integers(0, 3))
def test_requests_join_and_leave_at_any_step(pair, alone, joins, leaver, stay):
    engine, requests, events = new_engine(pair, 3), {}, []
    for turn in range(10):
        for index in (index for index in range(4) if joins[index] == turn):
            requests[index] = start(engine, PROMPTS[index], **options_of(index))
        if turn == joins[leaver] + stay:
            engine.cancel([requests.pop(leaver)])
        events += advance(engine)
    events += finish(engine)
    for index, request in requests.items():
        assert gist(join(outcome for own, outcome in events if own is request)) == alone[index]


def test_each_canvas_reads_its_own_cache_as_it_is(pair, passes):
    engine = new_engine(pair)
    requests = [start(engine, [5] * length) for length in (3, 90)]
    first_pass(engine)
    advance(engine)
    assert [segment.cache for segment in passes[-1]] == [request.context.cache for request in requests]
    assert [segment.cache.length for segment in passes[-1]] == [3, 90]


def test_more_canvases_than_a_pass_holds_take_turns(pair, monkeypatch):
    engine, store = new_engine(pair), PromptCache()
    complete(*pair[2:], "hi", max_tokens=1, prompt_cache=store)
    monkeypatch.setattr("mlx_dgemma.engine.ledger.PREFILL_TOKENS", 32)
    for _ in range(3):
        start(engine, "hi", prompt_cache=store)
    finish(engine)
    assert (engine.scheduler.steps, engine.scheduler.passes) == (12, 6)  # every pass is full


def test_steps_go_on_between_the_chunks_of_a_long_prefill(pair, passes):
    engine = new_engine(pair)
    long = start(engine, [5] * 2100)
    short = start(engine, [6] * 5, sampler=SamplerConfig(max_denoising_steps=2))
    assert [request for request, _ in finish(engine)] == [short, long]
    assert widths(passes)[:4] == [[1024], [5, "step", 1003], ["step", 73, "step"], ["step"]]


def test_a_prefill_whose_chunks_have_shrunk_still_takes_one_a_turn(pair, passes, monkeypatch):
    monkeypatch.setattr(prefill, "MAX_QUERY_KEY_PAIRS", 1)
    engine = new_engine(pair)
    start(engine, [5] * 1600)
    start(engine, [6] * 5)
    finish(engine)
    assert widths(passes)[:3] == [[1024], [5, "step", 256], ["step", 256]]


def test_an_infill_shares_passes_with_a_reply(pair, alone, passes):
    template, engine = ["a", Slot(max_tokens=3)], new_engine(pair)
    engine.submit(engine.prepare(InfillRequest(build_prompt(engine.config, pair.tokenizer, "hi"), template, seed=0)))
    other = start(engine, PROMPTS[0], **options_of(0))
    events = finish(engine)
    assert [len(canvases(segments)) for segments in passes][:4] == [2] * 4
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
    computed = sum(width for each in widths(passes) for width in each if width != "step")
    assert 1100 < computed == sum(reply.prompt_tokens - reply.cached_tokens for reply in replies) < 1200
    total = sum(reply.prompt_tokens for reply in replies)
    assert progress == sorted(progress) and progress[-1] == (total, total)


def test_the_prompt_cache_keeps_only_so_many_snapshots(pair, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_SNAPSHOTS", 2)
    store = PromptCache()
    batch_generate(*pair[2:], [[5], [6], [7]], max_tokens=1, prompt_cache=store)
    assert store.nbytes == 2 * key_value_bytes(pair.model.config.text, pair.model.network.dtype, 1)


def test_a_request_waits_until_the_memory_that_it_will_need_is_free(pair, monkeypatch):
    allow_cache_of(monkeypatch, pair.model, 1750)  # two short caches, which are mostly spare room
    engine = new_engine(pair)
    requests = [start(engine, [5] * 10, max_tokens=limit) for limit in (16, 16, 300, 16)]
    first_pass(engine)
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == (requests[:2], requests[2:])
    engine.cancel([requests[0]])
    engine.cancel([requests[1]])
    first_pass(engine)
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == ([requests[2]], [requests[3]])


class Poisoning(Runner):
    """Puts NaN into one prompt's rows of the shared pass."""

    def __init__(self, tokens):
        self._tokens = list(tokens)

    def run(self, network, works):
        return super().run(network, [self._poisoned(work) for work in works])

    def _poisoned(self, work):
        if list(work.prompt.tokens) != self._tokens:
            return work
        poison = mx.full((16, 64), np.nan)
        return work._replace(
            steps=[replace(each, state=replace(each.state, conditioning=poison)) for each in work.steps]
        )


def test_a_failure_in_a_batch_leaves_the_other_replies_with_the_caller(pair, alone, monkeypatch):
    give_runner(monkeypatch, Poisoning([2, 41]))
    with pytest.raises(ValueError, match=r"(?s)NaN.*prompts\[0\].*responses") as failure:
        batch_generate(*pair[2:], [[2, 41], PROMPTS[0]], batch_size=1, **options_of(0))
    missing, reply = failure.value.responses
    assert (missing, gist(reply)) == (None, alone[0])


@pytest.mark.parametrize("place", ["start", "next_work", "pass", "accept"])
def test_one_requests_failure_harms_no_other(pair, alone, place):
    engine = new_engine(pair)
    failing, other = start(engine, "hi"), start(engine, PROMPTS[0], **options_of(0))
    if place == "pass":
        engine.runner = Poisoning(failing.request.prompt.tokens)
    else:
        setattr(failing.context if place == "next_work" else failing, place, lambda *_: 1 / 0)
    events = finish(engine)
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

    engine, before = new_engine(pair), held()
    leaver = start(engine, [5] * 200, sampler=SamplerConfig(fast=True))
    first_pass(engine)
    assert before < held() <= before + leaver.context.peak_bytes
    engine.cancel([leaver])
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
