"""The graphs of the very functions that a step and a commit run, as Metal gets them."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_dgemma import device
from mlx_dgemma.model.attention import Segment
from mlx_dgemma.model.cache import Block, Cache
from mlx_dgemma.model.memory import candidate_count
from mlx_dgemma.model.transformer import Model
from mlx_dgemma.sampling.conditioning import condition
from mlx_dgemma.sampling.step import Rows, run_layers
from mlx_dgemma.sampling.vocabulary import Reading, read_logits

from .graph import Array, Graph, trace
from .shapes import filler_cache


def reading_graph(model: Model, context: int, rows: int = 256, conditioned: bool = True, canvases: int = 1) -> Graph:
    """A step up to each canvas's first sync. With fewer than 256 rows, it is a partial pass of fast mode."""
    earlier = [layer[0] for layer in filler_cache(model, 256).layers]

    def run(cache: Cache, tokens: mx.array, signal: mx.array, temperature: mx.array, uniforms: mx.array) -> Any:
        segment = Segment(cache, rows) if rows == 256 else Segment(cache, rows, positions=tokens, earlier=earlier)
        passed = run_layers(model, [Rows(segment, tokens, signal if conditioned else None)] * canvases)
        softcap = model.config.text.softcap
        return [read_logits(model.head(hidden), softcap, temperature, uniforms) for hidden, _ in passed]

    signal = mx.zeros((rows, model.config.text.hidden_size), model.dtype)
    return _over_cache(model, context, run, mx.zeros(rows, mx.int32), signal, mx.array(0.8), mx.zeros((rows, 2)))


def conditioning_graph(model: Model, needed: np.ndarray) -> Graph:
    """The rest of a step, for rows that need this many candidates each."""
    rows, vocab = len(needed), model.config.text.vocab_size
    narrow = (rows, candidate_count(vocab))

    def run(weights: mx.array, total: mx.array, candidates: mx.array, probabilities: mx.array) -> mx.array:
        return condition(model, Reading(total, total, total, weights, total, candidates, probabilities, total), needed)

    inputs = mx.zeros((rows, vocab), mx.float16), mx.zeros((rows, 1)), mx.zeros(narrow, mx.uint32), mx.zeros(narrow)
    return _as_on_metal(run, *inputs)


def extension_graph(model: Model, context: int, tokens: int) -> Graph:
    """A prefill chunk, or a commit."""
    return _over_cache(model, context, lambda cache, ids: model.extend(cache, ids).layers, mx.zeros(tokens, mx.int32))


def global_blocks(model: Model, graph: Graph) -> list[Array]:
    """The inputs that are keys and values of global layers."""
    last = model.config.text.layers[-1]
    return [array for array in graph.inputs if array.shape[1::2] == (last.kv_heads, last.head_dim)]


def _over_cache(model: Model, context: int, function: Callable[..., Any], *others: mx.array) -> Graph:
    template = filler_cache(model, context)
    held = [array for _, array in tree_flatten(template.layers)]

    def run(*arrays: mx.array) -> list[mx.array]:
        given = iter(arrays)
        layers = tuple(tuple(Block(next(given), next(given)) for _ in layer) for layer in template.layers)
        return [array for _, array in tree_flatten(function(Cache(context, layers), *given))]

    return _as_on_metal(run, *held, *others)


def _as_on_metal(function: Callable[..., Any], *inputs: mx.array) -> Graph:
    """Uncompiled, since the count fuses pointwise chains itself. On the CPU device attention shows its products."""
    with (
        mock.patch.dict(os.environ, MLX_DGEMMA_CPU_SHORTCUT="0"),
        mock.patch.object(device, "fuses_kernels", lambda: False),
        mock.patch.object(mx, "contiguous", mx.negative),  # which cannot be exported; this is a copy too
        mx.stream(mx.cpu),
    ):
        return trace(function, *inputs)
