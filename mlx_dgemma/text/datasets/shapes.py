"""Rows in the shapes that data sets come in, to chat messages."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...config.checks import format_count, require_choice
from .. import markers
from ..history import THOUGHT_KEYS, Message
from ..messages import SYSTEM_ROLES, Conversation, read_conversation, require_text
from .nulls import is_padded, without_filler, without_nulls

_SHAPES = "'messages', 'conversations', 'prompt' and 'completion', 'instruction' and 'output', or 'text'"
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
# Left over, these would be missing from the prompt. Any other key is taken for a label of the row, such as its id.
_PROMPT_KEYS = ("system", "input", "context", "history", "tools", *_MEDIA_KEYS)
_MESSAGE_KEYS = {"role", "content", "name", "refusal", "weight", *THOUGHT_KEYS}
_MESSAGE_KEYS |= {"tool_calls", "tool_call_id", "tool_responses"}
_ROLES = {"human": "user", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")
_IMAGE_TAG = "<image>"


class Content(NamedTuple):
    body: Conversation | str  # a string is plain text, for no template
    unread: list[str]  # the other keys of the row and of its messages


def read_row(row: object, folder: Path, keeps_nulls: bool = False) -> Content:
    """`folder` is where the paths of images start. `keeps_nulls` is for a run that began with them."""
    left = _fields("a row", row)
    body: Conversation | str
    if "text" in left and not left.keys() & {"messages", "conversations", "prompt", "completion", "output"}:
        body = _read_text(left.pop("text"))
    else:
        try:
            body = _read_chat(left, folder, keeps_nulls)
        except RecursionError:
            raise ValueError("it is nested too deeply.") from None
    for key in _PROMPT_KEYS:
        if left.get(key):
            raise ValueError(
                f"{key!r} would be left out, as a row of this shape has no place for it. Remove or move it."
            )
    in_messages = set() if isinstance(body, str) else {key for message in body.messages for key in message}
    return Content(body, sorted(left.keys() | (in_messages - _MESSAGE_KEYS)))


def _fields(name: str, given: object) -> dict[str, Any]:
    """In lower case, and without the nulls of a table's export, which has every column in every row."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{name} must be a JSON object, not {type(given).__name__}.")
    pairs = [(key.strip().lower(), value) for key, value in given.items() if value is not None]
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{name} has the same key twice, in other letter case. Keep one.")
    return fields


def _read_text(text: Any) -> str:
    if not require_text("'text'", text).strip():
        raise ValueError("the text is empty.")
    if text.startswith(markers.BOS) or markers.TURN in text:
        raise ValueError("the text seems to be templated, so its replies cannot be told apart. Give it as 'messages'.")
    return text


def _read_chat(left: dict[str, Any], folder: Path, keeps_nulls: bool) -> Conversation:
    """Takes the keys that it reads out of `left`."""
    padded = is_padded(left)
    messages = _read_messages(left)
    tools = _read_tools(left.pop("tools", None) or left.pop("functions", None), keeps_nulls)
    if not keeps_nulls:
        messages = [without_filler(message, tools, padded) for message in messages]
    images = left.pop("images", None) or left.pop("image", None) or []
    if images := images if isinstance(images, list) else [images]:
        messages = _with_image_parts(messages, len(images))
    conversation = read_conversation(messages, tools)
    if (places := conversation.images.count(None)) != len(images):
        listed, wanted = format_count(len(images), "image"), format_count(places, "place")
        raise ValueError(f"it has {listed} in 'images' for {wanted} in its messages.")
    given = iter(images)
    sources = [_image_source(next(given) if each is None else each, folder) for each in conversation.images]
    return replace(conversation, messages=_with_system(conversation.messages, left.pop("system", "")), images=sources)


def _read_messages(left: dict[str, Any]) -> list[Message]:
    shape = next((key for key in ("messages", "conversations", "completion", "output") if key in left), None)
    if shape in ("completion", "output") and type(left[shape]) in (int, float):  # as a table exports a sum's answer
        left[shape] = json.dumps(left[shape])
    if shape in ("messages", "conversations"):
        if "completion" in left:
            raise ValueError(f"it has both {shape!r} and 'completion'. Keep one of them.")
        return _as_messages(shape, left.pop(shape))
    if shape == "completion" and isinstance(left.get("prompt"), list):  # TRL's: only the completion trains
        earlier = [message | {"weight": 0} for message in _as_messages("prompt", left.pop("prompt"))]
        return earlier + _as_messages("completion", left.pop("completion"))
    if shape == "completion" and "prompt" in left:
        return _exchange(require_text("'prompt'", left.pop("prompt")), require_text("'completion'", left.pop(shape)))
    if shape == "output" and left.keys() & {"instruction", "input"}:
        return _read_alpaca(left)
    keys = ", ".join(repr(key[:40]) for key in list(left)[:10]) or "nothing"
    raise ValueError(f"a row needs {_SHAPES}. This one has {keys}.")


def _read_alpaca(left: dict[str, Any]) -> list[Message]:
    *question, answer = (require_text(repr(key), left.pop(key, "")) for key in ("instruction", "input", "output"))
    history = left.pop("history", None) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must be a list of [question, answer] pairs.")
    pairs = [*history, ["\n\n".join(part.strip() for part in question if part.strip()), answer]]
    return [message for pair in pairs for message in _exchange(*(require_text("'history'", each) for each in pair))]


def _exchange(prompt: str, reply: str) -> list[Message]:
    if not prompt.strip():
        raise ValueError("the prompt is empty.")
    if prompt.startswith(markers.BOS):
        raise ValueError(f"the prompt starts with {markers.BOS}, so it seems to be templated. Give the text alone.")
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _as_messages(key: str, given: object) -> list[Message]:
    messages = _parsed(repr(key), given)
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{key!r} must be a list with at least one message.")
    return [_as_message(f"{key}[{index}]", message) for index, message in enumerate(messages)]


def _as_message(name: str, given: object) -> Message:
    """From OpenAI's form, old or new, or from ShareGPT's."""
    message = _fields(name, given)
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours in message:
            raise ValueError(f"{name} has both {theirs!r} and {ours!r}. Keep one of them.")
        if theirs in message:
            message[ours] = message.pop(theirs)
    role = require_text(f"The role of {name}", message.get("role")).strip().lower()
    message["role"] = _ROLES.get(role, role)
    if role == "function_call":
        message["function_call"] = message.pop("content", None)
    if "function_call" in message:
        if message.get("tool_calls"):
            raise ValueError(f"{name} has both 'function_call' and 'tool_calls'. Keep one of them.")
        calls = _parsed(f"the call in {name}", message.pop("function_call"))
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" not in function and function.keys() & {"parameters", "args"}:
            raise ValueError(f"a call in {name} would lose its arguments. Give them under the key 'arguments'.")
    if thought := next(filter(None, map(message.get, THOUGHT_KEYS)), None):
        message["reasoning_content"] = thought  # the templates do not read "thinking"
    if key := next((key for key in _MEDIA_KEYS if message.get(key)), None):
        raise ValueError(f"{key!r} of {name} would be left out. Give images as parts of its content, or for the row.")
    require_choice(f"The weight of {name}", message.get("weight", 1), (0, 1))
    return message


def _parsed(name: str, value: object) -> Any:
    """Tables keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is a string, and not valid JSON ({error}).") from None


def _read_tools(given: object, keeps_nulls: bool) -> object:
    tools = _parsed("'tools'", given or None)
    if not keeps_nulls:
        tools = without_nulls(tools)
    if not isinstance(tools, list):
        return tools
    if any(isinstance(tool, dict) and "input_schema" in tool for tool in tools):
        raise ValueError("a tool would lose its 'input_schema'. Give that under the key 'parameters'.")
    return [{"function": tool} if isinstance(tool, dict) and "name" in tool else tool for tool in tools]


def _with_system(messages: list[Message], system: object) -> list[Message]:
    if not require_text("'system'", system).strip():
        return messages
    (first,) = read_conversation([{"role": "system", "content": system}]).messages
    if messages[0]["role"] not in SYSTEM_ROLES:
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise ValueError("it has both a 'system' key and another system message. Keep one of them.")
    return messages


def _with_image_parts(messages: list[Message], count: int) -> list[Message]:
    """LLaVA's tags become parts. Where nothing marks the images' places, they open the first question."""
    messages = [message | {"content": _as_parts(message.get("content"))} for message in messages]
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    is_marked = any(isinstance(part, dict) and part.get("type") in ("image", "image_url") for part in parts)
    question = next((message for message in messages if message["role"] == "user"), None)
    if question and not is_marked:
        content = question["content"]
        own = content if isinstance(content, list) else [{"type": "text", "text": content}]
        question["content"] = [{"type": "image"}] * count + own
    return messages


def _as_parts(content: object) -> object:
    if not isinstance(content, str) or _IMAGE_TAG not in content:
        return content
    parts = [part for text in content.split(_IMAGE_TAG) for part in ({"type": "image"}, {"type": "text", "text": text})]
    return parts[1:]


def _image_source(given: object, folder: Path) -> object:
    source = given.get("path") if isinstance(given, dict) else given  # as `datasets` exports an image
    if not isinstance(source, str):
        raise ValueError("an image must be given as a path or a data URL.")
    return source if source.startswith(("data:", "http://", "https://")) else folder / Path(source).expanduser()
