"""`mlx-dgemma serve` as a process of its own, with a random model that obeys words in the prompt.

Every pass really runs; only its outcome is replaced. `SAY text END` is the reply, `HOLD` never settles, `FAIL` gets
NaN into its rows of the pass, `SLOW` drags out the prefill, and `WAIT path END` blocks its step while the file exists.
`BUILD path END` does that to the building of its prompt, and adds a dot to the file. `HOLD` and `FAIL` are
for canvases only. `SERVED_WORDS` in the environment stands in for every prompt's words.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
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
def serving(folder, log, *flags, key=None):
    arguments = ["serve", "--model", folder, "--port", 0, *flags, *(["--api-key", key] if key else [])]
    with log.open("w") as stderr:
        process = subprocess.Popen([sys.executable, "-m", __name__, *map(str, arguments)], cwd=ROOT, stderr=stderr)
    try:
        yield Server(process, log, key or "unused")
    finally:
        process.kill()
        process.wait()


def install_script():
    from mlx_dgemma.engine.request import Request  # before MLX, for OpenBLAS

    # isort: split
    import mlx.core as mx
    import numpy as np

    from mlx_dgemma.sampling.canvas import Canvas, Prediction
    from mlx_dgemma.sampling.causal import CausalResult
    from mlx_dgemma.server import engine_requests, handler

    extend, next_step, finish_step = Request.extend, Request.next_step, Request.finish_step
    prepare = engine_requests.prepare

    def words(request):
        last_turn = request._tokenizer.decode(request.prompt.tokens).rpartition("<|turn>user")[2]
        return os.environ.get("SERVED_WORDS", last_turn)

    def slowly(request, others):
        time.sleep(0.2 * ("SLOW" in words(request)))
        return extend(request, others)

    def gated(model, tokenizer, prompt, options):
        if gate := re.search("BUILD (.*?) END", str(prompt)):
            with Path(gate[1]).open("a") as file:
                file.write(".")
            until(lambda: not Path(gate[1]).exists())
        return prepare(model, tokenizer, prompt, options)

    def poisoned(request):
        step = next_step(request)
        if "FAIL" not in words(request):
            return step
        shape = (len(step.noise.tokens), request._model.config.text.hidden_size)
        return step._replace(state=step.state._replace(conditioning=mx.full(shape, mx.nan)))

    def scripted(request, result, seconds):
        asked = words(request)
        if gate := re.search("WAIT (.*?) END", asked):
            until(lambda: not Path(gate[1]).exists())
        said, held = re.findall("SAY (.*?) END", asked, re.DOTALL), "HOLD" in asked
        if said or held:
            time.sleep(0.01 * held)
            rest = request._tokenizer.encode("".join(said[-1:]), False)[request._reply.positions :]
            script = chain(rest, repeat(request._reply.end_tokens[0]))
            causal = isinstance(result, CausalResult)
            result = say(next_step(request), result, script) if causal else settle(result, script, held)
        return finish_step(request, result, seconds)

    def settle(state, script, held):
        width, steps = len(state.canvas.tokens), min(state.canvas.steps, 2)  # within the temperature's schedule
        tokens = np.array([*islice(script, width)])
        done = steps > 1 and not held
        accepted = np.arange(width) < (width if done else width // 2)
        prediction = Prediction(tokens, tokens, np.zeros(width))
        return state._replace(canvas=Canvas(tokens, steps, prediction, accepted, converged=done, finished=done))

    def say(step, result, script):
        """Under a mask, the random model's own tokens stand."""
        if step.sampling.allowed is not None:
            return result
        return result._replace(tokens=[*islice(script, len(result.tokens))])

    Request.extend, Request.next_step, Request.finish_step = slowly, poisoned, scripted
    engine_requests.prepare = gated
    handler.KEEP_ALIVE_SECONDS = 0.05


if __name__ == "__main__":
    from mlx_dgemma.cli import main

    install_script()
    main(prog_name="mlx-dgemma")
