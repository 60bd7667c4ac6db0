"""One reply from the reference's own `generate`, timed."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from transformers import EntropyBoundSamplerConfig

from ...config.sampler import GENERATION_CONFIG_KEYS, SamplerConfig, SamplerSettings
from ..shared.results import Measurement, sampler_values
from .devices import synchronize
from .loading import Reference


class ReferenceReply(NamedTuple):
    tokens: list[int]  # without padding and the end token
    measurement: Measurement


def generation_options(reference: Reference, sampler: SamplerConfig) -> dict[str, Any]:
    """The overrides as keywords of transformers' `generate`, which reads all other settings from the checkpoint."""
    settings = reference.config.sampler.overridden(sampler)
    if settings.t_min == settings.t_max:
        raise ValueError("The reference needs t_max above t_min. Set them a little apart.")
    reference.model.config.canvas_length = settings.canvas_length
    options = sampler_values(asdict(sampler))
    options.pop("canvas_length", None)
    if "entropy_bound" in options:
        options["sampler_config"] = EntropyBoundSamplerConfig(float(options.pop("entropy_bound")))
    return options


def resolved_settings(reference: Reference, sampler: SamplerConfig) -> SamplerSettings:
    """The settings that transformers' `generate` runs with, given the checkpoint and the overrides."""
    used, _ = reference.model._prepare_generation_config(None, **generation_options(reference, sampler))
    return SamplerSettings(
        entropy_bound=used.sampler_config.entropy_bound,
        canvas_length=reference.model.config.canvas_length,
        **{name: getattr(used, name) for name in GENERATION_CONFIG_KEYS},
    )


def generate(
    reference: Reference,
    name: str,
    prompt: Sequence[int],
    sampler: SamplerConfig,
    max_tokens: int,
    seed: int,
    *,
    compiled: bool = False,
    after_prefill: Callable[[], None] | None = None,
    **extras: Any,
) -> ReferenceReply:
    streamer = _TimingStreamer(reference, max_tokens)

    def prefilled(*_: object) -> None:
        hook.remove()  # later passes of the encoder may be compiled, and a hook would break their graph
        streamer.prefill_seconds = streamer.elapsed()
        if after_prefill:
            after_prefill()

    options = generation_options(reference, sampler) | extras
    options |= {"max_new_tokens": max_tokens, "max_length": None}
    options |= {"cache_implementation": "static" if compiled else "dynamic", "disable_compile": not compiled}
    torch.manual_seed(seed)
    with reference.model.model.encoder.register_forward_hook(prefilled) as hook:
        streamer.start()
        reference.model.generate(torch.tensor([prompt], device=reference.device), streamer=streamer, **options)
    measurement = Measurement(
        name=name,
        prompt_tokens=len(prompt),
        prefill_seconds=streamer.prefill_seconds,
        generation_seconds=streamer.elapsed() - streamer.prefill_seconds,
        generation_tokens=len(streamer.tokens),
        steps=streamer.steps,
        canvases=streamer.canvases,
        first_text_seconds=streamer.first_text_seconds,
    )
    return ReferenceReply(streamer.tokens, measurement)


class _TimingStreamer:
    """transformers calls `put_draft` after each step and `put` after each canvas."""

    def __init__(self, reference: Reference, max_tokens: int) -> None:
        self._reference, self._positions_left = reference, max_tokens
        self._began = self.prefill_seconds = 0.0
        self.first_text_seconds: float | None = None
        self.steps = self.canvases = 0
        self.tokens: list[int] = []

    def start(self) -> None:
        synchronize(self._reference.device)
        self._began = time.perf_counter()

    def elapsed(self) -> float:
        synchronize(self._reference.device)
        return time.perf_counter() - self._began

    def put_draft(self, value: torch.Tensor) -> None:
        self.steps += 1

    def put(self, value: torch.Tensor) -> None:
        if not self.steps:  # the prompt comes first
            return
        config = self._reference.config
        written = value[0, : self._positions_left].tolist()
        end = next((index for index, token in enumerate(written) if token in config.end_tokens), None)
        self.tokens += [token for token in written[:end] if token != config.pad_token]
        self._positions_left -= len(written)
        self.canvases += 1
        if self.tokens and self.first_text_seconds is None:
            self.first_text_seconds = self.elapsed()

    def end(self) -> None:
        pass
