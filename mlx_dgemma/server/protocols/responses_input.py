"""The items of a Responses request's `input`, and the tools that they or the request offer."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..content import ContentPart, data_parts, file_parts, image_part, left_out, other_parts, readable_fields
from ..fields import ApiModel, FailFastList, OtherItem, TaggedOrOther
from ..transcript import Transcript

# A custom tool takes free text. The model knows only functions, so it is given one with this parameter.
CUSTOM_PARAMETER = "input"
# Where a call of one of OpenAI's own tools holds its result.
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error", "status")
# Items that stand for what only OpenAI has, or ask for what only it does.
_NOT_READ = {
    "item_reference": "this server stores nothing. Send the item itself, with store: false.",
    "compaction": "the earlier conversation is encrypted for OpenAI's servers.",
    "compaction_trigger": "this server does not compact. Ask the model for a summary.",
    "configuration_update": "this server takes its settings from the request's own fields.",
}


class CustomFormat(ApiModel):
    type: str | None = None
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(ApiModel):
    type: str = Field(examples=["function", "custom", "namespace"])
    name: str = ""
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "FailFastList[ResponsesTool] | None" = Field(None, description="Those of a namespace.")


class InputText(ApiModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


class InputRefusal(ApiModel):
    type: Literal["refusal"]
    refusal: str


class InputImage(ApiModel):
    type: Literal["input_image"]
    image_url: str | None = Field(None, description="A data URL.")
    detail: str | None = None


class InputFile(ApiModel):
    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = Field(None, description="A PDF or a text file, in base64 or as a data URL.")


Content = str | FailFastList[TaggedOrOther[InputText | InputRefusal | InputImage | InputFile | OtherItem]]


class MessageItem(ApiModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(ApiModel):
    type: str | None = None
    text: str


class ReasoningItem(ApiModel):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningText] | None = None
    summary: FailFastList[ReasoningText] | None = None


class CallItem(ApiModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class OutputItem(ApiModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content | None = None
    status: str | None = None


class ToolsItem(ApiModel):
    """Tools that were added during the conversation."""

    type: Literal["additional_tools", "tool_search_output"]
    role: str | None = None
    call_id: str | None = None
    tools: FailFastList[ResponsesTool]


def _with_type(item: object) -> object:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


Item = Annotated[
    TaggedOrOther[MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | OtherItem],
    BeforeValidator(_with_type),
]


def read_input(instructions: str | None, given: str | Sequence[Item]) -> Transcript:
    items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
    transcript = Transcript("input")
    if instructions:
        transcript.add_message("system", instructions)
    for index, item in enumerate(items):
        _add_item(transcript, f"input[{index}]", item)
    return transcript


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _add_item(transcript: Transcript, path: str, item: Item) -> None:
    if isinstance(item, MessageItem):
        transcript.add_message(item.role, _parts(transcript, f"{path}.content", item.content))
    elif isinstance(item, ReasoningItem):
        if item.content and item.summary:
            transcript.report("summary")
        for part in item.content or item.summary or ():
            transcript.add_thought(part.text)
    elif isinstance(item, CallItem):
        arguments = item.arguments if item.type == "function_call" else {CUSTOM_PARAMETER: item.input or ""}
        transcript.add_call(item.call_id, full_name(item.namespace, item.name), arguments)
    elif isinstance(item, OutputItem):
        name = item.name and full_name(item.namespace, item.name)
        transcript.add_result(item.call_id, _parts(transcript, f"{path}.output", item.output or ""), name, item.status)
    elif isinstance(item, ToolsItem):
        if item.type == "tool_search_output":
            found = ", ".join(tool.name or tool.type for tool in item.tools)
            transcript.add_result(item.call_id, [f"Found these tools: {found or 'none'}."], "tool_search")
    else:
        _add_other_item(transcript, path, item)


def _add_other_item(transcript: Transcript, path: str, item: OtherItem) -> None:
    """OpenAI's own tools have items of their own, which are shown as calls and results."""
    kind, fields = item.type, item.fields
    call_id = str(fields.get("call_id") or fields.get("id") or "")
    if kind in _NOT_READ:
        is_a_demand = kind in ("item_reference", "compaction_trigger")
        transcript.add_note([left_out(kind, _NOT_READ[kind], path if is_a_demand else None)])
    elif kind.endswith("_output"):
        transcript.add_result(call_id, data_parts(path, kind, fields))
    elif kind.endswith("_call") or "call_id" in fields:
        result = {name: fields.pop(name) for name in _RESULT_FIELDS if name in fields}
        transcript.add_call(call_id, kind.removesuffix("_call"), readable_fields(path, fields)[0])
        transcript.report(kind)
        if "call_id" not in fields:  # OpenAI ran it, so no output follows
            transcript.add_result(call_id, data_parts(path, kind, result))
    else:
        transcript.add_note(data_parts(path, kind, fields))


def _parts(transcript: Transcript, path: str, content: Content) -> list[ContentPart]:
    if isinstance(content, str):
        return [content]
    parts: list[ContentPart] = []
    for index, part in enumerate(content):
        own_path = f"{path}[{index}]"
        if isinstance(part, InputText | InputRefusal):
            parts.append(part.text if isinstance(part, InputText) else part.refusal)
        elif isinstance(part, InputImage):
            parts.append(image_part(own_path, part.image_url))
            if part.detail not in (None, "auto"):
                transcript.report("detail")
        elif isinstance(part, InputFile):
            parts += file_parts(own_path, part.type, part.filename, part.file_data)
        else:
            parts += other_parts(own_path, part)
    return parts
