"""Feeding a prompt to the causal pass, a chunk at a time."""

from collections.abc import Collection

import mlx.core as mx
import numpy as np

from ..model.cache import Cache
from ..model.transformer import Network
from ..text.prompt import Prompt

# Chunks shrink as the context grows, which bounds the time of one pass: for Ctrl-C, and for the GPU's watchdog.
MAX_QUERY_KEY_PAIRS = 1 << 26
_MIN_CHUNK = 256


def chunk_size(longest: int, start: int) -> int:
    """The tokens of a full chunk after `start` of context."""
    while longest > _MIN_CHUNK and longest * start > MAX_QUERY_KEY_PAIRS:
        longest //= 2
    return longest


def chunk_end(prompt: Prompt, start: int, longest: int, breaks: Collection[int] = ()) -> int:
    """Where the chunk from `start` ends: at the next of `breaks` at the latest, and never inside an image."""
    end = min(start + chunk_size(longest, start), len(prompt.tokens), *(place for place in breaks if place > start))
    for image in prompt.images:
        if image.start < end < image.stop:
            return image.start if image.start > start else image.stop
    return end


def prefill_chunk(model: Network, cache: Cache, prompt: Prompt, breaks: Collection[int] = ()) -> Cache:
    start, end = cache.length, chunk_end(prompt, cache.length, model.variants.prefill_chunk, breaks)
    images = [
        (image.start - start, model.image_features(mx.array(image.patches.pixels)))
        for image in prompt.images
        if start <= image.start < end
    ]
    return _evaluated(model.extend(cache, mx.array(prompt.tokens[start:end]), images))


def prefill(model: Network, prompt: Prompt) -> Cache:
    cache = Cache.empty(model.config.text)
    cache.expected = len(prompt.tokens)
    while cache.length < len(prompt.tokens):
        cache = prefill_chunk(model, cache, prompt)
    return cache


def commit(model: Network, cache: Cache, tokens: np.ndarray) -> Cache:
    return _evaluated(model.extend(cache, mx.array(tokens.astype(np.int32))))


def _evaluated(cache: Cache) -> Cache:
    mx.eval(cache.arrays)
    return cache
