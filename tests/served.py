"""`mlx-dgemma serve` as a process of its own, with a random model that obeys words in the prompt.

Every pass really runs; only its outcome is replaced. `SAY text END` is the reply, `HOLD` never settles, `FAIL` gets
NaN into its rows of the pass, `SLOW` drags out the prefill, and `WAIT path END` blocks its step while the file exists.
`BUILD path END` does that to the building of its prompt. Both add a dot to the file. `HOLD` and `FAIL` are
for canvases only. `SERVED_WORDS` in the environment stands in for every prompt's words.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Server:
    def __init__(self, process, log, key):
        import httpx2
        import openai

        self.process, self.log = process, log
        until(lambda: "OpenAI base URL" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.url = re.search(r"Chat page: (\S+)", log.read_text())[1]
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)
        self._strictly = {"api_key": key, "max_retries": 0, "http_client": self.http}
        self._strictly["_strict_response_validation"] = True

    @cached_property
    def anthropic(self):
        """It validates what it reads against its own types, as does `strict_client`."""
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **self._strictly)

    @cached_property
    def strict_client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", **self._strictly)

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(**{"model": "any", "messages": messages} | options)

    def health(self):
        return self.http.get("/health").json()

    def until_idle(self):
        until(lambda: (self.health()["running"], self.health()["waiting"]) == (0, 0))
        return self.health()


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def serving(folder, log, *flags, key=None, state=None):
    """It has a state folder of its own, or other tests' commands would find it and use it."""
    environment = os.environ | {"XDG_STATE_HOME": str(state or log.with_name("server-state"))}
    arguments = ["serve", "--model", folder, "--port", 0, *flags, *(["--api-key", key] if key else [])]
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, arguments)], cwd=ROOT, env=environment, stderr=stderr
        )
    try:
        yield Server(process, log, key or "unused")
    finally:
        process.kill()
        process.wait()


def wait_at(gate):
    # Appended, since threads arrive together, and never created, since a missing gate is an open one.
    with suppress(FileNotFoundError), os.fdopen(os.open(gate, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write(".")
    until(lambda: not gate.exists())


def install_script():
    from mlx_dgemma.engine.runner import Runner  # before MLX, for OpenBLAS

    # isort: split
    import mlx.core as mx

    from mlx_dgemma.server import handler, serving

    from .runners import half_settled, position

    class Obeying(Runner):
        queues_ahead = False

        def __init__(self, model):
            self._tokenizer, self._end = model.tokenizer, model.tokenizer.end_tokens(model.config)[0]

        def run(self, network, works):
            asked = [self._words(work) for work in works]
            if any("SLOW" in words and position(work) <= 0 for work, words in zip(works, asked, strict=True)):
                time.sleep(0.2)
            works = [poisoned(network, work) if "FAIL" in asked[index] else work for index, work in enumerate(works)]
            return list(map(self._obey, works, asked, super().run(network, works)))

        def _words(self, work):
            last_turn = self._tokenizer.decode(work.prompt.tokens).rpartition("<|turn>user")[2]
            return os.environ.get("SERVED_WORDS", last_turn)

        def _obey(self, work, asked, outcome):
            if work.steps and (gate := re.search("WAIT (.*?) END", asked)):
                wait_at(Path(gate[1]))
            said, held = re.findall("SAY (.*?) END", asked, re.DOTALL), "HOLD" in asked
            if not (work.steps and (said or held)):
                return outcome
            if held:
                time.sleep(0.01)
            script = chain(self._tokenizer.encode("".join(said[-1:]), False)[position(work) :], repeat(self._end))
            if isinstance(outcome.results[0], list):  # reads of choices, which write nothing
                return outcome
            (result,) = outcome.results
            result = say(work.causal_step, result, script) if work.causal_step else settle(result, script, held)
            return outcome._replace(results=[result])

    def poisoned(network, work):
        def with_nan(step):
            conditioning = mx.full((step.rows, network.config.text.hidden_size), mx.nan)
            return replace(step, state=replace(step.state, conditioning=conditioning))

        return work._replace(steps=list(map(with_nan, work.steps)))

    def settle(state, script, held):
        steps = min(state.canvas.steps, 2)  # within the temperature's schedule
        tokens = [*islice(script, len(state.canvas.tokens))]
        return replace(state, canvas=half_settled(tokens, steps, steps > 1 and not held).canvas)

    def say(step, result, script):
        """Under a mask, the random model's own tokens stand."""
        if step.sampling.allowed is not None:
            return result
        return result._replace(tokens=[*islice(script, len(result.tokens))])

    def serve(served, *arguments):
        served.model.runner = Obeying(served.model)
        really_serve(served, *arguments)

    def gated(request, *arguments):
        if gate := re.search("BUILD (.*?) END", str(request.prompts)):
            wait_at(Path(gate[1]))
        return make_tasks(request, *arguments)

    really_serve, make_tasks = serving.serve, handler.make_tasks
    serving.serve, handler.make_tasks = serve, gated
    handler.KEEP_ALIVE_SECONDS = 0.05


if __name__ == "__main__":
    from mlx_dgemma.cli import main

    install_script()
    main(prog_name="mlx-dgemma")
