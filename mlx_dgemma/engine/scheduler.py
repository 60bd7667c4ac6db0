"""Decides what is in the next pass. Single replies, batches, threads, the server and all ranks run through it."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from ..sampling.causal import MAX_CAUSAL_ROWS
from .ledger import Ledger
from .prefill import MIN_CHUNK, chunk_size
from .tasks.base import Task
from .work import Outcome, Work

RunPass = Callable[[Sequence[Work]], list[Outcome]]


class Scheduler:
    """Any thread may append to `waiting`. All else is for the thread whose turn it is."""

    def __init__(self, ledger: Ledger) -> None:
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []  # the longest without a pass first
        self.steps = self.passes = 0
        self._ledger = ledger

    @property
    def tasks(self) -> list[Task]:
        return [*self.running, *self.waiting.copy()]

    def remove(self, task: Task) -> None:
        if task in self.running:
            self.running.remove(task)
            self._ledger.release(task.context)
        elif task in self.waiting.copy():
            self.waiting.remove(task)
        task.release()

    def advance(self, run_pass: RunPass, max_running: int | None = None, paused: Collection[Task] = ()) -> None:
        """Admit tasks or, if there is none to admit, run one pass. A task's failure is its last output."""
        if not self._admit(max_running):
            # If a task waits for the memory of paused ones, those must run on.
            ready = [task for task in self.running if task not in paused] or (self.running if self.waiting else [])
            if batch := self._compose(ready):
                self._run(run_pass, batch)
        for task in [task for task in self.running if task.finished]:
            self.remove(task)

    def _admit(self, max_running: int | None) -> bool:
        """In order of arrival, so that small requests cannot keep a large one out for ever."""
        before = len(self.running)
        while self.waiting and len(self.running) != max_running and self._ledger.has_room_for(self.waiting[0].context):
            task = self.waiting[0]
            self.running.insert(len(self.running) - before, task)
            self._ledger.holders.append(task.context)
            self.waiting.popleft()
            with _failing_alone(task):
                task.start()
        return len(self.running) > before

    def _compose(self, ready: Sequence[Task]) -> dict[Task, Work]:
        """Replies under way keep their turn during a prefill, and a prefill always has room for a small chunk."""
        for task in ready:
            if task.context.is_prefilling:
                with _failing_alone(task):
                    task.look_up()
        ready = [task for task in ready if not (task.finished or _can_wait(task, ready))]
        step_rows = sum(task.next_rows for task in ready if not task.context.is_prefilling)
        prefills = [task for task in ready if task.context.is_prefilling]
        prefill_rows = sum(task.next_rows for task in prefills)
        self._ledger.size_pass(step_rows + sum(map(self._longest_chunk, prefills)))
        budget = _RowBudget(self._ledger.pass_rows, step_rows, prefill_rows)
        read_rows = sum(task.next_read_rows for task in ready)
        batch: dict[Task, Work] = {}
        for task in ready:
            is_prefill = task.context.is_prefilling
            task.others_rows = read_rows - task.next_read_rows
            with _failing_alone(task):
                work = task.context.next_work(task.next_steps, budget.left(is_prefill))
                if budget.allows(work, is_prefill) or not batch:
                    budget.spend(work, is_prefill)
                    batch[task] = work
        self.running = sorted(self.running, key=batch.__contains__)
        return batch

    def _longest_chunk(self, task: Task) -> int:
        return min(task.next_rows, chunk_size(self._ledger.prefill_chunk, task.context.cache.length))

    def _run(self, run_pass: RunPass, batch: dict[Task, Work]) -> None:
        began, read_before = time.perf_counter(), self._ledger.streamed_bytes
        try:
            outcomes = run_pass(list(batch.values()))
        except Exception as error:
            if len(batch) == 1:
                next(iter(batch)).fail(error)
                return
        else:
            seconds = time.perf_counter() - began
            self.passes += 1
            for (task, work), outcome in zip(batch.items(), outcomes, strict=True):
                self.steps += len(work.steps)
                task.streamed_bytes += self._ledger.streamed_bytes - read_before
                with _failing_alone(task):
                    task.accept(work, outcome, seconds)
            return
        # Alone, to find whose fault it was. The failed pass's arrays are freed by now.
        for task, work in batch.items():
            self._run(run_pass, {task: work})


class _RowBudget:
    """The rows of one pass, divided between prefills and the steps of replies under way."""

    def __init__(self, rows: int, wanted_for_steps: int, wanted_for_prefills: int) -> None:
        self._rows = self._all_left = rows
        self._for_steps = min(wanted_for_steps, rows - min(MIN_CHUNK, wanted_for_prefills))
        self._for_prefills = rows - self._for_steps
        self._for_logits = MAX_CAUSAL_ROWS

    def left(self, is_prefill: bool) -> int:
        return min(self._all_left, self._for_prefills if is_prefill else self._for_steps)

    def allows(self, work: Work, is_prefill: bool) -> bool:
        return work.rows <= self.left(is_prefill) and _read_rows(work) <= self._for_logits

    def spend(self, work: Work, is_prefill: bool) -> None:
        self._all_left -= work.rows
        self._for_logits -= _read_rows(work)
        if is_prefill:  # late in a long prompt a chunk has fewer rows, and takes as long
            self._for_prefills -= work.rows * self._rows // chunk_size(self._rows, work.cache.length)
        else:
            self._for_steps -= work.rows


def _read_rows(work: Work) -> int:
    return work.causal_step.read_rows if work.causal_step else 0


def _can_wait(task: Task, ready: Sequence[Task]) -> bool:
    """Prompts that come together prefill what they share once."""
    if not task.context.is_prefilling:
        return False
    earlier = (other for other in ready if other.number < task.number and not other.finished)
    return any(task.context.can_wait_for(other.context) for other in earlier)


@contextmanager
def _failing_alone(task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        task.fail(error)
    except BaseException:  # Ctrl-C, which may have struck in the middle of another thread's task
        task.fail(RuntimeError("The request was interrupted. Send it again."))
        raise
