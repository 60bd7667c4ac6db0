"""Replaying the rest of a trace: the causal logits, and each layer from the reference's input."""

from typing import Any

import mlx.core as mx
import numpy as np

from ...model.cache import Cache
from ...model.segments import CanvasSegment, CausalSegment
from ...model.transformer import Network, Pass, softcapped
from ..shared.shadowing import shadowed
from ..shared.trace import CausalRecord, LayersRecord
from .metrics import CausalMetrics, LayerErrors, ReferenceLogits, ReplayedLogits, measure_causal, relative_error


def replay_causal(network: Network, cache: Cache, record: CausalRecord) -> list[CausalMetrics]:
    """Half of the tokens get a pass each and half share one, as in speculation: MLX uses different kernels for them."""
    half, parts = len(record.tokens) // 2, []
    for tokens in np.split(record.tokens, range(1, half + 1)):
        result = network.forward(network.embed(mx.array(tokens)), [CausalSegment(cache, len(tokens))])
        cache = result.extended(0)
        parts.append(network.head(result.hidden))
        mx.eval(parts[-1], cache.arrays)
    logits = softcapped(mx.concatenate(parts), network.config.text.softcap)
    theirs = ReferenceLogits(1.0, record.top_tokens, record.top_logits, record.log_outside_mass)
    ours = summarize_logits(logits, 1.0, theirs)
    groups = {"a token a pass": range(half), "several tokens in one pass": range(half, len(record.tokens))}
    return [measure_causal(name, theirs, ours, list(rows)) for name, rows in groups.items() if rows]


def replay_layers(network: Network, record: LayersRecord) -> LayerErrors:
    """The canvas attends to keys that came from the reference's inputs too, so no error passes from layer to layer."""
    causal, causal_errors = _teacher_forced_pass(
        network, Cache.empty(network.config.text), record.causal_pass, causal=True
    )
    _, canvas_errors = _teacher_forced_pass(network, causal.extended(0), record.canvas_pass, causal=False)
    return LayerErrors(causal_errors, canvas_errors)


def _teacher_forced_pass(
    network: Network, cache: Cache, theirs: np.ndarray, *, causal: bool
) -> tuple[Pass, list[float]]:
    inputs, run_layer = mx.array(theirs).astype(network.dtype), network.run_layer
    outputs = []

    def from_reference(index: int, _: mx.array, *rest: Any) -> Any:
        output, blocks = run_layer(index, inputs[index], *rest)
        outputs.append(output)
        return output, blocks

    with shadowed(network, "run_layer", from_reference):
        result = network.forward(inputs[0], [(CausalSegment if causal else CanvasSegment)(cache, theirs.shape[1])])
    ours = mx.stack([*outputs, network.decoder.norm(inputs[-2])])
    return result, relative_error(to_numpy(ours), theirs[1:]).tolist()


def summarize_logits(logits: mx.array, applied: float, theirs: ReferenceLogits) -> ReplayedLogits:
    """Shares no code with the sampler, whose entropies it checks. `applied` is the sampler's temperature."""
    top_tokens = mx.array(theirs.top_tokens)
    tempered = logits / theirs.temperature
    others = mx.put_along_axis(tempered, top_tokens, mx.array(-mx.inf), axis=-1)
    log_probabilities = tempered - mx.logsumexp(tempered, axis=-1, keepdims=True)
    return ReplayedLogits(
        temperature=applied,
        top_logits=to_numpy(mx.take_along_axis(logits, top_tokens, axis=-1)),
        outside=to_numpy(mx.logsumexp(others, axis=-1)),
        entropy=to_numpy(-(mx.exp(log_probabilities) * log_probabilities).sum(axis=-1)),
    )


def to_numpy(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))
