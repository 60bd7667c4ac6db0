"""What the engine owns for all callers: one scheduler, one ledger, and passes that carry everyone's rows."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic import BaseModel

import mlx_dgemma
from mlx_dgemma import PromptCache, SamplerConfig, Slot, batch_generate, complete, generate, stream_generate
from mlx_dgemma.engine import engine as engine_module
from mlx_dgemma.engine import wire
from mlx_dgemma.engine.options import read_options
from mlx_dgemma.engine.requests import InfillRequest, LogitsRequest, make_reply_request
from mlx_dgemma.engine.responses import join
from mlx_dgemma.engine.runner import run_pass
from mlx_dgemma.engine.tasks.logits import LogitsStep
from mlx_dgemma.engine.work import Work
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.memory import key_value_bytes
from mlx_dgemma.sampling import speculation
from mlx_dgemma.system.wiring import Wiring
from mlx_dgemma.text.prompt import Prompt

from . import scribe
from .checkpoints import SHAPES
from .lazy_passes import extend
from .oracle import TOLERANCE, largest_difference, random_ids, reference_logits
from .runners import InTurn, Watching, give_runner
from .test_batching import finish, first_pass, new_engine, passes, start, widths  # noqa: F401
from .test_generation import allow_cache_of, on_a_new_thread

SHORT = {"seed": 1, "max_tokens": 32}
CAUSAL = {"decoding": "causal", "retry_empty": False, "seed": 1}


# Threads


class Gathering(Watching):
    """Holds the first pass until every thread has submitted its task."""

    def __init__(self, engine, count):
        super().__init__()
        self._engine, self._count, self.most_running = engine, count, 0

    def run(self, network, works):
        while not self.turns and len(self._engine.scheduler.tasks) < self._count:
            threading.Event().wait(0.01)
        self.most_running = max(self.most_running, len(self._engine.scheduler.running))
        return super().run(network, works)


@pytest.mark.parametrize("options", [SHORT, CAUSAL | {"max_tokens": 12}], ids=["diffusion", "causal"])
@pytest.mark.parametrize(("tokens_that_fit", "most_running"), [(None, 3), (100, 1)])
def test_threads_share_passes_and_stay_within_the_memory_together(
    pair, monkeypatch, options, tokens_that_fit, most_running
):
    prompts = [[40] * 60, [41] * 60, [42] * 60]
    expected = [generate(*pair[2:], prompt, **options) for prompt in prompts]
    if tokens_that_fit:
        allow_cache_of(monkeypatch, pair.model, tokens_that_fit)
    engine = new_engine(pair)
    engine.runner = runner = Gathering(engine, 3)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: generate(engine, pair.tokenizer, each, **options), prompts)) == expected
    assert runner.most_running == max(map(len, runner.turns)) == most_running
    assert not engine.scheduler.tasks and not engine.ledger.holders


def test_a_stream_that_is_not_read_sits_out_other_passes_and_goes_on_later(pair):
    engine, options = new_engine(pair), {"seed": 1, "max_tokens": 160, "retry_empty": False}
    stream = stream_generate(engine, pair.tokenizer, "hi", drafts=True, **options)
    first, engine.runner = next(stream), Watching()
    generate(engine, pair.tokenizer, "other", **SHORT)
    assert [len(works) for works in engine.runner.turns] == [2, 2, 2, 1, 1, 1, 1, 1]
    assert join([first, *stream]).text == generate(*pair[2:], "hi", **options)


def test_a_stream_that_is_not_read_cannot_keep_the_memory_from_a_later_call(pair, monkeypatch):
    expected = generate(*pair[2:], [5] * 60, **SHORT)
    allow_cache_of(monkeypatch, pair.model, 100)
    stream = stream_generate(*pair[2:], [5] * 60, drafts=True, **SHORT)
    first = next(stream)
    assert generate(*pair[2:], [5] * 60, **SHORT) == join([first, *stream]).text == expected


def test_a_dropped_stream_leaves_at_once(pair):
    stream = stream_generate(engine := new_engine(pair), pair.tokenizer, "hi", drafts=True, **SHORT)
    next(stream)
    assert len(engine.scheduler.running) == 1
    del stream
    assert not engine.scheduler.tasks and not engine.ledger.holders


def test_the_callback_runs_on_the_callers_thread_and_what_it_raises_ends_only_its_own_call(pair):
    engine, threads = new_engine(pair), set()

    def callback(done, total):
        threads.add(threading.get_ident())
        if done:
            raise KeyboardInterrupt

    other = start(engine, "other")
    with pytest.raises(KeyboardInterrupt):
        generate(engine, pair.tokenizer, "hi", prompt_progress_callback=callback, **SHORT)
    assert (threads, engine.scheduler.tasks) == ({threading.get_ident()}, [other])
    assert join(output for _, output in finish(engine)).text == generate(*pair[2:], "other", seed=0, max_tokens=16)


def test_one_requests_prompt_cache_gives_way_to_a_request_without_one(pair, monkeypatch):
    engine, store = new_engine(pair), PromptCache()
    complete(engine, pair.tokenizer, [6] * 90, max_tokens=1, seed=0, prompt_cache=store)
    assert store.nbytes == key_value_bytes(pair.model.config.text, mx.float32, 90, lookback=90)
    allow_cache_of(monkeypatch, pair.model, 100)
    complete(engine, pair.tokenizer, [7] * 90, max_tokens=1, seed=0)
    assert (store.nbytes, engine.context_length) == (0, 100)


def test_a_dropped_model_is_freed_without_the_garbage_collector(pair):
    model, tokenizer = mlx_dgemma.load(pair.folder)
    generate(model, tokenizer, "hi", **SHORT)
    alive = weakref.ref(model.weights)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


# Wiring


@pytest.fixture
def wired(pair, monkeypatch):
    """On a simulated Mac, the wired limit during each pass, and after the last."""
    limit, seen = [0], []

    def set_limit(new):
        limit.append(new)
        return limit[-2]

    class Noting(InTurn):
        def run(self, network, works):
            seen.append(limit[-1])
            return super().run(network, works)

    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**10})
    monkeypatch.setattr(mx, "set_wired_limit", set_limit)
    monkeypatch.setattr(engine_module, "WIRING", Wiring())
    monkeypatch.delenv("MLX_DGEMMA_WIRE_MEMORY", raising=False)
    give_runner(monkeypatch, Noting())

    def during(call):
        seen.clear()
        call()
        return set(seen), limit[-1]

    return during


@pytest.mark.parametrize(
    ("variable", "lone", "others"),
    [(None, ({10**10}, 0), ({0}, 0)), ("0", ({0}, 0), ({0}, 0)), ("1", ({10**10}, 10**10), ({10**10}, 10**10))],
)
def test_memory_is_wired_for_a_lone_reply_and_never_once_requests_can_overlap(
    pair, wired, monkeypatch, variable, lone, others
):
    if variable:
        monkeypatch.setenv("MLX_DGEMMA_WIRE_MEMORY", variable)
    loaded = new_engine(pair), pair.tokenizer
    assert wired(lambda: generate(*loaded, "hi", **SHORT)) == lone
    assert wired(lambda: batch_generate(*loaded, ["hi"], **SHORT)) == others
    assert wired(lambda: generate(*loaded, "hi", **SHORT)) == others


def test_a_second_request_unwires_before_it_runs(pair, wired):
    loaded = new_engine(pair), pair.tokenizer
    stream = stream_generate(*loaded, "hi", drafts=True, **SHORT)
    assert wired(lambda: next(stream))[0] == {10**10}
    assert wired(lambda: generate(*loaded, "hi", **SHORT)) == ({0}, 0)


def test_a_server_never_wires(pair, wired):
    from mlx_dgemma.server.jobs import JobQueue
    from mlx_dgemma.server.worker import Worker

    Worker(engine := new_engine(pair), 1, JobQueue(1, 0))
    assert wired(lambda: generate(engine, pair.tokenizer, "hi", **SHORT)) == ({0}, 0)


# Requests as data


class Person(BaseModel):
    name: str


def test_a_request_that_was_sent_gives_the_same_reply(pair):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"Slot": {"tuple": [1]}}}}]
    options = {"images": Image.new("RGB", (30, 30), "teal"), "tools": tools, "json_schema": Person, "logprobs": 1}
    options |= {"decoding": "auto", "prediction": "{", "sampler": SamplerConfig(t_max=1.0), "seed": 4, "max_tokens": 4}
    reply = make_reply_request(pair.model.config, pair.tokenizer, "hi", read_options(options))
    for request in (reply, InfillRequest(reply.prompt, ["a", Slot(choices=["b", "c"])], seed=1)):
        received = wire.decode(wire.encode(request))
        assert repr(received) == repr(request)
        here, there = (list(pair.model.stream(pair.model.prepare(each)))[-1] for each in (request, received))
        assert (here.text, getattr(here, "logprobs", 0)) == (there.text, getattr(there, "logprobs", 0))


scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)
tags = st.sampled_from(["dict", "tuple", "array", "bytes", "Slot", "Prompt", "eval"])


@given(
    st.recursive(scalars, lambda each: st.lists(each) | st.tuples(each) | st.dictionaries(tags | st.integers(), each))
)
def test_any_plain_value_comes_back_as_it_was(value):
    assert wire.decode(wire.encode(value)) == value


@pytest.mark.parametrize(
    "text", ['{"Engine": {}}', '{"Slot": {"x": 1}}', '{"array": ["O", [1], "AAAAAAAAAAA="]}', '{"a": 1, "b": 2}', "["]
)
def test_nothing_else_is_built_from_a_message(text):
    with pytest.raises(ValueError):
        wire.decode(text)


def test_a_long_prediction_is_read_by_the_caller_cut_to_the_context_and_counted(pair, monkeypatch):
    engine = new_engine(pair)
    plain, long = (start(engine, "hi", **CAUSAL, prediction=each) for each in (None, "ab" * 2_000_000))
    assert len(long.request.prediction) == pair.model.config.text.max_position_embeddings
    assert long.context.peak_bytes >= plain.context.peak_bytes + long.request.prediction.nbytes
    monkeypatch.setattr(pair.tokenizer, "encode_text", lambda text: 1 / 0)
    assert not any(isinstance(output, Exception) for _, output in finish(engine))


def test_a_search_in_text_that_repeats_follows_only_so_many_matches(monkeypatch):
    monkeypatch.setattr(speculation, "_MOST_MATCHES", 5)
    speculator = speculation.Speculator(np.array([1, 2, 3] * 100))
    assert speculator.guess(3, lambda rows: 1.0) == [1, 2, 3]


# One pass for all the rows that are ready


@pytest.mark.parametrize("store", [None, PromptCache()], ids=["no cache", "a cache"])
def test_64_prompts_eight_at_a_time_get_their_first_token_in_eight_passes(pair, passes, store):  # noqa: F811
    prompts = [random_ids(seed, 60) for seed in range(64)]
    together = batch_generate(*pair[2:], prompts, max_tokens=1, prompt_cache=store, **CAUSAL).responses
    assert widths(passes) == [[60] * 8] * 8
    assert together[9].tokens == complete(*pair[2:], prompts[9], max_tokens=1, **CAUSAL).tokens


def test_a_short_prompts_first_draft_takes_one_pass_and_its_snapshots_stay_where_they_are(pair, passes):  # noqa: F811
    messages, lengths = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}], []
    for apart, expected in ((False, 1), (True, 3)):
        engine, store = new_engine(pair), PromptCache()
        engine.prefills_apart = apart
        passes.clear()
        assert next(stream_generate(engine, pair.tokenizer, messages, drafts=True, prompt_cache=store, seed=0)).draft
        assert len(passes) == expected
        lengths.append(list(map(len, store.snapshots.copy())))
    assert lengths[0] == lengths[1] and len(lengths[0]) == 2


def test_a_commit_shares_a_pass_with_the_next_canvass_first_step(pair, passes):  # noqa: F811
    complete(*pair[2:], [5] * 3, sampler=SamplerConfig(max_denoising_steps=2), retry_empty=False, **SHORT)
    assert widths(passes) == [[3, "step"], ["step"], [16, "step"], ["step"]]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("contiguous", [True, False])
def test_canvases_that_follow_chunks_in_one_pass_get_the_references_logits(build_pair, each_path, shape, contiguous):
    _, reference, model, _ = build_pair(shape)
    canvases, works = [random_ids(seed, width) for seed, width in ((1, 16), (2, 5))], []
    for cached, chunk in ((0, 7), (30, 3), (9, 40)):
        prompt, cache = Prompt(np.array(random_ids(cached, cached + chunk))), Cache.empty(model.config.text)
        cache.contiguous = contiguous
        if cached:
            cache = extend(model.network, cache, mx.array(prompt.tokens[:cached]))
        steps = [LogitsStep(LogitsRequest(prompt, np.array(canvas))) for canvas in canvases]
        works.append(Work(prompt, cache, prompt.tokens[cached:].tolist(), steps))
    for work, outcome in zip(works, run_pass(model.network, works), strict=True):
        (later,) = run_pass(model.network, [Work(work.prompt, outcome.cache, [], work.steps[:1])])
        for canvas, logits in zip([*canvases, canvases[0]], [*outcome.results, *later.results], strict=True):
            assert (
                largest_difference(logits, reference_logits(reference, work.prompt.tokens.tolist(), canvas)) < TOLERANCE
            )


# Queueing ahead


@pytest.fixture(scope="module")
def trained():
    return mlx_dgemma.load(scribe.FOLDER, dtype="float32")


def test_the_next_tokens_pass_is_queued_before_this_one_is_read(pair, passes):  # noqa: F811
    stream = stream_generate(*pair[2:], "hi", speculate=False, max_tokens=5, **CAUSAL)
    assert [len(passes) for _ in stream] == [1, 3, 4, 5, 5]


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from(["count", "replace", "describe"]), st.sampled_from(["causal", "auto"]))
def test_queueing_ahead_never_changes_a_seeds_reply(trained, seed, kind, decoding):
    def reply(runner):
        trained[0].runner = runner
        options = {"decoding": decoding, "temperature": 1.2, "logprobs": 1, "max_tokens": 80}
        return complete(*trained, scribe.draw(kind, seed).prompt, seed=seed, **options)

    plain, ahead = reply(InTurn()), reply(Watching())
    assert (ahead.tokens, ahead.denoising_steps) == (plain.tokens, plain.denoising_steps)
    assert [each.logprob for each in ahead.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=1e-3)


def test_queued_rows_go_on_beside_requests_that_join_and_leave(pair):
    options = CAUSAL | {"speculate": False, "temperature": 1.5}
    engine = new_engine(pair)
    engine.runner = Watching()
    tasks = [start(engine, "a", **options | {"max_tokens": 12}), start(engine, "b", **options | {"max_tokens": 5})]
    events = first_pass(engine) + first_pass(engine)
    tasks.append(start(engine, "c", **options | {"max_tokens": 6}))
    events += finish(engine)
    assert any(len({work.queued is None for work in works}) == 2 for works in engine.runner.turns)
    for task, prompt in zip(tasks, "abc", strict=True):
        alone = complete(*pair[2:], prompt, **options, max_tokens=task.request.output.max_tokens)
        assert join(output for own, output in events if own is task).tokens == alone.tokens


def test_a_queued_pass_may_be_read_on_another_thread(pair):
    options = CAUSAL | {"speculate": False, "max_tokens": 8}
    stream, text = stream_generate(*pair[2:], "hi", **options), ""
    while response := on_a_new_thread(next, stream, None):
        text += response.text
    assert text == generate(*pair[2:], "hi", **options)
