"""Runners that a test gives the engine, to script a reply or to watch its passes."""

import mlx.core as mx
import numpy as np

from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.measuring.shared.shadowing import shadowed
from mlx_dgemma.sampling.canvas import Canvas, Prediction
from mlx_dgemma.sampling.step import CanvasState


def position(work):
    """Where in the reply the work's step writes."""
    return work.cache.length + len(work.tokens) - len(work.prompt.tokens)


def half_settled(tokens, steps, finished):
    """A canvas of these tokens. Until it is finished, its first half is accepted."""
    tokens = np.array(tokens)
    accepted = np.arange(len(tokens)) < (len(tokens) if finished else len(tokens) // 2)
    prediction = Prediction(tokens, tokens, np.zeros(len(tokens)))
    return CanvasState(Canvas(tokens, steps, prediction, accepted, converged=finished, finished=finished))


class InTurn(Runner):
    queues_ahead = False


class Watching(Runner):
    """Keeps each turn's works."""

    def __init__(self):
        self.turns = []

    def run(self, network, works):
        self.turns.append(works)
        return super().run(network, works)

    @property
    def works(self):
        return [work for works in self.turns for work in works]


class ScriptedLogits(Watching):
    """Only the logits are scripted: prefill, sampler and parser are real. It serves one request at a time."""

    queues_ahead = False

    def __init__(self, scripts):
        super().__init__()
        self.steps = []  # the (offset, width) of every step taken
        self._scripts, self._number, self._prompt = scripts, -1, None

    def run(self, network, works):
        (work,) = works
        if not work.steps:
            return super().run(network, works)
        offset = position(work)
        begins = work.prompt is not self._prompt if work.causal_step else work.steps[0].state.canvas.steps == 0
        if offset == 0 and begins:
            self._number = min(self._number + 1, len(self._scripts) - 1)
        self._prompt = work.prompt

        def head(hidden):
            width = hidden.shape[0]
            self.steps.append((offset, width))
            tokens = [*self._scripts[self._number][offset : offset + width], *[0] * width][:width]
            logits = np.full((width, network.config.text.vocab_size), -20.0, dtype=np.float32)
            logits[np.arange(width), tokens] = 20.0
            return mx.array(logits)

        with shadowed(network, "head", head):
            return super().run(network, works)


def give_runner(monkeypatch, runner):
    """To every engine, also one that a command loads."""
    monkeypatch.setattr(Engine, "runner", runner)
    return runner


def script_replies(monkeypatch, pair, *replies):
    """Each reply is text with markers, or token ids; padding follows it. A retry or a new request takes the next one.

    Returns the list of (offset, width) of every step taken.
    """
    scripts = [pair.tokenizer.encode(reply) if isinstance(reply, str) else list(reply) for reply in replies]
    return give_runner(monkeypatch, ScriptedLogits(scripts)).steps
