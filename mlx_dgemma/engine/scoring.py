"""`score`: the causal pass's log-probabilities for a given continuation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api import PromptLike, prepare
from ..model.transformer import Network
from ..sampling.causal import MAX_CAUSAL_ROWS, CausalResult, CausalStep
from ..sampling.logprobs import TokenLogprob
from ..text.messages import require_text
from ..text.prompt import Prompt, PromptTooLongError, read_token_ids
from ..text.tokenizer import Tokenizer
from .base import BaseRequest, Passes, causal_context
from .options import Options, refuse_others
from .scheduler import run_alone

_OPTIONS = (
    *("raw", "images", "image_tokens", "tools", "enable_thinking", "continue_final_message"),
    *("logprobs", "prompt_cache", "prompt_progress_callback"),
)


@dataclass(frozen=True, kw_only=True)
class Score:
    tokens: list[TokenLogprob]  # the continuation's

    @property
    def logprobs(self) -> list[float]:
        return [token.logprob for token in self.tokens]

    @property
    def total(self) -> float:
        return sum(self.logprobs)


def score(
    model: Network, tokenizer: Tokenizer, prompt: PromptLike, continuation: str | Sequence[int], **options: Any
) -> Score:
    """How likely the reply to `prompt` is to begin with `continuation`, which is text or token ids.

    It takes the options that shape the prompt, and `logprobs` for each token's alternatives.
    """
    refuse_others(options, _OPTIONS, "score does not take {}, since it samples nothing.")
    built, checked = prepare(model, tokenizer, prompt, options)
    if isinstance(continuation, str):
        encode = tokenizer.encode_rendered if checked.raw else tokenizer.encode_text
        continuation = encode(require_text("continuation", continuation))
    tokens = read_token_ids("continuation", continuation, model.config.text.vocab_size).tolist()
    (result,) = run_alone(model, ScoreRequest(model, tokenizer, built, checked, tokens))
    return result


class ScoreRequest(BaseRequest):
    """Its one output is a `Score`. `continuation` has at least one token."""

    def __init__(
        self, model: Network, tokenizer: Tokenizer, prompt: Prompt, options: Options, continuation: list[int]
    ) -> None:
        super().__init__(model, prompt, causal_context(model, tokenizer, prompt, options, MAX_CAUSAL_ROWS))
        self.continuation, self._alternatives = continuation, options.logprobs or 0
        if len(continuation) > (fitting := self.context.max_length - len(prompt.tokens)):
            raise PromptTooLongError(
                f"The continuation has {len(continuation):,} tokens, and only {fitting:,} fit after the prompt. "
                "Shorten one of them."
            )

    @property
    def memory(self) -> int:
        return self._cache_bytes(len(self.continuation))

    def _run(self) -> Passes:
        self._reserve(len(self.continuation))
        last = int(self.prompt.tokens[-1])
        scored: list[TokenLogprob] = []
        for start in range(0, len(self.continuation), MAX_CAUSAL_ROWS):
            tokens = self.continuation[start : start + MAX_CAUSAL_ROWS]
            result: CausalResult = yield CausalStep(self.context.cache, [last], tokens, None, self._alternatives)
            self.context.cache, last = result.cache, tokens[-1]
            scored += result.logprobs or ()
        self._outputs.append(Score(tokens=scored))
