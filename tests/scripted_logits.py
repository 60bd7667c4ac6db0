"""A model that says what a test tells it to. Only the logits are scripted: prefill, sampler and parser are real."""

import mlx.core as mx
import numpy as np

from mlx_dgemma.engine.request import Request
from mlx_dgemma.model.transformer import Network


def script_replies(monkeypatch, pair, *replies):
    """Each reply is text with markers, or token ids; padding follows it. A retry or a new request takes the next one.

    It serves one request at a time, in any decoding. Returns the list of (offset, width) of every step taken.
    """
    scripts = [pair.tokenizer.encode(reply) if isinstance(reply, str) else list(reply) for reply in replies]
    steps, now = [], {"script": -1}
    next_step = Request.next_step

    def watched_step(request):
        step = next_step(request)
        now["offset"] = request._reply.positions
        begins = step.state.canvas.steps == 0 if hasattr(step, "state") else now.get("request") is not request
        if now["offset"] == 0 and begins:
            now["script"] = min(now["script"] + 1, len(scripts) - 1)
        now["request"] = request
        return step

    def scripted_head(model, hidden):
        width, offset = hidden.shape[0], now["offset"]
        steps.append((offset, width))
        tokens = [*scripts[now["script"]][offset : offset + width], *[0] * width][:width]
        logits = np.full((width, model.config.text.vocab_size), -20.0, dtype=np.float32)
        logits[np.arange(width), tokens] = 20.0
        return mx.array(logits)

    monkeypatch.setattr(Request, "next_step", watched_step)
    monkeypatch.setattr(Network, "head", scripted_head)
    return steps
