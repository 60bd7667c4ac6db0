"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.responses import Response

from ...engine.options import DEFAULT_MAX_TOKENS
from ...text.reply import Part, Text, Thought
from ...text.tool_calls import ToolCall
from ..api_request import ApiRequest, first_not_none, function_tool, make_request, named_tool
from ..constraints import read_formats
from ..errors import CONTEXT_LENGTH_EXCEEDED, ApiError, error_type, json_response, unsupported
from ..fields import ApiModel, FailFastList, GenerationBody, Json, ResponseFormat, Stops, TokenLimit
from ..routes import Protocol, Route, TokenCount
from ..settings import MAX_HISTORY_BYTES, MAX_MESSAGES, MAX_TOOLS, Served
from ..writer import BlockWriter, arguments_json, new_id
from .messages_input import MessagesTurn, TextBlock, read_turns

_SIGNATURE = "unsigned"  # clients send back only thoughts that have one
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_OWN_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}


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


class ThinkingOptions(ApiModel):
    type: str = Field(description="disabled turns thinking off, and any other value on.")


class OutputConfig(ApiModel):
    format: ResponseFormat | None = None


class MessagesBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})

    messages: FailFastList[MessagesTurn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | FailFastList[TextBlock] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[FailFastList[MessagesTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = Field(None, description="The older name of output_config.format.")


def read(body: MessagesBody, served: Served) -> ApiRequest:
    choice = body.tool_choice or MessagesToolChoice(type="auto")
    tools, formats = body.tools or [], body.output_config or OutputConfig()
    transcript = read_turns(body.system, body.messages)
    options = {
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": [_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools)],
        "tool_choice": named_tool(choice.name) if choice.type == "tool" else _TOOL_CHOICES[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "enable_thinking": body.thinking.type != "disabled" if body.thinking else served.settings.think,
        "continue_final_message": transcript.ends_with_reply,
    }
    schema = read_formats({"output_config.format": formats.format, "output_format": body.output_format})
    return make_request(
        body, served.settings, transcript, options, {}, schema, field_names={"enable_thinking": "thinking"}
    )


def _tool(path: str, tool: MessagesTool) -> Json:
    if tool.type not in (None, "custom"):
        raise unsupported(f"{path}.type", f"{tool.type} is a tool of Anthropic's own. Send it with an input_schema")
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def error_response(error: ApiError) -> Response:
    return json_response(_error_body(error), error.status, error.headers)


def _error_body(error: ApiError) -> Json:
    kind = _OWN_ERROR_TYPES.get(error.status) or error_type(error.status, "api_error")
    message = error.message
    if error.code == CONTEXT_LENGTH_EXCEEDED:  # there is no code here, and agents compact when they see these words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._common_fields = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.settings.model_name,
        }

    def opening(self, prompt_tokens: int) -> list[Json]:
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
        return [_error_body(error)]

    def keep_alive(self) -> list[Json]:
        """The SDKs hide a ping from their callers, so an agent's timeout sees only the delta."""
        return [{"type": "ping"}, *self.empty_delta()]

    def full_response(self) -> Json:
        return self._common_fields | {"content": self.blocks, **self._stop_fields(), "usage": self._usage()}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks), **fields}

    def _stop_fields(self) -> Json:
        last = self.responses[0][-1]
        if last.finish_reason == "stop" and last.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        limit = first_not_none(self.request.options["max_tokens"], DEFAULT_MAX_TOKENS)
        is_within_limit = limit == -1 or last.positions < limit
        if last.finish_reason == "length" and is_within_limit:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[str(last.finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }


_PROTOCOL = Protocol(
    path="/v1/messages",
    errors=error_response,
    body=MessagesBody,
    read=read,
    writer=MessagesWriter,
    max_body_bytes=MAX_HISTORY_BYTES,
)
ROUTES: list[Route] = [_PROTOCOL, TokenCount(path="/v1/messages/count_tokens", protocol=_PROTOCOL)]
