"""Saved conversations: JSON whose `messages` are what `generate` takes, or Markdown to read."""

import codecs
import hashlib
import json
from pathlib import Path
from typing import Any

from ...config.checks import read_json_object, require_bool
from ...system.files import replacing
from ...system.versioned import Format
from ...text.messages import require_text
from .conversation import ChatState, Message

CHAT = Format("mlx-dgemma-chat", 1, "Load another copy of it.", version_key="version")
MAX_BYTES = 2_000_000_000
_MARKDOWN_SUFFIXES = (".md", ".markdown")
_OWN_FIELDS = ("format", "version", "thinking", "messages")


def save(conversation: ChatState, path: Path) -> None:
    """Replaces only a file that this conversation was saved to or loaded from, and that has not changed since."""
    path = path.resolve()
    if path.is_file() and (path not in conversation.files or conversation.files[path] != _digest(path)):
        cause = "has been changed by something else" if path in conversation.files else "already exists"
        raise FileExistsError(f"{path} {cause}, so nothing was saved. Choose another name, or delete that file.")
    digest = write(as_markdown(conversation) if is_markdown(path) else as_json(conversation), path)
    conversation.files.pop(path, None)
    conversation.files[path] = digest


def is_markdown(path: Path) -> bool:
    """A file of that name which holds JSON stays JSON, or it could not be loaded again."""
    if path.suffix.lower() not in _MARKDOWN_SUFFIXES:
        return False
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return not file.read(100).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def as_json(conversation: ChatState) -> str:
    saved = {"format": CHAT.name, **CHAT.stamp, "thinking": conversation.thinking, "messages": conversation.messages}
    return json.dumps(saved | conversation.carried, ensure_ascii=False, indent=2) + "\n"


def as_markdown(conversation: ChatState) -> str:
    blocks = []
    for message in conversation.messages:
        blocks.append(f"## {message['role'].capitalize()}")
        if thought := message.get("reasoning"):
            blocks.append("\n".join(f"> {line}".rstrip() for line in thought.split("\n")))
        content = message["content"]
        parts: list[dict[str, Any]] = [{"text": content}] if isinstance(content, str) else content
        for part in parts:
            blocks.append(part["text"] if "text" in part else f"![image]({part['image_url']['url']})")
    return "\n\n".join(blocks) + "\n"


def write(text: str, path: Path) -> bytes:
    """Returns the file's digest."""
    content = text.encode(errors="backslashreplace")  # half a surrogate pair in a carried field becomes its JSON escape
    if len(content) > MAX_BYTES:
        raise ValueError(f"The conversation takes over {MAX_BYTES // 10**9} GB, too much to save. /trim shortens it.")
    with replacing(path, private=True) as partial:
        partial.write_bytes(content)
    return hashlib.sha256(content).digest()


def load(path: Path) -> ChatState:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 10**9} GB, so it is not a saved conversation.")
    if is_markdown(path):
        raise ValueError(
            f"{path} is Markdown, and only a conversation saved as JSON loads. To ask about it, use /file."
        )
    files = {path.resolve(): _digest(path)}
    saved = read_json_object(path)
    if saved.get("format") != CHAT.name:
        raise ValueError(f"{path} is not a conversation that /save wrote. To ask about a file, use /file.")
    CHAT.check_version(saved, path)
    try:
        system, turns = _read_messages(saved.get("messages"))
        thinking = require_bool("thinking", saved.get("thinking", False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from None
    carried = {name: value for name, value in saved.items() if name not in _OWN_FIELDS}
    return ChatState(system=system, thinking=thinking, turns=turns, files=files, carried=carried)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_messages(messages: object) -> tuple[str, tuple[Message, ...]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise TypeError("messages must be a list of objects with a role and a content.")
    first = 1 if messages and messages[0].get("role") == "system" else 0
    system = require_text("messages[0].content", messages[0].get("content")) if first else ""
    return system, tuple(
        _read_turn(f"messages[{index}]", messages[index], "assistant" if (index - first) % 2 else "user")
        for index in range(first, len(messages))
    )


def _read_turn(name: str, message: Message, role: str) -> Message:
    if message.get("role") != role:
        raise ValueError(f"{name}.role must be {role!r}: the user and the assistant take turns.")
    if unknown := message.keys() - {"role", "content", "reasoning"}:
        raise ValueError(f"{name} has {min(unknown)!r}, which a chat does not use. Remove it.")
    require_text(f"{name}.reasoning", message.get("reasoning", ""))
    content = message.get("content")
    if role == "user" and isinstance(content, list):
        return message | {"content": [_read_part(f"{name}.content[{i}]", part) for i, part in enumerate(content)]}
    require_text(f"{name}.content", content)
    return message


def _read_part(name: str, part: object) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": require_text(f"{name}.text", text)}
        # Never a path: loading someone's conversation must not open other files.
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:") and url.isascii():
            return {"type": "image_url", "image_url": {"url": url}}
    raise ValueError(f"{name} must be a text part, or an image_url part that holds a data URL.")
