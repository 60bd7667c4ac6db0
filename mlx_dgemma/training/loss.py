"""The recipe's two passes and its loss, through the model that also serves inference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from ..model.cache import Block, Cache
from ..model.segments import CanvasSegment, CausalSegment
from ..model.transformer import Network, softcapped
from ..sampling.conditioning import condition_on_logits
from .batches import PassRows, Stack, TrainingBatch

# Logits are made for this many (row, token) pairs at a time: 128 rows of the real vocabulary.
CHUNK_LOGITS = 1 << 25


class Hidden(NamedTuple):
    """Both passes' rows, between two layers."""

    causal: mx.array
    canvas: mx.array


class Activations(NamedTuple):
    first: mx.array | None  # the first canvas pass's last layer, for the rows of the conditioned stacks
    conditioning: mx.array | None  # what self-conditioning makes of it
    hidden: list[Hidden]  # each layer's input, and the last one's output


def run_passes(network: Network, batch: TrainingBatch, *, stepwise: bool) -> Activations:
    """With `stepwise`, each layer is evaluated as it is built, and only its output stays in memory."""
    causal, blocks = [network.embed(batch.causal.inputs, batch.images)], []
    for index in range(len(network.config.text.layers)):
        x, own = _causal_layer(network, index, causal[-1], batch.stacks)
        causal.append(x)
        blocks.append(own)
        if stepwise:
            mx.eval(x, own)

    def run_canvas(x: mx.array, stacks: Sequence[Stack]) -> Iterator[mx.array]:
        yield x
        for index, own in enumerate(blocks):
            x = _canvas_layer(network, index, x, stacks, own[: len(stacks)])
            if stepwise:
                mx.eval(x)
            yield x

    first = conditioning = None
    if conditioned := [stack for stack in batch.stacks if stack.conditioned]:
        tokens = batch.canvas.inputs[: sum(stack.size * stack.width for stack in conditioned)]
        *_, first = run_canvas(network.embed_canvas(tokens, None), conditioned)
        conditioning = _condition_in_chunks(network, first, stepwise)
    canvas = run_canvas(embed(network, batch, conditioning).canvas, batch.stacks)
    return Activations(first, conditioning, [Hidden(*pair) for pair in zip(causal, canvas, strict=True)])


def embed(network: Network, batch: TrainingBatch, conditioning: mx.array | None = None) -> Hidden:
    tokens = batch.canvas.inputs
    count = 0 if conditioning is None else conditioning.shape[0]
    parts = [(tokens[:count], conditioning), (tokens[count:], None)]
    canvas = mx.concatenate([network.embed_canvas(*part) for part in parts if part[0].size])
    return Hidden(network.embed(batch.causal.inputs, batch.images), canvas)


def run_layer(network: Network, index: int, hidden: Hidden, stacks: Sequence[Stack]) -> Hidden:
    """One layer of both passes. The canvas reads only this layer's cache, so its gradient stays inside."""
    causal, blocks = _causal_layer(network, index, hidden.causal, stacks)
    return Hidden(causal, _canvas_layer(network, index, hidden.canvas, stacks, blocks))


def cross_entropy(network: Network, x: mx.array, rows: PassRows, chunk: slice = slice(None)) -> mx.array:
    """The share of the mean loss that falls on `chunk`, from the last layer's output `x` for those rows."""
    logits = _logits(network, x)
    chosen = mx.take_along_axis(logits, rows.targets[chunk, None], axis=-1)[:, 0]
    return ((mx.logsumexp(logits, axis=-1) - chosen) * rows.weights[chunk]).sum()


def condition(network: Network, x: mx.array) -> mx.array:
    """The first pass's logits count as given, so the only gradient from here is the embedding table's."""
    return condition_on_logits(network, mx.stop_gradient(_logits(network, x)))


def chunks(network: Network, rows: int) -> list[slice]:
    step = max(1, CHUNK_LOGITS // network.config.text.vocab_size)
    return [slice(start, start + step) for start in range(0, rows, step)]


def measure(network: Network, batch: TrainingBatch) -> mx.array:
    """The next-token loss and the canvas loss, without gradients."""
    last = run_passes(network, batch, stepwise=True).hidden[-1]
    return mx.array(
        [
            sum(float(cross_entropy(network, x[chunk], rows, chunk)) for chunk in chunks(network, x.shape[0]))
            for x, rows in zip(last, (batch.causal, batch.canvas), strict=True)
        ]
    )


def _logits(network: Network, x: mx.array) -> mx.array:
    return softcapped(network.head(network.decoder.norm(x)), network.config.text.softcap)


def _condition_in_chunks(network: Network, x: mx.array, stepwise: bool) -> mx.array:
    parts = []
    for chunk in chunks(network, x.shape[0]):
        parts.append(condition(network, x[chunk]))
        if stepwise:
            mx.eval(parts[-1])
    return mx.concatenate(parts)


def _causal_layer(network: Network, index: int, x: mx.array, stacks: Sequence[Stack]) -> tuple[mx.array, list[Block]]:
    empty, bidirectional = Cache.empty(network.config.text), network.images_are_bidirectional
    segments = [
        CausalSegment(empty, stack.length, images=stack.images if bidirectional else (), stack=stack.size)
        for stack in stacks
    ]
    return network.run_layer(index, x, segments)


def _canvas_layer(
    network: Network, index: int, x: mx.array, stacks: Sequence[Stack], blocks: Sequence[Block]
) -> mx.array:
    layers = network.config.text.layers
    segments = []
    for stack, block in zip(stacks, blocks, strict=True):
        # The cache that generation would hold when it reaches this canvas. Only this layer's entry is read.
        held = (block.view(0, stack.start),)
        segments.append(CanvasSegment(Cache(stack.start, (held,) * len(layers)), stack.width, stack=stack.size))
    return network.run_layer(index, x, segments)[0]
