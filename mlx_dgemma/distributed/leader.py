"""Rank 0, which has the terminal or the port. Its callers see an ordinary scheduler and prompt cache."""

import json
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from ..engine.base import BaseRequest
from ..engine.prompt_cache import PromptCache
from ..engine.scheduler import Event, Scheduler
from ..model.transformer import Network
from ..system.threads import clean_up_at_thread_exit
from ..text.tokenizer import Tokenizer
from .messages import describe_request
from .ranks import RanksLostError
from .replica import IDLE_SECONDS, AdvanceResult, Replica


class Leader:
    """One thread sends every message and obeys it. Ctrl-C reaches only the caller, so it never cuts a pass short."""

    def __init__(self, model: Network, tokenizer: Tokenizer) -> None:
        self.replica, self.numbers = Replica(model, tokenizer), count()
        self._model, self._ranks = model, model.ranks
        self._outbox: queue.SimpleQueue[tuple[str, Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="leader", daemon=True)
        self._thread.start()

    def scheduler(self, batch_size: int) -> Scheduler:
        return _LedScheduler(self._model, batch_size, self)

    def with_cache(self, cache: PromptCache, name: str, **arguments: Any) -> None:
        self.ask(name, cache=self.describe_cache(cache), **arguments)

    def describe_cache(self, cache: PromptCache) -> list[int]:
        self.replica.caches[id(cache)], cache._leader = cache, self
        return [id(cache), cache.max_bytes]

    def post(self, name: str, **arguments: Any) -> Future[Any]:
        self._outbox.put((json.dumps([name, arguments]), result := Future[Any]()))
        return result

    def ask(self, name: str, **arguments: Any) -> Any:
        result = self.post(name, **arguments)
        while not wait([result], timeout=0.1).done:
            if self._ranks.lost.is_set():  # the thread may never come back from its exchange
                raise RanksLostError(self._ranks.why_lost)
        return result.result()

    def stop(self) -> None:
        """Lets the other ranks go, after all that was posted."""
        self._outbox.put(("stop", Future()))
        while self._thread.is_alive() and not self._ranks.lost.is_set():
            self._thread.join(0.1)

    def _run(self) -> None:
        clean_up_at_thread_exit()
        with suppress(RanksLostError):
            while self._send_next():
                pass

    def _send_next(self) -> bool:
        try:
            message, result = self._outbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            self._ranks.broadcast("")
            return True
        if self._ranks.broadcast(message) == "stop":
            return False
        try:
            result.set_result(self.replica.handle(message))
        except Exception as error:
            result.set_exception(error)
        return True


class _LedScheduler(Scheduler):
    """The requests that it is given never run. Every rank runs a copy, and events name the original."""

    def __init__(self, model: Network, batch_size: int, leader: Leader) -> None:
        super().__init__(model, batch_size)
        self._leader, self._queue = leader, next(leader.numbers)
        self._numbers: dict[BaseRequest, int] = {}
        self._unsent: list[Event] = []
        self._raised: list[BaseException] = []
        leader.post("open", queue=self._queue, batch_size=batch_size)
        weakref.finalize(self, leader.post, "close", queue=self._queue)

    def add(self, request: BaseRequest) -> None:
        super().add(request)
        leader, options = self._leader, request.context.options
        number = self._numbers[request] = next(leader.numbers)
        if options.prompt_progress_callback:
            leader.replica.callbacks[number] = partial(_report, options.prompt_progress_callback, self._raised)
        cache = options.prompt_cache and leader.describe_cache(options.prompt_cache)
        try:
            leader.post("add", queue=self._queue, number=number, request=describe_request(request), cache=cache)
        except (TypeError, ValueError, RecursionError) as error:
            leader.replica.callbacks.pop(number, None)
            self._unsent.append((request, ValueError(f"The request cannot be sent to the other ranks: {error}")))

    def remove(self, request: BaseRequest) -> None:
        super().remove(request)
        if request in self._numbers:
            self._leader.post("remove", queue=self._queue, number=self._numbers.pop(request))

    def advance(self) -> list[Event]:
        result: AdvanceResult = self._leader.ask("advance", queue=self._queue, reserved_bytes=self.reserved_bytes)
        requests = {number: request for request, number in self._numbers.items()}
        events = [*self._unsent, *((requests[number], each) for number, each in result.events if number in requests)]
        self.running = [requests[number] for number in result.running]
        self.waiting = deque(requests[number] for number in result.waiting)
        self._numbers = {requests[number]: number for number in (*result.running, *result.waiting)}
        self._unsent, self.steps, self.passes = [], result.steps, result.passes
        if self._raised:
            raise self._raised.pop()
        return events


def _report(callback: Callable[[int, int], object], raised: list[BaseException], done: int, total: int) -> None:
    """What a callback raises, as the chat's does for Ctrl-C, waits until the other ranks have finished too."""
    try:
        callback(done, total)
    except BaseException as error:
        raised[:] = [error]
