"""Ollama's `/api/chat` and `/api/generate`, whose streams are lines of JSON."""

import json
import re
import time
from abc import abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from itertools import cycle
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.responses import Response

from ...engine.options import as_tuple
from ...engine.responses import GenerationResponse, join
from ...sampling.logprobs import MAX_TOP_LOGPROBS
from ...text import markers
from ...text.reply import Parts
from ...text.tokenizer import Tokenizer
from ..api_request import ApiRequest, make_request, undeclared_fields
from ..constraints import ANY_OBJECT, AskedSchema
from ..content import ContentPart, image_part
from ..errors import ApiError, json_response, unsupported
from ..fields import ApiModel, FailFastList, GenerationBody, Json, Stop, Stops
from ..routes import Protocol, Route
from ..settings import MAX_HISTORY_BYTES, MAX_MESSAGES, MAX_TOOLS, Served
from ..spelling import SpeltToken, token_json
from ..transcript import Transcript
from ..writer import StreamWriter
from .chat import ChatCall, ChatTool, add_calls, read_logprobs, read_tools
from .choices import non_empty
from .completions import with_start

_NO_TIME = re.compile(r"[0.]+[a-z]*")  # such as 0 or "0s"


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class OllamaOptions(GenerationBody):
    """The server's own fields, such as `decoding`, go here too: Ollama's clients pass on nothing else."""

    model_config = ConfigDict(strict=False)  # as in Ollama, a whole number may be written 128.0

    num_predict: int | None = Field(None, description="0 or less for no limit.")
    stop: Stop | Stops | None = None
    repetition_penalty: float | None = Field(None, alias="repeat_penalty")


class OllamaBody(ApiModel):
    ON_CONSTRAINTS = "this route takes a schema as format, and a pattern as options.regex"

    model: str | None = Field(None, description="Any name gets the one model that is served.")
    stream: bool | None = Field(None, description="On unless false.")
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = Field(None, description="A level turns thinking on.")
    options: OllamaOptions | None = None
    truncate: bool | None = Field(None, description="Unless false, the oldest messages give way to fit the context.")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


class OllamaMessage(ApiModel):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str | None = None
    thinking: str | None = None
    images: FailFastList[str] | None = Field(None, description="In base64.")
    tool_calls: FailFastList[ChatCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(OllamaBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})

    messages: Annotated[FailFastList[OllamaMessage], Field(max_length=MAX_MESSAGES)] | None = None
    tools: Annotated[FailFastList[ChatTool], Field(max_length=MAX_TOOLS)] | None = None


