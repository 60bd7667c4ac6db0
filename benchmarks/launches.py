"""The kernels that MLX's Metal backend launches for a graph, each with its arithmetic and the bytes that it moves.

A kernel reads each input once and writes each output once. Where MLX splits one product or reduction to fill the
GPU, that still counts as one kernel.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .graph import PRODUCTS, VIEWS, Array, Graph, Node

VOCAB = 262_144
KINDS = ("weights", "cache", "wide", "other")  # of arrays; wide ones hold whole rows of the vocabulary

_PICKS = {"DynamicSlice", "Gather", "GatherAxis"}
# Shaders that only pick from the logits: how many they read for each element of their first output. A test counts it.
_PICKING_SHADERS = {"sum_rows": 1024, "likeliest": 33}
_UPDATES = {"DynamicSliceUpdate": 1, "SliceUpdate": 1, "Scatter": -1, "ScatterAxis": -1}  # which input is written
_SORTS = {"ArgPartition", "ArgSort", "Partition", "Sort"}
_BY_ROW = {"Dequantize", "LogSumExp", "RMSNorm", "Softmax"}  # these copy an input that has gaps
_SORT_BLOCK = 2048


class Launch(NamedTuple):
    name: str
    node: Node
    flop: int
    moved: Counter[str]  # bytes read and written, by kind


@dataclass(frozen=True)
class Cost:
    kernels: float = 0
    gflop: float = 0
    weights: float = 0  # this and the next three are GB
    cache: float = 0
    wide: float = 0
    other: float = 0

    @classmethod
    def of(cls, launches: Iterable[Launch]) -> "Cost":
        each = [(1, launch.flop / 1e9, *(launch.moved[kind] / 1e9 for kind in KINDS)) for launch in launches]
        return cls(*map(sum, zip(*each, strict=True)))

    @property
    def not_weights(self) -> float:
        return self.cache + self.wide + self.other

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __truediv__(self, count: float) -> "Cost":
        return Cost(*(value / count for value in vars(self).values()))


def cost(graph: Graph) -> Cost:
    return Cost.of(launches(graph))


def cost_by_part(graph: Graph) -> dict[str, Cost]:
    found = launches(graph)
    parts = dict.fromkeys(launch.node.part for launch in found)
    return {part: Cost.of(launch for launch in found if launch.node.part == part) for part in parts}


def launches(graph: Graph) -> list[Launch]:
    memory = _Memory(graph)
    return [launch for node in graph.nodes for launch in memory.run(node)]


class _View(NamedTuple):
    buffer: Array
    kind: str
    layout: np.ndarray  # has the view's shape and strides, in elements, and no data

    @property
    def nbytes(self) -> int:
        """What a broadcast repeats is read once."""
        sizes = (size for size, stride in zip(self.layout.shape, self.layout.strides, strict=True) if stride)
        return math.prod(sizes) * self.buffer.dtype.size

    @property
    def has_gaps(self) -> bool:
        """Whether it is anything but a dense block, with its axes in any order and its rows in one piece."""
        ordered = self.layout.transpose(np.argsort(self.layout.strides)[::-1])
        return not (ordered.flags.c_contiguous and self.has_whole_rows())

    def has_whole_rows(self, axis: int = -1) -> bool:
        return self.layout.ndim == 0 or self.layout.shape[axis] == 1 or self.layout.strides[axis] == 1


def _stored(array: Array, kind: str) -> _View:
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape))]
    return _View(array, kind, as_strided(np.empty(1, np.uint8), array.shape, strides, writeable=False))


class _Memory:
    """Follows where each array lies, since that decides which operations copy."""

    def __init__(self, graph: Graph) -> None:
        self.views = {array.name: _stored(array, "weights") for array in graph.weights}
        self.views |= {array.name: _stored(array, "cache") for array in graph.cache}
        self.readers = Counter(array.name for node in graph.nodes for array in node.inputs)
        self.readers.update(array.name for array in graph.outputs)

    def view(self, array: Array) -> _View:
        return self.views.get(array.name) or self.store(array, [])

    def store(self, array: Array, sources: list[_View]) -> _View:
        wide = VOCAB in array.shape or any(each.kind == "wide" and each.layout.size <= array.size for each in sources)
        self.views[array.name] = _stored(array, "wide" if wide and array.size >= VOCAB else "other")
        return self.views[array.name]

    def run(self, node: Node) -> Iterator[Launch]:
        inputs = [self.view(array) for array in node.inputs]

        def launch(name: str, *moved: _View | tuple[str, int], flop: int = 0) -> Launch:
            total: Counter[str] = Counter()
            for each in moved:
                total.update({each.kind: each.nbytes} if isinstance(each, _View) else dict([each]))
            return Launch(name, node, flop, total)

        if self.look(node, inputs):
            return
        for index in _copied_inputs(node, inputs):
            source = inputs[index]
            inputs[index] = _stored(node.inputs[index], "wide" if source.kind == "wide" else "other")
            yield launch(f"Copy for {node.name}", source, inputs[index])
        outputs = [self.store(array, inputs) for array in node.outputs]
        result = outputs[0]
        if node.name == "Concatenate":
            for array, source in zip(node.inputs, inputs, strict=True):
                yield launch(node.name, source, (result.kind, array.nbytes))
        elif node.name in _PICKS:
            yield launch(node.name, (inputs[0].kind, min(inputs[0].nbytes, result.nbytes)), *inputs[1:], result)
        elif each_reads := _picked_logits(node):
            picked = (inputs[0].kind, each_reads * node.outputs[0].size * node.inputs[0].dtype.size)
            yield launch(node.name, picked, *inputs[1:], *outputs)
        elif node.name in _UPDATES:
            if self.may_overwrite(node.inputs[0]):
                result = self.views[result.buffer.name] = result._replace(kind=inputs[0].kind)
            else:
                yield launch(f"Copy for {node.name}", inputs[0], result)
            yield launch(node.name, *inputs[1:], (result.kind, node.inputs[_UPDATES[node.name]].nbytes))
        elif node.name in _SORTS and (size := node.inputs[0].shape[node.arguments[-1]]) > _SORT_BLOCK:
            # Blocks are sorted, then merged in pairs, with values and indices; the result is copied out.
            both = (inputs[0].kind, inputs[0].nbytes + 4 * inputs[0].layout.size)
            yield launch(node.name, inputs[0], both)
            for _ in range(math.ceil(math.log2(size / _SORT_BLOCK))):
                yield from (launch(node.name), launch(node.name, both, both))
            yield launch(node.name, result, result)
        elif node.name in ("GatherMM", "GatherQMM"):
            experts = node.inputs[1].shape[0]
            share = min(node.inputs[-1].size, experts) / experts
            tables = ((each.kind, int(each.nbytes * share)) for each in inputs[1:-2])
            yield launch(node.name, inputs[0], *tables, inputs[-1], result, flop=_flop(node))
        else:
            yield launch(_label(node), *inputs, *outputs, flop=_flop(node))
            if node.name == "Attention" and node.inputs[0].shape[2] <= 8 and node.inputs[1].shape[2] >= 1024:
                yield launch(node.name)  # few queries over many keys take two passes

    def look(self, node: Node, inputs: list[_View]) -> bool:
        """Whether `node` only makes views, which it then records."""
        if node.name == "Contiguous":
            # It also copies a small part of a large buffer, to let go of the rest.
            if not inputs[0].layout.flags.c_contiguous or inputs[0].buffer.nbytes > inputs[0].nbytes + 16_384:
                return False
        elif node.name not in VIEWS:
            return False
        for index, array in enumerate(node.outputs):
            source = inputs[index if node.name == "Depends" else 0]
            if node.name == "View":
                self.views[array.name] = _stored(array, source.kind)
            elif (layout := _layout(node, source.layout, array.shape)) is None:
                return False
            else:
                self.views[array.name] = source._replace(layout=layout)
        return True

    def may_overwrite(self, array: Array) -> bool:
        """MLX updates in place given the only reference. A graph cannot show those that Python holds to a cache."""
        view = self.view(array)
        return self.readers[array.name] == self.readers[view.buffer.name] == 1 and not view.has_gaps


def _layout(node: Node, source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """None where a view cannot give this shape."""
    if node.name == "Broadcast":
        return np.broadcast_to(source, shape)
    if node.name == "Transpose":
        return source.transpose(node.arguments[0])
    if node.name in ("Slice", "Split"):
        steps = node.arguments[2] if node.name == "Slice" else [1] * source.ndim
        return as_strided(source, shape, [stride * step for stride, step in zip(source.strides, steps, strict=True)])
    try:
        return source.reshape(shape, copy=False)
    except ValueError:
        return None


def _copied_inputs(node: Node, inputs: list[_View]) -> list[int]:
    if node.name in _BY_ROW:
        return [0] if inputs[0].has_gaps else []
    if node.name == "Matmul":
        return [index for index, each in enumerate(inputs) if not (each.has_whole_rows() or each.has_whole_rows(-2))]
    if node.name == "Attention":
        return [index for index, each in enumerate(inputs[:3]) if not each.has_whole_rows()]
    if node.name in ("QuantizedMatmul", "GatherQMM"):
        matrices = inputs[0].layout[(0,) * (inputs[0].layout.ndim - 2)]
        return [] if matrices.flags.c_contiguous else [0]
    if node.name == "CustomKernel" and node.arguments[10]:  # ensure_row_contiguous
        return [index for index, each in enumerate(inputs) if not each.layout.flags.c_contiguous]
    return []


def _picked_logits(node: Node) -> int:
    name = node.arguments[0] if node.name == "CustomKernel" else ""
    return next((count for shader, count in _PICKING_SHADERS.items() if name.startswith(f"custom_kernel_{shader}_")), 0)


def _flop(node: Node) -> int:
    if node.name == "Attention":
        return 4 * node.inputs[0].size * node.inputs[1].shape[2]
    return 2 * node.outputs[0].size * node.inputs[0].shape[-1] if node.name in PRODUCTS else 0


def _label(node: Node) -> str:
    return f"Copy for {node.name}" if node.name in VIEWS else node.name
