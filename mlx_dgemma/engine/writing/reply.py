"""A reply as it grows: where it ends, what its tokens say, and its totals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...config.model import ModelConfig
from ...sampling.logprobs import TokenLogprob
from ...text import markers
from ...text.reply import ReplyParser
from ...text.tokenizer import Tokenizer
from ..requests import ReplyRequest
from ..responses import FinishReason, GenerationResponse


@dataclass
class Totals:
    """The fields of `GenerationResponse` that add up over a reply."""

    prompt_tokens: int
    positions: int = 0
    generation_tokens: int = 0
    denoising_steps: int = 0
    canvases: int = 0
    causal_passes: int = 0
    speculated_tokens: int = 0
    repairs: int = 0
    converged: bool = True
    retried: bool = False
    finish_reason: FinishReason | None = None


class Reply:
    """Its length counts padding too, so that a model that only pads still reaches max_tokens."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, request: ReplyRequest, max_length: int) -> None:
        prompt, options = request.prompt, request.output
        self.totals = Totals(len(prompt.tokens))
        self.end_tokens = tokenizer.end_tokens(config)
        in_context = config.text.max_position_embeddings - len(prompt.tokens)
        self.max_positions = in_context if options.max_tokens == -1 else min(in_context, options.max_tokens)
        self._in_memory = max_length - len(prompt.tokens)
        self._new_parser = partial(ReplyParser, tokenizer, prompt.tokens, has_tools=bool(request.tools))
        self.parser = self._new_parser(options.stop)
        self._pad, self._may_retry = config.pad_token, options.retry_empty
        self._thought_end = tokenizer.vocabulary.markers.get(markers.THOUGHT_END)

    @property
    def positions(self) -> int:
        return self.totals.positions

    @property
    def left(self) -> int:
        return self.max_positions - self.positions

    @property
    def left_in_memory(self) -> int:
        """The last token needs no place in the cache."""
        return min(self.left, self._in_memory + 1 - self.positions)

    def response(self, **news: Any) -> GenerationResponse:
        return GenerationResponse(**vars(self.totals), **news)

    def cut(self, tokens: Sequence[int]) -> list[int]:
        """The tokens up to and including the first end token, within the limit on length."""
        end = next((index + 1 for index, token in enumerate(tokens) if token in self.end_tokens), len(tokens))
        return list(tokens[: min(end, self.left)])

    def should_retry(self, tokens: list[int]) -> bool:
        """Whether these would be the whole reply, and say nothing."""
        if self.positions or not self._retry_is_open(tokens):
            return False
        parts = self._new_parser().feed(self._spoken(tokens), last=True)  # without the stop strings
        return not (parts.text.strip() or parts.reasoning.strip() or parts.tool_calls)

    def with_thought_closed(self, tokens: list[int]) -> list[int]:
        """A turn that ends inside a thought has no answer. Once, the thought is closed and the reply goes on."""
        if self._thought_end is None or not self._retry_is_open(tokens):
            return tokens
        (trial := self.parser.copy()).feed(self._spoken(tokens))
        if not trial.in_thought or trial.stopped:
            return tokens
        self.totals.retried = True
        return [*tokens[:-1], self._thought_end]

    def write(self, tokens: list[int], logprobs: Sequence[TokenLogprob] | None) -> GenerationResponse:
        """`tokens` are already cut. The response has what is new, and the totals."""
        self.totals.positions += len(tokens)
        ended = bool(tokens) and tokens[-1] in self.end_tokens
        last = ended or self.left_in_memory <= 0
        parts = self.parser.feed(self._spoken(tokens), last=last)
        self.totals.generation_tokens += len(parts.tokens)
        if last or self.parser.stopped:
            self.totals.finish_reason = self._finish_reason(ended)
        if logprobs is not None:
            # A thought's closing marker that stands in for an end token has that token's probability.
            pairs = zip(tokens, logprobs, strict=False)
            logprobs = [replace(each, token=token) for token, each in pairs if token != self._pad]
        return self.response(
            text=parts.text,
            tokens=parts.tokens,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            logprobs=list(logprobs or ())[: len(parts.tokens)],
            ordered=parts.ordered,
            stop_string=self.parser.stop_string,
            reasoning_tokens=self.parser.reasoning_tokens,
        )

    def _retry_is_open(self, tokens: list[int]) -> bool:
        return self._may_retry and not self.totals.retried and bool(tokens) and tokens[-1] in self.end_tokens

    def _spoken(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token != self._pad and token not in self.end_tokens]

    def _finish_reason(self, ended: bool) -> FinishReason:
        if not (ended or self.parser.stopped):
            return "length"
        return "tool_calls" if self.parser.call_count else "stop"
