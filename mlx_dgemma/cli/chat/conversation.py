"""An immutable conversation, so that a failed turn changes nothing and undo only restores an earlier value."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...text.messages import is_indented_block

Message = dict[str, Any]


class Attachment(NamedTuple):
    name: str
    text: str = ""
    image_url: str = ""  # a data URL, so that the file may move or change later


@dataclass(frozen=True, kw_only=True)
class ChatState:
    system: str = ""
    thinking: bool = False
    turns: tuple[Message, ...] = ()  # user and assistant alternate; the last user message may have no reply
    attachments: tuple[Attachment, ...] = ()  # for the next message
    # The files that it was saved to or loaded from, oldest first, with their digests. Shared between undo states.
    files: dict[Path, bytes] = field(default_factory=dict, compare=False)
    # The other fields of the file that it was loaded from, such as the page's versions of a reply. /save keeps them.
    carried: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def messages(self) -> list[Message]:
        return [*([{"role": "system", "content": self.system}] if self.system else []), *self.turns]

    @property
    def prompt(self) -> list[Message]:
        """The messages for the model, in which pasted code keeps its first line's indentation."""
        return [_keeping_indent(each) if each["role"] == "user" else each for each in self.messages]

    @property
    def exchanges(self) -> int:
        return len(self.turns) // 2

    @property
    def unanswered(self) -> bool:
        return len(self.turns) % 2 == 1

    @property
    def image_urls(self) -> list[str]:
        parts = (part for turn in self.turns if isinstance(turn["content"], list) for part in turn["content"])
        return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]

    def with_message(self, text: str) -> "ChatState":
        """Adds a user message with the pending attachments. It replaces a message that got no reply."""
        text = "\n\n".join([*(each.text for each in self.attachments if each.text), text])
        images = [{"type": "image_url", "image_url": {"url": a.image_url}} for a in self.attachments if a.image_url]
        message = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        return replace(self.asking(message), attachments=())

    def asking(self, message: Message) -> "ChatState":
        return replace(self, turns=(*self.turns[: 2 * self.exchanges], message))

    def without_last_reply(self) -> "ChatState":
        return self if self.unanswered else replace(self, turns=self.turns[:-1])

    def with_reply(self, text: str, reasoning: str) -> "ChatState":
        reply = {"role": "assistant", "content": text} | ({"reasoning": reasoning} if reasoning else {})
        return replace(self, turns=(*self.turns, reply))


def _keeping_indent(message: Message) -> Message:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    marked = [part | {"keep_indent": True} if is_indented_block(part.get("text", "")) else part for part in parts]
    return message if marked == parts else message | {"content": marked}


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content)
