"""Gives a random model something to say. Only the denoising step is replaced: prompts, caches and parsing are real.

`python -m tests.scripted SCRIPT ARGUMENTS...` is the command itself with such a model.
"""

import json
import signal
import sys
import time
from pathlib import Path


class Script:
    """Each reply is read from a file, which a test writes before it sends its message."""

    def __init__(self, path):
        self.path = Path(path)
        self.requests = []  # each one's messages and options
        self.steps = 0  # of the last request

    def will_say(self, text, **events):
        """`hold`, `fail` and `interrupt` each take the number of a canvas, from 0. A held canvas never settles."""
        self.path.with_suffix(".released").unlink(missing_ok=True)
        self.path.write_text(json.dumps({"text": text, **events}))

    def release(self):
        self.path.with_suffix(".released").touch()

    def install(self, patch):
        from mlx_dgemma import stream_generate
        from mlx_dgemma.cli.chat import session
        from mlx_dgemma.engine.engine import Engine
        from mlx_dgemma.engine.runner import Runner
        from mlx_dgemma.engine.work import Outcome

        def begin(model, tokenizer, messages, **options):
            self.requests.append((messages, options))
            self._reply = json.loads(self.path.read_text())
            self._tokens = [*tokenizer.encode(self._reply["text"], False), model.config.end_tokens[0]]
            self._canvases = self.steps = 0
            return stream_generate(model, tokenizer, messages, **options)

        class Scripted(Runner):
            def run(runner, network, works):
                (work,) = works
                outcome = Outcome(work.cache, [])
                if work.tokens:
                    (outcome,) = super().run(network, [work._replace(steps=())])
                return [outcome._replace(results=[self._denoise(step.state) for step in work.steps])]

        patch(session, "stream_generate", begin)
        patch(Engine, "runner", Scripted())

    def _denoise(self, state):
        """The first step settles the first half of a canvas, and the second the rest."""
        from .runners import half_settled

        self.steps += 1
        if self._reply.get("fail") == self._canvases:
            raise RuntimeError("[metal::malloc] Unable to allocate")
        if self._reply.get("interrupt") == self._canvases:
            signal.raise_signal(signal.SIGINT)
        held = self._reply.get("hold") == self._canvases and not self.path.with_suffix(".released").exists()
        if held:
            time.sleep(0.05)
        width, finished = len(state.canvas.tokens), state.canvas.steps > 0 and not held
        tokens = (self._tokens + self._tokens[-1:] * width)[:width] if self._tokens else [1] * width
        if finished:
            self._tokens, self._canvases = self._tokens[width:], self._canvases + 1
        return half_settled(tokens, state.canvas.steps + 1, finished)


if __name__ == "__main__":
    from mlx_dgemma.cli import main

    Script(sys.argv[1]).install(setattr)
    main(sys.argv[2:], prog_name="mlx-dgemma")
