"""A GPU that computes nothing, so that any MLX program can be timed on the host alone, on the path that Metal takes.

An evaluation fills the arrays that it is given with random numbers, and its time is not counted. Norms, rotations and
attention are one primitive each, as on Metal. The same stand-ins serve every program.
"""

import copy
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


class AbsentGPU:
    """It counts as slower than the host: it finishes a submission only when the host waits for it."""

    def __init__(self) -> None:
        self.idle = 0.0  # the host's seconds while nothing was queued
        self._uncounted = 0.0
        self._idle_since: float | None = None
        self._submissions: deque[dict[int, mx.array]] = deque(maxlen=16)  # the latest, with their arrays by id
        # A real evaluation frees its graph. These are kept until the program has let go, so that a later one does.
        self._graphs: deque[list[mx.array]] = deque(maxlen=32)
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
            mock.patch.object(np, "array", self._reading(np.array)),
            mock.patch.object(mx.metal, "is_available", lambda: True),
            mock.patch.multiple(mx.fast, rms_norm=_one_node, rope=_one_node, scaled_dot_product_attention=_attend),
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

    def _submit(self, arrays: list[mx.array], now: float) -> None:
        known = set[int]().union(*self._submissions)
        new = {id(each): each for each in arrays if id(each) not in known}
        if not new:
            return
        if self._idle_since is not None:
            self.idle += now - self._idle_since
        self._idle_since = None
        self._submissions.append(new)
        self._graphs.append([copy.copy(each) for each in new.values()])
        for array in new.values():
            array[...] = self._result(array.shape, array.size, array.dtype)

    def _wait(self, arrays: list[mx.array], now: float) -> None:
        if self._idle_since is None and any(id(each) in self._submissions[-1] for each in arrays):
            self._idle_since = now

    def _result(self, shape: tuple[int, ...], size: int, dtype: mx.Dtype) -> mx.array:
        if size > _LARGEST_READ:
            return mx.zeros(shape, dtype)
        if mx.issubdtype(dtype, mx.floating):
            return mx.array(self._random.uniform(0.1, 4, shape), dtype)  # as entropies, these never settle
        return mx.array((LARGEST_INTEGER ** self._random.random(shape)).astype(np.int32), dtype)


def _one_node(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return mx.contiguous(x)  # which `mx.compile` fuses with nothing


def _attend(queries: mx.array, keys: mx.array, values: mx.array, **_: Any) -> mx.array:
    return mx.depends(queries, [keys, values])
