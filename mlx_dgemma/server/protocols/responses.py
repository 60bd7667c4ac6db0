"""OpenAI's Responses API, without its stored state."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from ...text.reply import Part, Text, Thought
from ...text.tool_calls import ToolCall
from ..api_request import ApiRequest, function_tool, make_request, named_tool
from ..constraints import read_formats
from ..errors import ApiError, unsupported
from ..fields import ApiModel, FailFastList, GenerationBody, Json, ResponseFormat, Tagged, TokenLimit
from ..routes import Protocol, Route, TokenCount
from ..settings import MAX_HISTORY_BYTES, MAX_MESSAGES, MAX_TOOLS, Served
from ..writer import BlockWriter, arguments_json, new_id
from .openai import error_body, error_response
from .responses_input import CUSTOM_PARAMETER, Item, ResponsesTool, ToolsItem, full_name, read_input

_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_PARAMETER],
}
_FIELD_NAMES = {"max_tokens": "max_output_tokens", "enable_thinking": "reasoning.effort"}
_ID_PREFIXES = {Text: "msg_", Thought: "rs_", ToolCall: "fc_"}


class ReasoningOptions(ApiModel):
    effort: str | None = Field(None, description="none turns thinking off, and any other value on.")


class TextOptions(ApiModel):
    format: ResponseFormat | None = None


class ChosenTool(ApiModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(ApiModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[ChosenTool]


ToolChoice = Literal["auto", "none", "required"] | Tagged[ChosenTool | AllowedTools] | None


class ResponsesBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello"}]})

    input: str | Annotated[FailFastList[Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: FailFastList[ResponsesTool] | None = None
    tool_choice: ToolChoice = None
    text: TextOptions | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    include: FailFastList[str] | None = None
    store: bool | None = Field(None, description="Nothing is stored.")
    metadata: dict[str, str] | None = Field(None, description="Comes back in the response.")


class _NamespacedTool(NamedTuple):
    namespace: str | None
    tool: ResponsesTool


def read(body: ResponsesBody, served: Served) -> ApiRequest:
    if body.extra("prompt"):
        raise unsupported("prompt", "this server stores no prompts. Send the text as instructions")
    if "message.output_text.logprobs" in (body.include or ()):
        raise unsupported("include", "only /v1/chat/completions and /v1/completions give logprobs")
    _check_tools(body.tools or [])
    offered = _tools_by_name(body)
    functions = [_function(name, tool) for name, (_, tool) in offered.items()]
    effort = body.reasoning and body.reasoning.effort
    options = {
        "max_tokens": body.max_output_tokens,
        "tools": functions,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "enable_thinking": effort != "none" if effort else served.settings.think,
    }
    transcript = read_input(body.instructions, body.input)
    for tool in _all_tools(body):
        if tool.type == "namespace" and tool.description:
            transcript.add_instruction(f"About the tools whose names start with `{tool.name}.`: {tool.description}")
    if not all(_is_usable(tool) for outer in _all_tools(body) for _, tool in _flattened(outer)):
        transcript.report("tools")
    own = {full_name(namespace, tool.name) for outer in body.tools or () for namespace, tool in _flattened(outer)}
    for function in (each["function"] for each in functions if each["function"]["name"] not in own):
        if function.get("strict") and not _can_enforce(function):  # it came with the history, which is never refused
            del function["strict"]
            transcript.report("strict")
    no_effect = {
        "tools.format": any(tool.format and tool.format.definition for _, tool in offered.values()),
        "store": body.store,
        "include": body.include,
    }
    schema = read_formats({"text.format": body.text.format if body.text else None})
    return make_request(body, served.settings, transcript, options, no_effect, schema, field_names=_FIELD_NAMES)


def _all_tools(body: ResponsesBody) -> list[ResponsesTool]:
    """Those that its input has added, and then its own, which take the place of any with the same name."""
    items = [] if isinstance(body.input, str) else body.input
    added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
    return [*added, *(body.tools or ())]


def _flattened(outer: ResponsesTool) -> list[_NamespacedTool]:
    if outer.type == "namespace":
        return [_NamespacedTool(outer.name, tool) for tool in outer.tools or ()]
    return [_NamespacedTool(None, outer)]


def _is_usable(tool: ResponsesTool) -> bool:
    return tool.type in ("function", "custom") and bool(tool.name) and isinstance(tool.parameters, dict | None)


def _can_enforce(function: Json) -> bool:
    from ...structured.constraint import read_constraint  # here, so that other requests never import llguidance

    try:
        read_constraint(tools=[{"type": "function", "function": function}])
    except ValueError:
        return False
    return True


def _check_tools(tools: list[ResponsesTool]) -> None:
    for index, outer in enumerate(tools):
        for _, tool in _flattened(outer):
            if tool.type not in ("function", "custom"):
                reason = f"the server runs no tool itself, such as {tool.type}. Turn it off in the client"
                raise unsupported(f"tools[{index}].type", reason)
            if not _is_usable(tool):
                message = f"tools[{index}] needs a name beside its type, and an object as its parameters."
                raise ApiError(400, message, param=f"tools[{index}]")


def _tools_by_name(body: ResponsesBody) -> dict[str, _NamespacedTool]:
    """The tools, with namespaces flattened, by the names that the model sees."""
    usable = (each for outer in _all_tools(body) for each in _flattened(outer) if _is_usable(each.tool))
    offered = {full_name(each.namespace, each.tool.name): each for each in usable}
    if len(offered) > MAX_TOOLS:
        raise ApiError(400, f"There are {len(offered)} tools, and the limit is {MAX_TOOLS}. Send fewer.", param="tools")
    return offered


def _tool_choice(choice: ToolChoice) -> str | Json | None:
    if isinstance(choice, AllowedTools):
        allowed = {"mode": choice.mode, "tools": [_tool_choice(each) for each in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return named_tool(full_name(choice.namespace, choice.name)) if isinstance(choice, ChosenTool) else choice


def _function(name: str, tool: ResponsesTool) -> Json:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description or ""
    if tool.format and tool.format.definition:
        description += f"\nThe {CUSTOM_PARAMETER} follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return function_tool(name, description, _CUSTOM_SCHEMA)


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._tools_by_name = _tools_by_name(body)
        self._sequence_numbers = itertools.count()
        self._item_id = ""
        echoed = {"instructions", "max_output_tokens", "metadata", "tools", "tool_choice", "parallel_tool_calls"}
        self._common_fields = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.settings.model_name,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "store": False,
            "error": None,
            "incomplete_details": None,
        } | body.model_dump(include=echoed, exclude_unset=True, exclude_none=True)

    def opening(self, prompt_tokens: int) -> list[Json]:
        return [{"type": "response.created", "response": self._response("in_progress")}, *self.keep_alive()]

    def open_block(self, first: Part) -> Iterator[Json]:
        self._item_id = new_id(_ID_PREFIXES[type(first)])
        empty: Json = {"content": [], "arguments": "", "input": "", "status": "in_progress"}
        item = {key: empty.get(key, value) for key, value in self.block(first, truncated=False).items()}
        yield {"type": "response.output_item.added", "output_index": len(self.blocks), "item": item}
        if not isinstance(first, ToolCall):
            yield self._event("content_part.added", content_index=0, part=_content(type(first)("")))

    def fill_block(self, part: Part) -> Iterator[Json]:
        kind, _, text = self._stream_fields(part)
        yield self._event(f"{kind}.delta", delta=text, **_text_fields(part))

    def close_block(self, merged: Part, block: Json) -> Iterator[Json]:
        kind, field, text = self._stream_fields(merged)
        yield self._event(f"{kind}.done", **{field: text}, **_text_fields(merged))
        if not isinstance(merged, ToolCall):
            yield self._event("content_part.done", content_index=0, part=_content(merged))
        yield {"type": "response.output_item.done", "output_index": len(self.blocks), "item": block}

    def block(self, merged: Part, truncated: bool) -> Json:
        item = {"id": self._item_id, "status": "incomplete" if truncated else "completed"}
        if isinstance(merged, Text):
            return item | {"type": "message", "role": "assistant", "content": [_content(merged)]}
        if isinstance(merged, Thought):
            return item | {"type": "reasoning", "summary": [], "content": [_content(merged)]}
        _, field, text = self._stream_fields(merged)
        item |= {"type": "function_call" if field == "arguments" else "custom_tool_call", "call_id": merged.id}
        if (offered := self._tools_by_name.get(merged.name)) and offered.namespace:
            return item | {"namespace": offered.namespace, "name": offered.tool.name, field: text}
        return item | {"name": merged.name, field: text}

    def finish(self) -> list[Json]:
        response = self.full_response()
        return [{"type": f"response.{response['status']}", "response": response}]

    def fail(self, error: ApiError) -> list[Json]:
        cause = {"code": "server_error", "message": error.message}
        failed = {"type": "response.failed", "response": self._response("failed") | {"error": cause}}
        return [{"type": "error", "param": None} | cause | error_body(error), failed]

    def keep_alive(self) -> list[Json]:
        in_progress = {"type": "response.in_progress", "response": self._response("in_progress")}
        return self.empty_delta() or [in_progress]

    def encode(self, event: Json) -> str:
        return super().encode(event | {"sequence_number": next(self._sequence_numbers)})

    def full_response(self) -> Json:
        usage, truncated = self.usage(), self.responses[0][-1].finish_reason == "length"
        return self._response("incomplete" if truncated else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def _response(self, status: str) -> Json:
        return self._common_fields | {"status": status, "output": [*self.blocks], "usage": None}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "item_id": self._item_id, "output_index": len(self.blocks), **fields}

    def _stream_fields(self, part: Part) -> tuple[str, Literal["text", "arguments", "input"], str]:
        """For a part: the name of its stream events, the field that they fill, and its text."""
        if not isinstance(part, ToolCall):
            return "output_text" if isinstance(part, Text) else "reasoning_text", "text", part.text
        if (offered := self._tools_by_name.get(part.name)) and offered.tool.type == "custom":
            text = part.arguments.get(CUSTOM_PARAMETER)
            return "custom_tool_call_input", "input", text if isinstance(text, str) else arguments_json(part)
        return "function_call_arguments", "arguments", arguments_json(part)


def _content(part: Text | Thought) -> Json:
    if isinstance(part, Thought):
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _text_fields(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return {}
    return {"content_index": 0, "logprobs": []} if isinstance(part, Text) else {"content_index": 0}


_PROTOCOL = Protocol(
    path="/v1/responses",
    errors=error_response,
    body=ResponsesBody,
    read=read,
    writer=ResponsesWriter,
    max_body_bytes=MAX_HISTORY_BYTES,
)
ROUTES: list[Route] = [
    _PROTOCOL,
    TokenCount(path="/v1/responses/input_tokens", protocol=_PROTOCOL, other_fields={"object": "response.input_tokens"}),
]
