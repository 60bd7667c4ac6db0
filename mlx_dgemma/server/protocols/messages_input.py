"""The turns of a request to Anthropic's Messages API, and their blocks."""

from collections.abc import Sequence
from typing import Any, Literal

from ..content import ContentPart, data_parts, file_parts, image_part, other_parts
from ..errors import ApiError
from ..fields import ApiModel, FailFastList, OtherItem, TaggedOrOther
from ..transcript import Transcript

# Claude Code starts its system prompt with this note for Anthropic. It varies, so no prompt would share a prefix.
_BILLING_NOTE = "x-anthropic-billing-header:"


class TextBlock(ApiModel):
    type: Literal["text"]
    text: str


class BlockSource(ApiModel):
    type: str
    media_type: str | None = None
    data: str | None = None


class ImageBlock(ApiModel):
    type: Literal["image"]
    source: BlockSource


class DocumentSource(BlockSource):
    content: str | FailFastList[TaggedOrOther[TextBlock | ImageBlock | OtherItem]] | None = None


class DocumentBlock(ApiModel):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(ApiModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: FailFastList[TextBlock]


class ToolReferenceBlock(ApiModel):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(ApiModel):
    type: Literal["thinking"]
    thinking: str = ""


class ToolUseBlock(ApiModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Any = None


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | OtherItem


class ToolResultBlock(ApiModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: str | FailFastList[TaggedOrOther[ContentBlock]] | None = None
    is_error: bool | None = None
    status: str | None = None


class MessagesTurn(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[TaggedOrOther[ContentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]


def read_turns(system: str | list[TextBlock] | None, turns: list[MessagesTurn]) -> Transcript:
    transcript = Transcript("messages")
    texts = [system] if isinstance(system, str) else [block.text for block in system or ()]
    if instructions := "\n\n".join(text for text in texts if not text.startswith(_BILLING_NOTE)):
        transcript.add_message("system", instructions)
    for index, turn in enumerate(turns):
        _add_turn(transcript, f"messages[{index}].content", turn)
    return transcript


def _add_turn(transcript: Transcript, path: str, turn: MessagesTurn) -> None:
    if isinstance(turn.content, str) or not turn.content:
        transcript.add_message(turn.role, _parts(path, turn.content))
        return
    said: list[ContentPart] = []  # by the user, after the turn's results
    for index, block in enumerate(turn.content):
        own_path = f"{path}[{index}]"
        if isinstance(block, ToolResultBlock):
            parts = _parts(f"{own_path}.content", block.content or "")
            transcript.add_result(block.tool_use_id, parts, status="failed" if block.is_error else block.status)
        elif isinstance(block, OtherItem) and isinstance(call_id := block.extra("tool_use_id"), str):
            transcript.add_result(call_id, data_parts(own_path, block.type, block.fields))  # of Anthropic's own tools
        elif turn.role != "assistant":
            said += _block_parts(own_path, block)
        elif isinstance(block, ThinkingBlock):
            transcript.add_thought(block.thinking)
        elif isinstance(block, ToolUseBlock):
            transcript.add_call(block.id, block.name, block.input)
        elif block.type == "redacted_thinking":
            transcript.add_thought("")
            transcript.report(block.type)
        else:
            transcript.add_message("assistant", _block_parts(own_path, block))
    if said:
        transcript.add_message(turn.role, said)


def _parts(path: str, content: str | Sequence[ApiModel]) -> list[ContentPart]:
    if isinstance(content, str):
        return [content]
    return [part for index, block in enumerate(content) for part in _block_parts(f"{path}[{index}]", block)]


def _block_parts(path: str, block: ApiModel) -> list[ContentPart]:
    if isinstance(block, TextBlock):
        return [block.text]
    if isinstance(block, ImageBlock):
        is_sent = block.source.type == "base64"
        return [image_part(path, f"data:;base64,{block.source.data or ''}" if is_sent else None)]
    if isinstance(block, DocumentBlock):
        return [block.title or "", block.context or "", *_document_parts(path, block.source)]
    if isinstance(block, SearchResultBlock):
        return [f"{block.title}\n{block.source}", *(each.text for each in block.content)]
    if isinstance(block, ToolReferenceBlock):  # every tool is in the prompt already
        return [f"The tool {block.tool_name} is available."]
    if isinstance(block, OtherItem):
        return other_parts(path, block)
    fields = block.model_dump(exclude={"signature"})
    refusal = ApiError(400, f"{path}: this {fields['type']} block belongs in an assistant's message.", param=path)
    return data_parts(path, fields["type"], fields, refusal)


def _document_parts(path: str, source: DocumentSource) -> list[ContentPart]:
    if source.type == "text":
        return [source.data or ""]
    if source.type == "content":
        return _parts(f"{path}.source.content", source.content or "")
    return file_parts(path, "document", None, source.data if source.type == "base64" else None)
