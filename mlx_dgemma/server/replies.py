"""The engine's responses in OpenAI's shapes, whole or in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..generation.api import join
from ..generation.response import Draft, GenerationResponse
from ..text.drafts import Run
from ..text.tool_calls import ToolCall
from .orders import Order

Json = dict[str, Any]


class Reply(ABC):
    """Takes each choice's responses as they come."""

    _ID_PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(
        self, order: Order, model_name: str, read_draft: Callable[[Draft], Iterator[Run]], echoes: Sequence[str] = ()
    ) -> None:
        self._order, self._read_draft = order, read_draft
        self._head = {"id": self._ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": model_name}
        self._parts: list[list[GenerationResponse]] = [[] for _ in range(order.choices)]
        self._echoes = [echoes[index // order.n] if echoes else "" for index in range(order.choices)]

    def opening(self) -> list[Json]:
        starts = (self._start(index) for index in range(self._order.choices))
        return [self._chunk(start) for start in starts if start]

    def add(self, index: int, response: GenerationResponse) -> list[Json]:
        """The chunks that a stream sends for it."""
        if response.draft:
            runs = [run._asdict() for run in self._read_draft(response.draft)]
            counts = {"accepted": sum(response.draft.accepted), "width": len(response.draft.tokens)}
            draft = {"step": response.draft.step, "offset": response.draft.offset, **counts, "runs": runs}
            return [self._chunk(self._delta(index, GenerationResponse(), 0) | {"draft": draft})]
        earlier_calls = sum(len(part.tool_calls) for part in self._parts[index])
        response = self._with_wanted_calls(response, earlier_calls)
        self._parts[index].append(response)
        choices = []
        if response.text or response.reasoning or response.tool_calls:
            choices.append(self._delta(index, response, earlier_calls))
        if response.finish_reason:  # in a chunk of its own: some clients read nothing else from that one
            choices.append(self._delta(index, GenerationResponse(), 0) | _ending(response))
        return [self._chunk(choice) for choice in choices]

    def closing(self) -> list[Json]:
        options = self._order.body.stream_options
        return [self._chunk() | {"usage": self._usage()}] if options and options.include_usage else []

    def whole(self) -> Json:
        replies = enumerate(map(join, self._parts))
        choices = [self._choice(index, reply) | _ending(reply) for index, reply in replies]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": self._CHUNK, "choices": list(choices)}

    def _usage(self) -> Json:
        """A prompt counts once, whatever `n` is."""
        ends, n = [parts[-1] for parts in self._parts], self._order.n
        prompt, completion = sum(end.prompt_tokens for end in ends[::n]), sum(end.generation_tokens for end in ends)
        cached = sum(min(end.cached_tokens for end in ends[start : start + n]) for start in range(0, len(ends), n))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _with_wanted_calls(self, response: GenerationResponse, earlier_calls: int) -> GenerationResponse:
        if self._order.offers_tools:
            wanted = 1 - earlier_calls if self._order.one_call else None
            return replace(response, tool_calls=response.tool_calls[:wanted])
        # A client that offered no tool would drop a call, so it is shown as text.
        text = response.text + "".join(f"call:{call.name}{_arguments(call)}" for call in response.tool_calls)
        reason = "stop" if response.finish_reason == "tool_calls" else response.finish_reason
        return replace(response, text=text, tool_calls=[], finish_reason=reason)

    @abstractmethod
    def _start(self, index: int) -> Json | None: ...

    @abstractmethod
    def _delta(self, index: int, new: GenerationResponse, earlier_calls: int) -> Json: ...

    @abstractmethod
    def _choice(self, index: int, whole: GenerationResponse) -> Json: ...


class ChatReply(Reply):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _start(self, index: int) -> Json:
        return _choice(index, delta={"role": "assistant", "content": ""})

    def _delta(self, index: int, new: GenerationResponse, earlier_calls: int) -> Json:
        calls = [{"index": place, **_call(call)} for place, call in enumerate(new.tool_calls, earlier_calls)]
        return _choice(index, delta=_present(content=new.text, reasoning_content=new.reasoning, tool_calls=calls))

    def _choice(self, index: int, whole: GenerationResponse) -> Json:
        calls = [_call(call) for call in whole.tool_calls]
        message = {"role": "assistant", "content": whole.text or (None if calls else "")}
        return _choice(index, message=message | _present(reasoning_content=whole.reasoning, tool_calls=calls))


class CompletionReply(Reply):
    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _start(self, index: int) -> Json | None:
        return _choice(index, text=self._echoes[index]) if self._echoes[index] else None

    def _delta(self, index: int, new: GenerationResponse, earlier_calls: int) -> Json:
        return _choice(index, text=new.text, **_present(reasoning_content=new.reasoning))

    def _choice(self, index: int, whole: GenerationResponse) -> Json:
        return self._delta(index, replace(whole, text=self._echoes[index] + whole.text), 0)


def _choice(index: int, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": None}


def _ending(last: GenerationResponse) -> Json:
    counts = {"steps": last.denoising_steps, "canvases": last.canvases}
    denoising = counts | {"converged": last.converged, "retried": last.retried}
    return {"finish_reason": last.finish_reason, "denoising": denoising}


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}


def _arguments(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
