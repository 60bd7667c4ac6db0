"""`bench --backend torch`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from ...config.sampler import SamplerConfig
from ...text.tokenizer import Tokenizer
from ..shared import parts
from ..shared.prompts import PromptTask, tokenize
from ..shared.results import BenchRun, Measurement, describe_overrides, describe_workload, make_run
from . import devices
from .generating import generate
from .loading import Reference

RANDOM_PROMPT_TOKENS = 1024
Say = Callable[[str], None]


class _Timings(NamedTuple):
    replies: list[Measurement]
    peak_bytes: int
    by_part: dict[str, float]
    compiling: str


def benchmark(
    reference: Reference,
    tokenizer: Tokenizer,
    tasks: Sequence[PromptTask],
    sampler: SamplerConfig,
    max_tokens: int,
    seed: int,
    compiled: bool | None,
    progress: Say,
) -> BenchRun:
    prompts = {task.name: tokenize(task, reference.config, tokenizer, max_tokens) for task in tasks}
    # Compiling needs the static cache, which gives other logits once the cached tokens fill the sliding window.
    width = reference.config.sampler.overridden(sampler).canvas_length
    prompt_limit = reference.model.config.text_config.sliding_window - (max_tokens - 1) // width * width
    compilable = [name for name, prompt in prompts.items() if len(prompt) < prompt_limit]
    replies, peak, by_part, compiling = _run(
        reference, prompts, compilable, sampler, max_tokens, seed, compiled, progress
    )
    setup = reference.describe({"torch.compile": compiling, **describe_overrides(asdict(sampler))})
    return make_run(setup, "default", describe_workload(tasks, max_tokens), replies, peak, by_part)


def benchmark_steps(
    reference: Reference, steps: int, canvas_length: int | None, seed: int, compiled: bool | None, progress: Say
) -> BenchRun:
    """Times one canvas for a fixed number of steps, because random weights never converge."""
    text = reference.config.text
    width = canvas_length or reference.config.sampler.canvas_length
    length = max(1, min(RANDOM_PROMPT_TOKENS, text.max_position_embeddings - width))
    ordinary = np.setdiff1d(np.arange(text.vocab_size), [reference.model.config.image_token_id])
    prompt = np.random.default_rng(seed).choice(ordinary, length).tolist()
    sampler = SamplerConfig(max_denoising_steps=steps, stability_threshold=steps, canvas_length=width)
    # Past the window the static cache gives other logits, but takes the same time.
    (reply,), peak, by_part, compiling = _run(
        reference, {"random": prompt}, ["random"], sampler, width, seed, compiled, progress
    )
    reply = replace(reply, generation_tokens=None, canvases=None, first_text_seconds=None)
    workload = f"{steps} steps on a canvas of {width}, after {length} random tokens"
    setup = reference.describe({"torch.compile": compiling})
    return make_run(setup, "random weights", workload, [reply], peak, by_part)


def _run(
    reference: Reference,
    prompts: dict[str, list[int]],
    compilable: Sequence[str],
    sampler: SamplerConfig,
    max_tokens: int,
    seed: int,
    compiled: bool | None,
    progress: Say,
) -> _Timings:
    def measure(name: str, compiled: bool) -> Measurement:
        return generate(reference, name, prompts[name], sampler, max_tokens, seed, compiled=compiled).measurement

    by_length = sorted(compilable, key=lambda name: -len(prompts[name]))  # the longest first sizes the cache once
    compiled_names, compiling = _compile(reference, by_length, measure, compiled, progress)
    progress("warming up")
    first = next(iter(prompts.values()))
    width = reference.config.sampler.overridden(sampler).canvas_length
    generate(reference, "", first, sampler, width, seed)

    devices.reset_peak_memory(reference.device)
    replies = []
    for name in prompts:
        progress(name)
        replies.append(measure(name, name in compiled_names))
    peak = devices.peak_memory(reference.device)
    progress("a step by part")
    by_part = _time_parts(reference, first, sampler, width, seed)

    if compiled_names and len(compiled_names) < len(prompts):
        compiling += f" for {len(compiled_names)} of {len(prompts)} prompts (the others pass the sliding window)"
    return _Timings(replies, peak, by_part, compiling)


def _compile(
    reference: Reference,
    names: Sequence[str],
    measure: Callable[[str, bool], Measurement],
    requested: bool | None,
    progress: Say,
) -> tuple[Sequence[str], str]:
    """Runs each prompt once, so that compiling is not timed. Returns the compiled prompts and a note for the result."""
    if not (reference.device.type == "cuda" if requested is None else requested):
        return (), "off"
    if not names:
        return (), "off (every prompt passes the sliding window, where the static cache gives other logits)"
    progress("compiling, which can take minutes")
    try:
        for name in names:
            measure(name, True)
    except Exception as error:  # the compiler's errors have no base class; others recur in the uncompiled run
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if requested:
            raise ValueError(f"torch.compile failed ({cause}). Use --no-compile.") from error
        progress(f"torch.compile failed, so the reference is timed without it ({cause})")
        return (), f"off (it failed with {type(error).__name__})"
    return names, "reduce-overhead with the static cache"


def _time_parts(
    reference: Reference, prompt: list[int], sampler: SamplerConfig, width: int, seed: int
) -> dict[str, float]:
    """Never compiled: hooks would break the graph."""
    clock, model = parts.PartClock(), reference.model
    decoder = model.model.decoder

    def switch_to(part: str) -> Callable[..., None]:
        def hook(*_: object) -> None:
            devices.synchronize(reference.device)
            clock.switch(part)

        return hook

    # (first module, last module, the part that they form, the part that follows)
    spans: list[tuple[Any, Any, str, str]] = [
        (decoder, decoder.self_conditioning, parts.CONDITIONING, parts.OTHER),
        (model.lm_head, model.lm_head, parts.LOGITS, parts.SAMPLER),
    ]
    for layer in decoder.layers:
        spans.append((layer.self_attn, layer.self_attn, parts.ATTENTION, parts.OTHER))
        spans.append((layer.mlp, layer.mlp, parts.DENSE, parts.OTHER))
        spans.append((layer.router, layer.experts, parts.EXPERTS, parts.OTHER))
    with ExitStack() as stack:
        for first, last, part, following in spans:
            stack.enter_context(first.register_forward_pre_hook(switch_to(part)))
            stack.enter_context(last.register_forward_hook(switch_to(following)))
        steps = generate(reference, "", prompt, sampler, width, seed, after_prefill=clock.start).measurement.steps
        clock.switch(parts.OTHER)
    return clock.ms_per_step(steps)
