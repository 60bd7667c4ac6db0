"""The graphs of the very functions that a step, a causal token and a commit run, as Metal gets them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from mlx_dgemma.model.attention import Attention
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.feed_forward import MLP, Experts, Router
from mlx_dgemma.model.kernels.kernel import Kernel
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment, PartialCanvasSegment
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.sampling.conditioning import condition
from mlx_dgemma.sampling.tokens import SamplingParams, sample_tokens
from mlx_dgemma.sampling.vocabulary import read_logits
from mlx_dgemma.system import cpu
from tests.lazy_passes import extend

from .graph import OTHER_PART, Graph, trace
from .shapes import filler_cache

PARTS = {
    (Network, "embed_canvas"): ("self-conditioning", OTHER_PART),
    (Attention, "split"): ("attention", None),
    (Attention, "merge"): ("attention", OTHER_PART),
    (MLP, "__call__"): ("shared MLP", OTHER_PART),
    (Router, "__call__"): ("experts", None),
    (Experts, "__call__"): ("experts", OTHER_PART),
    (Network, "head"): ("head and sampler", None),
}


def running_cache(model: Network, context: int, rows: int) -> Cache:
    """With room for the pass, as between two moves to new buffers."""
    cache = filler_cache(model, context)
    cache.reserve(model.config.text, model.dtype, rows)
    return cache


def step_graph(model: Network, context: int, rows: int = 256, conditioned: bool = True, canvases: int = 1) -> Graph:
    """A canvas pass, up to its logits. With fewer rows than the canvas has, it is a partial pass of fast mode."""
    width = model.config.sampler.canvas_length
    caches = [running_cache(model, context, width) for _ in range(canvases)]
    earlier = filler_cache(model, width)
    some = {"positions": mx.array(np.arange(rows)), "earlier": [each[0] for each in earlier.layers]}
    kind = partial(PartialCanvasSegment, **some) if rows < width else CanvasSegment

    def run(tokens: mx.array, signal: mx.array) -> Any:
        embedded = [model.embed_canvas(tokens[each], signal[each] if conditioned else None) for each in range(canvases)]
        hidden = model.forward(mx.concatenate(embedded), [kind(cache, rows) for cache in caches]).hidden
        return [model.head(model.group.share_rows(rows).own(each)) for each in mx.split(hidden, canvases)]

    signal = mx.zeros((canvases, rows, model.config.text.hidden_size), model.dtype)
    return on_metal(run, mx.zeros((canvases, rows), mx.int32), signal, weights=model, caches=[*caches, earlier])


def sampler_graph(model: Network, needed: np.ndarray) -> Graph:
    """The rest of a step, for rows that need this many candidates each."""
    text = model.config.text

    def run(logits: mx.array, temperature: mx.array, uniforms: mx.array) -> Any:
        reading = read_logits(logits, text.softcap, temperature, uniforms, kernel=model.variants.vocabulary_kernel)
        return reading, condition(model, reading, needed) if needed.any() else ()

    inputs = mx.zeros((len(needed), text.vocab_size), model.dtype), mx.array(0.8), mx.zeros((len(needed), 2))
    graph = on_metal(run, *inputs, weights=model.decoder.embed_tokens)
    return graph._replace(nodes=[node._replace(part="after the logits") for node in graph.nodes])


def token_graph(model: Network, context: int, rows: int = 1, temperature: float = 0.4) -> Graph:
    """A causal pass that writes a token, and checks a guess with each further row."""
    cache = running_cache(model, context, rows)

    def run(tokens: mx.array, uniforms: mx.array) -> Any:
        passed = model.forward(model.embed(tokens), [CausalSegment(cache, rows)])
        logits, rule, kernel = model.head(passed.hidden), SamplingParams(temperature), model.variants.vocabulary_kernel
        sampled = sample_tokens(logits, model.config.text.softcap, rule, uniforms, kernel=kernel)
        return sampled, passed.extended(0).arrays

    return on_metal(run, mx.zeros(rows, mx.int32), mx.zeros((rows, 2)), weights=model, caches=[cache])


def extension_graph(model: Network, context: int, tokens: int) -> Graph:
    """A prefill chunk, or a commit."""
    cache = running_cache(model, context, tokens)
    return on_metal(
        lambda ids: extend(model, cache, ids).arrays, mx.zeros(tokens, mx.int32), weights=model, caches=[cache]
    )


def on_metal(function: Callable[..., Any], *inputs: mx.array, weights: Any = (), caches: Sequence[Cache] = ()) -> Graph:
    if isinstance(weights, Network):
        weights = [weights, [each.joined.linear for each in weights.modules() if getattr(each, "joined", None)]]
    with mock.patch.object(cpu, "is_in_use", lambda: False), mock.patch.object(Kernel, "is_usable", lambda *_: True):
        return trace(function, *inputs, weights=weights, cache=[each.arrays for each in caches], parts=PARTS)
