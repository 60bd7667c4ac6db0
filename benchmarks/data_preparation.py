"""How the time to prepare training data grows with its rows.

`python -m benchmarks.data_preparation [chat_template.jinja]`. Without a file it uses the tests' older template.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from mlx_dgemma.config.model import read_config
from mlx_dgemma.text.datasets.rows import read_rows
from mlx_dgemma.text.tokenizer import Tokenizer
from mlx_dgemma.training.data import encode_rows, fingerprint
from tests.templates import source_of

SAMPLE = Path(__file__).parents[1] / "tests/samples/format-1"
SMALL, LARGE, TARGET = 10_000, 100_000, 12
TOOLS = [{"function": {"name": "double", "parameters": {"properties": {"n": {"type": "integer"}}}}}]


def make_row(number: int) -> dict[str, Any]:
    """In turn: a prompt and its completion, Alpaca's shape, ShareGPT's with two replies, and a round with a tool."""
    question, answer = f"What is twice {number}?", f"Twice {number} is {2 * number}."
    call = {"id": "1", "name": "double", "arguments": {"n": number}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "Asking.", "reasoning": "A tool can tell.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": str(2 * number)},
        {"role": "assistant", "content": answer},
    ]
    rows: list[dict[str, Any]] = [
        {"prompt": question, "completion": answer},
        {"instruction": "Answer the question.", "input": question, "output": answer},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}] * 2},
        {"messages": messages, "tools": TOOLS},
    ]
    return rows[number % len(rows)]


def seconds_for(count: int, tokenizer: Tokenizer) -> float:
    """All that `finetune` does with a file before the first step."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.jsonl")
        path.write_text("".join(json.dumps(make_row(number)) + "\n" for number in range(count)))
        began = time.process_time()
        examples = encode_rows(read_rows(path), read_config(SAMPLE), tokenizer, 4096).examples
        fingerprint(examples)
        seconds = time.process_time() - began
    print(f"{count:,} rows, {len(examples):,} replies: {seconds:.1f} CPU seconds", flush=True)
    return seconds


def main(template: str | None = None) -> None:
    tokenizer = Tokenizer(SAMPLE, read_config(SAMPLE).text.vocab_size)
    tokenizer.chat_template = Path(template).read_text() if template else source_of("older")
    tokenizer.apply_chat_template([{"role": "user", "content": "0"}])  # the imports are not timed
    before, large, after = (seconds_for(count, tokenizer) for count in (SMALL, LARGE, SMALL))
    print(f"{(ratio := large / min(before, after)):.1f} times the quicker small run (target {TARGET})")
    if ratio > TARGET:
        sys.exit("The target was missed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
