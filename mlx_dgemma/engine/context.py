"""A request's tokens and their cache: found in a prompt cache, prefilled a chunk at a time, then extended."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..model.cache import SPARE_TOKENS, Cache
from ..sampling.causal import CausalResult, CausalStep
from ..text import markers
from ..text.prompt import Prompt
from .ledger import SHORT_LOOKBACK, PassNeeds
from .prefill import MIN_CHUNK, chunk_end, chunk_size
from .prompt_cache.prefix import Prefix
from .prompt_cache.snapshots import Snapshots
from .runtime import Runtime
from .work import Outcome, QueuedToken, Step, Work

# Unrelated prompts share a few first tokens. A shorter match than this is a hit only if it is a whole turn.
_LEAST_CUT = 32


class Context:
    """A causal step needs the row of the last token. So where one may come, the prompt is stored without that."""

    def __init__(
        self, runtime: Runtime, prompt: Prompt, store: Snapshots | None, canvas_length: int, may_go_causal: bool = False
    ) -> None:
        if may_go_causal and prompt.images and prompt.images[-1].stop == len(prompt.tokens):
            raise ValueError(
                "The prompt ends inside an image, where no causal token can follow. Add the image's end token."
            )
        self.prompt, self.needs = prompt, PassNeeds(canvas_length, bool(prompt.images))
        self.max_length = runtime.ledger.require_fit(len(prompt.tokens), self.needs)  # what memory holds
        self.peak_bytes = self.other_bytes = 0
        self.cache = Cache.empty(runtime.config.text)
        self.cached_tokens = 0
        self.written: list[int] = []  # after the prompt, padding included
        self._network, self._ledger, self._store = runtime.network, runtime.ledger, store
        self._may_go_causal, self._prefills_apart = may_go_causal, runtime.prefills_apart
        self.prefill_length = len(prompt.tokens) - 1 if may_go_causal else len(prompt.tokens)
        turn = runtime.tokenizer.vocabulary.markers.get(markers.TURN)
        self._turns = np.flatnonzero(prompt.tokens == turn).tolist()[1:]  # where each turn but the first begins
        self._max_stored = self.prefill_length  # no longer prefix gets a snapshot
        self._shared = 0  # the most tokens in common with a stored prompt
        self._planned: int | None = None  # the length that memory was last planned for, after the prefill
        self._before_last: Cache | None = None  # without the last token, while canvases follow that
        self._queued: tuple[list[int], QueuedToken] | None = None  # a queued pass, and the token that it takes in

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.written)

    @property
    def pending_tokens(self) -> int:
        """How many the cache has yet to take in."""
        return self.length - self.cache.length

    @property
    def is_prefilling(self) -> bool:
        return self.cache.length < self.prefill_length

    def expect(self, more_tokens: int, other_bytes: int = 0) -> None:
        """Note the most that the request will add to its prompt, and what it holds besides the cache."""
        longest = min(len(self.prompt.tokens) + more_tokens, self.max_length)
        self.peak_bytes, self.other_bytes = self._ledger.cache_bytes(longest) + other_bytes, other_bytes

    def store_only_first_turn(self) -> None:
        """For a prompt whose later turns no other will share."""
        self._max_stored = self._turns[0] if len(self._turns) > 1 else 0

    def write(self, position: int, tokens: Sequence[int]) -> None:
        """Set the tokens from `position` after the prompt on. The next pass takes them in."""
        self.written[position:] = tokens

    def take_back_last_token(self) -> None:
        """After canvases of which nothing was kept, for the causal step that follows."""
        if not self.pending_tokens:
            assert self._before_last is not None
            self.cache = self._before_last

    def look_up(self) -> None:
        """Take the longest stored prefix of the prompt, if that is longer than the cache."""
        if not self._store:
            return
        self._ledger.note_use(self._store)
        least_cut = min(_LEAST_CUT, self.prefill_length, *self._turns[:1])
        found, shared = self._store.find(self._network.config.text, self._whole_prefix, self.cache.length, least_cut)
        if found:
            self.cached_tokens += found.length - self.cache.length
            self.cache = found
        if shared > self.cache.length + SHORT_LOOKBACK:
            self._shared = shared

    def can_wait_for(self, other: "Context") -> bool:
        """Whether `other` is about to store rows that this one would otherwise compute again."""
        if not (self._store and self._store is other._store and self.is_prefilling and other.is_prefilling):
            return False
        shared = min(self._whole_prefix.shared_with(other._whole_prefix), other._max_stored)
        return other.cache.length < shared and shared - self.cache.length >= _LEAST_CUT

    def next_work(self, steps: Sequence[Step], max_rows: int) -> Work:
        """The pending tokens and then `steps`, or a chunk of the tokens alone. It may exceed `max_rows`."""
        if self.is_prefilling:
            snapshots, stop = self._plan_prefill()
        else:
            snapshots, stop = set[int](), None
            self._plan_growth()
        start, is_causal = self.cache.length, isinstance(steps[0], CausalStep)
        size = min(max(max_rows, MIN_CHUNK), chunk_size(self._ledger.prefill_chunk, start))
        end = chunk_end(self.prompt, start, min(start + size, self.length if stop is None else stop))
        rows = end - start + sum(step.rows for step in steps)
        chunk_alone = min(end, self.length - 1) if is_causal else end
        if (stop is not None or end < self.length or rows > max_rows) and chunk_alone > start:
            end, steps = chunk_alone, ()
        checkpoints = {length for length in snapshots if length <= end}
        if self._may_go_causal and not is_causal and start < end == self.length:
            checkpoints.add(end - 1)
        tokens = [*self.prompt.tokens[start:end].tolist(), *self._written_between(start, end)]
        queued = self._queued[1] if self._queued and self._queued[0] == tokens and is_causal else None
        return Work(self.prompt, self.cache, tokens, steps, checkpoints, queued)

    def accept(self, work: Work, outcome: Outcome) -> None:
        self.cache, self._queued = outcome.cache, None
        if outcome.queued:
            result: CausalResult = outcome.results[0]
            self._queued = result.tokens, outcome.queued
        if work.tokens:
            self._before_last = None if work.causal_step else outcome.checkpoints.get(self.length - 1)
        for length, cache in sorted(outcome.checkpoints.items()):
            if self._store and work.cache.length < length <= self.prefill_length:
                self._store.add(self._network.config.text, self._prefix(length), cache)

    def release(self) -> None:
        self.cache, self._before_last, self._queued = Cache.empty(self._network.config.text), None, None

    def _written_between(self, start: int, end: int) -> list[int]:
        prompt_length = len(self.prompt.tokens)
        return self.written[max(0, start - prompt_length) : max(0, end - prompt_length)]

    def _plan_prefill(self) -> tuple[set[int], int | None]:
        """The lengths to take snapshots at, and where the pass must stop if memory is short."""
        ledger, length = self._ledger, self.prefill_length
        free, snapshots = ledger.lay_out(self, length, length, self._store), set[int]()
        if self._store:
            free = ledger.lay_out_for_snapshot(self, length, self._store, free)
            snapshots = {each for each in self._snapshot_lengths() if self.cache.length < each <= self._max_stored}
        # A pass that goes on past a snapshot, or into a step, holds one more set of windows for each.
        windows = max(1, len(snapshots)) * ledger.window_bytes(self.cache, length)
        if windows <= free and not self._prefills_apart:
            ledger.evict(free - windows)
            return snapshots, None
        ledger.evict(free)
        return snapshots, min(snapshots, default=length)

    def _plan_growth(self) -> None:
        """Seldom, since a plan covers the spare rows of the cache's buffers."""
        self.cache.lookback = 0
        if self._planned is None or self.length > self._planned + SPARE_TOKENS // 2:
            self._planned = self.length
            self._ledger.evict(self._ledger.lay_out(self, self.length, self.prefill_length, self._store))

    def _snapshot_lengths(self) -> set[int]:
        """The end, and the end of a first turn that others follow, which is the system's if there is one.

        Later prompts also branch off before the model's turn, and where this one left a stored prompt. Those places
        get a snapshot of their own if the last one cannot be cut back to them.
        """
        lengths = {self.prefill_length}
        if len(self._turns) > 1:
            lengths.add(self._turns[0])
        branches = (*self._turns[-1:], self._shared)
        return lengths | {place for place in branches if place < self.prefill_length - self.cache.lookback}

    @cached_property
    def _whole_prefix(self) -> Prefix:
        return self._prefix(self.prefill_length)

    def _prefix(self, length: int) -> Prefix:
        return Prefix.of(self._network.identity, self.prompt, length, self._turns[-1] if self._turns else length)
