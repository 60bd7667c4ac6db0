"""Many clients on one server, in every protocol and kind of decoding, and a fifth of them hang up midway.

Is each other reply the one that the library gives alone, and does memory stay flat? The model is the tests' small
trained one. It gets a few tasks wrong by itself, so the tasks' own answers could not show a fault of the server.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import click

import mlx_dgemma
from tests import scribe

from .servers import Server, chunks, response_of, running, text_of

Json = dict[str, Any]

load = cache(mlx_dgemma.load)

ANY_OBJECT = {"type": "object"}
DECODINGS = ("diffusion", "causal", "auto")
TASKS = [scribe.draw(kind, seed) for kind in ("count", "replace", "describe") for seed in range(10)]
LONG_TASKS = [task for task in TASKS if len(task.answer.split()) > 2 * scribe.CANVAS]  # long enough to leave midway


class Client(NamedTuple):
    path: str
    body: Callable[[str], Json]
    whole_text: Callable[[Json], str]
    new_text: Callable[[Json], str]
    place_options: Callable[[Json], Json] = dict


def _chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


def _ollama_text(reply: Json) -> str:
    return reply["message"]["content"] if "message" in reply else reply["response"]


def _ollama_options(fields: Json) -> Json:
    options = {name: fields[name] for name in ("decoding", "temperature")}
    return {"stream": fields["stream"], "format": "json" if fields.get("json_schema") else None, "options": options}


CLIENTS = [
    Client("/v1/chat/completions", _chat, lambda reply: reply["choices"][0]["message"]["content"], text_of),
    Client(
        "/v1/completions",
        lambda prompt: {"prompt": f"<|turn>user\n{prompt}<turn|>\n<|turn>model\n"},
        lambda reply: reply["choices"][0]["text"],
        lambda chunk: chunk["choices"][0]["text"],
    ),
    Client(
        "/v1/responses",
        lambda prompt: {"input": prompt},
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    Client(
        "/v1/messages",
        _chat,
        lambda reply: reply["content"][0]["text"],
        lambda event: event.get("delta", {}).get("text", ""),
    ),
    Client("/api/chat", _chat, _ollama_text, _ollama_text, _ollama_options),
    Client("/api/generate", lambda prompt: {"prompt": prompt}, _ollama_text, _ollama_text, _ollama_options),
]


@cache
def reply_alone(task: scribe.Task, decoding: str, with_schema: bool) -> str:
    options = {"decoding": decoding, "temperature": 0, "json_schema": ANY_OBJECT if with_schema else None}
    return mlx_dgemma.generate(*load(scribe.FOLDER), task.prompt, **options)


def generate(server: Server, client: Client, task: scribe.Task, fields: Json) -> str:
    with server.post(client.path, client.body(task.prompt) | client.place_options(fields)) as connection:
        if fields["stream"]:
            return "".join(map(client.new_text, chunks(connection)))
        return client.whole_text(json.load(response_of(connection)))


def hang_up(server: Server, client: Client, task: scribe.Task, fields: Json, seconds: float) -> None:
    with server.post(client.path, client.body(task.prompt) | client.place_options(fields)) as connection:
        if fields["stream"]:
            next(filter(client.new_text, chunks(connection)))
        else:
            time.sleep(seconds)


def fill_in_the_name(server: Server, task: scribe.Task) -> str:
    before, after = task.answer.split(json.loads(task.answer)["name"], 1)
    body = _chat(task.prompt) | {"template": [before, {"choices": scribe.WORDS}, after], "seed": 0}
    with server.post("/v1/infill", body) as connection:
        return json.load(response_of(connection))["text"]


def ask(server: Server, number: int) -> tuple[str, str]:
    """The route and the outcome. Any status but 200, and an error in a stream, raises."""
    rng = random.Random(number)
    client, task = rng.choice(CLIENTS), rng.choice(TASKS)
    fields: Json = {"decoding": rng.choice(DECODINGS), "stream": rng.random() < 0.5, "temperature": 0}
    if number % 5 == 4:
        hang_up(server, client, rng.choice(LONG_TASKS), fields, rng.uniform(0.01, 0.5))
        return client.path, "left"
    path, is_json = client.path, task.answer.startswith("{")
    if is_json and rng.random() < 0.25:
        path, text, expected = "/v1/infill", fill_in_the_name(server, task), task.answer
    else:
        with_schema = is_json and rng.random() < 0.5
        text = generate(server, client, task, fields | {"json_schema": ANY_OBJECT if with_schema else None})
        expected = reply_alone(task, fields["decoding"], with_schema)
    if text != expected:
        print(f"{path} {fields}: {task.prompt!r} gave {text!r}", flush=True)
    return path, "right" if text == expected else "wrong"


def memory_when_idle(server: Server) -> dict[str, int]:
    while any((health := server.health())[name] for name in ("running", "waiting", "preparing")):
        time.sleep(0.1)
    resident = subprocess.run(["ps", "-o", "rss=", "-p", str(server.pid)], capture_output=True, check=True).stdout
    held = {name: health[name] for name in ("active_bytes", "prompt_cache_bytes", "queue_bytes")}
    return held | {"resident": int(resident) * 1024}


@click.command(help=__doc__)
@click.option("--clients", default=16, show_default=True)
@click.option("--requests", default=500, show_default=True)
def main(clients: int, requests: int) -> None:
    command = [sys.executable, "-m", "mlx_dgemma", "serve", "--model", str(scribe.FOLDER)]
    for task, decoding in product(TASKS, DECODINGS):  # now, so that the clients only look them up
        for with_schema in {False, task.answer.startswith("{")}:
            reply_alone(task, decoding, with_schema)
    outcomes: Counter[tuple[str, str]] = Counter()
    with running(command) as server, ThreadPoolExecutor(clients) as pool:
        for start in range(0, requests, 100):
            numbers = range(start, min(start + 100, requests))
            outcomes.update(pool.map(partial(ask, server), numbers))
            print(f"after {numbers.stop}: {memory_when_idle(server)}", flush=True)
    for (path, outcome), count in sorted(outcomes.items()):
        print(f"{path:<22}{outcome:<7}{count:>4}")
    sys.exit(any(outcome == "wrong" for _, outcome in outcomes))


if __name__ == "__main__":
    main()
