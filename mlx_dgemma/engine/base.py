"""What a scheduler runs: a request that is prefilled, and then describes one pass after another."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..model.cache import Cache
from ..model.memory import cache_bytes
from ..model.transformer import Network
from ..sampling.passes import AnyStep, Result
from ..text.prompt import Prompt
from ..text.tokenizer import Tokenizer
from .context import Context
from .options import Options


class Commit(NamedTuple):
    """Tokens for the cache to take in."""

    tokens: Sequence[int]


# A request's work after the prefill. It yields a step and is sent the result, or yields a commit and is sent None.
Passes = Generator[AnyStep | Commit, Any, None]


def causal_context(
    model: Network, tokenizer: Tokenizer, prompt: Prompt, options: Options, canvas_length: int
) -> Context:
    """Without the prompt's last token, whose logits the first causal step needs."""
    if prompt.images and prompt.images[-1].stop == len(prompt.tokens):
        raise ValueError(
            "The prompt ends inside an image, where no causal token can follow. Add the image's end token."
        )
    return Context(model, tokenizer, prompt, options, canvas_length, held_back=1)


class BaseRequest(ABC):
    """Between two passes it holds only evaluated arrays: any thread may go on, and dropping it cancels."""

    def __init__(self, model: Network, prompt: Prompt, context: Context) -> None:
        self._model, self.prompt, self.context = model, prompt, context
        self.others: Sequence[BaseRequest] = ()  # those that run beside it, which the scheduler keeps up to date
        self.finished = False
        self._seconds = 0.0  # of the passes that it was in
        self._outputs: list[Any] = []
        self._passes: Passes | None = None
        self._next: AnyStep | Commit | None = None

    @abstractmethod
    def _run(self) -> Passes:
        """Appends to `_outputs` what the caller gets."""

    @property
    @abstractmethod
    def memory(self) -> int:
        """The most that it will hold between passes, in bytes."""

    @property
    def pending_tokens(self) -> int:
        """What the cache has to take in before the next step. At least 1 until the request has started."""
        if self._passes is None:
            return max(1, self.context.unread_tokens)
        return len(self._next.tokens) if isinstance(self._next, Commit) else 0

    @property
    def rows(self) -> int:
        """Of its next step, if it is ready for one."""
        return 0 if self._next is None or isinstance(self._next, Commit) else self._next.rows

    def extend(self, others: Sequence[Context]) -> int:
        """Prefill a chunk, or commit. Returns how many tokens were computed."""
        if isinstance(commit := self._next, Commit):
            began = time.perf_counter()
            self.context.commit(np.array(commit.tokens), others)
            self._seconds += time.perf_counter() - began
            self._resume(None)
            return len(commit.tokens)
        computed = self.context.prefill_some(others)
        if not self.context.unread_tokens:
            self._passes = self._run()
            self._resume(None)
        return computed

    def next_step(self) -> AnyStep:
        assert self._next is not None and not isinstance(self._next, Commit)
        return self._next

    def finish_step(self, result: Result, seconds: float) -> list[Any]:
        self._seconds += seconds
        self._resume(result)
        outputs, self._outputs = self._outputs, []
        return outputs

    def release(self) -> None:
        """Free its arrays, whoever still holds the request."""
        if self._passes:
            self._passes.close()
        self.context.cache, self._next, self.others = Cache.empty(self._model.config.text), None, ()

    def _resume(self, result: Result | None) -> None:
        assert self._passes is not None
        try:
            self._next = self._passes.send(result)
        except StopIteration:
            self._next, self.finished = None, True

    def _cache_bytes(self, more_tokens: int) -> int:
        longest = min(len(self.prompt.tokens) + more_tokens, self.context.max_length)
        return cache_bytes(self._model.config.text, self._model.dtype, longest)

    def _reserve(self, more_tokens: int) -> None:
        """Before steps that extend the cache. Prefills and commits do it themselves."""
        self.context.reserve(self.context.cache.length + more_tokens, [each.context for each in self.others])
