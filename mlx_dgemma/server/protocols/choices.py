"""What OpenAI's chat completions and completions share: several choices, whole or in chunks."""

import json
import time
from abc import abstractmethod
from typing import Any

from pydantic import Field

from ...engine.options import as_tuple
from ...engine.responses import Draft, GenerationResponse, Progress, join
from ...text.drafts import read_draft
from ...text.reply import Part
from ..api_request import ApiRequest, first_not_none, make_request
from ..constraints import read_formats
from ..errors import ApiError
from ..fields import ApiModel, GenerationBody, Json, ResponseFormat, Stop, Stops, TokenLimit
from ..jobs import Update, describe_progress
from ..settings import MAX_CHOICES, Served, Settings
from ..spelling import SpeltToken
from ..transcript import Transcript
from ..writer import StreamWriter, new_id
from .openai import error_body

# These stand for a stream's closing `[DONE]`, and for a comment.
_DONE: Json = {}
_KEEP_ALIVE: Json = {}
_STATISTICS = (
    *("canvases", "converged", "retried", "causal_passes", "speculated_tokens", "repairs"),
    *("prompt_tps", "generation_tps"),
)


class StreamOptions(ApiModel):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    response_format: ResponseFormat | None = None
    drafts: bool | None = Field(None, description="In a stream, also send progress, and the canvas after each step.")


def read_choices(
    body: ChoicesBody, settings: Settings, source: Transcript | list[Any], options: Json, **others: Any
) -> ApiRequest:
    if isinstance(source, list) and len(source) * (body.n or 1) > MAX_CHOICES:
        raise ApiError(400, f"The prompts times n make more than {MAX_CHOICES} choices. Send fewer.", param="prompt")
    if body.drafts and not body.stream:
        raise ApiError(400, "drafts are sent only in a stream. Set stream to true.", param="drafts")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Send one of them.", param="max_tokens")
    options = options | {
        "max_tokens": first_not_none(body.max_tokens, body.max_completion_tokens),
        "stop": as_tuple(body.stop),
    }
    schema = read_formats({"response_format": body.response_format})
    others |= {"n": body.n or 1, "drafts": bool(body.drafts)}
    return make_request(body, settings, source, options, {}, schema, **others)


class ChoicesWriter(StreamWriter):
    MEDIA_TYPE = "text/event-stream"
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, body: ChoicesBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._common_fields = {
            "id": new_id(self.ID_PREFIX),
            "created": int(time.time()),
            "model": served.settings.model_name,
        }
        self._sends_usage = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def delta(self, index: int, parts: list[Part]) -> Json: ...

    @abstractmethod
    def content(self, index: int, parts: list[Part]) -> Json: ...

    @abstractmethod
    def logprobs(self, index: int, spelt: list[SpeltToken]) -> Json: ...

    def add(self, index: int, update: Update) -> list[Json]:
        if isinstance(update, Progress):
            return [self.chunk(index, self.delta(index, []) | {"progress": describe_progress(update)})]
        if isinstance(update, GenerationResponse) and update.draft:
            return [self.chunk(index, self.delta(index, []) | {"draft": self._draft(update.draft, update.in_thought)})]
        return super().add(index, update)

    def write(self, index: int, response: GenerationResponse, spelt: list[SpeltToken]) -> list[Json]:
        if not self.request.stream:
            return []
        deltas = [self.delta(index, [part]) for part in response.ordered]
        if spelt:
            deltas = deltas or [self.delta(index, [])]
            deltas[-1]["logprobs"] = self.logprobs(index, spelt)
        chunks = [self.chunk(index, delta) for delta in deltas]
        if response.finish_reason:  # in a chunk of its own: some clients read nothing else from that one
            chunks.append(self.chunk(index, self.delta(index, []) | _finish_fields(response)))
        return chunks

    def finish(self) -> list[Json]:
        usage = self._common_fields | {"object": self.CHUNK, "choices": [], "usage": self._usage()}
        return [usage, _DONE] if self._sends_usage else [_DONE]

    def full_response(self) -> Json:
        choices = []
        for index, reply in enumerate(map(join, self.responses)):
            logprobs = None if self.request.options["logprobs"] is None else self.logprobs(index, self.spelt[index])
            choices.append(
                _choice(index, self.content(index, reply.ordered) | _finish_fields(reply) | {"logprobs": logprobs})
            )
        return self._common_fields | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def keep_alive(self) -> list[Json]:
        return [_KEEP_ALIVE]

    def encode(self, event: Json) -> str:
        if event is _KEEP_ALIVE:
            return ": keep-alive\n\n"
        return f"data: {'[DONE]' if event is _DONE else json.dumps(event)}\n\n"

    def chunk(self, index: int, content: Json) -> Json:
        return self._common_fields | {"object": self.CHUNK, "choices": [_choice(index, content)]}

    def _draft(self, draft: Draft, in_thought: bool) -> Json:
        tokenizer = self.served.tokenizer
        end_tokens = tokenizer.end_tokens(self.served.model.config)
        runs = read_draft(tokenizer, draft.tokens, draft.accepted, end_tokens, in_thought)
        counts = {"accepted": sum(draft.accepted), "width": len(draft.tokens)}
        return {"step": draft.step, "offset": draft.offset, **counts, "runs": [run._asdict() for run in runs]}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def non_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _choice(index: int, content: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | content


def _finish_fields(last: GenerationResponse) -> Json:
    denoising = {"steps": last.denoising_steps} | {name: getattr(last, name) for name in _STATISTICS}
    return {"finish_reason": last.finish_reason, "denoising": denoising}
