"""A GPU that computes nothing, so that any MLX program can be timed on the host alone, on the path that Metal takes.

An evaluation fills the arrays that it is given with random numbers and frees their graph, and its time is not counted.
Norms, rotations and attention are one primitive each, as on Metal. The same stand-ins serve every program.
"""

import functools
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest import mock

import mlx.core as mx
import numpy as np

from .graph import COMPILED, arrays_of, compiled_functions

T = TypeVar("T")

# Integers are drawn like words, the small ones most often, up to this.
LARGEST_INTEGER = 200_000
_LARGEST_READ = 4096  # the host reads no array with more elements
_write = mx.array.__setitem__
_zeros = functools.lru_cache(256)(mx.zeros)


class AbsentGPU:
    """It counts as slower than the host: it finishes a submission only when the host waits for it."""

    def __init__(self) -> None:
        self.idle = 0.0  # the host's seconds while nothing was queued
        self._uncounted = 0.0
        self._idle_since: float | None = None
        self._submissions: deque[dict[int, mx.array]] = deque(maxlen=16)  # the latest, with their arrays by id
        self._caches: list[mx.array] = []  # those that were written since the last submission
        # What was submitted between two waits. It is kept until the program has let go, so that an evaluation frees it.
        self._graphs: deque[list[mx.array]] = deque([[]], maxlen=3)
        self._random = np.random.default_rng(0)

    def clock(self) -> float:
        """This thread's CPU seconds, without those in evaluations."""
        return time.thread_time() - self._uncounted

    def run(self, program: Callable[[], T]) -> T:
        """Inside an export, since only there does MLX make a custom Metal kernel's node without a GPU."""
        results = []

        def traced(unused: mx.array) -> mx.array:
            with self._standing_in():
                results.append(program())
            return unused

        mx.export_function(lambda _: None, traced, mx.zeros(1))
        return results[0]

    def _standing_in(self) -> ExitStack:
        gpu, stack = mx.Device(mx.gpu), ExitStack()
        patches: list[Any] = [
            mock.patch.multiple(mx, eval=self._eval, async_eval=self._async_eval, default_device=lambda: gpu),
            mock.patch.multiple(mx.array, item=self._reading(mx.array.item), tolist=self._reading(mx.array.tolist)),
            mock.patch.multiple(mx.array, __setitem__=self._writing()),
            mock.patch.object(np, "array", self._reading(np.array)),
            mock.patch.object(mx.metal, "is_available", lambda: True),
            mock.patch.multiple(mx.fast, rms_norm=_one_node, rope=_one_node),
            mock.patch.object(mx.fast, "scaled_dot_product_attention", self._attend),
        ]
        # A kernel checks itself once, on numbers that this GPU cannot compute.
        for name in [name for name in sys.modules if name.endswith(".kernels.kernel")]:
            patches.append(mock.patch.object(sys.modules[name].Kernel, "find_fault", lambda *_: None))
        # Inside an export, a function that is compiled for all shapes keeps its first. So each is compiled by shape.
        for module, name, function in compiled_functions():
            if type(function) is COMPILED:
                patches.append(mock.patch.object(module, name, mx.compile(function)))
            else:
                (cell,) = (cell for cell in function.__closure__ or () if type(cell.cell_contents) is COMPILED)
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = mx.compile(cell.cell_contents)
        for patch in patches:
            stack.enter_context(patch)
        return stack

    def _async_eval(self, *trees: Any) -> None:
        began = time.thread_time()
        self._submit(arrays_of(trees), began - self._uncounted)
        self._uncounted += time.thread_time() - began

    def _eval(self, *trees: Any) -> None:
        began = time.thread_time()
        self._submit(arrays := arrays_of(trees), began - self._uncounted)
        self._wait(arrays, began - self._uncounted)
        self._uncounted += time.thread_time() - began

    def _reading(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def wait_and_read(array: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(array, mx.array):
                self._eval(array)
            return read(array, *args, **kwargs)

        return wait_and_read

    def _writing(self) -> Callable[..., None]:
        """No program asks for its cache, yet an evaluation computes it. Left lazy, it would keep every pass's graph."""

        def note_and_write(array: mx.array, index: Any, value: Any) -> None:
            self._caches.append(array)
            _write(array, index, value)

        return note_and_write

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array, **_: Any) -> mx.array:
        self._caches.append(keys)  # which may have taken the place of the array that was written
        return mx.depends(queries, [keys, values])

    def _submit(self, arrays: list[mx.array], now: float) -> None:
        known = set[int]().union(*self._submissions)
        new = {id(each): each for each in arrays if id(each) not in known}
        if not new:
            return
        if self._idle_since is not None:
            self.idle += now - self._idle_since
        self._idle_since = None
        self._submissions.append(new)
        self._graphs[-1] += [array.astype(array.dtype) for array in (*new.values(), *self._caches)]  # other handles
        for array in self._caches:
            _write(array, ..., _zeros(array.shape, array.dtype))
        for array in new.values():
            _write(array, ..., self._result(array.shape, array.size, array.dtype))
        self._caches.clear()

    def _wait(self, arrays: list[mx.array], now: float) -> None:
        if self._graphs[-1]:
            self._graphs.append([])
            bytearray(1 << 16)  # glibc puts off part of the freeing until the next large allocation
        if self._idle_since is None and any(id(each) in self._submissions[-1] for each in arrays):
            self._idle_since = now

    def _result(self, shape: tuple[int, ...], size: int, dtype: mx.Dtype) -> mx.array:
        if size > _LARGEST_READ:
            return _zeros(shape, dtype)
        if mx.issubdtype(dtype, mx.floating):
            return mx.array(self._random.uniform(0.1, 4, shape), dtype)  # as entropies, these never settle
        return mx.array((LARGEST_INTEGER ** self._random.random(shape)).astype(np.int32), dtype)


def _one_node(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return mx.contiguous(x)  # which `mx.compile` fuses with nothing
