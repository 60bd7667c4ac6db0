"""The sampler's rules for one canvas. They act on a few hundred numbers, so they run on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..config.sampler import SamplerSettings


class Noise(NamedTuple):
    """All the randomness of one step."""

    uniforms: np.ndarray  # [canvas, 2], from which each position's token is sampled
    tokens: np.ndarray  # [canvas], what a rejected position becomes
    sampled: np.ndarray | None = None  # stands in for the sampled tokens, to replay another implementation's run


class Prediction(NamedTuple):
    """By position."""

    argmax: np.ndarray
    sampled: np.ndarray
    entropy: np.ndarray


@dataclass(frozen=True, eq=False)
class Canvas:
    tokens: np.ndarray  # the next step's input
    steps: int = 0
    prediction: Prediction | None = None  # the last step's; its argmax is what gets committed
    accepted: np.ndarray | None = None
    length: int | None = None  # how many positions count towards stopping; None for all
    stable_steps: int = 0  # how many steps in a row have repeated the argmax before them
    converged: bool = False
    finished: bool = False

    @property
    def likeliest(self) -> list[int]:
        assert self.prediction is not None
        return self.prediction.argmax.tolist()


def draw_tokens(random: np.random.Generator, width: int, vocab_size: int) -> np.ndarray:
    return random.integers(0, vocab_size, width, dtype=np.int32)


def draw_noise(random: np.random.Generator, width: int, vocab_size: int) -> Noise:
    return Noise(random.random((width, 2), dtype=np.float32), draw_tokens(random, width, vocab_size))


def accept(entropy: np.ndarray, bound: float) -> np.ndarray:
    """The surest positions, as many as keep the sum of their entropies, less the largest, within the bound."""
    order = np.argsort(entropy, kind="stable")
    rising = entropy[order].astype(np.float64)
    accepted = np.empty(len(entropy), dtype=bool)
    accepted[order] = np.cumsum(rising) - rising <= bound
    return accepted


def advance(
    canvas: Canvas, prediction: Prediction, noise: Noise, settings: SamplerSettings, length: int | None = None
) -> Canvas:
    """Nothing is locked: every step accepts anew, and every rejected position gets fresh noise."""
    accepted = accept(prediction.entropy, settings.entropy_bound)
    sampled = prediction.sampled if noise.sampled is None else noise.sampled
    before, now = canvas.prediction, prediction.argmax[:length]
    stable_steps = canvas.stable_steps + 1 if before is not None and np.array_equal(before.argmax[:length], now) else 0
    confident = bool(prediction.entropy[:length].mean() < settings.confidence_threshold)
    converged = confident and stable_steps >= settings.stability_threshold
    return Canvas(
        tokens=np.where(accepted, sampled, noise.tokens).astype(np.int32),
        steps=canvas.steps + 1,
        prediction=prediction,
        accepted=accepted,
        length=length,
        stable_steps=stable_steps,
        converged=converged,
        finished=converged or canvas.steps + 1 >= settings.max_denoising_steps,
    )
