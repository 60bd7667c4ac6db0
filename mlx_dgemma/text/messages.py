"""Chat messages and tools: checked, brought to one shape, and escaped for the template.

Every marker starts with "<". In the user's strings that character is swapped for a lone surrogate, which no valid
text holds, and swapped back only after the rendered prompt has been split at the template's own markers.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..config.checks import require_choice
from . import markers
from .tool_calls import MAX_DEPTH, ToolCall

_ESCAPED_BRACKET = "\ud83c"
_KEPT_SPACE = "\ud820"  # a space that the template does not trim
_KEPT_START = "\ud825"  # stands before an indentation that the template must not trim
OPEN_END = "\ud821"  # follows the text of a message that is to be continued; the prompt is cut there
_UNCLEAR_KEY = re.compile(r"""[:=,{}]|^[\s"']|\s$|^$""")
SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    images: list[object]  # one per image part; None where the part is a placeholder for the `images` option
    notices: tuple[str, ...] = ()
    continued: bool = False  # the last message ends with OPEN_END


def require_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}. Pass it as UTF-8.") from None
    return text


def escape(text: str) -> str:
    return text.replace("<", _ESCAPED_BRACKET)


def quote_key(key: str) -> str:
    """The templates write every key bare, though one with a colon or a comma would be misread."""
    return markers.QUOTE + key + markers.QUOTE if _UNCLEAR_KEY.search(key) else key


def quote_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {quote_key(key): quote_keys(item) for key, item in value.items()}
    return list(map(quote_keys, value)) if isinstance(value, list) else value


def unescape(text: str) -> str:
    return text.replace(_ESCAPED_BRACKET, "<").replace(_KEPT_SPACE, " ").replace(_KEPT_START, "")


def is_indented_block(text: str) -> bool:
    """Whether trimming it, as chat templates do, would shift its first line against the others."""
    lines = [line for line in text.split("\n") if line.strip()]
    return len(lines) > 1 and lines[0][0].isspace()


def as_messages(system: str | None, text: str, image_count: int, keep_indent: bool = False) -> list[dict[str, Any]]:
    """A question under a system prompt, with a placeholder for each of the `images` option's."""
    part = {"type": "text", "text": text, "keep_indent": keep_indent}
    question = {"role": "user", "content": [*({"type": "image"} for _ in range(image_count)), part]}
    return [question] if system is None else [{"role": "system", "content": system}, question]


def read_conversation(messages: object, tools: object = None, continue_final_message: bool = False) -> Conversation:
    if not _is_list(messages) or not messages:
        raise ValueError("Chat messages must be a list with at least one {'role': ..., 'content': ...}.")
    if tools is not None and not _is_list(tools):
        raise TypeError(f"tools must be a list of JSON schemas, not {type(tools).__name__}.")
    assert isinstance(messages, Sequence) and (tools is None or isinstance(tools, Sequence))
    images: list[object] = []
    read = [_read_message(f"messages[{index}]", message, images) for index, message in enumerate(messages)]
    _check_results_follow_calls(read)
    if continue_final_message:
        read[-1] = _left_open(read[-1], messages[-1].get("content"))
    declared = [_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    return Conversation(read, declared, images, continued=continue_final_message)


def _left_open(message: dict[str, Any], given: Any) -> dict[str, Any]:
    """The space at the end of its text stays, which templates would trim: the reply goes on from there."""
    if message["role"] != "assistant" or "tool_calls" in message:
        raise ValueError(
            "continue_final_message needs an assistant's message without tool calls at the end. Add one that holds "
            "the start of the reply, or leave the option out."
        )
    text = (given[-1].get("text") if given and _is_list(given) else given) or ""
    return message | {"content": message["content"].strip() + text[len(text.rstrip()) :] + OPEN_END}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _escape(name: str, value: object, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, str):
        return escape(require_text(name, value))
    if isinstance(value, Mapping):
        return {_escape(name, str(key)): _escape(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(name, item, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"{name} holds a {type(value).__name__}, which is not JSON data. Convert it to a string first.")


def _read_message(name: str, message: object, images: list[object]) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} must be a dict with 'role' and 'content', not {type(message).__name__}.")
    role = str(require_choice(f"{name}['role']", message.get("role"), _ROLES))
    read = _escape(name, {key: value for key, value in message.items() if key not in ("content", "tool_calls")})
    if calls := message.get("tool_calls"):
        if role != "assistant" or not _is_list(calls):
            raise ValueError(f"{name}['tool_calls'] must be a list, in an assistant's message.")
        read["tool_calls"] = [_read_call(f"{name}['tool_calls'][{index}]", call) for index, call in enumerate(calls)]
    content = message.get("content")
    if _is_list(content):
        read["content"] = _read_parts(f"{name}['content']", content, role, images)
    elif role == "tool" and content is not None:
        read["content"] = _escape(f"{name}['content']", content)
    else:
        content = "" if content is None and role == "assistant" else content
        read["content"] = _escape(name, require_text(f"{name}['content']", content))
    return read


def _read_parts(name: str, parts: Any, role: str, images: list[object]) -> str | list[dict[str, str]]:
    """Joined as Google's template joins them, so that templates which know only strings take them too."""
    read = []
    for index, part in enumerate(parts):
        kind = part.get("type") if isinstance(part, Mapping) else None
        kinds = ["text"] if role in SYSTEM_ROLES else ["text", "image", "image_url"]
        require_choice(f"{name}[{index}]['type']", kind, [*kinds, "refusal"] if role == "assistant" else kinds)
        if kind in ("text", "refusal"):
            text = require_text(f"{name}[{index}][{kind!r}]", part.get(kind))
            start = _KEPT_START if part.get("keep_indent") else ""
            read.append({"type": "text", "text": start + _escape(name, text)})
        else:
            sources = (part[key] for key in ("image", "image_url", "path", "url") if part.get(key) is not None)
            source = next(sources, None)
            images.append(source.get("url") if isinstance(source, Mapping) else source)
            read.append({"type": "image"})
    if role == "tool":  # the template puts a result's images after it
        return read
    after = _KEPT_SPACE if role in SYSTEM_ROLES else ""
    return "".join(part["text"].strip() + after if "text" in part else markers.IMAGE for part in read)


def _read_call(name: str, call: object) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = {"id": call.id, "name": call.name, "arguments": call.arguments}
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise TypeError(f"{name} must be a ToolCall, or a dict with 'id' and 'function'.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The arguments of {name} are not valid JSON ({error}). Pass a dict.") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"The arguments of {name} must be a dict or a JSON object, not {arguments!r}.")
    function = {"name": require_text(f"The name of {name}", function.get("name")), "arguments": arguments}
    return _escape(name, {"id": call.get("id"), "type": "function", "function": function})


def _read_tool(name: str, tool: object) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"{name} must look like {{'type': 'function', 'function': {{'name': ..., 'parameters': ...}}}}."
        )
    function = {**function, "description": function.get("description") or ""}
    if parameters := function.get("parameters"):
        if not isinstance(parameters, Mapping):
            raise ValueError(f"The parameters of {name} must be a JSON schema, as a dict.")
        function["parameters"] = {"type": "object", **parameters}  # without a type, the template leaves a brace open
    return _escape(name, {"type": "function", "function": function})


def _check_results_follow_calls(messages: list[dict[str, Any]]) -> None:
    """The templates drop any other result without a word."""
    expects_results = False
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            expects_results = "tool_calls" in message
        elif not expects_results:
            raise ValueError(f"messages[{index}] is a tool's result, so it must follow a message with 'tool_calls'.")
