"""The graph that Metal gets for a function, exported and never evaluated, so that full-size shapes cost nothing.

Where MLX's CPU backend would build another graph, a stand-in takes the place of Metal's kernel. This file and
`launches.py` also run in mlx-vlm's environment, so they import nothing of ours.
"""

import functools
import io
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

OTHER_PART = "norms and residuals"
VIEWS = {"Broadcast", "Copy", "Depends", "ExpandDims", "Flatten", "Part", "Reshape", "Slice", "Split", "Squeeze"}
VIEWS |= {"StopGradient", "Transpose", "Unflatten", "View"}
PRODUCTS = {"AddMM", "GatherMM", "GatherQMM", "Matmul", "QuantizedMatmul"}

COMPILED = type(mx.compile(mx.negative))
_PACKAGES = ("mlx.nn", "mlx_dgemma", "mlx_lm", "mlx_vlm")
_STAND_IN = re.compile(r"custom_kernel_for([A-Z][a-zA-Z]+)(\d*)")
_metal_kernel, _real_attend, _real_dequantize = (
    mx.fast.metal_kernel,
    mx.fast.scaled_dot_product_attention,
    mx.dequantize,
)


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Node(NamedTuple):
    name: str
    inputs: list[Array]
    outputs: list[Array]
    arguments: Sequence[Any]
    part: str


class Graph(NamedTuple):
    nodes: list[Node]
    weights: list[Array]
    cache: list[Array]
    outputs: list[Array]

    def named(self, *names: str) -> list[Node]:
        return [node for node in self.nodes if node.name in names]


def trace(
    function: Callable[..., Any],
    *inputs: mx.array,
    weights: Any = (),
    cache: Any = (),
    parts: Mapping[tuple[Any, str], tuple[str, str | None]] | None = None,
) -> Graph:
    """Fails if `function` reads a value, so a traced function has no host sync.

    `weights` and `cache` are trees of the arrays that it reaches without being given them. `parts` maps a class and
    the name of its method to two parts of the model: the one that starts at its inputs, and the one after its result.
    """
    held = [list({id(array): array for array in arrays_of(tree)}.values()) for tree in (weights, cache)]
    captured = [*held[0], *held[1]]
    originals = [array.astype(array.dtype) for array in captured]
    starts, built = [OTHER_PART], io.StringIO()

    def run(*tracers: mx.array) -> list[mx.array]:
        for array, tracer in zip(captured, tracers, strict=False):
            array[...] = tracer
        results = arrays_of(function(*tracers[len(captured) :]))
        mx.export_to_dot(built, *results)
        return results

    events: list[dict[str, Any]] = []
    try:
        with _stand_ins(), _marking(parts or {}, starts), mx.stream(mx.cpu):
            mx.export_function(events.append, run, *originals, *inputs)
    finally:
        for array, original in zip(captured, originals, strict=True):
            array[...] = original
    given, outputs = (_arrays(next(e for e in events if e["type"] == kind)[kind]) for kind in ("inputs", "outputs"))
    nodes = _read_nodes(events, starts)
    # An export merges operations that repeat each other, and an evaluation does not. Their bytes go uncounted.
    repeats = sum(label not in VIEWS for label in re.findall(r'label ="(.*?)"', built.getvalue()))
    repeats -= sum(node.name not in VIEWS or node.name == "Part" for node in nodes)
    nodes += [Node("Repeat", [], [Array("", (0,), mx.uint8)], (), OTHER_PART)] * repeats
    return Graph(nodes, given[: len(held[0])], given[len(held[0]) : len(captured)], outputs)


