"""Replaying a trace in MLX: the prefill, steps and commits that `generate` runs, each from the reference's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ...config.sampler import SamplerSettings
from ...generation.admission import admit
from ...generation.api import complete
from ...generation.prefill import commit, prefill
from ...model.attention import Segment
from ...model.cache import Cache
from ...model.transformer import Model, Pass, softcapped
from ...sampling import step as sampler
from ...sampling.passes import run_pass
from ...sampling.step import Denoising, Step
from ...sampling.vocabulary import Reading
from ...text.prompt import Prompt, prompt_from_ids
from ...text.tokenizer import Tokenizer
from ..shared.shadowing import shadowed
from ..shared.trace import CanvasRecord, Header, PromptRecord, Trace, probed_step
from .metrics import (
    CanvasReport,
    CausalFigures,
    FreeRun,
    PromptReport,
    StepFigures,
    logits_of,
    measure_step,
    noise_of,
    relative_error,
    similarity,
    state_before,
)
from .passes import cut_down, replay_causal, to_numpy


def replay(
    model: Model, tokenizer: Tokenizer, trace: Trace, fast: bool, progress: Callable[[str], None]
) -> list[PromptReport]:
    settings = replace(model.config.sampler.overridden(trace.header.overrides()), fast=fast)
    model.ensure_loaded()
    reports = []
    for index, described in enumerate(trace.header.prompts):
        progress(f"  {described.name}")
        prompt = prompt_from_ids(model.config, described.tokens)
        admit(model, prompt, settings.canvas_length)
        canvases, causal = _replay_prompt(model, prompt, trace, index, settings)
        free_run = _run_freely(model, tokenizer, trace.header, described, fast)
        reports.append(PromptReport(described.name, canvases, causal, free_run))
    return reports


def _replay_prompt(
    model: Model, prompt: Prompt, trace: Trace, index: int, settings: SamplerSettings
) -> tuple[list[CanvasReport], list[CausalFigures]]:
    cache, written, canvases, causal = Cache.empty(model.config.text), None, [], []
    for number in range(len(trace.header.prompts[index].checksums)):
        record = trace.canvas(index, number)
        with _watching(model, cache.length + record.causal_positions) as seen:
            cache = prefill(model, prompt) if written is None else commit(model, cache, written)
        if written is None and not settings.fast and (tokens := trace.causal(index)):
            causal = replay_causal(model, cache, tokens)
        steps, canvas_errors = _replay_canvas(model, cache, record, settings)
        canvases.append(CanvasReport(number + 1, seen.layer_errors(record.causal_layers), canvas_errors, steps))
        written = record.argmax[-1]
    return canvases, causal


def _replay_canvas(
    model: Model, cache: Cache, record: CanvasRecord, settings: SamplerSettings
) -> tuple[list[StepFigures], list[float]]:
    steps, width = record.canvas.shape
    figures, layer_errors = [], []
    state, logits = Denoising(state_before(record, 0)), None
    for step in range(steps):
        probed = step == probed_step(steps)
        with _watching(model, cache.length + record.canvas_positions if probed else None) as seen:
            before = _from_reference(model, record, step, state)
            (after,) = run_pass(model, [Step(cache, before, noise_of(record, step), settings)])
        assert isinstance(after, Denoising)
        state = after
        if probed:
            layer_errors = seen.layer_errors(record.canvas_layers)
        assert seen.logits is not None
        fresh = seen.rows - cache.length
        if len(fresh) == width:
            logits = seen.logits
        else:  # fast mode: the other positions keep what they last had
            assert logits is not None
            logits[mx.array(fresh)] = seen.logits
        ours = cut_down(softcapped(logits, model.config.text.softcap), seen.temperature, logits_of(record, step))
        conditioning = None if state.conditioning is None else to_numpy(state.conditioning)
        figures.append(measure_step(record, step, ours, state.canvas, conditioning, settings, fresh))
    return figures, layer_errors


def _from_reference(model: Model, record: CanvasRecord, step: int, ours: Denoising) -> Denoising:
    """Fast mode also keeps what it froze, and its own prediction with it: that staleness is what it costs."""
    canvas = state_before(record, step)
    if ours.frozen:
        canvas = replace(canvas, prediction=ours.canvas.prediction)
    conditioning = mx.array(record.self_conditioning[step - 1]).astype(model.dtype) if step else None
    return Denoising(canvas, conditioning, ours.frozen)


def _run_freely(model: Model, tokenizer: Tokenizer, header: Header, described: PromptRecord, fast: bool) -> FreeRun:
    response = complete(
        model,
        tokenizer,
        described.tokens,
        sampler=replace(header.overrides(), fast=fast),
        max_tokens=header.max_canvases * header.settings().canvas_length,
        seed=header.seed,
        retry_empty=False,
    )
    return FreeRun(
        text=tokenizer.decode(response.tokens),
        steps=response.denoising_steps,
        same=response.tokens == described.reply.tokens,
        similarity=similarity(described.reply.tokens, response.tokens),
    )


class _Seen:
    """What the passes inside one `_watching` computed."""

    def __init__(self, probes: np.ndarray | None) -> None:
        self.logits: mx.array | None = None
        self.temperature = 0.0
        self.rows = np.empty(0, int)  # the last pass's places in the whole text
        self._probes = probes
        self._found: list[np.ndarray] = []
        self._outputs: list[np.ndarray] = []

    def note(self, segment: Segment, outputs: Sequence[mx.array]) -> None:
        own = np.arange(segment.width) if segment.positions is None else np.array(segment.positions)
        self.rows = segment.cache.length + own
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
def _watching(model: Model, probes: np.ndarray | None) -> Iterator[_Seen]:
    seen, forward, read_logits = _Seen(probes), model.forward, sampler.read_logits

    def watched_forward(x: mx.array, segments: Sequence[Segment]) -> Pass:
        result = forward(x, segments)
        seen.note(segments[0], [x, *result.layer_outputs])
        return result

    def watched_reading(logits: mx.array, softcap: float, temperature: mx.array, *rest: Any, **named: Any) -> Reading:
        seen.logits, seen.temperature = logits, float(to_numpy(temperature))
        return read_logits(logits, softcap, temperature, *rest, **named)

    with model.lock, shadowed(model, "forward", watched_forward), shadowed(sampler, "read_logits", watched_reading):
        yield seen
