"""The bodies of requests. A field that is not declared here is one that the server does not act on."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..config.sampler import MAX_CANVAS_LENGTH
from .settings import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_NESTING,
    MAX_STEPS,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOOLS,
    MAX_VALUES,
)

T = TypeVar("T")
# A list of which only the first bad item is reported: a problem for each would hold the event loop for seconds.
Items = Annotated[list[T], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
TokenLimit = Annotated[int, Field(ge=-1, description="-1 for no limit.")]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class ImageUrl(Fields):
    url: str = Field(description="A data URL.")
    detail: str | None = None


class Part(Fields):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Fields):
    id: str | None = None
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Fields):
    include_usage: bool | None = None


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


class Body(Fields):
    model: str | None = Field(None, description="Any name gets the one model that is served.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 for a random one.")
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None

    drafts: bool | None = Field(None, description="In a stream, also send the canvas after each step.")
    retry_empty: bool | None = None
    canvas_length: int | None = Field(None, ge=1, le=MAX_CANVAS_LENGTH)
    max_denoising_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    # Within these, no temperature overflows or vanishes in float32.
    t_max: float | None = Field(None, ge=1e-6, le=1e6)
    t_min: float | None = Field(None, ge=0, le=1e6)
    entropy_bound: float | None = Field(None, gt=0)
    confidence_threshold: float | None = Field(None, gt=0, le=1e6)
    stability_threshold: int | None = Field(None, ge=0)
    fast: bool | None = Field(None, description="Changes the algorithm.")

    @model_validator(mode="before")
    @classmethod
    def _is_within_limits(cls, body: object) -> object:
        level: list[Any] = [body] if _nests(body) else []
        values = 0
        for _ in range(MAX_NESTING):
            if (values := values + sum(map(len, level))) > MAX_VALUES:
                raise ValueError(f"The body has more than {MAX_VALUES:,} values. Send less")
            nested = (each.values() if isinstance(each, dict) else each for each in level)
            level = [item for items in nested for item in items if _nests(item)]
        if level:
            raise ValueError(f"The body is nested more than {MAX_NESTING} levels deep. Flatten it")
        return body


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


class ChatBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]})

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = Field(None, json_schema_extra={"enum": ["auto", "none", None]})
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, description="none turns thinking off, and any other value on.")
    chat_template_kwargs: TemplateOptions | None = None


class CompletionBody(Body):
    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    echo: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]
