"""An engine whose network is one rank's share. Every rank runs the same scheduler on the same requests.

From Python, every rank makes the same calls. Behind a terminal or a port only rank 0 gets them, so it `lead`s: it
broadcasts each request and each turn's orders, and the others `follow`.
"""

import json
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..config.tuning import Latencies
from ..engine import wire
from ..engine.engine import Engine, Orders
from ..engine.prompt_cache import PromptCache
from ..engine.requests import Request
from ..engine.tasks.base import Task
from ..text.tokenizer import Tokenizer
from ..weights.loading import LoadOptions, open_model
from .agreement import settle
from .leader import Leader, follow
from .ranks import Ranks, join_ranks
from .weights import SharedWeights

# A prompt cache in a message: its number, and its bound in bytes.
_CacheName = list[int]


class ShardedEngine(Engine):
    def __init__(self, weights: SharedWeights, tokenizer: Tokenizer, latencies: Latencies, ranks: Ranks) -> None:
        super().__init__(weights, tokenizer, latencies)
        self.ranks = ranks
        self._leader: Leader | None = None
        self._caches: dict[int, PromptCache] = {}  # by the number that the leader gave
        self._described = weakref.WeakKeyDictionary[Task, dict[str, Any]]()  # from `prepare` until it is sent
        self._unsent: deque[Task] = deque()

    def lead(self) -> Leader:
        self._leader = Leader(self.ranks)
        return self._leader

    def follow(self) -> None:
        follow(self.ranks, self._obey)

    def prepare(self, request: Request, prompt_cache: PromptCache | None = None) -> Task:
        task = super().prepare(request, prompt_cache)
        if self._leader:
            try:
                self._described[task] = {
                    "request": wire.encode(request),
                    "cache": self._name(prompt_cache),
                    "prefills_apart": self.prefills_apart,
                }
            except (TypeError, RecursionError) as error:
                raise ValueError(f"The request cannot be sent to the other ranks: {error}") from None
        return task

    def save_prompt_cache(self, cache: PromptCache, path: Path) -> None:
        self._on_all_ranks(partial(self._save, cache, path), save=self._name(cache), path=str(path))

    def load_prompt_cache(self, cache: PromptCache, path: Path) -> None:
        self._on_all_ranks(partial(self._load, cache, path), load=self._name(cache), path=str(path))

    def _enqueue(self, task: Task) -> None:
        if self._leader:
            self._unsent.append(task)
        else:
            super()._enqueue(task)

    def _take_turn(self, orders: Orders) -> None:
        if not self._leader:
            super()._take_turn(orders)
            return
        if self._leader.is_own_thread:  # the garbage collector closed a stream there; the next turn removes it
            return
        submitted = [self._unsent.popleft() for _ in range(len(self._unsent))]
        new = [task for task in submitted if not task.cancelled]
        described = [{"number": task.number, **self._described.pop(task)} for task in new]
        self._on_all_ranks(partial(self._take_turn_together, new, orders), new=described, orders=asdict(orders))

    def _on_all_ranks(self, action: Callable[[], None], **message: Any) -> None:
        if self._leader:
            self._leader.lead(json.dumps(message), action)
        else:
            action()

    def _obey(self, text: str) -> None:
        """What the leader did when it sent `text`."""
        message = json.loads(text)
        if "orders" in message:
            self._take_turn_together([self._rebuild(**each) for each in message["new"]], Orders(**message["orders"]))
        elif "save" in message:
            self._save(self._cache(message["save"]), Path(message["path"]))
        elif "load" in message:
            self._load(self._cache(message["load"]), Path(message["path"]))
        else:
            self._cache(message["clear"]).clear()
            mx.clear_cache()

    def _rebuild(self, number: int, request: str, cache: _CacheName | None, prefills_apart: bool) -> Task:
        self.prefills_apart = prefills_apart
        try:
            task = self.prepare(wire.decode(request), self._cache(cache) if cache else None)
        except Exception as error:
            self.ranks.lose(f"Rank {self.ranks.index} refused a request that rank 0 took: {error}")
        task.number = number
        return task

    def _take_turn_together(self, new: list[Task], orders: Orders) -> None:
        scheduler, ranks = self.scheduler, self.ranks
        scheduler.waiting += new
        before = scheduler.tasks
        super()._take_turn(orders)
        if not ranks.agree([task.number for task in scheduler.running], [task.number for task in scheduler.waiting]):
            failures = [str(each) for task in before for each in task.outputs.copy() if isinstance(each, Exception)]
            ranks.lose(f"A request failed on some ranks only. On rank {ranks.index}: {'; '.join(failures) or 'none'}")
        if not ranks.leads:
            for task in before:
                task.outputs.clear()

    def _save(self, cache: PromptCache, path: Path) -> None:
        with self.ranks.together():
            super().save_prompt_cache(cache, self._own_file(path))

    def _load(self, cache: PromptCache, path: Path) -> None:
        with self.ranks.together():
            super().load_prompt_cache(cache, self._own_file(path))
        prefixes = cache.snapshots.copy()
        if not self.ranks.agree(*(part for each in prefixes for part in (each.tokens, each.images, each.history))):
            raise ValueError(f"{path} and the other ranks' files were not saved together. Name another file.")

    def _own_file(self, path: Path) -> Path:
        """Ranks may share a disk."""
        return path if self.ranks.leads else Path(f"{path}.rank{self.ranks.index}")

    def _name(self, cache: PromptCache | None) -> _CacheName | None:
        if not (cache and self._leader):
            return None
        name = [id(cache), cache.max_bytes]
        self._caches[id(cache)] = cache  # the other ranks keep theirs, and all must evict alike
        cache.snapshots.clear_on_all_ranks = partial(self._on_all_ranks, cache.snapshots.clear, clear=name)
        return name

    def _cache(self, name: _CacheName) -> PromptCache:
        number, max_bytes = name
        return self._caches.setdefault(number, PromptCache(max_bytes))


def open_sharded_engine(options: LoadOptions) -> ShardedEngine:
    ranks = join_ranks()
    with ranks.together():
        opened = open_model(options, ranks.count)
        weights = SharedWeights(opened, ranks)
    return ShardedEngine(weights, opened.tokenizer, settle(weights, opened, ranks), ranks)
