"""The base classes that turn a request's thoughts, text and calls, in the model's order, into a protocol's JSON."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..engine.responses import GenerationResponse
from ..text.reply import Part, Text, merge_parts
from ..text.tool_calls import ToolCall
from .api_request import ApiRequest, Json
from .errors import ApiError
from .jobs import Update
from .settings import Served


class Usage(NamedTuple):
    prompt: int  # cached ones included
    cached: int
    generated: int  # thoughts included
    reasoning: int


class Writer(ABC):
    """Call `start`, then `add` for each update. A stream sends the events that they and `finish` return.

    Without streaming, the events are dropped and `full_response` is sent.
    """

    def __init__(self, request: ApiRequest, served: Served) -> None:
        self.request, self.served = request, served
        self.responses: list[list[GenerationResponse]] = [[] for _ in range(request.num_choices)]

    @abstractmethod
    def start(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def full_response(self) -> Json: ...

    def add(self, index: int, update: Update) -> list[Json]:
        assert isinstance(update, GenerationResponse)
        response = update if self.request.options.get("tools") else _with_calls_as_text(update)
        self.responses[index].append(response)
        return self.write(index, response)

    def write(self, index: int, response: GenerationResponse) -> list[Json]:
        return []

    def finish(self) -> list[Json]:
        return []

    def fail(self, error: ApiError) -> list[Json]:
        return [error.for_openai()]

    def keep_alive(self) -> list[Json]:
        """Events for clients whose timeout an SSE comment does not reset."""
        return []

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def usage(self) -> Usage:
        """A prompt counts once, whatever `n` is."""
        ends, n = [responses[-1] for responses in self.responses], self.request.n
        return Usage(
            prompt=sum(end.prompt_tokens for end in ends[::n]),
            cached=sum(min(end.cached_tokens for end in ends[start : start + n]) for start in range(0, len(ends), n)),
            generated=sum(end.generation_tokens for end in ends),
            reasoning=sum(end._reasoning_tokens for end in ends),
        )


class BlockWriter(Writer):
    """For protocols whose reply is a list of blocks, each of which a stream opens, fills and closes before the next."""

    def __init__(self, request: ApiRequest, served: Served) -> None:
        super().__init__(request, served)
        self.blocks: list[Json] = []  # those that are closed
        self._open: list[Part] = []

    def write(self, index: int, response: GenerationResponse) -> list[Json]:
        events: list[Json] = []
        for part in response._ordered:
            if self._open and type(part) is not type(self._open[0]):
                events += self._close()
            if not self._open:
                events += self.open_block(part)
            self._open.append(part)
            events += self.fill_block(part)
            if isinstance(part, ToolCall):
                events += self._close()
        if response.finish_reason and self._open:
            events += self._close(truncated=response.finish_reason == "length")
        return events

    @abstractmethod
    def open_block(self, first: Part) -> Iterator[Json]: ...

    @abstractmethod
    def fill_block(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def close_block(self, merged: Part, block: Json) -> Iterator[Json]: ...

    @abstractmethod
    def block(self, merged: Part, truncated: bool) -> Json: ...

    def _close(self, truncated: bool = False) -> Sequence[Json]:
        (merged,), self._open = merge_parts(self._open), []
        events = list(self.close_block(merged, block := self.block(merged, truncated)))
        self.blocks.append(block)
        return events


def arguments_json(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _with_calls_as_text(response: GenerationResponse) -> GenerationResponse:
    """For a request without tools, whose client would drop a call unseen."""
    parts: list[Part] = [
        Text(f"call:{part.name}{arguments_json(part)}") if isinstance(part, ToolCall) else part
        for part in response._ordered
    ]
    reason = "stop" if response.finish_reason == "tool_calls" else response.finish_reason
    return replace(response, _ordered=parts, finish_reason=reason)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
