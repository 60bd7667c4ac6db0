"""How low-rank updates join a model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..config.tuning import Variants
from ..model.cache import Block
from ..model.products import Adapted
from ..model.segments import Segment, causal_rows
from ..model.transformer import Layer, Network
from .checkpoint import VISION_PREFIXES
from .factors import Update


def attach_updates(network: Network, updates: Mapping[str, Update]) -> None:
    """By the paths of the projections. One for the vision tower makes it load now."""
    for_tower = {path: update for path, update in updates.items() if path.startswith(VISION_PREFIXES)}
    _adapt(network, {path: update for path, update in updates.items() if path not in for_tower})
    if for_tower:
        _adapt(network.vision(), for_tower)
    for layer in network.decoder.layers:
        if any(isinstance(module, _AdaptedByPass) for module in layer.modules()):
            layer.__class__ = _LayerByPass
    network.identity = object()


def _adapt(tree: nn.Module, updates: Mapping[str, Update]) -> None:
    modules: dict[str, nn.Module] = dict(tree.named_modules())
    adapted = [
        (path, Adapted(modules[path], a, b, scale) if rank is None else _AdaptedByPass(modules[path], a, b, rank))
        for path, (a, b, scale, rank) in sorted(updates.items())
    ]
    if adapted:
        tree.update_modules(tree_unflatten(adapted))


class _AdaptedByPass(Adapted):
    def __init__(self, linear: nn.Module, lora_a: mx.array, lora_b: mx.array, causal_rank: int) -> None:
        super().__init__(linear, lora_a, lora_b, 1.0)
        self._is_causal = mx.array([rank < causal_rank for rank in range(len(lora_b))])

    def for_rows(self, is_causal: mx.array) -> Adapted:
        """Its scale is 1 for the ranks of each row's own pass, and 0 for the others."""
        scale: Any = is_causal == self._is_causal
        return Adapted(self.linear, self.lora_a, self.lora_b, scale)


class _LayerByPass(Layer):
    """A projection does not know its rows' segments, so the layer tells it, on a shallow copy of itself."""

    def __call__(
        self, x: mx.array, segments: Sequence[Segment], scalar: mx.array, variants: Variants
    ) -> tuple[mx.array, list[Block]]:
        is_causal, layer = mx.array(causal_rows(segments)), copy.copy(self)
        for name in ("self_attn", "mlp", "router"):
            layer[name] = copy.copy(self[name])
            for key, module in self[name].items():
                if isinstance(module, _AdaptedByPass):
                    layer[name][key] = module.for_rows(is_causal)
        return Layer.__call__(layer, x, segments, scalar, variants)