class OllamaGenerateBody(OllamaBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    prompt: str | None = None
    system: str | None = None
    images: FailFastList[str] | None = Field(None, description="In base64.")
    raw: bool | None = None
    context: FailFastList[int] | None = Field(None, description="From an earlier reply, to go on from there.")


def read_chat(body: OllamaChatBody, served: Served) -> ApiRequest | Json:
    if not body.messages:
        return _loaded(body, served) | {"message": {"role": "assistant", "content": ""}}
    transcript = Transcript("messages")
    for index, message in enumerate(body.messages):
        content = _content(f"messages[{index}].images", message.content or "", message.images)
        if message.role == "tool":
            transcript.add_result(message.tool_call_id, content, message.tool_name)
        else:
            transcript.add_message(message.role, content)
        add_calls(transcript, message.role, message.thinking, message.tool_calls)
    options = {"tools": read_tools(body.tools), "enable_thinking": _thinks(body, served)}
    return _request(body, served, transcript, options | {"continue_final_message": transcript.ends_with_reply})


def read_generate(body: OllamaGenerateBody, served: Served) -> ApiRequest | Json:
    if not body.prompt and not body.images:
        return _loaded(body, served) | {"response": ""}
    if body.extra("template"):
        raise unsupported("template", "the model's own is used. Send the whole prompt, with raw")
    if body.raw:
        for name in ("system", "context", "images", "think"):
            if getattr(body, name):
                raise unsupported(name, "raw takes the whole prompt as text. Leave out one of them")
        return _request(body, served, [with_start(body.prompt or "", served)], {"raw": True})
    transcript = Transcript("prompt")
    if body.system:
        transcript.add_message("system", body.system)
    earlier = _read_context(body.context or [], served.tokenizer)
    for role, text in zip(cycle(("user", "assistant")), earlier):
        transcript.add_message(role, text)
    transcript.add_message("user", _content("images", body.prompt or "", body.images))
    return _request(body, served, transcript, {"enable_thinking": _thinks(body, served)})


def tagged_name(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def error_response(error: ApiError) -> Response:
    return json_response({"error": error.message}, error.status, error.headers)


def _thinks(body: OllamaBody, served: Served) -> bool:
    return served.settings.think if body.think in (None, "") else body.think not in (False, "none", "false")


def _content(path: str, text: str, images: list[str] | None) -> str | list[ContentPart]:
    if not images:
        return text
    urls = (each if each.startswith("data:") else f"data:;base64,{each}" for each in images)
    return [*(image_part(f"{path}[{index}]", url) for index, url in enumerate(urls)), text]


def _request(body: OllamaBody, served: Served, source: Transcript | list[Any], options: Json) -> ApiRequest:
    given = body.options or OllamaOptions.model_construct()
    options = options | {
        "max_tokens": given.num_predict if given.num_predict is None or given.num_predict > 0 else -1,
        "stop": as_tuple(given.stop),
        "logprobs": read_logprobs(body.logprobs, body.top_logprobs),
    }
    schema = None
    if body.format == "json" or isinstance(body.format, dict):
        schema = AskedSchema("format", body.format if isinstance(body.format, dict) else ANY_OBJECT)
    request = make_request(given, served.settings, source, options, {"stream": given.stream is not None}, schema)
    ignored = [*undeclared_fields(body), *map(_option_path, request.ignored)]
    if body.model and tagged_name(body.model) != tagged_name(served.settings.model_name):
        ignored.insert(0, "model")
    names = {name: _option_path(name) for name in given.model_fields_set}
    names |= {"enable_thinking": "think", **request.field_names}
    # Apps made for Ollama never shorten a chat themselves.
    streams, may_shorten = body.stream is not False, body.truncate is not False
    return replace(request, stream=streams, may_shorten=may_shorten, ignored=ignored, field_names=names)


def _option_path(name: str) -> str:
    return "options.repeat_penalty" if name == "repetition_penalty" else f"options.{name}"


def _heading(model_name: str | None, served: Served) -> Json:
    """Apps match a reply to their request by the name that they sent."""
    now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    return {"model": model_name or tagged_name(served.settings.model_name), "created_at": now}


def _loaded(body: OllamaBody, served: Served) -> Json:
    """For an empty request, by which apps load a model, or unload it."""
    if _NO_TIME.fullmatch(str(body.extra("keep_alive"))):
        raise ApiError(400, "This server cannot unload its model. To free the memory, run: mlx-dgemma stop")
    return _heading(body.model, served) | {"done": True, "done_reason": "load"}


def _as_context(text: str, tokenizer: Tokenizer) -> list[int]:
    """A `context` is the texts of the user and the model in turn, each closed as a turn is."""
    return tokenizer.encode_text(text) + tokenizer.encode_rendered(markers.TURN_END)


def _read_context(context: list[int], tokenizer: Tokenizer) -> list[str]:
    end = tokenizer.vocabulary.markers.get(markers.TURN_END)
    ends = [index for index, token in enumerate(context) if token == end]
    if context and (context[-1] != end or len(ends) % 2 or len(ends) > MAX_MESSAGES):
        raise ApiError(400, "context is not from a reply of this server. Leave it out.", param="context")
    return [tokenizer.decode(context[before + 1 : stop]) for before, stop in zip([-1, *ends], ends, strict=False)]


class OllamaWriter(StreamWriter):
    MEDIA_TYPE = "application/x-ndjson"

    def __init__(self, body: OllamaBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._model_name = body.model
        self._began = time.perf_counter_ns()
        self._building = 0  # nanoseconds for the prompt's images and tokens

    @abstractmethod
    def content(self, parts: Parts) -> Json: ...

    def closing_fields(self, whole: Parts) -> Json:
        return {}

    def opening(self, prompt_tokens: int) -> list[Json]:
        self._building = time.perf_counter_ns() - self._began
        return []

    def write(self, index: int, response: GenerationResponse, spelt: list[SpeltToken]) -> list[Json]:
        if not self.request.stream or not (response.ordered or spelt):
            return []
        return [self._line(Parts(ordered=response.ordered), spelt)]

    def finish(self) -> list[Json]:
        return [self._line(Parts(), []) | self._ending()]

    def full_response(self) -> Json:
        return self._line(self._whole(), self.spelt[0]) | self._ending()

    def fail(self, error: ApiError) -> list[Json]:
        return [{"error": error.message}]

    def keep_alive(self) -> list[Json]:
        """Clients parse every line, so a blank one would not do."""
        return [self._line(Parts(), [])]

    def encode(self, event: Json) -> str:
        return json.dumps(event) + "\n"

    def _whole(self) -> Parts:
        return Parts(ordered=join(self.responses[0]).ordered)

    def _line(self, parts: Parts, spelt: list[SpeltToken]) -> Json:
        logprobs = non_empty(logprobs=[token_json(each, self.served.tokenizer) for each in spelt])
        return _heading(self._model_name, self.served) | self.content(parts) | logprobs | {"done": False}

    def _ending(self) -> Json:
        last, usage = self.responses[0][-1], self.usage()
        return self.closing_fields(self._whole()) | {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._began,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "prompt_eval_duration": self._building + _nanoseconds(usage.prompt - usage.cached, last.prompt_tps),
            "eval_count": usage.generated,
            "eval_duration": _nanoseconds(usage.generated, last.generation_tps),
        }


def _nanoseconds(tokens: int, per_second: float) -> int:
    """At least one, since apps divide by it."""
    return max(1, round(tokens / per_second * 1e9)) if per_second else 1


class OllamaChatWriter(OllamaWriter):
    _sent_calls = 0

    def content(self, parts: Parts) -> Json:
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(parts.tool_calls, self._sent_calls)
        ]
        self._sent_calls += len(calls)
        message = {"role": "assistant", "content": parts.text}
        return {"message": message | non_empty(thinking=parts.reasoning, tool_calls=calls)}


class OllamaGenerateWriter(OllamaWriter):
    def __init__(self, body: OllamaGenerateBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._prompt, self._context = body.prompt or "", body.context or []

    def content(self, parts: Parts) -> Json:
        return {"response": parts.text} | non_empty(thinking=parts.reasoning)

    def closing_fields(self, whole: Parts) -> Json:
        if self.request.options.get("raw"):
            return {}
        tokenizer = self.served.tokenizer
        return {"context": self._context + _as_context(self._prompt, tokenizer) + _as_context(whole.text, tokenizer)}


ROUTES: list[Route] = [
    Protocol(
        path="/api/chat",
        errors=error_response,
        body=OllamaChatBody,
        read=read_chat,
        writer=OllamaChatWriter,
        needs_content_type=False,  # Ollama's own examples send none
        max_body_bytes=MAX_HISTORY_BYTES,
    ),
    Protocol(
        path="/api/generate",
        errors=error_response,
        body=OllamaGenerateBody,
        read=read_generate,
        writer=OllamaGenerateWriter,
        needs_content_type=False,
    ),
]
