"""A file of prompts: each line's prompt and options."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..config.sampler import SAMPLER_FIELDS
from ..engine.applicable import without_unused
from ..engine.options import CAUSAL_OPTIONS, as_tuple, read_options, unused_options
from ..text.messages import SYSTEM_ROLES, as_messages, is_indented_block
from ..text.prompt_files import ends_in_reply, read_prompts
from ..text.records import naming
from ..text.spreadsheets import fold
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
_READ_KEYS = {"id", "prompt", "messages", "system", "image", *_OPTIONS, *SAMPLER_FIELDS}


@dataclass(frozen=True)
class Line:
    number: int
    place: str
    record: Json
    prompt: Any
    options: Json


def read_lines(
    text: str,
    file_name: str,
    system: str | None,
    options: Json,
    say: Callable[[str], None],
    column: str | None = None,
    saved: Collection[str] = (),
) -> list[Line]:
    """`saved` names those of `options` that are only defaults, and give way on a line that has no use for them."""
    lines, copied = [], set()
    for number, place, record, cells in read_prompts(text, file_name, MAX_PROMPTS, column):
        with naming(place):
            lines.append(Line(number, place, cells or record, *_read_line(record, system, options, saved)))
        copied |= record.keys() - _READ_KEYS | set(_unused(record, options)) | set(cells or ())
    if names := sorted(name for name in copied if fold(name) not in ("id", fold(column or "prompt"))):
        say(f"These keys do not affect the replies, and are only copied to them: {', '.join(names[:20])}")
    return lines


def _unused(record: Json, flags: Json) -> list[str]:
    """A table's column may be named `temperature` or `prediction` and mean something else, so these are no error."""
    decoding = record.get("decoding") or flags.get("decoding") or "diffusion"
    return unused_options(decoding, record) if decoding == "diffusion" else []


def _read_line(record: Json, system: str | None, flags: Json, saved: Collection[str]) -> tuple[Any, Json]:
    """The prompt and the options. A line's own values go before the flags'."""
    # A table's export has null in an empty cell, and then writes that column's whole numbers as 20.0.
    given = {key: value for key, value in record.items() if value is not None}
    for key in _unused(record, flags):
        del given[key]
    if given.keys() & _ANSWER_OPTIONS:
        flags = flags | dict.fromkeys(_ANSWER_OPTIONS) | ({"stop": None} if "stop" in saved else {})
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    options = flags | {name: given[name] for name in _OPTIONS if name in given}
    if isinstance(given.get("json_schema"), str):  # a table's cell holds no object
        with naming("json_schema is not JSON"):
            options["json_schema"] = json.loads(given["json_schema"])
    options["images"] = (*as_tuple(given.get("image")), *as_tuple(options["images"]))
    options["sampler"] = replace(flags["sampler"], **{name: given[name] for name in SAMPLER_FIELDS if name in given})
    options = without_unused(options, set(saved) - given.keys())
    read_options(options)
    if "system" in saved and (options["raw"] or _has_system(given.get("messages"))):
        system = None
    system = given.get("system", system) or None
    if system is not None and options["raw"]:
        raise ValueError("a system prompt needs the chat template, which raw turns off. Use one of them.")
    if "prompt" in given:
        text = given["prompt"]
        is_indented = not options["raw"] and is_indented_block(text)
        if system is None and not is_indented:
            return text, options
        return as_messages(system, text, len(options["images"]), keep_indent=is_indented), options
    messages = given["messages"]
    if not (isinstance(messages, list) and messages and isinstance(messages[0], Mapping)):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}.')
    if ends_in_reply(messages) and not options.get("continue_final_message"):
        raise ValueError(
            "the messages end in the assistant's reply. Remove it to get a new one, or add --continue-final-message "
            "to have the model go on with it."
        )
    if system is None:
        return messages, options
    if _has_system(messages):
        raise ValueError("the messages have their own system prompt. Remove it, or the other one.")
    return [{"role": "system", "content": system}, *messages], options


def _has_system(messages: object) -> bool:
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, Mapping) and first.get("role") in SYSTEM_ROLES
