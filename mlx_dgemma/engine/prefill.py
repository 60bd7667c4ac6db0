"""Where a prompt is cut into chunks, and single passes outside the scheduler, for the commands that measure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..model.cache import Cache
from ..model.transformer import Network
from ..text.prompt import Prompt
from .runner import run_pass
from .work import Step, Work

# Chunks shrink as the context grows, which bounds the time of one pass: for Ctrl-C, and for the GPU's watchdog.
MAX_QUERY_KEY_PAIRS = 1 << 26
MIN_CHUNK = 256
_NO_IMAGES = Prompt(np.zeros(0, np.int32))


def chunk_size(longest: int, start: int) -> int:
    """The tokens of a full chunk after `start` of context."""
    while longest > MIN_CHUNK and longest * start > MAX_QUERY_KEY_PAIRS:
        longest //= 2
    return longest


def chunk_end(prompt: Prompt, start: int, end: int) -> int:
    """`end`, or a place near it if that is inside an image."""
    for image in prompt.images:
        if image.start < end < image.stop:
            return image.start if image.start > start else image.stop
    return end


def prefill(network: Network, prompt: Prompt) -> Cache:
    cache, length = Cache.empty(network.config.text), len(prompt.tokens)
    cache.expected = length
    while (start := cache.length) < length:
        end = chunk_end(prompt, start, min(length, start + chunk_size(network.variants.prefill_chunk, start)))
        cache = run_pass(network, [Work(prompt, cache, prompt.tokens[start:end].tolist())])[0].cache
    return cache


def commit(network: Network, cache: Cache, tokens: np.ndarray) -> Cache:
    return run_pass(network, [Work(_NO_IMAGES, cache, tokens.tolist())])[0].cache


def run_step(network: Network, cache: Cache, step: Step, tokens: Sequence[int] = ()) -> tuple[Cache, Any]:
    """The cache after `tokens` and one step, and that step's result."""
    (outcome,) = run_pass(network, [Work(_NO_IMAGES, cache, list(tokens), [step])])
    return outcome.cache, outcome.results[0]
