"""Many clients on one server, a fifth of them hanging up midway: are the replies right, and does memory come back?

MODEL must answer "count from N" with the numbers from N to 99.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click

from .servers import Server, answer, chunks, running, text_of

STARTS = range(10, 100)


def ask(server: Server, some_leave: bool, number: int) -> str:
    chance = random.Random(number)
    start, stream = chance.choice(STARTS) if some_leave else number, chance.random() < 0.5
    if some_leave and number % 5 == 4:
        # A long reply, so that there is a midway.
        with server.asking(f"count from {10 + start % 20}", stream=stream, drafts=stream) as connection:
            if stream:
                next(chunk for chunk in chunks(connection) if "draft" in chunk["choices"][0])
            else:
                time.sleep(chance.uniform(0.01, 0.5))
        return "left"
    with server.asking(f"count from {start}", stream=stream) as connection:
        if stream:
            text = "".join(map(text_of, chunks(connection)))
        else:
            text = json.load(answer(connection))["choices"][0]["message"]["content"]
    return "right" if text == " ".join(map(str, range(start, 100))) else "wrong"


def memory_when_idle(server: Server) -> dict[str, int]:
    while (health := server.health())["running"] or health["waiting"]:
        time.sleep(0.1)
    resident = subprocess.run(["ps", "-o", "rss=", "-p", str(server.pid)], capture_output=True, check=True).stdout
    return {name: health[name] for name in ("active_bytes", "prompt_cache_bytes")} | {"resident": int(resident) * 1024}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--clients", default=16, show_default=True)
@click.option("--requests", default=500, show_default=True)
def main(model: str, clients: int, requests: int) -> None:
    command = [sys.executable, "-m", "mlx_dgemma", "serve", "--model", model]
    with running(command, {}) as server, ThreadPoolExecutor(clients) as pool:
        # The warm-up asks every question once, which fills the prompt cache.
        for label, some_leave, numbers in (("warm-up", False, STARTS), ("load", True, range(requests))):
            outcomes = Counter(pool.map(partial(ask, server, some_leave), numbers))  # any status but 200 raises
            print(f"{label}: {dict(outcomes)}, then {memory_when_idle(server)}", flush=True)
            if outcomes["wrong"]:
                sys.exit(1)


if __name__ == "__main__":
    main()
