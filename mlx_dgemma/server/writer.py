"""The base classes that turn a request's thoughts, text and calls, in the model's order, into a protocol's JSON."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..engine.responses import GenerationResponse
from ..text.prompt import Prompt
from ..text.reply import Part, ReplyParser, merge_parts
from ..text.tool_calls import ToolCall
from .api_request import ApiRequest
from .errors import ApiError
from .fields import Json
from .jobs import Update
from .settings import Served
from .spelling import Speller, SpeltToken


class Usage(NamedTuple):
    prompt: int  # cached ones included
    cached: int
    generated: int  # thoughts included
    reasoning: int


class Writer(ABC):
    """Call `start`, then `add` for each update, and then `full_response`. Only a stream sends their events."""

    def __init__(self, body: Any, request: ApiRequest, served: Served) -> None:
        self.request, self.served = request, served
        self.responses: list[list[GenerationResponse]] = [[] for _ in range(request.num_choices)]
        self.spelt: list[list[SpeltToken]] = [[] for _ in range(request.num_choices)]  # if logprobs are asked for
        self._spellers: list[Speller] = []

    def start(self, prompts: Sequence[Prompt]) -> list[Json]:
        """`prompts` has one for each engine request."""
        if self.request.generates and self.request.options.get("logprobs") is not None:
            tokenizer, has_tools = self.served.tokenizer, bool(self.request.options.get("tools"))
            replies = prompts[: self.request.num_choices]
            parsers = (ReplyParser(tokenizer, prompt.tokens, has_tools=has_tools) for prompt in replies)
            self._spellers = [Speller(tokenizer, parser) for parser in parsers]
        return self.opening(len(prompts[0].tokens))

    def opening(self, prompt_tokens: int) -> list[Json]:
        return []

    def add(self, index: int, update: Update) -> list[Json]:
        assert isinstance(update, GenerationResponse)
        spelt = self._spellers[index].feed(update) if self._spellers else []
        self.responses[index].append(update)
        self.spelt[index] += spelt
        return self.write(index, update, spelt)

    def write(self, index: int, response: GenerationResponse, spelt: list[SpeltToken]) -> list[Json]:
        return []

    @abstractmethod
    def full_response(self) -> Json: ...

    def usage(self) -> Usage:
        """A prompt counts once, whatever `n` is."""
        ends, n = [responses[-1] for responses in self.responses], self.request.n
        return Usage(
            prompt=sum(end.prompt_tokens for end in ends[::n]),
            cached=sum(min(end.cached_tokens for end in ends[start : start + n]) for start in range(0, len(ends), n)),
            generated=sum(end.generation_tokens for end in ends),
            reasoning=sum(end.reasoning_tokens for end in ends),
        )


class StreamWriter(Writer):
    """For a protocol that can stream. A stream ends with `finish` or `fail`, in place of `full_response`."""

    MEDIA_TYPE: str

    @abstractmethod
    def encode(self, event: Json) -> str: ...

    @abstractmethod
    def keep_alive(self) -> list[Json]:
        """At least one event, for a stream that has been silent. It must do no harm at any point of the reply."""

    @abstractmethod
    def finish(self) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]: ...


class BlockWriter(StreamWriter):
    """For protocols whose reply is a list of blocks, each of which a stream opens, fills and closes before the next."""

    MEDIA_TYPE = "text/event-stream"

    def __init__(self, body: Any, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self.blocks: list[Json] = []  # those that are closed
        self._open: list[Part] = []

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def empty_delta(self) -> list[Json]:
        """For the text or the thought that is open, if there is one."""
        if self._open and not isinstance(self._open[0], ToolCall):
            return list(self.fill_block(replace(self._open[0], text="")))
        return []

    def write(self, index: int, response: GenerationResponse, spelt: list[SpeltToken]) -> list[Json]:
        events: list[Json] = []
        for part in response.ordered:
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


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
