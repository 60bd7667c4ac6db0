"""`decoding="auto"`: whether the next tokens come from a canvas. It counts the latencies of passes, and reads no clock.

Canvases draw on a credit. It grows by what they save and by a share of what causal tokens cost, and a canvas is tried
only while it is not overdrawn. So failed tries cost about that share of a long reply.
"""

import math
from collections import deque

from ..config.sampler import SamplerSettings
from .canvas import Canvas

# No canvas is tried before this many tokens, nor before this share of a canvas, which bounds what a try can waste.
SHORT_REPLY = 64
_FIRST_TRY = 3 / 4
_EXPLORING_SHARE = 0.1
# Even a canvas that is mostly padding takes about this many steps.
_FEWEST_STEPS = 4


class AutoPolicy:
    def __init__(self, settings: SamplerSettings) -> None:
        self._settings = settings
        self._recent: deque[float] = deque(maxlen=SHORT_REPLY)  # the latency of each of the last causal tokens
        self._spent = self._credit = 0.0
        self._worth = self._canvas_cost = 0.0  # what the canvas under way would cost causally, and has cost
        self._entropy = math.inf

    def count_causal_pass(self, tokens: int, latency: float) -> None:
        self._recent.extend([latency / tokens] * tokens)
        self._spent += latency
        if self._credit < 0:
            self._credit += _EXPLORING_SHARE * latency

    def tries_canvas(self, written: int, left: int, step_latency: float) -> bool:
        """After `written` positions, with room for `left` more. If so, the canvas's steps are counted from here."""
        width = self._settings.canvas_length
        if written < max(SHORT_REPLY, _FIRST_TRY * width) or self._credit < 0:
            return False
        self._worth = min(width, left) * sum(self._recent) / len(self._recent)
        self._canvas_cost, self._entropy = step_latency, math.inf  # its commit costs about a step
        return (min(_FEWEST_STEPS, self._settings.max_denoising_steps) + 1) * step_latency < self._worth

    def gives_up(self, canvas: Canvas, step_latency: float) -> bool:
        """Counts a step. Once a canvas costs more than causal tokens, it goes on only if it is about to settle."""
        assert canvas.prediction is not None
        self._canvas_cost += step_latency
        before, self._entropy = self._entropy, float(canvas.prediction.entropy.mean())
        with_next = self._canvas_cost + step_latency
        if not canvas.finished:
            nearly_done = self._steps_left(before) * step_latency < self._worth / 2
            if with_next <= self._worth or (nearly_done and with_next <= 2 * min(self._spent, self._worth)):
                return False
        self._spent += self._canvas_cost
        # Capped, so that old savings do not pay for many failures after the text has turned hard.
        saved = self._worth if canvas.finished else 0.0
        self._credit = min(self._credit + saved - self._canvas_cost, self._worth)
        return not canvas.finished

    def _steps_left(self, entropy_before: float) -> float:
        """If the mean entropy goes on falling by the same factor."""
        threshold = self._settings.confidence_threshold
        if self._entropy < threshold:
            return 1
        if not self._entropy < entropy_before < math.inf:
            return math.inf
        return math.log(self._entropy / threshold) / math.log(entropy_before / self._entropy)
