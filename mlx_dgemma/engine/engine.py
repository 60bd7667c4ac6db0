"""What `load` returns first. It owns the network, one scheduler and one memory ledger, for all threads."""

import threading
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..config.tuning import M2_MAX_LATENCIES, Latencies
from ..system.threads import clean_up_at_thread_exit
from ..system.wiring import WIRING, read_wiring_variable
from ..text.tokenizer import Tokenizer
from ..weights.loading import Weights
from .base import BaseEngine
from .ledger import Ledger, PassNeeds
from .prompt_cache import PromptCache, storage
from .requests import DecideRequest, InfillRequest, LogitsRequest, ReplyRequest, Request, ScoreRequest
from .runner import Runner
from .runtime import Runtime
from .scheduler import Scheduler
from .tasks.base import Task
from .tasks.decide import DecideTask
from .tasks.infill import InfillTask
from .tasks.logits import LogitsTask
from .tasks.reply import ReplyTask
from .tasks.score import ScoreTask

_TASKS: dict[type[Request], Callable[..., Task]] = {
    ReplyRequest: ReplyTask,
    InfillRequest: InfillTask,
    DecideRequest: DecideTask,
    ScoreRequest: ScoreTask,
    LogitsRequest: LogitsTask,
}
# A task with so many unread outputs sits out other threads' passes: its caller has stopped iterating.
_MAX_UNREAD = 3


@dataclass(frozen=True)
class Orders:
    """All that the scheduler is told for one turn. Tasks go by their numbers."""

    cancelled: list[int]
    paused: list[int]
    reserved_bytes: int
    max_running: int | None
    can_overlap: bool
    advances: bool  # False where tasks only leave


class Engine(BaseEngine[Task]):
    """Opaque to users, who call it `model`.

    It has no thread of its own. A thread that needs an output takes the next turn, which advances everyone's tasks.
    """

    runner = Runner()

    def __init__(self, weights: Weights, tokenizer: Tokenizer, latencies: Latencies = M2_MAX_LATENCIES) -> None:
        self.weights, self.network, self.tokenizer = weights, weights.network, tokenizer
        self.latencies = weights.expect_reads(latencies)
        if weights.resident_share < 1:  # such a pass waits at every layer, so queueing it would only delay a token
            self.runner = Runner()
            self.runner.queues_ahead = False
        self.config = weights.network.config
        self.ledger = Ledger(weights)
        self.scheduler = Scheduler(self.ledger)
        # For whoever feeds the engine to set, from any thread.
        self.reserved_bytes = 0  # memory that requests cannot have
        self.max_running: int | None = None
        self.can_overlap = False  # whether more than one request may come at a time
        self.prefills_apart = False  # whether a prompt's last chunk leaves the first step to the next pass
        self._numbers = count()
        self._turn_lock = threading.Lock()
        self._turn_ended = threading.Condition()
        self._turn_taker: int | None = None  # a thread's id
        read_wiring_variable()  # so that a bad value fails the load

    @property
    def context_length(self) -> int:
        """The tokens of text, prompt and reply together, that fit in memory."""
        return self.ledger.fitting_tokens(PassNeeds(self.config.sampler.canvas_length))

    @property
    def fingerprint(self) -> str:
        return self.weights.fingerprint

    def prepare(self, request: Request, prompt_cache: PromptCache | None = None) -> Task:
        clean_up_at_thread_exit()
        self.weights.ensure_read()
        runtime = Runtime(self.network, self.tokenizer, self.ledger, self.latencies, self.prefills_apart)
        return _TASKS[type(request)](runtime, request, prompt_cache.snapshots if prompt_cache else None)

    def run(self, tasks: Iterable[Task], batch_size: int) -> Generator[tuple[int, Any], None, None]:
        coming = enumerate(tasks)
        under_way: dict[Task, int] = {}
        self.can_overlap = self.can_overlap or batch_size > 1
        try:
            while True:
                for index, task in islice(coming, batch_size - len(under_way)):
                    under_way[task] = index
                    self.submit(task)
                if not under_way:
                    return
                self._advance_until_news(under_way)
                for task, index in list(under_way.items()):
                    finished = task.finished  # first, since another thread's turn may add outputs meanwhile
                    while task.outputs:
                        yield index, task.outputs.popleft()
                    if finished:
                        del under_way[task]
        finally:
            self.cancel(under_way)

    def free_buffers(self) -> None:
        mx.clear_cache()

    def submit(self, task: Task) -> None:
        task.number = next(self._numbers)
        self._enqueue(task)

    def cancel(self, tasks: Collection[Task]) -> None:
        """They leave at once or, if a pass is running, after it."""
        for task in tasks:
            task.cancelled = True
        if tasks and self._turn_lock.acquire(blocking=False):
            try:
                self._take_turn(self._orders(advances=False))
            finally:
                self._turn_lock.release()

    def advance(self) -> None:
        """Take one turn: admit tasks, or run a pass. Outputs appear in each task's `outputs`."""
        clean_up_at_thread_exit()
        with self._turn_lock:
            self._take_turn(self._orders(advances=True))
            if any(task.cancelled for task in self.scheduler.tasks):
                self._take_turn(self._orders(advances=False))

    def save_prompt_cache(self, cache: PromptCache, path: Path) -> None:
        storage.save(cache.snapshots, path, self.weights)

    def load_prompt_cache(self, cache: PromptCache, path: Path) -> None:
        storage.load(cache.snapshots, path, self.weights)
        self.ledger.note_use(cache.snapshots)

    def _enqueue(self, task: Task) -> None:
        self.scheduler.waiting.append(task)

    def _advance_until_news(self, tasks: Collection[Task]) -> None:
        def has_news() -> bool:
            return any(task.outputs or task.finished for task in tasks)

        own = threading.get_ident()  # still the taker, if Ctrl-C struck just as it took a turn
        while True:
            with self._turn_ended:
                self._turn_ended.wait_for(lambda: has_news() or self._turn_taker in (None, own))
                if has_news():
                    return
                self._turn_taker = own
            try:
                self.advance()
            finally:
                with self._turn_ended:
                    self._turn_taker = None
                    self._turn_ended.notify_all()

    def _orders(self, advances: bool) -> Orders:
        tasks = self.scheduler.tasks
        cancelled = [task.number for task in tasks if task.cancelled]
        paused = [task.number for task in tasks if len(task.outputs) >= _MAX_UNREAD]
        return Orders(cancelled, paused, self.reserved_bytes, self.max_running, self.can_overlap, advances)

    def _take_turn(self, orders: Orders) -> None:
        scheduler = self.scheduler
        for task in scheduler.tasks:
            if task.number in orders.cancelled:
                scheduler.remove(task)
        self.ledger.reserved_bytes = orders.reserved_bytes
        if orders.advances:
            WIRING.update(self, len(scheduler.tasks), orders.can_overlap)
            paused = [task for task in scheduler.running if task.number in orders.paused]
            scheduler.advance(partial(self.runner.run, self.network), orders.max_running, paused)
        WIRING.update(self, len(scheduler.tasks), orders.can_overlap)
