"""Replaying a trace in MLX: the prefill, steps and commits that `generate` runs, each from the reference's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ...api import complete
from ...config.sampler import SamplerSettings
from ...engine.engine import Engine
from ...engine.ledger import PassNeeds
from ...engine.prefill import commit, prefill, run_step
from ...model.cache import Cache
from ...model.segments import CausalSegment, Segment
from ...model.transformer import Network, Pass, softcapped
from ...sampling import reading as sampler
from ...sampling.fast import FastState, FastStep
from ...sampling.step import CanvasState, DenoisingStep
from ...sampling.vocabulary import SamplerOutput
from ...text.prompt import Prompt, prompt_from_ids
from ...text.tokenizer import Tokenizer
from ..shared.shadowing import shadowed
from ..shared.trace import CanvasRecord, Header, PromptRecord, RecordedReply, Trace, probed_step
from .internals import replay_causal, summarize_logits, to_numpy
from .metrics import (
    CanvasReport,
    CausalMetrics,
    FreeRun,
    PromptReport,
    StepMetrics,
    compare_replies,
    measure_step,
    reference_canvas,
    reference_logits,
    reference_noise,
    relative_error,
)


def replay(
    model: Engine, tokenizer: Tokenizer, trace: Trace, fast: bool, progress: Callable[[str], None]
) -> list[PromptReport]:
    settings = replace(model.config.sampler.overridden(trace.header.overrides()), fast=fast)
    model.weights.ensure_read()
    reports = []
    for index, recorded in enumerate(trace.header.prompts):
        progress(f"  {recorded.name}")
        prompt = prompt_from_ids(model.config, recorded.tokens)
        model.ledger.require_fit(len(prompt.tokens), PassNeeds(settings.canvas_length))
        canvases, causal = _replay_prompt(model.network, prompt, trace, index, settings)
        free_run = _free_run(model, tokenizer, trace.header, recorded, fast)
        reports.append(PromptReport(recorded.name, canvases, causal, free_run))
    return reports


def _replay_prompt(
    network: Network, prompt: Prompt, trace: Trace, index: int, settings: SamplerSettings
) -> tuple[list[CanvasReport], list[CausalMetrics]]:
    cache, written, canvases, causal = Cache.empty(network.config.text), None, [], []
    for number in range(len(trace.header.prompts[index].checksums)):
        record = trace.canvas(index, number)
        with _watching(network, cache.length + record.causal_positions) as seen:
            cache = prefill(network, prompt) if written is None else commit(network, cache, written)
        if written is None and not settings.fast and (tokens := trace.causal(index)):
            causal = replay_causal(network, cache, tokens)
        steps, canvas_errors = _replay_canvas(network, cache, record, settings)
        canvases.append(CanvasReport(number + 1, seen.layer_errors(record.causal_layers), canvas_errors, steps))
        written = record.argmax[-1]
    return canvases, causal


def _replay_canvas(
    network: Network, cache: Cache, record: CanvasRecord, settings: SamplerSettings
) -> tuple[list[StepMetrics], list[float]]:
    steps, width = record.canvas.shape
    metrics, layer_errors = [], []
    kind = FastStep if settings.fast else DenoisingStep
    state, logits = CanvasState(reference_canvas(record, 0)), None
    for step in range(steps):
        probed = step == probed_step(steps)
        with _watching(network, cache.length + record.canvas_positions if probed else None) as seen:
            before = _from_reference(network, record, step, state)
            _, state = run_step(network, cache, kind(before, reference_noise(record, step), settings))
        if probed:
            layer_errors = seen.layer_errors(record.canvas_layers)
        assert seen.logits is not None
        computed = seen.rows - cache.length
        if len(computed) == width:
            logits = seen.logits
        else:  # fast mode: the other positions keep what they last had
            assert logits is not None
            logits[mx.array(computed)] = seen.logits
        capped = softcapped(logits, network.config.text.softcap)
        ours = summarize_logits(capped, seen.temperature, reference_logits(record, step))
        conditioning = None if state.conditioning is None else to_numpy(state.conditioning)
        metrics.append(measure_step(record, step, ours, state.canvas, conditioning, settings, computed))
    return metrics, layer_errors


def _from_reference(network: Network, record: CanvasRecord, step: int, ours: CanvasState) -> CanvasState:
    """The reference's state before `step`. Fast mode keeps its frozen rows and their prediction, to show their cost."""
    canvas = reference_canvas(record, step)
    conditioning = mx.array(record.self_conditioning[step - 1]).astype(network.dtype) if step else None
    if isinstance(ours, FastState):
        return FastState(replace(canvas, prediction=ours.canvas.prediction), conditioning, frozen=ours.frozen)
    return CanvasState(canvas, conditioning)


def _free_run(model: Engine, tokenizer: Tokenizer, header: Header, recorded: PromptRecord, fast: bool) -> FreeRun:
    response = complete(
        model,
        tokenizer,
        recorded.tokens,
        sampler=replace(header.overrides(), fast=fast),
        max_tokens=header.max_canvases * header.settings().canvas_length,
        seed=header.seed,
        retry_empty=False,
    )
    reply = RecordedReply(
        text=tokenizer.decode(response.tokens), tokens=response.tokens, steps=response.denoising_steps
    )
    return compare_replies(recorded.reply, reply)


class _Seen:
    """The logits and layer outputs that `_watching` captured. `probes` are the positions that the trace stores."""

    def __init__(self, probes: np.ndarray | None) -> None:
        self.logits: mx.array | None = None
        self.temperature = 0.0
        self.rows = np.empty(0, int)  # the positions of the last pass's rows, counted from the prompt's start
        self._probes = probes
        self._found: list[np.ndarray] = []
        self._outputs: list[np.ndarray] = []

    def note(self, segment: Segment, outputs: Sequence[mx.array]) -> None:
        self.rows = np.array(segment.offsets)
        if self._probes is not None:
            _, rows, probes = np.intersect1d(self.rows, self._probes, return_indices=True)
            self._found.append(probes)
            self._outputs.append(to_numpy(mx.stack([output[mx.array(rows)] for output in outputs])))

    def layer_errors(self, expected: np.ndarray) -> list[float]:
        found = np.concatenate(self._found)
        if not found.size:  # a partial pass can miss every probe
            return []
        return relative_error(np.concatenate(self._outputs, axis=1), expected[:, found]).tolist()


@contextmanager
def _watching(network: Network, probes: np.ndarray | None) -> Iterator[_Seen]:
    seen, forward, read_logits = _Seen(probes), network.forward, sampler.read_logits

    def watched_forward(x: mx.array, segments: Sequence[Segment], eager: bool = False) -> Pass:
        if len(segments) == 1 and isinstance(segments[0], CausalSegment):
            segments = [replace(segments[0], keys_only=False)]  # or a prefill would skip its last layer's output
        outputs, run_layer = [x], network.run_layer

        def watched_layer(*arguments: Any) -> Any:
            output, blocks = run_layer(*arguments)
            outputs.append(output)
            return output, blocks

        with shadowed(network, "run_layer", watched_layer):
            result = forward(x, segments, eager)
        seen.note(segments[0], outputs)
        return result

    def watched_read_logits(
        logits: mx.array, softcap: float, temperature: mx.array, *rest: Any, **named: Any
    ) -> SamplerOutput:
        seen.logits, seen.temperature = logits, float(to_numpy(temperature))
        return read_logits(logits, softcap, temperature, *rest, **named)

    with shadowed(network, "forward", watched_forward), shadowed(sampler, "read_logits", watched_read_logits):
        yield seen