def arrays_of(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def _arrays(described: Sequence[Any]) -> list[Array]:
    return [Array(name, tuple(shape), dtype) for name, shape, dtype in described]


def _read_nodes(events: list[dict[str, Any]], starts: list[str]) -> list[Node]:
    """A node belongs to the part that started last among those that it depends on, or else to that of its reader."""
    latest: dict[str, int] = {}
    found = []
    for event in (event for event in events if event["type"] == "primitive"):
        name, inputs, outputs = event["name"], _arrays(event["inputs"]), _arrays(event["outputs"])
        start = max((latest.get(array.name, 0) for array in inputs), default=0)
        if name == "CustomKernel" and (stood_in := _STAND_IN.match(event["arguments"][0])):
            name, start = stood_in[1], int(stood_in[2] or start)
        latest.update((array.name, start) for array in outputs)
        found.append((name, inputs, outputs, event["arguments"]))
    nodes = []
    for name, inputs, outputs, arguments in reversed(found):
        start = latest[outputs[0].name]
        latest.update((array.name, latest.get(array.name) or start) for array in inputs if name != "Part")
        nodes.append(Node(name, inputs, outputs, arguments, starts[start]))
    return nodes[::-1]


def _stand_in(name: str, inputs: Sequence[Any], shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """A node of this name. Under an export, a Metal kernel needs no GPU."""
    arrays = [each for each in inputs if isinstance(each, mx.array)]
    kernel = _metal_kernel(f"for{name}", [f"in{index}" for index in range(len(arrays))], ["out"], "")
    return kernel(inputs=arrays, output_shapes=[shape], output_dtypes=[dtype], grid=(1, 1, 1), threadgroup=(1, 1, 1))[0]


@contextmanager
def _marking(parts: Mapping[tuple[Any, str], tuple[str, str | None]], starts: list[str]) -> Iterator[None]:
    inside = False

    def mark(value: Any, part: str | None) -> Any:
        if part is None or not isinstance(value, mx.array):
            return value
        starts.append(part)
        return _stand_in(f"Part{len(starts) - 1}", [value], value.shape, value.dtype)

    def marked(method: Callable[..., Any], part: str, after: str | None) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return method(*args, **kwargs)
            inside = True
            result = method(*(mark(each, part) for each in args), **kwargs)
            inside = False
            return (mark(result[0], after), *result[1:]) if type(result) is tuple else mark(result, after)

        return call

    with ExitStack() as stack:
        for (owner, name), labels in parts.items():
            stack.enter_context(mock.patch.object(owner, name, marked(getattr(owner, name), *labels)))
        yield


@contextmanager
def _stand_ins() -> Iterator[None]:
    with ExitStack() as stack:
        fast = {"rms_norm": _rms_norm, "rope": _rope, "scaled_dot_product_attention": _attend}
        stack.enter_context(mock.patch.multiple(mx.fast, **fast))
        stack.enter_context(mock.patch.multiple(mx, contiguous=_contiguous, dequantize=_dequantize))
        for module, name, function in compiled_functions():
            stack.enter_context(mock.patch.object(module, name, as_compiled(function)))
        yield


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    dtype = x.dtype if weight is None else mx.result_type(x, weight)
    return _stand_in("RMSNorm", [x.astype(dtype), None if weight is None else weight.astype(dtype)], x.shape, dtype)


def _rope(x: mx.array, dims: int, *, offset: int | mx.array, freqs: mx.array | None = None, **_: Any) -> mx.array:
    whole = x if dims == x.shape[-1] else mx.negative(x)  # Metal copies first where it turns only a part
    return _stand_in("RoPE", [whole, offset, freqs], x.shape, x.dtype)


def _contiguous(x: mx.array) -> mx.array:
    return _stand_in("Contiguous", [x], x.shape, x.dtype)


def _dequantize(*args: Any, **kwargs: Any) -> mx.array:
    like = _real_dequantize(*args, **kwargs)
    return _stand_in("Dequantize", [*args, *kwargs.values()], like.shape, like.dtype)


def _attend(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
    """As MLX 0.32.5 dispatches on an M2. Its fallback is the graph that the CPU gets too."""
    (_, heads, width, head_dim), (_, kv_heads, tokens, _) = queries.shape, keys.shape
    group, mask, forced = heads // kv_heads, options.get("mask"), options.pop("force_fused", False)
    if width > 8:
        fused = head_dim in (64, 80, 128) or (forced and head_dim in (192, 256))
    elif head_dim == 512:
        fused = width == 1 and group == 8 and tokens >= 1024 and not isinstance(mask, mx.array)
    else:
        fused = head_dim in (64, 96, 128, 256) and width * group <= 32 and width <= tokens
    if fused:
        return _stand_in("Attention", [queries, keys, values, mask], queries.shape, queries.dtype)
    if forced:
        raise ValueError(f"An M2 has no fused attention for queries of {queries.shape} and keys of {keys.shape}.")
    return _real_attend(queries, keys, values, **options)


def compiled_functions() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Each module's functions that `mx.compile` made, or that wrap one: the module, the name and the function."""

    def is_compiled(value: Any) -> bool:
        cells = value.__closure__ or () if type(value) is type(is_compiled) else ()
        return any(type(each) is COMPILED for each in (value, *(cell.cell_contents for cell in cells)))

    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    return [(module, name, value) for module in modules for name, value in vars(module).items() if is_compiled(value)]


def as_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A node for each kernel that MLX's own compile pass makes of an element-wise `function`."""
    described: dict[str, tuple[Any, list[tuple[str, list[str], str]]]] = {}
    tracing_thread = threading.current_thread()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not tracing_thread:
            return function(*args, **kwargs)  # from another compiled function, which takes it into its own kernels
        signature = tree_map(_like, (args, kwargs))
        if repr(signature) not in described:
            # An export would inline the function, and compiles differently, but only on its own thread.
            with ThreadPoolExecutor(1) as pool:
                described[repr(signature)] = pool.submit(_compile, function, *signature).result()
        result, primitives = described[repr(signature)]
        known = {f"in{index}": each for index, each in enumerate(arrays_of((args, kwargs)))}
        results = {f"out{index}": each for index, (_, each) in enumerate(tree_flatten([result]))}
        for label, inputs, output in primitives:
            read = [known[name] for name in inputs if name in known]
            if output in known or not read:
                continue
            if label in PRODUCTS:
                raise NotImplementedError(f"Only element-wise functions can be counted, and {function} has a product.")
            if label in VIEWS and output not in results:
                known[output] = read[0]
                continue
            # The description has no types, so a cast inside a chain is taken to widen.
            dtype = mx.float32 if "AsType" in label else mx.result_type(*read)
            like = results.get(output) or _Like(np.broadcast_shapes(*(each.shape for each in read)), dtype)
            known[output] = _stand_in("Compiled", read, like.shape, like.dtype)
        made = (known[name] for name in results)
        return tree_map(lambda _: next(made), result)

    return call


@dataclass(frozen=True)
class _Like:
    shape: tuple[int, ...]
    dtype: mx.Dtype


def _like(value: Any) -> Any:
    return _Like(value.shape, value.dtype) if isinstance(value, mx.array) else value


def _compile(function: Callable[..., Any], *signature: Any) -> tuple[Any, list[tuple[str, list[str], str]]]:
    """The result's shapes, and each primitive's label, inputs and output. A compiled graph exports as DOT only."""
    args, kwargs = tree_map(lambda x: mx.zeros(x.shape, x.dtype) if isinstance(x, _Like) else x, signature)
    result, dot = function(*args, **kwargs), io.StringIO()
    named = {f"in{index}": each for index, each in enumerate(arrays_of((args, kwargs)))}
    mx.export_to_dot(dot, **named, **{f"out{index}": each for index, each in enumerate(arrays_of([result]))})
    return tree_map(_like, result), [
        (label, re.findall(r'"(\w+)" ->', edges), output)
        for label, edges in re.findall(r'\[label ="(.*?)".*?\n(.*?)(?=\[label|\Z)', dot.getvalue(), re.DOTALL)
        for output in re.findall(r'-> "(\w+)"', edges)
    ]
