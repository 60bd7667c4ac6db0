"""A denoising step that gives the finished canvas's logprobs too."""

from dataclasses import dataclass

from .logprobs import TokenLogprob
from .reading import Reading
from .step import CanvasState, DenoisingStep


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredState(CanvasState):
    logprobs: list[TokenLogprob] | None = None  # of each position's likeliest token


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredStep(DenoisingStep):
    alternatives: int

    def denoise(self, reading: Reading) -> CanvasState:
        state = super().denoise(reading)
        if not state.canvas.finished:
            return state
        return ScoredState(state.canvas, logprobs=reading.logprobs(self.alternatives))
