"""A small trained model, where it is at hand: asked to count from N, it counts to 99."""

import pytest

import mlx_dgemma
from mlx_dgemma import PromptCache, SamplerConfig, batch_generate, complete

from .checkpoints import SHARED, needs_shared

pytestmark = needs_shared


def counting(start):
    return " ".join(map(str, range(start, 100)))


@pytest.fixture(scope="module")
def counter():
    return mlx_dgemma.load(SHARED / "counter")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("quantize", [False, True])
def test_it_counts(tmp_path, dtype, quantize):
    folder = (
        mlx_dgemma.convert(SHARED / "counter", tmp_path / "4bit", quantize=True) if quantize else SHARED / "counter"
    )
    reply = complete(*mlx_dgemma.load(folder, dtype=dtype), "count from 17")
    assert (reply.text, reply.converged, reply.finish_reason) == (counting(17), True, "stop")


def test_all_ninety_answers_in_fast_mode(counter):
    starts = list(range(10, 100))
    batch = batch_generate(*counter, [f"count from {n}" for n in starts], sampler=SamplerConfig(fast=True), seed=starts)
    assert batch.texts == [counting(n) for n in starts]


def test_it_thinks_and_follows_up(counter):
    store, messages = PromptCache(), [{"role": "user", "content": "count from 97"}]
    first = complete(*counter, messages, enable_thinking=True, prompt_cache=store)
    assert (first.reasoning, first.text) == ("count", counting(97))
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "count from 60"}]
    second = complete(*counter, messages, enable_thinking=True, prompt_cache=store)
    assert (second.text, second.cached_tokens) == (counting(60), first.prompt_tokens)
