"""A request's cache as it grows: found in a prompt cache, prefilled a chunk at a time, then extended by commits."""

import time
from collections.abc import Sequence

import numpy as np

from ..model.cache import Cache
from ..model.memory import cache_bytes
from ..model.transformer import Model
from ..text import markers
from ..text.prompt import Prompt
from ..text.tokenizer import Tokenizer
from .admission import admit, room_for_caches
from .options import Options
from .prefill import commit, prefill_chunk


class Context:
    """`others` are the contexts that run beside this one, and share its room.

    The prompt's last `held_back` tokens are left to the request, whose first causal pass needs their logits.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompt: Prompt,
        options: Options,
        canvas_length: int,
        held_back: int = 0,
    ) -> None:
        self.max_length = admit(model, prompt, canvas_length)  # what memory holds
        self.cache = Cache.empty(model.config.text)
        self.cached_tokens = 0
        self.prefill_seconds = 0.0
        self._model, self._prompt, self._canvas_length = model, prompt, canvas_length
        self._store, self._on_progress = options.prompt_cache, options.prompt_progress_callback
        self._length = len(prompt.tokens) - held_back
        turn_token = tokenizer.vocabulary.markers.get(markers.TURN)
        self._snapshot_lengths = _snapshot_lengths(prompt, self._length, turn_token) if self._store else set()
        self._started = False

    @property
    def room(self) -> int:
        return room_for_caches(self._model, self._prompt, self._canvas_length)

    @property
    def unread_tokens(self) -> int:
        return max(0, self._length - self.cache.length)

    def prefill_some(self, others: Sequence["Context"] = ()) -> int:
        """The first call only looks in the prompt cache. Returns how many tokens were computed."""
        # Before every chunk, since a request that runs beside this one may have stored what they share.
        found = self._store._find(self._model.identity, self._prompt, self._length) if self._store else None
        if found and found.length > self.cache.length:
            self.cached_tokens += found.length - self.cache.length
            self.cache = found
        start = self.cache.length
        if self._started and self.unread_tokens:
            self._prefill_chunk(others)
        self._started = True
        if self._on_progress:
            total = len(self._prompt.tokens)
            self._on_progress(self.cache.length if self.unread_tokens else total, total)
        return self.cache.length - start

    def commit(self, tokens: np.ndarray, others: Sequence["Context"] = ()) -> None:
        self.make_room(self.cache.length + len(tokens), others)
        with self._model.lock:
            self.cache = commit(self._model, self.cache, tokens)

    def _prefill_chunk(self, others: Sequence["Context"]) -> None:
        self.make_room(len(self._prompt.tokens), others)
        with self._model.lock:
            began = time.perf_counter()
            self.cache = prefill_chunk(self._model, self.cache, self._prompt, {*self._snapshot_lengths, self._length})
            self.prefill_seconds += time.perf_counter() - began
        if self._store and self.cache.length in self._snapshot_lengths:
            self._store._store(self._model.identity, self._prompt, self.cache)

    def make_room(self, length: int, others: Sequence["Context"] = ()) -> None:
        """Stored prompts give way to those that run."""
        if self._store:
            lengths = [length, *(other.cache.length for other in others)]
            taken = sum(cache_bytes(self._model.config.text, self._model.dtype, each) for each in lengths)
            self._store._shrink(self.room - taken, [each.cache for each in (self, *others)])


def _snapshot_lengths(prompt: Prompt, length: int, turn_token: int | None) -> set[int]:
    """A sliding window cannot be cut back, so snapshots are taken where later prompts are likely to branch off.

    That is after the first turn, which is the system's if there is one, before the model's turn, and at the end.
    """
    turns = np.flatnonzero(prompt.tokens == turn_token).tolist()
    return {*turns[1:2], *turns[1:][-1:], length}
