"""How low-rank updates join a model."""

from collections.abc import Mapping

import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..model.products import Adapted
from ..model.transformer import Network
from .checkpoint import VISION_PREFIXES
from .factors import Update


def attach_updates(network: Network, updates: Mapping[str, Update]) -> None:
    """By the paths of the projections. One for the vision tower makes it load now."""
    for_tower = {path: update for path, update in updates.items() if path.startswith(VISION_PREFIXES)}
    _adapt(network, {path: update for path, update in updates.items() if path not in for_tower})
    if for_tower:
        _adapt(network.vision(), for_tower)
    network.identity = object()


def _adapt(tree: nn.Module, updates: Mapping[str, Update]) -> None:
    modules: dict[str, nn.Module] = dict(tree.named_modules())
    adapted = [(path, Adapted(modules[path], *update)) for path, update in sorted(updates.items())]
    if adapted:
        tree.update_modules(tree_unflatten(adapted))
