"""One pass through the layers, which canvases and causal tokens of several requests share."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from ..model.cache import Block
from ..model.transformer import Network
from .causal import CausalResult, CausalStep, read_causal_rows
from .step import CanvasState, Step, finish_step

AnyStep = Step | CausalStep
Result = CanvasState | CausalResult


def run_pass(network: Network, steps: Sequence[AnyStep]) -> list[Result]:
    """Each step's result. Canvases are read one at a time, so the logits in memory do not grow with their number."""
    embedded, segments = zip(*(step.inputs(network) for step in steps), strict=True)
    passed = network.forward(mx.concatenate(list(embedded)), segments)
    ends = accumulate(segment.width for segment in segments)
    hidden = [passed.hidden[end - segment.width : end] for end, segment in zip(ends, segments, strict=True)]

    causal = {index: step for index, step in enumerate(steps) if isinstance(step, CausalStep)}
    canvases = {index: step for index, step in enumerate(steps) if isinstance(step, Step)}
    # Whatever is dropped before the graph runs is freed layer by layer. Only fast mode keeps a canvas's keys.
    kept = {
        index: tuple(map(Block.compact, passed.blocks[index])) if step.settings.fast else ()
        for index, step in canvases.items()
    }
    results: dict[int, Result] = {}
    if causal:
        outputs = read_causal_rows(network, list(causal.values()), [hidden[index] for index in causal])
        for (index, step), (tokens, logprobs) in zip(causal.items(), outputs, strict=True):
            cache = passed.extended(index, len(step.known) + len(tokens) - 1)
            mx.eval(cache.arrays)
            results[index] = CausalResult(tokens, logprobs, cache)
    del passed
    results |= {index: finish_step(network, step, hidden[index], kept[index]) for index, step in canvases.items()}
    return [results[index] for index in range(len(steps))]
