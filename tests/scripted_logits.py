"""A model that says what a test tells it to. Only the logits are scripted: prefill, sampler and parser are real."""

import mlx.core as mx
import numpy as np

from mlx_dgemma.generation import request
from mlx_dgemma.sampling import step


def script_replies(monkeypatch, pair, *replies):
    """Each reply is text with markers, or token ids; padding follows it. A retry or a new request takes the next one.

    Returns the list of (offset, width) of every step taken.
    """
    scripts = [pair.tokenizer.encode(reply) if isinstance(reply, str) else list(reply) for reply in replies]
    steps, now = [], {"script": -1}
    new_canvas, read_logits = request.Request._new_canvas, step.read_logits

    def start_canvas(self, width):
        now["offset"] = self._positions
        if self._positions == 0:
            now["script"] = min(now["script"] + 1, len(scripts) - 1)
        return new_canvas(self, width)

    def read_script(logits, *arguments):
        width, offset = logits.shape[0], now["offset"]
        steps.append((offset, width))
        tokens = [*scripts[now["script"]][offset : offset + width], *[0] * width][:width]
        scripted = np.full(logits.shape, -20.0, dtype=np.float32)
        scripted[np.arange(width), tokens] = 20.0
        return read_logits(mx.array(scripted), *arguments)

    monkeypatch.setattr(request.Request, "_new_canvas", start_canvas)
    monkeypatch.setattr(step, "read_logits", read_script)
    return steps
