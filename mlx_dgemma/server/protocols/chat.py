"""OpenAI's chat completions."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from ...sampling.logprobs import MAX_TOP_LOGPROBS, TokenLogprob
from ...text.reply import Part, Parts
from ...text.tool_calls import ToolCall
from ...text.vocabularies import fallback_byte
from ..api_request import OLD_TOOLS, ApiRequest, Json, first_not_none, function_tool, image_part, text_part
from ..errors import ApiError, unsupported
from ..fields import ApiModel, FailFastList
from ..settings import MAX_MESSAGES, MAX_TOOLS, Served
from ..writer import arguments_json
from .choices import ChoicesBody, ChoicesWriter, non_empty, read_choices


class ImageUrl(ApiModel):
    url: str = Field(description="A data URL.")
    detail: str | None = None


class ChatPart(ApiModel):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(ApiModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(ApiModel):
    id: str | None = None
    function: CalledFunction


class ChatMessage(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ChatPart] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: FailFastList[Call] | None = None
    tool_call_id: str | None = None


class Function(ApiModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(ApiModel):
    type: Literal["function"] = "function"
    function: Function


class TemplateOptions(ApiModel):
    enable_thinking: bool | None = None


ChatMessages = Annotated[FailFastList[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChatBody(ChoicesBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})

    messages: ChatMessages
    tools: Annotated[FailFastList[ChatTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = Field(None, examples=["auto", "none", "required"])
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, description="none turns thinking off, and any other value on.")
    chat_template_kwargs: TemplateOptions | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="false only beside continue_final_message.")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


def read(body: ChatBody, served: Served) -> ApiRequest:
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise unsupported("add_generation_prompt", "false needs continue_final_message. Or use /v1/completions")
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true. Set that too.", param="top_logprobs")
    functions = [tool.function for tool in body.tools or ()]
    by_template = body.chat_template_kwargs and body.chat_template_kwargs.enable_thinking
    by_effort = None if body.reasoning_effort is None else body.reasoning_effort != "none"
    options = {
        "enable_thinking": first_not_none(body.enable_thinking, by_template, by_effort, served.settings.think),
        "tools": [function_tool(each.name, each.description, each.parameters, each.strict) for each in functions],
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "continue_final_message": body.continue_final_message,
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
    }
    messages, no_effect = read_messages(body.messages)
    return read_choices(body, served.settings, [messages], options, no_effect)


def read_messages(messages: list[ChatMessage]) -> tuple[list[Json], Json]:
    """The library's messages, and which of their fields have no effect."""
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    no_effect = {
        "image_url.detail": any(getattr(part.image_url, "detail", None) not in (None, "auto") for part in parts),
        "messages.name": any(message.name and message.role != "tool" for message in messages),
    }
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)], no_effect


def _message(path: str, message: ChatMessage) -> Json:
    """Only declared fields are passed on: the library would open a part's `path`, for one, as a file."""
    if message.extra("function_call"):
        raise unsupported(f"{path}.function_call", OLD_TOOLS)
    read = message.model_dump(include=set(ChatMessage.model_fields) - {"content", "refusal"}, exclude_none=True)
    if not isinstance(message.content, list):
        return read | {
            "content": first_not_none(message.content, message.refusal, "" if message.role == "tool" else None)
        }
    return read | {"content": [_part(f"{path}.content[{index}]", part) for index, part in enumerate(message.content)]}


def _part(path: str, part: ChatPart) -> Json:
    if part.type == "image_url":
        return image_part(path, part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url)
    return text_part(part.text if part.type == "text" else part.refusal)


class ChatWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._sent_calls: Counter[int] = Counter()

    def start(self, prompt_tokens: int) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self.chunk(index, opening) for index in range(self.request.num_choices)]

    def delta(self, index: int, parts: list[Part]) -> Json:
        new = Parts(ordered=parts)
        calls = [{"index": at, **_call(call)} for at, call in enumerate(new.tool_calls, self._sent_calls[index])]
        self._sent_calls[index] += len(calls)
        return {"delta": non_empty(content=new.text, reasoning_content=new.reasoning, tool_calls=calls)}

    def content(self, index: int, parts: list[Part]) -> Json:
        whole = Parts(ordered=parts)
        calls = [_call(call) for call in whole.tool_calls]
        message = {"role": "assistant", "content": whole.text or (None if calls else "")}
        return {"message": message | non_empty(reasoning_content=whole.reasoning, tool_calls=calls)}

    def logprobs(self, index: int, tokens: list[TokenLogprob]) -> Json:
        content = [
            self._token(each.token, each.logprob) | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in tokens
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        text = self.token_text(token)
        byte = fallback_byte(self.served.tokenizer.vocabulary.piece(token))
        return {"token": text, "logprob": logprob, "bytes": list(byte or text.encode())}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_json(call)}}
