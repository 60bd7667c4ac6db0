"""Timing our own engine, through the calls that users make."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import mlx.core as mx

from ...api import complete, stream_generate
from ...engine.engine import Engine
from ...sampling import causal, reading, step
from ...text.tokenizer import Tokenizer
from ..shared import parts
from ..shared.modes import Mode
from ..shared.prompts import PromptTask, tokenize
from ..shared.results import BenchAnswer, BenchRun, Measurement, Setup, describe_overrides, describe_workload, make_run
from ..shared.shadowing import shadowed
from .questions import Question
from .reads import describe_reads

_LAYER_PARTS = {"mlp": parts.DENSE, "router": parts.EXPERTS, "experts": parts.EXPERTS}
_ATTENTION_STAGES = ("split", "attend", "merge")


def benchmark(
    model: Engine,
    tokenizer: Tokenizer,
    setup: Setup,
    tasks: Sequence[PromptTask],
    questions: Sequence[Question],
    mode: Mode,
    max_tokens: int,
    seed: int,
    progress: Callable[[str], None],
) -> BenchRun:
    model.prefills_apart = True  # so that the prefill and the steps each have a time of their own
    prompts = [tokenize(task, model.config, tokenizer, max_tokens) for task in tasks]
    asked = [tokenize(question.task, model.config, tokenizer, max_tokens) for question in questions]
    options = {"decoding": mode.decoding, "sampler": mode.sampler, "seed": seed, "retry_empty": False}
    one_canvas = options | {"max_tokens": model.config.sampler.overridden(mode.sampler).canvas_length}

    def measure(name: str, prompt: list[int]) -> tuple[Measurement, str]:
        progress(f"{mode.label}: {name}")
        return _measure(model, tokenizer, name, prompt, max_tokens=max_tokens, **options)

    progress(f"{mode.label}: warming up")
    complete(model, tokenizer, prompts[0], **one_canvas)
    if mode.decoding == "auto":  # so short a reply may not have come to a canvas
        complete(model, tokenizer, prompts[0], **one_canvas | {"decoding": "diffusion"})
    mx.reset_peak_memory()
    counted_before = replace(model.weights.read_counts)
    replies = [measure(task.name, prompt)[0] for task, prompt in zip(tasks, prompts, strict=True)]
    peak, reads = mx.get_peak_memory(), describe_reads(counted_before, model.weights.read_counts, replies)
    answers = []
    for question, prompt in zip(questions, asked, strict=True):
        measurement, text = measure(question.kind, prompt)
        answers.append(BenchAnswer(measurement, text, question.is_right(text)))
    by_part = None
    if mode.decoding != "auto":  # its passes are those of the other two
        progress(f"{mode.label}: a step by part")
        by_part = _time_parts(model, tokenizer, prompts[0], **one_canvas)
    setup = replace(setup, settings=setup.settings | describe_overrides(asdict(mode.sampler)))
    run = make_run(setup, mode.name, describe_workload(tasks, max_tokens), replies, peak, by_part)
    return replace(run, answers=answers or None, reads=reads)


def _measure(
    model: Engine, tokenizer: Tokenizer, name: str, prompt: list[int], **options: Any
) -> tuple[Measurement, str]:
    began = time.perf_counter()
    prefilled, first_text, text = [began], None, ""
    for response in stream_generate(
        model, tokenizer, prompt, prompt_progress_callback=lambda *_: prefilled.append(time.perf_counter()), **options
    ):
        text += response.text
        if first_text is None and response.generation_tokens:
            first_text = time.perf_counter() - began
    measurement = Measurement(
        name=name,
        prompt_tokens=len(prompt),
        prefill_seconds=prefilled[-1] - began,
        generation_seconds=time.perf_counter() - prefilled[-1],
        generation_tokens=response.generation_tokens,
        steps=response.denoising_steps,
        canvases=response.canvases,
        first_text_seconds=first_text,
        causal_passes=response.causal_passes,
    )
    return measurement, text


def _time_parts(model: Engine, tokenizer: Tokenizer, prompt: list[int], **options: Any) -> dict[str, float]:
    clock = parts.PartClock()

    def start_after_prefill(done: int, total: int) -> None:
        if done == total:
            clock.start()

    with _clocked(model, clock):
        response = complete(model, tokenizer, prompt, prompt_progress_callback=start_after_prefill, **options)
        clock.switch(parts.OTHER)
    return clock.ms_per_step(response.denoising_steps + response.causal_passes)


class _Timed:
    """Stands in for a function or a module, and charges its calls to a part."""

    def __init__(self, inner: Callable[..., Any], part: str, clock: parts.PartClock) -> None:
        self._inner, self._part, self._clock = inner, part, clock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._clock.running:
            return self._inner(*arguments, **keywords)
        mx.eval([argument for argument in arguments if isinstance(argument, mx.array)])
        self._clock.switch(self._part)
        result = self._inner(*arguments, **keywords)
        mx.eval(result)
        self._clock.switch(parts.OTHER)
        return result


class _Child:
    """Whichever module a layer has under a name just then, since it may lend its experts to a long prompt."""

    def __init__(self, layer: Mapping[str, Any], name: str) -> None:
        self._layer, self._name = layer, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer[self._name], name)

    def __call__(self, *arguments: Any) -> Any:
        return self._layer[self._name](*arguments)


@contextmanager
def _clocked(model: Engine, clock: parts.PartClock) -> Iterator[None]:
    """Wraps the very functions that a step calls, so that the step itself carries no timing code."""
    layers = model.network.decoder.layers
    targets: list[tuple[object, str, str]] = [
        *((layer.self_attn, name, parts.ATTENTION) for layer in layers for name in _ATTENTION_STAGES),
        (model.network, "embed_canvas", parts.CONDITIONING),
        (model.network, "head", parts.LOGITS),
        (reading, "read_logits", parts.SAMPLER),
        (causal, "sample_tokens", parts.SAMPLER),
        (step, "advance", parts.SAMPLER),
        (reading, "condition", parts.CONDITIONING),
    ]
    with ExitStack() as stack:
        plain = replace(model.network.variants, compiled_layers=False)  # a compiled layer calls none of its parts
        stack.enter_context(shadowed(model.network, "variants", plain))
        for owner, name, part in targets:
            stack.enter_context(shadowed(owner, name, _Timed(getattr(owner, name), part, clock)))
        for layer, (name, part) in product(layers, _LAYER_PARTS.items()):
            stack.enter_context(shadowed(layer, name, _Timed(_Child(layer, name), part, clock)))
        yield
