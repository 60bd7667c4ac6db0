"""The checkpoint's chat template, rendered in Jinja's sandbox."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from ..config.checks import read_json_object, require_bool
from . import markers
from .history import IS_DATA, Message, normalize
from .messages import OPEN_END, Conversation, quote_keys, read_conversation
from .turns import MODEL_TURN, TURN_END, mend

# For each message the published templates loop over all the others, so a long history is rendered in pieces.
PIECE_MESSAGES = 12

_STAND_IN = "\ud823"  # no user's text holds it
_STAND_IN_USER = {"role": "user", "content": _STAND_IN}


def read_template(folder: Path) -> "Template | None":
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return Template(path.read_text(encoding="utf-8-sig"), path)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is cut off, or is not UTF-8. Repair it, or fetch it again.") from None
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        if path.is_file() and isinstance(source := read_json_object(path).get("chat_template"), str):
            return Template(source, path)
    return None


class Template:
    """Checkpoints bring templates of their own, so what this one does is found by trying it."""

    def __init__(self, source: str, origin: Path | str) -> None:
        self.source = source
        if fault := self._fault():
            raise ValueError(f"The chat template in {origin} {fault}. Repair it, or fetch it again.")

    def render(self, conversation: Conversation, enable_thinking: bool, add_generation_prompt: bool) -> str:
        """A well-formed prompt for a normalized conversation. The user's text is still escaped in it."""
        size = len(conversation.messages)
        if size > PIECE_MESSAGES and self._renders_in_pieces:
            size = PIECE_MESSAGES
        rendered = self._render(conversation, enable_thinking, add_generation_prompt, size)
        for option, given, marker in (
            ("tools", conversation.tools, markers.TOOL),
            ("enable_thinking", enable_thinking, markers.THINK),
        ):
            if given and marker not in rendered:
                raise ValueError(f"This model's chat template does not support {option}. Leave that option out.")
        if conversation.continued and OPEN_END not in rendered:
            raise ValueError("This model's chat template leaves out the last message, so it cannot be continued.")
        return rendered.partition(OPEN_END)[0]

    def render_verbatim(self, conversation: Conversation, enable_thinking: bool, add_generation_prompt: bool) -> str:
        """Just what the template writes."""
        from transformers.utils.chat_template_utils import render_jinja_template  # takes a second or two

        require_bool("enable_thinking", enable_thinking)
        try:
            (rendered,), _ = render_jinja_template(
                [conversation.messages],
                tools=conversation.tools or None,
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=enable_thinking,
                bos_token=markers.BOS,
                eos_token=markers.EOS,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"The chat template refused these messages or tools: {error}") from error
        return rendered

    def _render(self, conversation: Conversation, thinking: bool, for_generation: bool, piece_size: int) -> str:
        for_generation = for_generation and not conversation.continued
        messages = conversation.messages
        if any(map(_is_result_with_images, messages)) and not self._writes_images_of_results:
            messages = [_with_markers_as_text(each) if _is_result_with_images(each) else each for each in messages]
        if "tool_responses" in self.source:
            messages = _with_data_as_responses(messages)
        calling = [message for message in messages if "tool_calls" in message]
        texts = [text for each in calling for text in [each["content"].strip(), *[""] * (len(each["tool_calls"]) - 1)]]
        moves_text = any(texts) and self._writes_text_after_calls
        if moves_text:
            messages = [message | {"content": ""} if "tool_calls" in message else message for message in messages]
        pieces = self._pieces(replace(conversation, messages=messages), thinking, for_generation, piece_size)
        rendered = "".join(pieces)
        if moves_text:
            start, *calls = rendered.split(markers.CALL)
            if len(calls) != len(texts):
                raise ValueError("This model's chat template leaves out tool calls. Send them without text.")
            rendered = start + "".join(text + markers.CALL + call for text, call in zip(texts, calls, strict=True))
        return mend(rendered, for_generation)

    def _pieces(self, conversation: Conversation, thinking: bool, for_generation: bool, size: int) -> Iterator[str]:
        """Stand-ins for users' messages tell the template that a piece is not the first, or not the last question's."""
        messages, start = conversation.messages, 0
        last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        while start < len(messages):
            stop = start + size
            while stop < len(messages) and messages[stop]["role"] == "tool":
                stop += 1
            own = messages[start:stop]
            piece = [_STAND_IN_USER, *own] if start else [*own]
            if stop <= last_user:
                piece.append(_STAND_IN_USER)
            tools = [] if start else conversation.tools
            text = self.render_verbatim(
                Conversation(piece, tools, []), thinking, for_generation and stop >= len(messages)
            )
            if start:
                text = text.partition(_STAND_IN + TURN_END)[2]
            if stop <= last_user:
                text = text.rpartition(f"{markers.TURN}user\n{_STAND_IN}")[0]
            if (
                stop < len(messages)
                and messages[stop]["role"] == "assistant"
                and own[-1]["role"] in ("assistant", "tool")
            ):
                text = text.removesuffix(TURN_END)  # the model's turn goes on
            yield text
            start = stop

    def _fault(self) -> str | None:
        from jinja2 import TemplateSyntaxError

        try:
            rendered = self.render_verbatim(Conversation([_STAND_IN_USER], [], []), False, True)
        except ValueError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                return f"is cut off or broken at line {cause.lineno} ({cause.message})"
            return None  # it may still take other conversations
        if _STAND_IN not in rendered:
            return "is empty or cut off: it does not write the user's message"
        if f"{markers.TURN}user" in rendered and MODEL_TURN not in rendered:
            return "is cut off: it does not open the model's turn"
        return None

    @cached_property
    def _writes_text_after_calls(self) -> bool:
        """The model writes its text first, and the published templates put it after the calls and their results."""
        sample = _sample()
        try:
            rendered = self.render_verbatim(replace(sample, messages=sample.messages[1:4]), False, False)
        except ValueError:
            return False
        return rendered.count(markers.CALL) == 1 and "Looking." in rendered.partition(markers.CALL)[2]

    @cached_property
    def _writes_images_of_results(self) -> bool:
        sample = _sample()
        question, calling, result = sample.messages[1:4]
        messages = [question, calling, result | {"content": [{"type": "image"}]}]
        try:
            return markers.IMAGE in self.render_verbatim(replace(sample, messages=messages), False, False)
        except ValueError:
            return False

    @cached_property
    def _renders_in_pieces(self) -> bool:
        sample = _sample()
        try:
            return all(
                self._render(sample, thinking, True, 1) == self._render(sample, thinking, True, len(sample.messages))
                for thinking in (False, True)
            )
        except ValueError:
            return False


