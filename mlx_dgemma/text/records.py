"""A file with one prompt a line: plain text, or JSON where its name says so."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .messages import require_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def parse_records(text: str, file_name: str, limit: int) -> dict[int, dict[str, Any]]:
    """By line number. Each has either `prompt` or `messages`, and its keys are in lower case."""
    is_json = file_name.lower().endswith(_JSON_SUFFIXES)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError(f"{file_name} has no prompts. Write one on each line.")
    if len(lines) > limit:
        raise ValueError(f"{file_name} has {len(lines):,} lines, and at most {limit:,} prompts are run. Cut it.")
    records = {}
    for number, line in lines:
        with naming(f"{file_name}, line {number}"):
            records[number] = _read_record(line) if is_json else {"prompt": line}
    return records


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Says which of many inputs is the bad one."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{place}: {error}") from None


def _read_record(line: str) -> dict[str, Any]:
    remedy = 'Write one {"prompt": "..."} or {"messages": [...]} on each line.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON ({error}). {remedy}") from None
    record = {"prompt": record} if isinstance(record, str) else record
    record = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    # A table's export has every column in every row.
    record = {key: value for key, value in record.items() if value is not None or key not in ("prompt", "messages")}
    if ("prompt" in record) == ("messages" in record):
        raise ValueError(f"it needs either a prompt or messages. {remedy}")
    if "prompt" in record and not require_text("prompt", record["prompt"]).strip():
        raise ValueError("the prompt is empty. Remove the line.")
    return record
