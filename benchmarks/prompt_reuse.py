"""Count the shared tokens that the prompt cache fails to reuse, in the common patterns of long prompts.

`python -m benchmarks.prompt_reuse [chat_template.jinja]`. The model is the tests' small one, with the real window.
"""

import json
import random
import shutil
import sys
import tempfile
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import mlx_dgemma
from tests import scribe
from tests.templates import source_of

from .shapes import REAL_TEXT

Chat = list[dict[str, Any]]

TOOLS = [{"type": "function", "function": {"name": "read"}}]
# For the second prompt, if it differs only in its last 1,000 tokens, and for each later one.
SECOND_TARGET, LATER_TARGET = 1024, 64

rng = random.Random(0)


def words(count: int) -> str:
    """One token each."""
    return " ".join(rng.choices(scribe.WORDS, k=count))


def user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def patterns() -> dict[str, list[Chat]]:
    document = words(4000)
    shots = [each for _ in range(20) for each in (*user(words(150)), {"role": "assistant", "content": words(20)})]
    loop = [[{"role": "system", "content": words(1200)}, *user("go")]]
    for _ in range(7):
        call = {"role": "assistant", "reasoning": words(30), "tool_calls": [{"name": "read"}]}
        loop.append([*loop[-1], call, {"role": "tool", "content": words(200)}])
    return {
        "short questions": [user(f"{document} {number} {words(20)}") for number in range(4)],
        "long questions": [user(f"{document} {number} {words(1500)}") for number in range(4)],
        "few-shot": [shots + user(f"{number} {words(150)}") for number in range(4)],
        "edits": [user(f"{document[: -4 * back]}7 {document[-4 * back :]}") for back in (1, 990, 300, 700)],
        "tool loop": loop,
    }


def shared_length(first: list[int], second: list[int]) -> int:
    return len(list(takewhile(bool, map(eq, first, second))))


def main(template: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(scribe.FOLDER, Path(scratch, "model"))
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= {"sliding_window": REAL_TEXT["sliding_window"], "max_position_embeddings": 8192}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(Path(template).read_text() if template else source_of("newer"))
        model, tokenizer = mlx_dgemma.load(folder)
        met = True
        for name, chats in patterns().items():
            cache, earlier, missed = mlx_dgemma.PromptCache(), [], []
            options = {"tools": TOOLS, "enable_thinking": True} if name == "tool loop" else {}
            for chat in chats:
                ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)
                reply = mlx_dgemma.complete(model, tokenizer, chat, prompt_cache=cache, max_tokens=1, **options)
                missed.append(max((shared_length(ids, each) for each in earlier), default=0) - reply.cached_tokens)
                earlier.append(ids)
            print(
                f"{name}: {missed[1:]} from the second prompt on, and {len(cache.snapshots.copy())} snapshots",
                flush=True,
            )
            met &= (missed[1] <= SECOND_TARGET or name == "long questions") and max(missed[2:]) <= LATER_TARGET
    if not met:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