def _is_result_with_images(message: Message) -> bool:
    has_parts = message["role"] == "tool" and isinstance(message["content"], list) and not message[IS_DATA]
    return has_parts and any(part["type"] == "image" for part in message["content"])


def _with_markers_as_text(result: Message) -> Message:
    return result | {"content": "".join(part.get("text", markers.IMAGE) for part in result["content"])}


def _with_data_as_responses(messages: list[Message]) -> list[Message]:
    """The published templates take a result that is data only in `tool_responses`, which cannot hold an image."""
    changed: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        group = list(run)
        if not (is_result and any(each[IS_DATA] for each in group)):
            changed += group
        elif any(isinstance(each["content"], list) and not each[IS_DATA] for each in group):
            changed += [
                each | {"content": json.dumps(each["content"], ensure_ascii=False)} if each[IS_DATA] else each
                for each in group
            ]
        else:
            responses = [{"name": each["name"], "response": quote_keys(each["content"])} for each in group]
            changed[-1] = changed[-1] | {"tool_responses": responses}
    return changed


def _sample() -> Conversation:
    """Each thing that a template may make depend on the rest of a history."""
    calling = {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [{"name": "look"}]}
    one_round = [calling, {"role": "tool", "content": "Found."}]
    system, user, reply = ({"role": role, "content": f"The {role}'s."} for role in ("system", "user", "assistant"))
    messages = [system, user, *one_round, reply, reply, user, user, system, reply, user, *one_round, *one_round]
    return normalize(read_conversation(messages, [{"function": {"name": "look"}}]))
