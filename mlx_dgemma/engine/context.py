"""A request's cache as it grows: found in a prompt cache, prefilled a chunk at a time, then extended by commits."""

import time
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..config.model import TextConfig
from ..model.cache import SPARE_TOKENS, Cache
from ..model.memory import cache_bytes, global_bytes, growth_bytes, key_value_bytes, window_bytes
from ..model.transformer import Network
from ..text import markers
from ..text.prompt import Prompt
from ..text.tokenizer import Tokenizer
from .admission import admit, cache_budget
from .options import Options
from .prefill import commit, prefill_chunk
from .prompt_cache import PromptCache
from .prompt_cache.prefix import Prefix

# How far back a snapshot can be cut, for a prompt that differs near its end. The shorter is for where memory is short.
_LOOKBACK, _SHORT_LOOKBACK = 1024, 64
# Unrelated prompts share a few first tokens. A shorter match than this is a hit only if it is a whole turn.
_LEAST_CUT = 32


class Context:
    """`others` are the contexts that run beside this one, and share its memory.

    The prompt's last `held_back` tokens are left to the request, whose first causal pass needs their logits.
    """

    def __init__(
        self,
        model: Network,
        tokenizer: Tokenizer,
        prompt: Prompt,
        options: Options,
        canvas_length: int,
        held_back: int = 0,
    ) -> None:
        self.options = options
        self.max_length = admit(model, prompt, canvas_length)  # what memory holds
        self.cache = Cache.empty(model.config.text)
        self.cached_tokens = 0
        self.prefill_seconds = 0.0
        self._model, self._prompt, self._canvas_length = model, prompt, canvas_length
        self._store, self._on_progress = options.prompt_cache, options.prompt_progress_callback
        self._length = len(prompt.tokens) - held_back
        # Where each turn but the first begins.
        self._turns = np.flatnonzero(prompt.tokens == tokenizer.vocabulary.markers.get(markers.TURN)).tolist()[1:]
        self._shared = 0  # the most tokens in common with a stored prompt
        self._planned = -SPARE_TOKENS  # the length that memory was last planned for
        self._started = False

    @property
    def cache_budget(self) -> int:
        return cache_budget(self._model, self._prompt, self._canvas_length)

    @property
    def unread_tokens(self) -> int:
        return max(0, self._length - self.cache.length)

    def prefill_some(self, others: Sequence["Context"] = ()) -> int:
        """The first call only looks in the prompt cache. Returns how many tokens were computed."""
        if not self._started:
            images = [image.patches.digest for image in self._prompt.images]
            self._model.ranks.require_agreement(self._prompt.tokens, images, self.options)
        # Before every chunk, since a request that runs beside this one may have stored what they share.
        if self._store:
            self._look_up(self._store)
        start = self.cache.length
        if self._started and self.unread_tokens:
            self._prefill_chunk(others)
        self._started = True
        if not self.unread_tokens:
            self.cache.lookback = 0
            self._plan(self._length, others)
        if self._on_progress:
            total = len(self._prompt.tokens)
            self._on_progress(self.cache.length if self.unread_tokens else total, total)
        return self.cache.length - start

    def commit(self, tokens: np.ndarray, others: Sequence["Context"] = ()) -> None:
        self._plan(self.cache.length + len(tokens), others)
        with self._model.lock:
            self.cache = commit(self._model, self.cache, tokens)

    def reserve(self, length: int, others: Sequence["Context"] = ()) -> None:
        """For a cache of `length` tokens. It may be called for every token, since a plan covers the spare rows."""
        if length > self._planned + SPARE_TOKENS // 2:
            self._plan(length, others)

    def _look_up(self, store: PromptCache) -> None:
        least_cut = min(_LEAST_CUT, self._length, *self._turns[:1])
        found, shared = store._find(self._model.config.text, self._prefix(self._length), self.cache.length, least_cut)
        if found:
            self.cached_tokens += found.length - self.cache.length
            self.cache = found
        if shared > self.cache.length + _SHORT_LOOKBACK:
            self._shared = shared

    def _prefill_chunk(self, others: Sequence["Context"]) -> None:
        self._plan(self._length, others)
        snapshots = self._snapshot_lengths() if self._store else set()
        with self._model.lock:
            began = time.perf_counter()
            self.cache = prefill_chunk(self._model, self.cache, self._prompt, {*snapshots, self._length})
            self.prefill_seconds += time.perf_counter() - began
        if self._store and self.cache.length in snapshots:
            self._store._store(self._model.config.text, self._prefix(self.cache.length), self.cache)

    def _snapshot_lengths(self) -> set[int]:
        """The end, and the end of a first turn that others follow, which is the system's if there is one.

        Later prompts also branch off before the model's turn, and where this one left a stored prompt. Those places
        get a snapshot of their own if the last one cannot be cut back to them.
        """
        branches = (place for place in (*self._turns[-1:], self._shared) if place < self._length - self.cache.lookback)
        return {*self._turns[:-1][:1], *branches, self._length}

    def _prefix(self, length: int) -> Prefix:
        return Prefix.of(self._model.identity, self._prompt, length, self._turns[-1] if self._turns else length)

    def _plan(self, length: int, others: Sequence["Context"]) -> None:
        """Choose the layout that memory allows. Stored prompts are evicted to make space for running ones."""
        config, dtype, cache = self._model.config.text, self._model.dtype, self.cache
        lengths = [length, *(max(other.cache.length, other.cache.expected) for other in others)]
        free = self.cache_budget - sum(cache_bytes(config, dtype, each) for each in lengths)
        # A snapshot holds a copy of a contiguous cache's rows, where it shares another's blocks.
        copy = key_value_bytes(config, dtype, length, _SHORT_LOOKBACK) if self._store else 0
        cache.contiguous = free >= (growth := growth_bytes(config, dtype, length)) + copy
        free -= growth * cache.contiguous
        cache.expected, self._planned = self._length * cache.contiguous, length
        if not self._store:
            return
        if self.unread_tokens:
            free -= global_bytes(config, dtype, length) * cache.contiguous
            cache.lookback = self._affordable_lookback(free, self._store.max_bytes)
            free -= _lookback_bytes(config, dtype, length, cache.lookback)
        self._store._shrink(free, [block for each in (self, *others) for block in each.cache.lasting_blocks(config)])

    def _affordable_lookback(self, free: int, max_bytes: int) -> int:
        sizes = self._model.config.text, self._model.dtype, self._length
        for lookback in (_LOOKBACK, _SHORT_LOOKBACK):
            if (
                window_bytes(*sizes) + _lookback_bytes(*sizes, lookback) <= free
                and key_value_bytes(*sizes, lookback) <= max_bytes
            ):
                return lookback
        return 0


def _lookback_bytes(config: TextConfig, dtype: mx.Dtype, length: int, lookback: int) -> int:
    """The memory that `lookback` adds to a prefill. It counts twice, since old and new windows are both alive."""
    return 2 * (window_bytes(config, dtype, length, lookback) - window_bytes(config, dtype, length))
