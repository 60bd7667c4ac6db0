"""A layer's work before and after attention, compiled. Python then makes two calls where it would make hundreds.

Attention itself stays outside, since its shapes change with every token. So nothing is traced again as a text grows.
"""

import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .attention import Attention
from .products import Joined, current_join
from .segments import Layout

# The layouts that are compiled: up to so many segments of one kind, and of one of these widths. Compiling one takes as
# long as building several passes, so the others are built each time. No row is added to fit: it would read experts.
COMPILED_WIDTHS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
MAX_COMPILED_SEGMENTS = 16


class Stages(NamedTuple):
    """Of one layer, for one layout."""

    before_attention: Callable[[mx.array, mx.array], list[list[mx.array]]]
    attention: Attention
    after_attention: Callable[[mx.array, list[mx.array]], mx.array]


def repeats(layout: Layout) -> bool:
    """Whether it is one of the few layouts that pass after pass has."""
    (_, width), *others = set(layout.shapes)
    is_uniform = not others and isinstance(layout.is_causal, bool)
    return is_uniform and width in COMPILED_WIDTHS and len(layout.shapes) <= MAX_COMPILED_SEGMENTS


class CompiledLayers(threading.local):
    """Each thread has its own, as MLX keeps its traces.

    Layers that are built alike share a trace, which takes their weights as inputs. One for each layer would be
    slower to make, and slower to call.
    """

    def __init__(self) -> None:
        self._identity: object = None
        self._by_layout: dict[Layout, Sequence[Stages]] = {}
        self._layers: dict[int, tuple[dict[str, mx.array], str]] = {}  # their weights and settings, by id
        self._traces: dict[Hashable, Callable[..., Any]] = {}

    def get(self, identity: object, layout: Layout, make: Callable[[Layout], Sequence[Stages]]) -> Sequence[Stages]:
        """`identity` changes with the weights. `make` gives every layer's stages, if they are not here yet."""
        if identity is not self._identity:
            self._identity, self._by_layout, self._layers, self._traces = identity, {}, {}, {}
        if (stages := self._by_layout.get(layout)) is None:
            stages = self._by_layout[layout] = make(layout)
        return stages

    def half(self, layer: nn.Module, method: str, layout: Layout) -> Callable[..., Any]:
        """What `method`, "before_attention" or "after_attention", does with this layout."""
        if id(layer) not in self._layers:
            self._layers[id(layer)] = _weights(layer), _settings(layer)
        weights, settings = self._layers[id(layer)]
        paths = tuple(path for path in weights if _half_that_reads(path) == method)

        def run(given: list[mx.array], *inputs: Any) -> Any:
            by_path = dict(zip(paths, given, strict=True))
            twin = _with_weights(layer, lambda path, _: by_path.get(path, "a weight of the other half"))
            return getattr(twin, method)(layout, *inputs)

        trace = self._traces.setdefault((method, layout, paths, settings), mx.compile(run))
        return partial(trace, [weights[path] for path in paths])


def _half_that_reads(path: str) -> str:
    is_early = path.startswith(("input_layernorm.", "self_attn.")) and not path.startswith("self_attn.o_proj.")
    return "before_attention" if is_early else "after_attention"


def _weights(layer: nn.Module) -> dict[str, mx.array]:
    by_path: dict[str, mx.array] = {}
    _with_weights(layer, by_path.setdefault)
    return by_path


def _with_weights(module: nn.Module, change: Callable[[str, mx.array], Any], path: str = "") -> nn.Module:
    """A copy in which each array that it computes with is `change(its path, it)`."""
    twin, joined = copy.copy(module), current_join(module)
    for name, member in module.items():
        if isinstance(member, mx.array):
            twin[name] = change(path + name, member)
        elif isinstance(member, nn.Module) and not (joined and name in module.joinable):
            twin[name] = _with_weights(member, change, f"{path}{name}.")
    if joined:
        twin.joined = copy.copy(joined)
        twin.joined.linear = _with_weights(joined.linear, change, f"{path}joined.")
    return twin


def _settings(layer: nn.Module) -> str:
    """All but its arrays, such as its window, its bits and an adapter's scale. MLX itself compares their shapes."""
    described = []
    for path, module in layer.named_modules():
        members = (vars(module) | module).items()
        own = {name: each for name, each in members if not isinstance(each, (mx.array, nn.Module, Joined))}
        described.append((path, type(module), own))
    return repr(described)
