"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from ...text.reply import Part, Text, Thought
from ...text.tool_calls import ToolCall
from ..api_request import (
    ApiRequest,
    Json,
    assistant_message,
    format_schema,
    function_tool,
    image_part,
    join_paragraphs,
    make_request,
    named_tool,
    text_part,
    tool_message,
)
from ..errors import ApiError, unsupported
from ..fields import ApiModel, FailFastList, Format, GenerationBody, Stops, Tagged, TokenLimit
from ..settings import MAX_MESSAGES, MAX_TOOLS, Served
from ..writer import BlockWriter, arguments_json, new_id

# Claude Code starts its system prompt with this note for Anthropic. It varies, so no prompt would share a prefix.
_BILLING_NOTE = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # clients send back only thoughts that have one
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class TextBlock(ApiModel):
    type: Literal["text"]
    text: str


class Source(ApiModel):
    type: str
    media_type: str | None = None
    data: str | None = None


class SourceBlock(ApiModel):
    type: Literal["image", "document"]
    source: Source
    title: str | None = None


class ThinkingBlock(ApiModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(ApiModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReferenceBlock(ApiModel):
    type: Literal["tool_reference"]
    tool_name: str


class ToolResultBlock(ApiModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[Tagged[TextBlock | SourceBlock | ToolReferenceBlock]] | None = None
    is_error: bool | None = None


Block = Tagged[TextBlock | SourceBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]


class Turn(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[Block]


class MessagesTool(ApiModel):
    type: str | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(ApiModel):
    type: str = Field(description="disabled turns thinking off, and any other value on.")


class OutputConfig(ApiModel):
    format: Format | None = None


class MessagesBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})

    messages: FailFastList[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | FailFastList[TextBlock] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[FailFastList[MessagesTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = Field(None, description="The older name of output_config.format.")


def read(body: MessagesBody, served: Served) -> ApiRequest:
    choice = body.tool_choice or MessagesToolChoice(type="auto")
    tools, formats = body.tools or [], body.output_config or OutputConfig()
    options = {
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": [_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools)],
        "tool_choice": named_tool(choice.name) if choice.type == "tool" else _TOOL_CHOICES[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "json_schema": format_schema("output_config.format", formats.format or body.output_format),
        "enable_thinking": body.thinking.type != "disabled" if body.thinking else served.settings.think,
        "continue_final_message": body.messages[-1].role == "assistant",
    }
    messages = []
    if system := [block.text for block in _blocks(body.system) if not block.text.startswith(_BILLING_NOTE)]:
        messages.append({"role": "system", "content": "\n\n".join(system)})
    for index, turn in enumerate(body.messages):
        messages += _messages(f"messages[{index}].content", turn)
    no_effect = {f"tools.{name}": True for tool in tools for name in tool.unknown_fields() if name != "cache_control"}
    return make_request(body, served.settings, [messages], options, no_effect)


def _blocks(content: str | list[Any] | None) -> list[Any]:
    return [TextBlock(type="text", text=content)] * bool(content) if isinstance(content, str) else content or []


def _tool(path: str, tool: MessagesTool) -> Json:
    if tool.type not in (None, "custom"):
        raise unsupported(f"{path}.type", f"{tool.type} is a tool of Anthropic's own. Send it with an input_schema")
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _messages(path: str, turn: Turn) -> Iterator[Json]:
    """Each `tool_result` block becomes a `tool` message, ahead of the turn's other content."""
    blocks = {f"{path}[{index}]": block for index, block in enumerate(_blocks(turn.content))}
    if turn.role == "assistant":
        yield _assistant(blocks)
        return
    results = {name: block for name, block in blocks.items() if isinstance(block, ToolResultBlock)}
    for name, result in results.items():
        parts = [_part(f"{name}.content[{index}]", block) for index, block in enumerate(_blocks(result.content))]
        yield tool_message(result.tool_use_id, [text_part("Error:")] * bool(result.is_error) + parts)
    if len(results) < len(blocks) or not results:
        parts = [_part(name, block) for name, block in blocks.items() if name not in results]
        yield {"role": turn.role, "content": join_paragraphs(parts)}


def _assistant(blocks: dict[str, Any]) -> Json:
    texts, thoughts, calls = [], [], []
    for path, block in blocks.items():
        if isinstance(block, TextBlock):
            texts.append(block.text)
        elif isinstance(block, ThinkingBlock):
            thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        else:
            raise ApiError(400, f"{path}: this {block.type} block belongs in a user's message.", param=path)
    return assistant_message("".join(texts), "".join(thoughts), calls)


def _part(path: str, block: Any) -> Json:
    if isinstance(block, TextBlock):
        return text_part(block.text)
    if isinstance(block, ToolReferenceBlock):  # every tool is in the prompt already
        return text_part(f"The tool {block.tool_name} is available.")
    if not isinstance(block, SourceBlock):
        raise ApiError(400, f"{path}: this {block.type} block belongs in an assistant's message.", param=path)
    source = block.source
    if block.type == "image":
        return image_part(path, f"data:;base64,{source.data or ''}" if source.type == "base64" else None)
    if source.type != "text":
        raise unsupported(path, "the model reads text and images. Send the document's text, or its pages as images")
    return text_part("\n".join(filter(None, (block.title, source.data))))


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesBody, request: ApiRequest, served: Served) -> None:
        super().__init__(request, served)
        self._common_fields = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.settings.model_name,
        }

    def start(self, prompt_tokens: int) -> list[Json]:
        """How much of the prompt was cached is known only later, so the last event has the whole usage."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._common_fields | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return [{"type": "message_start", "message": message}]

    def open_block(self, first: Part) -> Iterator[Json]:
        block = self.block(first, truncated=False)
        empty: Json = {"text": "", "thinking": "", "signature": "", "input": {}}
        yield self._event("start", content_block={key: empty.get(key, value) for key, value in block.items()})

    def fill_block(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCall):
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments_json(part)})
        else:
            kind = "text" if isinstance(part, Text) else "thinking"
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})

    def close_block(self, merged: Part, block: Json) -> Iterator[Json]:
        if isinstance(merged, Thought):
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def block(self, merged: Part, truncated: bool) -> Json:
        if isinstance(merged, ToolCall):
            return {"type": "tool_use", "id": merged.id, "name": merged.name, "input": merged.arguments}
        if isinstance(merged, Thought):
            return {"type": "thinking", "thinking": merged.text, "signature": _SIGNATURE}
        return {"type": "text", "text": merged.text}

    def finish(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def fail(self, error: ApiError) -> list[Json]:
        return [error.for_anthropic()]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def full_response(self) -> Json:
        return self._common_fields | {"content": self.blocks, **self._stop_fields(), "usage": self._usage()}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks), **fields}

    def _stop_fields(self) -> Json:
        last = self.responses[0][-1]
        if last.finish_reason == "stop" and last._stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last._stop_string}
        return {"stop_reason": _STOP_REASONS[str(last.finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }
