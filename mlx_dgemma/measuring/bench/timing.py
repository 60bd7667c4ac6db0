"""Timing our own engine, through the calls that users make."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import mlx.core as mx

from ...config.sampler import SamplerConfig
from ...generation.api import complete, stream_generate
from ...model.transformer import Model
from ...sampling import step
from ...text.tokenizer import Tokenizer
from ..shared import parts
from ..shared.prompts import Task, tokenize
from ..shared.results import Measurement, Run, Setup, describe_overrides, describe_workload, make_run
from ..shared.shadowing import shadowed

_LAYER_PARTS = {"self_attn": parts.ATTENTION, "mlp": parts.DENSE, "router": parts.EXPERTS, "experts": parts.EXPERTS}


def benchmark(
    model: Model,
    tokenizer: Tokenizer,
    setup: Setup,
    tasks: Sequence[Task],
    sampler: SamplerConfig,
    max_tokens: int,
    seed: int,
    progress: Callable[[str], None],
) -> Run:
    mode = "fast" if sampler.fast else "default"
    prompts = [tokenize(task, model.config, tokenizer, max_tokens) for task in tasks]
    options = {"sampler": sampler, "seed": seed, "retry_empty": False}
    one_canvas = options | {"max_tokens": model.config.sampler.overridden(sampler).canvas_length}

    progress(f"{mode}: warming up")
    complete(model, tokenizer, prompts[0], **one_canvas)
    mx.reset_peak_memory()
    replies = []
    for task, prompt in zip(tasks, prompts, strict=True):
        progress(f"{mode}: {task.name}")
        replies.append(_measure(model, tokenizer, task.name, prompt, max_tokens=max_tokens, **options))
    peak = mx.get_peak_memory()
    progress(f"{mode}: a step by part")
    by_part = _time_parts(model, tokenizer, prompts[0], **one_canvas)
    setup = replace(setup, settings=setup.settings | describe_overrides(asdict(sampler)))
    return make_run(setup, mode, describe_workload(tasks, max_tokens), replies, peak, by_part)


def _measure(model: Model, tokenizer: Tokenizer, name: str, prompt: list[int], **options: Any) -> Measurement:
    prefilled: list[float] = []
    first_text = None
    began = time.perf_counter()
    for response in stream_generate(
        model, tokenizer, prompt, prompt_progress_callback=lambda *_: prefilled.append(time.perf_counter()), **options
    ):
        if first_text is None and response.generation_tokens:
            first_text = time.perf_counter() - began
    return Measurement(
        name=name,
        prompt_tokens=len(prompt),
        prefill_seconds=prefilled[-1] - began,
        generation_seconds=time.perf_counter() - prefilled[-1],
        generation_tokens=response.generation_tokens,
        steps=response.denoising_steps,
        canvases=response.canvases,
        first_text_seconds=first_text,
    )


def _time_parts(model: Model, tokenizer: Tokenizer, prompt: list[int], **options: Any) -> dict[str, float]:
    clock = parts.PartClock()

    def start_after_prefill(done: int, total: int) -> None:
        if done == total:
            clock.start()

    with _clocked(model, clock):
        response = complete(model, tokenizer, prompt, prompt_progress_callback=start_after_prefill, **options)
        clock.switch(parts.OTHER)
    return clock.ms_per_step(response.denoising_steps)


@contextmanager
def _clocked(model: Model, clock: parts.PartClock) -> Iterator[None]:
    """Wraps the very functions that a step calls, so that the step itself carries no timing code."""

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not clock.running:
                return function(*arguments, **keywords)
            mx.eval([argument for argument in arguments if isinstance(argument, mx.array)])
            clock.switch(part)
            result = function(*arguments, **keywords)
            mx.eval(result)
            clock.switch(parts.OTHER)
            return result

        return call

    targets: list[tuple[object, str, str]] = [
        *((layer, name, part) for layer in model.decoder.layers for name, part in _LAYER_PARTS.items()),
        (model, "embed_canvas", parts.CONDITIONING),
        (model, "head", parts.LOGITS),
        (step, "read_logits", parts.SAMPLER),
        (step, "advance", parts.SAMPLER),
        (step, "condition", parts.CONDITIONING),
    ]
    with ExitStack() as stack:
        for owner, name, part in targets:
            stack.enter_context(shadowed(owner, name, timed(part, getattr(owner, name))))
        yield
