"""The prompts that `bench` and `compare` run: a fixed set, or the user's file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from ...config.model import ModelConfig
from ...text.messages import read_conversation
from ...text.prompt import build_prompt
from ...text.prompt_files import ends_in_reply, read_prompts
from ...text.records import naming
from ...text.tokenizer import Tokenizer

MAX_PROMPTS = 1000
# Unknown keys are ignored as a data set's own columns. These are refused, because they would change the prompt.
_UNSUPPORTED_KEYS = ("system", "image", "images", "tools")


@dataclass(frozen=True)
class PromptTask:
    """A named prompt."""

    name: str
    messages: list[dict[str, Any]]

    @classmethod
    def asking(cls, name: str, text: str) -> "PromptTask":
        return cls(name, [{"role": "user", "content": text}])


def _sales_table() -> str:
    """Digits are a token each, so this prompt is longer than the real model's sliding window."""
    rows = (
        f"{date(2025, 3, 1) + timedelta(day)},"
        f"{(400 if day % 7 < 2 else 310) + 4 * day + day * 37 % 23},{12 + day * 11 % 9}"
        for day in range(75)
    )
    return "\n".join(["date,orders,returns", *rows])


# Results can be compared only on the same prompts, so these never change. Short and long replies take different
# numbers of steps, and so do code and prose.
BUILT_IN = (
    PromptTask.asking("prose", "Explain to a curious teenager why the sea has two tides a day, in four paragraphs."),
    PromptTask.asking(
        "code", "Write a Python class for an LRU cache whose entries expire, with docstrings and three tests."
    ),
    PromptTask.asking(
        "math",
        "One pipe fills a tank in 6 hours, another in 9, and a drain empties it in 12. With all three open, how long "
        "does it take to fill? Show each step.",
    ),
    PromptTask.asking("short", "What is the capital of Australia?"),
    PromptTask.asking("long", f"Describe the trend and the weekly pattern in these sales.\n\n{_sales_table()}"),
)


def parse_tasks(text: str, file_name: str) -> list[PromptTask]:
    tasks = []
    for _, place, record, _ in read_prompts(text, file_name, MAX_PROMPTS):
        with naming(place):
            tasks.append(PromptTask(place.removeprefix(f"{file_name}, "), _messages_of(record)))
    return tasks


def _messages_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    for key in filter(record.get, _UNSUPPORTED_KEYS):
        raise ValueError(f"{key!r} is not supported here. Remove it; a system prompt goes into messages.")
    messages = record["messages"] if "messages" in record else [{"role": "user", "content": record["prompt"]}]
    if read_conversation(messages).images:
        raise ValueError("only text is run here. Remove the image.")
    if ends_in_reply(messages):
        raise ValueError("the messages end in the assistant's reply, so there is nothing to answer. Remove that reply.")
    return messages


def tokenize(task: PromptTask, config: ModelConfig, tokenizer: Tokenizer, reply_positions: int) -> list[int]:
    try:
        tokens = build_prompt(config, tokenizer, task.messages).tokens.tolist()
    except ValueError as error:
        raise ValueError(f"Cannot run the prompt '{task.name}': {error}") from None
    if len(tokens) + reply_positions > (limit := config.text.max_position_embeddings):
        raise ValueError(
            f"The prompt '{task.name}' has {len(tokens):,} tokens, which leaves no room for {reply_positions:,} more "
            f"in a context of {limit:,}. Lower --max-tokens or --canvases, or give shorter prompts with --prompt."
        )
    return tokens


def fingerprint(tasks: Sequence[PromptTask]) -> str:
    return hashlib.sha256(json.dumps([task.messages for task in tasks], sort_keys=True).encode()).hexdigest()[:8]
