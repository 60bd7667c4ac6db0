"""Counts the work in a lazy MLX graph from its export, so that full-size shapes cost neither memory nor time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

_PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM"}
_VIEWS = {"Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Transpose", "Unflatten"}
_VIEWS |= {"StopGradient"}
_POINTWISE = {"Abs", "Add", "AsType", "Divide", "Exp", "Log", "Maximum", "Minimum", "Multiply", "Negative", "Select"}
_POINTWISE |= {"Sqrt", "Square", "Subtract", "Tanh"}
_PICKS = {"Gather", "GatherAxis", "Slice"}  # they read only what they write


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


class Graph(NamedTuple):
    inputs: list[Array]
    nodes: list[Node]  # those that depend on the inputs, which leaves out the making of lazy weights
    makers: dict[str, Node]  # of every array

    def named(self, *names: str) -> list[Node]:
        return [node for node in self.nodes if node.name in names]

    def gflop(self) -> float:
        return sum(2 * node.outputs[0].size * node.inputs[0].shape[-1] for node in self.named(*_PRODUCTS)) / 1e9

    def copied_bytes(self, arrays: Sequence[Array]) -> int:
        """How much of `arrays`, or of views of them, goes into anything but a product."""
        views, copied = {array.name for array in arrays}, 0
        for node in self.nodes:
            touched = [array for array in node.inputs if array.name in views]
            if touched and node.name in _VIEWS and node.inputs[0] in touched:
                views.add(node.outputs[0].name)
            elif node.name not in _PRODUCTS:
                copied += sum(array.nbytes for array in touched)
        return copied

    def traffic_bytes(self, is_wide: Callable[[Array], bool]) -> int:
        """Reads and writes of wide arrays. A pointwise chain is one kernel for each result that something needs."""
        base = {array.name: array for array in self.inputs}  # what a view looks at
        pending: dict[str, set[Array]] = {}  # a pointwise result not yet stored, and the stored arrays that it reads
        total = 0
        for node in self.nodes:
            inputs = [base[array.name] for array in node.inputs if array.name in base]
            result = node.outputs[0]
            if node.name in _VIEWS:
                base[result.name] = base.get(node.inputs[0].name, Array(result.name, (), result.dtype))
                continue
            base |= {array.name: array for array in node.outputs}
            if node.name in _POINTWISE:
                pending[result.name] = set().union(*(pending.get(array.name, {array}) for array in inputs))
                continue
            for array in filter(is_wide, inputs):
                if array.name in pending:
                    total += array.nbytes + sum(each.nbytes for each in pending.pop(array.name) if is_wide(each))
                total += min(array.nbytes, result.nbytes) if node.name in _PICKS else array.nbytes
            total += sum(array.nbytes for array in node.outputs if is_wide(array))
        return total


def trace(function: Callable[..., Any], *inputs: mx.array) -> Graph:
    """Fails if `function` reads a value, so a traced function has no host sync."""
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, *inputs)

    def arrays(described: Sequence[Any]) -> list[Array]:
        return [Array(name, tuple(shape), dtype) for name, shape, dtype in described]

    graph = Graph([array for event in events if event["type"] == "inputs" for array in arrays(event["inputs"])], [], {})
    live = {array.name for array in graph.inputs}
    for event in (event for event in events if event["type"] == "primitive"):
        node = Node(event["name"], arrays(event["inputs"]), arrays(event["outputs"]), event["arguments"])
        graph.makers.update({array.name: node for array in node.outputs})
        if any(array.name in live for array in node.inputs):
            live.update(array.name for array in node.outputs)
            graph.nodes.append(node)
    return graph
