"""OpenAI's chat completions."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from ...sampling.logprobs import MAX_TOP_LOGPROBS
from ...text.reply import Part, Parts
from ...text.tool_calls import ToolCall
from ..api_request import ApiRequest, first_not_none, function_tool
from ..content import ContentPart, StandIn, file_parts, image_part, left_out, other_parts
from ..errors import ApiError, InvalidBodyError, unsupported
from ..fields import ApiModel, FailFastList, Json, OtherItem, TaggedOrOther
from ..routes import Protocol, Route
from ..settings import MAX_HISTORY_BYTES, MAX_MESSAGES, MAX_TOOLS, Served
from ..spelling import SpeltToken, token_json
from ..transcript import Transcript
from ..writer import arguments_json
from .choices import ChoicesBody, ChoicesWriter, non_empty, read_choices
from .openai import error_response
from .responses_input import CUSTOM_PARAMETER, InputRefusal


class ImageUrl(ApiModel):
    url: str = Field(description="A data URL.")
    detail: str | None = None


class ChatText(ApiModel):
    type: Literal["text"]
    text: str


class ChatImage(ApiModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str | None = None


class AttachedFile(ApiModel):
    filename: str | None = None
    file_data: str | None = Field(None, description="A PDF or a text file, in base64 or as a data URL.")


class ChatFile(ApiModel):
    type: Literal["file"]
    file: AttachedFile


ChatPart = ChatText | ChatImage | ChatFile | InputRefusal | OtherItem


class CalledFunction(ApiModel):
    name: str | None = None
    arguments: Any = None


class CalledCustomTool(ApiModel):
    name: str
    input: str = ""


class ChatCall(ApiModel):
    id: str | None = None
    type: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class ChatMessage(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | FailFastList[TaggedOrOther[ChatPart]] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: FailFastList[ChatCall] | None = None
    function_call: CalledFunction | None = Field(None, description="The old form of tool_calls.")
    tool_call_id: str | None = None


class OfferedFunction(ApiModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(ApiModel):
    type: Literal["function", ""] | None = None  # Go's clients send "" for what is not set
    function: OfferedFunction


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
    by_template = body.chat_template_kwargs and body.chat_template_kwargs.enable_thinking
    by_effort = body.reasoning_effort != "none" if body.reasoning_effort else None
    options = {
        "enable_thinking": first_not_none(body.enable_thinking, by_template, by_effort, served.settings.think),
        "tools": read_tools(body.tools),
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "continue_final_message": body.continue_final_message,
        "logprobs": read_logprobs(body.logprobs, body.top_logprobs),
    }
    is_by_effort = by_effort and not (body.enable_thinking or by_template)
    names = {"enable_thinking": "reasoning_effort" if is_by_effort else "enable_thinking"}
    return read_choices(body, served.settings, read_messages(body.messages), options, field_names=names)


def read_logprobs(logprobs: bool | None, top_logprobs: int | None) -> int | None:
    if top_logprobs and not logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true. Set that too.", param="top_logprobs")
    return (top_logprobs or 0) if logprobs else None


def read_tools(tools: list[ChatTool] | None) -> list[Json]:
    functions = (tool.function for tool in tools or ())
    return [function_tool(each.name, each.description, each.parameters, each.strict) for each in functions]


def read_messages(messages: list[ChatMessage]) -> Transcript:
    transcript = Transcript("messages")
    for index, message in enumerate(messages):
        content = _content(transcript, index, message)
        if message.role in ("tool", "function"):
            transcript.add_result(message.tool_call_id, content, message.name)
        else:
            transcript.add_message(message.role, content)
            if message.name:
                transcript.report("name")
        calls = message.tool_calls
        if message.function_call and not calls:
            calls = [ChatCall(function=message.function_call)]
        elif message.function_call:
            transcript.report("function_call")
        if message.reasoning and message.reasoning_content not in (None, "", message.reasoning):
            transcript.report("reasoning_content")
        add_calls(transcript, message.role, message.reasoning or message.reasoning_content, calls)
    return transcript


def add_calls(transcript: Transcript, role: str, thought: str | None, calls: list[ChatCall] | None) -> None:
    """Adds a message's thought and calls, which only an assistant's can have."""
    if role != "assistant":
        for name in non_empty(reasoning=thought, tool_calls=calls):
            transcript.report(name)
        return
    transcript.add_thought(thought or "")
    for call in calls or ():
        if call.custom:
            transcript.add_call(call.id, call.custom.name, {CUSTOM_PARAMETER: call.custom.input})
        else:
            function = call.function or CalledFunction()
            transcript.add_call(call.id, function.name or "", function.arguments)


def _content(transcript: Transcript, index: int, message: ChatMessage) -> str | list[ContentPart]:
    if isinstance(message.content, str) and not message.refusal:
        return message.content
    parts: list[ContentPart] = []
    if isinstance(message.content, list):
        for place, part in enumerate(message.content):
            parts += _parts(transcript, f"messages[{index}].content[{place}]", part)
    elif message.content is not None:
        parts.append(message.content)
    elif message.role == "user":
        parts.append(
            StandIn("content", "", InvalidBodyError("Field required.", "missing", ("messages", index, "content")))
        )
    if message.extra("audio"):
        parts.append(left_out("audio", "the model reads only text and images."))
    return [*parts, message.refusal] if message.refusal else parts


def _parts(transcript: Transcript, path: str, part: ChatPart) -> list[ContentPart]:
    if isinstance(part, ChatText | InputRefusal):
        return [part.text if isinstance(part, ChatText) else part.refusal]
    if isinstance(part, ChatFile):
        return file_parts(path, "file", part.file.filename, part.file.file_data)
    if isinstance(part, OtherItem):
        return other_parts(path, part)
    if not isinstance(part.image_url, ImageUrl):
        return [image_part(path, part.image_url)]
    if part.image_url.detail not in (None, "auto"):
        transcript.report("detail")
    return [image_part(path, part.image_url.url)]


class ChatWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._sent_calls: Counter[int] = Counter()

    def opening(self, prompt_tokens: int) -> list[Json]:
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

    def logprobs(self, index: int, spelt: list[SpeltToken]) -> Json:
        return {"content": [token_json(each, self.served.tokenizer) for each in spelt], "refusal": None}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_json(call)}}


ROUTES: list[Route] = [
    Protocol(
        path="/v1/chat/completions",
        errors=error_response,
        body=ChatBody,
        read=read,
        writer=ChatWriter,
        max_body_bytes=MAX_HISTORY_BYTES,
    )
]
