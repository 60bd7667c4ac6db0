"""The ways of decoding that `bench` and `eval` run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...config.sampler import DECODINGS, SamplerConfig


class Mode(NamedTuple):
    decoding: str
    sampler: SamplerConfig

    @property
    def name(self) -> str:
        """As results store it."""
        if self.decoding == "diffusion":
            return "fast" if self.sampler.fast else "default"
        return f"{self.decoding}, fast" if self.sampler.fast else self.decoding

    @property
    def label(self) -> str:
        return label_of(self.name)


def label_of(name: str) -> str:
    return "diffusion" if name == "default" else name


def choose_modes(decodings: Sequence[str], sampler: SamplerConfig) -> list[Mode]:
    """Every mode, unless some are asked for. Causal decoding uses only the sampler's `t_min`, as its temperature."""
    if not decodings and not sampler.fast:
        default, *others = choose_modes(DECODINGS, sampler)
        return [default, Mode("diffusion", replace(sampler, fast=True)), *others]
    causal = SamplerConfig() if sampler.t_min is None else SamplerConfig(t_min=sampler.t_min, t_max=sampler.t_max)
    return [Mode(each, causal if each == "causal" else sampler) for each in dict.fromkeys(decodings or ["diffusion"])]
