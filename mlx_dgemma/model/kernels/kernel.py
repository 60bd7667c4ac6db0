"""Metal source that stands in for a plain graph, once it has given that graph's results on this machine."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ...system import cpu

log = logging.getLogger(__name__)

SIMD_WIDTH = 32
# Metal allows up to 1,024 threads in a threadgroup, but fewer for source that needs many registers.
MAX_THREADS = 256

P = ParamSpec("P")
R = TypeVar("R")


def runs_metal() -> bool:
    return mx.metal.is_available() and not cpu.is_in_use()


def are_on() -> bool:
    return runs_metal() and are_allowed()


@functools.cache
def are_allowed() -> bool:
    return os.environ.get("MLX_DGEMMA_KERNELS") != "0"


class Shader:
    """One dispatch. `source` is a function's body, as for `mx.fast.metal_kernel`; `T` is the first input's type.

    An input of under 8 elements arrives in the constant address space, so take pointers into inputs with `auto`.
    """

    def __init__(self, name: str, inputs: str, outputs: str, source: str, header: str = "") -> None:
        self.name = name
        self._launch: Any = mx.fast.metal_kernel(name, inputs.split(), outputs.split(), source, header)

    def __call__(
        self,
        *inputs: mx.array,
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
        groups: tuple[int, int],
        threads: int,
    ) -> list[mx.array]:
        """Runs a grid of `groups` threadgroups, each of `threads` threads."""
        assert threads % SIMD_WIDTH == 0 and threads <= MAX_THREADS
        return self._launch(
            inputs=list(inputs),
            template=[("T", inputs[0].dtype)],
            grid=(groups[0] * threads, groups[1], 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[shape for shape, _ in outputs],
            output_dtypes=[dtype for _, dtype in outputs],
        )


class Kernel(Generic[P, R]):
    """Two functions with the same arguments and results: `plain` of MLX's operations, and `metal` of shaders.

    `examples` gives arguments for a type. MLX builds a shader anew for each mix of small and large inputs, so they
    must have every mix that the model gives: tests/test_kernel_signatures.py lists those.
    """

    def __init__(
        self,
        name: str,
        plain: Callable[P, R],
        metal: Callable[P, R],
        examples: Callable[[mx.Dtype], Iterable[Sequence[Any]]],
    ) -> None:
        self.name, self.plain, self.metal, self.examples = name, plain, metal, examples
        self._passed: set[mx.Dtype] = set()
        self._failed = False
        self._lock = threading.Lock()

    def __call__(self, wanted: bool, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The first of `args` is an array of the model's type."""
        first: Any = args[0]
        return (self.metal if wanted and self.is_usable(first.dtype) else self.plain)(*args, **kwargs)

    def is_usable(self, dtype: mx.Dtype) -> bool:
        if not are_on():
            return False
        if dtype in self._passed:
            return not self._failed
        with self._lock:
            if not self._failed and dtype not in self._passed:
                if fault := self.find_fault(dtype):
                    log.warning("The %s kernel is off, and MLX's own operations run instead: %s", self.name, fault)
                    self._failed = True
                else:
                    self._passed.add(dtype)
            return not self._failed

    def find_fault(self, dtype: mx.Dtype) -> str | None:
        # The plain graph rounds after each operation, and recent GPUs multiply float32 with 10 bits too.
        tolerance = 4e-2 if dtype == mx.bfloat16 else 1e-2
        for arguments in self.examples(dtype):
            try:
                found = _as_numpy(self.metal(*arguments))  # type: ignore[call-arg]
            except (RuntimeError, ValueError) as error:
                return f"it does not build or run here ({' '.join(str(error).split())[:300]})."
            expected = _as_numpy(self.plain(*arguments))  # type: ignore[call-arg]
            if not all(_agree(*pair, tolerance) for pair in zip(found, expected, strict=True)):
                return "its results differ from theirs."
        return None


def _as_numpy(results: Any) -> list[np.ndarray]:
    arrays = [leaf for _, leaf in tree_flatten(results) if isinstance(leaf, mx.array)]
    arrays = [each.astype(mx.float32) if mx.issubdtype(each.dtype, mx.floating) else each for each in arrays]
    mx.eval(arrays)  # here a failed build raises; inside numpy's buffer protocol it may end the process
    return [np.array(each) for each in arrays]


def _agree(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    allowed = tolerance if expected.dtype == np.float32 else 0
    return found.shape == expected.shape and np.allclose(found, expected, allowed, allowed, equal_nan=True)
