"""MLX builds a shader anew for each mix of `constant` and `device` inputs. The first-use check must build all."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.shapes import REAL_TEXT, lazy_model, raw_config
from benchmarks.step_graphs import on_metal, running_cache
from mlx_dgemma.model.kernels.kernel import Shader
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment
from mlx_dgemma.sampling.penalties import adjusted
from mlx_dgemma.sampling.tokens import SamplingParams, sample_tokens
from mlx_dgemma.sampling.vocabulary import read_logits, read_logprobs

from .metal import all_kernels, shader_names

ROWS = (1, 3, 4, 7, 8, 64)  # an input is `constant` under 8 elements, and a row has one or two of the small ones


@pytest.fixture
def signatures(monkeypatch):
    """Of the shaders that are called, which then give zeros."""
    seen = set()

    def record(shader, *inputs, outputs, **_):
        spaces = ("scalar" if each.ndim == 0 else "constant" if each.size < 8 else "device" for each in inputs)
        seen.add((shader.name, *(f"{space} {each.dtype}" for space, each in zip(spaces, inputs, strict=True))))
        return [mx.zeros(shape, dtype) for shape, dtype in outputs]

    monkeypatch.setattr(Shader, "__call__", record)
    return seen


def use_every_kernel(network, rows):
    """Causal rows, a canvas and both together; and each way to read logits, with and without a mask."""
    text = network.config.text
    x, cache = mx.zeros((rows, text.hidden_size), network.dtype), running_cache(network, 8, 64)
    network.forward(x, [CausalSegment(cache, rows)])
    network.forward(x, [CanvasSegment(cache, rows)])
    network.forward(mx.concatenate([x, x[:1]]), [CausalSegment(cache, rows), CanvasSegment(cache, 1)])
    logits, uniforms = network.head(x), mx.zeros((rows, 2))
    penalized = adjusted(logits, text.softcap, mx.array([0]), mx.ones((rows, 1)), mx.zeros((rows, 1)))
    for allowed in (None, mx.array(np.zeros((rows, text.vocab_size // 32), np.int32))):
        read_logits(logits, text.softcap, mx.array(0.8), uniforms, allowed, kernel=True)
        for each in (logits, penalized):
            sample_tokens(each, text.softcap, SamplingParams(0.8), uniforms, allowed, kernel=True)
    read_logprobs(logits, text.softcap, mx.zeros(rows, mx.int32), 5, kernel=True)


def test_every_signature_that_the_real_model_uses_is_checked(signatures):
    network = lazy_model(raw_config(REAL_TEXT, num_hidden_layers=2))
    on_metal(lambda unused: [unused, *(use_every_kernel(network, rows) for rows in ROWS)], mx.zeros(1))
    used = signatures.copy()
    assert {name for name, *_ in used} == shader_names()

    signatures.clear()
    for kernel in all_kernels():
        for dtype in (mx.float16, mx.float32):  # penalized logits are float32, and each type has its own check
            for arguments in kernel.examples(dtype):
                kernel.metal(*arguments)
    assert sorted(used - signatures) == []
