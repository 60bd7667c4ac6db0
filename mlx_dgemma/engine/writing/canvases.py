"""Writing by canvases: each is denoised from noise, a step a pass."""

from collections.abc import Callable, Generator

import numpy as np

from ...config.sampler import SamplerSettings
from ...sampling.canvas import Canvas, Noise, draw_noise, draw_tokens
from ...sampling.fast import FastStep
from ...sampling.scored import ScoredStep
from ...sampling.step import CanvasState, DenoisingStep
from ..requests import ReplyRequest
from .reply import Reply


class CanvasWriter:
    """`after_step` is called with each step and the canvas after it. If it returns True, the canvas is given up."""

    def __init__(
        self,
        request: ReplyRequest,
        settings: SamplerSettings,
        vocab_size: int,
        reply: Reply,
        random: np.random.Generator,
        after_step: Callable[[DenoisingStep, Canvas], bool],
    ) -> None:
        self._settings, self._vocab_size, self._reply, self._random = settings, vocab_size, reply, random
        self._greedy, self._logprobs = request.sampling.temperature == 0, request.output.logprobs
        self._after_step = after_step

    def write(self, width: int) -> Generator[DenoisingStep, CanvasState, CanvasState]:
        """The next canvas. If it would be the whole reply and say nothing, one of half the width takes its place."""
        reply, state = self._reply, (yield from self._denoise(width))
        if state.canvas.finished and width > 1 and reply.should_retry(reply.cut(state.canvas.likeliest)):
            reply.totals.retried = True
            state = yield from self._denoise(width // 2)
        return state

    def _denoise(self, width: int) -> Generator[DenoisingStep, CanvasState, CanvasState]:
        state = CanvasState(Canvas(draw_tokens(self._random, width, self._vocab_size)))
        while not state.canvas.finished:
            step = self._step(state, draw_noise(self._random, width, self._vocab_size))
            state = yield step
            self._reply.totals.denoising_steps += 1
            if self._after_step(step, state.canvas):
                return state
        self._reply.totals.canvases += 1
        return state

    def _step(self, state: CanvasState, noise: Noise) -> DenoisingStep:
        inputs = state, noise, self._settings, self._greedy
        if self._settings.fast:
            return FastStep(*inputs, end_tokens=self._reply.end_tokens, alternatives=self._logprobs)
        if self._logprobs is not None:
            return ScoredStep(*inputs, alternatives=self._logprobs)
        return DenoisingStep(*inputs)
