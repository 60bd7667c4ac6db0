"""What every rank holds and does alike, the leader included, so that their schedulers cannot decide differently."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..engine.base import BaseRequest
from ..engine.prompt_cache import PromptCache
from ..engine.prompt_cache.storage import checked_path
from ..engine.scheduler import Scheduler
from ..model.transformer import Network
from ..text.tokenizer import Tokenizer
from .messages import Json, build_request

# A rank that waits in an exchange spins. So an idle leader sends an empty message this often, and all sleep in between.
IDLE_SECONDS = 0.05


class AdvanceResult(NamedTuple):
    """What one `advance` did, with each request as its number."""

    events: list[tuple[int, Any]]
    running: list[int]
    waiting: list[int]
    steps: int
    passes: int


@dataclass
class _Queue:
    scheduler: Scheduler
    numbers: dict[BaseRequest, int] = field(default_factory=dict)
    refused: list[tuple[int, Exception]] = field(default_factory=list)


class Replica:
    """A message names one of the methods below `handle`. Schedulers, requests and prompt caches go by number."""

    def __init__(self, model: Network, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._queues: dict[int, _Queue] = {}
        # The leader puts its caller's own in these before it sends their numbers.
        self.caches: dict[int, PromptCache] = {}
        self.callbacks: dict[int, Callable[[int, int], object]] = {}

    def follow(self) -> None:
        """Until the leader stops."""
        while (message := self._model.ranks.broadcast()) != "stop":
            if not message:
                time.sleep(IDLE_SECONDS)
                continue
            try:
                self.handle(message)
            except (ValueError, OSError):  # the leader has the same failure, and reports it
                if self._model.ranks.lost.is_set():
                    raise

    def handle(self, message: str) -> Any:
        name, arguments = json.loads(message)
        return getattr(self, f"_{name}")(**arguments)

    def _open(self, queue: int, batch_size: int) -> None:
        self._queues[queue] = _Queue(Scheduler(self._model, batch_size))

    def _close(self, queue: int) -> None:
        for request in self._queues.pop(queue).numbers:
            request.release()

    def _add(self, queue: int, number: int, request: Json, cache: list[int] | None) -> None:
        own = {
            "prompt_cache": cache and self._cache(*cache),
            "prompt_progress_callback": self.callbacks.pop(number, None),
        }
        try:
            with self._model.ranks.together():
                built = build_request(self._model, self._tokenizer, request, own)
        except Exception as error:
            self._queues[queue].refused.append((number, error))
        else:
            self._queues[queue].numbers[built] = number
            self._queues[queue].scheduler.add(built)

    def _remove(self, queue: int, number: int) -> None:
        held = self._queues[queue]
        for request in [each for each in held.numbers if held.numbers[each] == number]:
            held.scheduler.remove(request)
            del held.numbers[request]

    def _advance(self, queue: int, reserved_bytes: int) -> AdvanceResult:
        held = self._queues[queue]
        scheduler, numbers = held.scheduler, held.numbers
        scheduler.reserved_bytes = reserved_bytes
        events = [*held.refused, *((numbers[request], outcome) for request, outcome in scheduler.advance())]
        running, waiting = ([numbers[each] for each in part] for part in (scheduler.running, scheduler.waiting))
        held.numbers, held.refused = {each: numbers[each] for each in (*scheduler.running, *scheduler.waiting)}, []
        if not (ranks := self._model.ranks).agree(running, waiting):
            failures = [str(outcome) for _, outcome in events if isinstance(outcome, Exception)]
            ranks.lose(f"A request failed on some ranks only. On rank {ranks.index}: {'; '.join(failures) or 'none'}")
        return AdvanceResult(events, running, waiting, scheduler.steps, scheduler.passes)

    def _clear(self, cache: list[int]) -> None:
        self._cache(*cache)._clear()
        mx.clear_cache()

    def _save(self, cache: list[int], path: str) -> None:
        self._cache(*cache)._save(checked_path(path, self._model), self._model)

    def _load(self, cache: list[int], path: str) -> None:
        self._cache(*cache)._load(checked_path(path, self._model), self._model)

    def _cache(self, number: int, max_bytes: int) -> PromptCache:
        return self.caches.setdefault(number, PromptCache(max_bytes))
