"""A file of prompts: each line's prompt and options."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..config.sampler import SamplerConfig
from ..engine.options import CAUSAL_OPTIONS, as_tuple, read_options, unused_options
from ..text.documents import read_text_file
from ..text.messages import as_messages
from ..text.records import naming, read_prompts
from .replies import Json

MAX_FILE_BYTES = 256_000_000
MAX_PROMPTS = 1_000_000
_ANSWER_OPTIONS = ("json_schema", "regex")
_OPTIONS = (
    *("raw", "max_tokens", "stop", "seed", "retry_empty", "images", "image_tokens", "enable_thinking"),
    *("tools", "tool_choice", "parallel_tool_calls", "continue_final_message", "decoding", "logprobs"),
    *_ANSWER_OPTIONS,
    *CAUSAL_OPTIONS,
)
_SAMPLER_FIELDS = tuple(field.name for field in fields(SamplerConfig))
_READ_KEYS = {"id", "prompt", "messages", "system", "image", *_OPTIONS, *_SAMPLER_FIELDS}


@dataclass(frozen=True)
class Line:
    number: int
    place: str
    record: Json
    prompt: Any
    options: Json


def read_lines(path: Path, system: str | None, options: Json, say: Callable[[str], None]) -> list[Line]:
    records = read_prompts(read_text_file(path, MAX_FILE_BYTES), str(path), MAX_PROMPTS)
    lines = []
    for number, place, record in records:
        with naming(place):
            lines.append(Line(number, place, record, *_read_line(record, system, options)))
    unused = {key for line in lines for key in _unused(line.record, options)}
    if copied := sorted({key for record in records for key in record.content} - _READ_KEYS | unused):
        say(f"These keys do not affect the replies, and are only copied to them: {', '.join(copied[:20])}")
    return lines


def _unused(record: Json, flags: Json) -> list[str]:
    """A table's column may be named `temperature` or `prediction` and mean something else, so these are no error."""
    decoding = record.get("decoding") or flags.get("decoding") or "diffusion"
    return unused_options(decoding, record) if decoding == "diffusion" else []


def _read_line(record: Json, system: str | None, flags: Json) -> tuple[Any, Json]:
    """The prompt and the options. A line's own values go before the flags'."""
    # A table's export has null in an empty cell, and then writes that column's whole numbers as 20.0.
    given = {key: value for key, value in record.items() if value is not None}
    for key in _unused(record, flags):
        del given[key]
    if given.keys() & _ANSWER_OPTIONS:
        flags = flags | dict.fromkeys(_ANSWER_OPTIONS)
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    options = flags | {name: given[name] for name in _OPTIONS if name in given}
    if isinstance(given.get("json_schema"), str):  # a table's cell holds no object
        with naming("json_schema is not JSON"):
            options["json_schema"] = json.loads(given["json_schema"])
    options["images"] = (*as_tuple(given.get("image")), *as_tuple(options["images"]))
    options["sampler"] = replace(flags["sampler"], **{name: given[name] for name in _SAMPLER_FIELDS if name in given})
    read_options(options)
    system = given.get("system", system) or None
    if system is not None and options["raw"]:
        raise ValueError("a system prompt needs the chat template, which raw turns off. Use one of them.")
    if "prompt" in given:
        text = given["prompt"]
        return (text if system is None else as_messages(system, text, len(options["images"]))), options
    messages = given["messages"]
    if not (isinstance(messages, list) and messages and isinstance(messages[0], Mapping)):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}.')
    if system is not None and messages[0].get("role") in ("system", "developer"):
        raise ValueError("the messages have their own system prompt. Remove it, or the other one.")
    return [{"role": "system", "content": system}] * (system is not None) + messages, options
