"""The items of a Responses request's `input`, to chat messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..api_request import Json, assistant_message, image_part, join_paragraphs, text_part, tool_message
from ..errors import unsupported
from ..fields import ApiModel, FailFastList, Tagged

# A custom tool takes free text. The model knows only functions, so it is given one with this parameter.
CUSTOM_PARAMETER = "input"


class InputText(ApiModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Refusal(ApiModel):
    type: Literal["refusal"]
    refusal: str


class InputImage(ApiModel):
    type: Literal["input_image"]
    image_url: str | None = Field(None, description="A data URL.")
    detail: str | None = None


Content = str | FailFastList[Tagged[InputText | Refusal | InputImage]]


class MessageItem(ApiModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(ApiModel):
    text: str


class ReasoningItem(ApiModel):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningText] | None = None
    summary: FailFastList[ReasoningText] | None = None


class CallItem(ApiModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class OutputItem(ApiModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ItemReference(ApiModel):
    type: Literal["item_reference"]


def _with_type(item: object) -> object:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[
    Tagged[MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference], BeforeValidator(_with_type)
]


def read_input(instructions: str | None, given: str | list[Item]) -> tuple[list[Json], Json]:
    """The library's messages, and which of their fields have no effect."""
    items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        path = f"input[{index}]"
        if isinstance(item, ItemReference):
            raise unsupported(f"{path}.type", "this server stores nothing. Send the item itself, with store: false")
        if isinstance(item, OutputItem):
            messages.append(tool_message(item.call_id, _parts(f"{path}.output", item.output)))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": join_paragraphs(_parts(f"{path}.content", item.content))})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(assistant_message())
            _add_to_reply(messages[-1], path, item)
    contents = (getattr(item, "content", None) or getattr(item, "output", None) for item in items)
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return messages, {"input_image.detail": any(getattr(part, "detail", None) not in (None, "auto") for part in parts)}


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _add_to_reply(reply: Json, path: str, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, ReasoningItem):
        reply["reasoning_content"] += "".join(part.text for part in item.content or item.summary or ())
    elif isinstance(item, CallItem):
        arguments: Any = item.arguments if item.type == "function_call" else {CUSTOM_PARAMETER: item.input or ""}
        name = full_name(item.namespace, item.name)
        reply["tool_calls"].append({"id": item.call_id, "name": name, "arguments": arguments})
    else:
        for part in _parts(f"{path}.content", item.content):
            if "text" not in part:
                raise unsupported(f"{path}.content", "an assistant's message holds only text. Move the image")
            reply["content"] += part["text"]


def _parts(path: str, content: Content) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        image_part(f"{path}[{index}]", part.image_url)
        if isinstance(part, InputImage)
        else text_part(part.refusal if isinstance(part, Refusal) else part.text)
        for index, part in enumerate(content)
    ]
