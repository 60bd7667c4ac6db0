"""The update of the weights from a gradient, and the state that a checkpoint keeps of it."""

import mlx.core as mx
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten, tree_map_with_path

from .gradients import Arrays
from .recipe import BETAS, MAX_GRADIENT_NORM, Recipe


class Optimizer:
    """AdamW. With `muon`, the projections take orthogonalized steps instead."""

    def __init__(self, recipe: Recipe, weights: Arrays, hidden_size: int) -> None:
        self._recipe = recipe
        matrices = [name for name in weights if recipe.optimizer == "muon" and _is_projection(name, weights[name])]
        adam = optimizers.AdamW(0.0, list(BETAS), weight_decay=recipe.weight_decay, bias_correction=True)
        # With this factor, a step of Muon's is about as large as one of AdamW's.
        self._groups = [
            (adam, [name for name in weights if name not in matrices], 1.0),
            (optimizers.Muon(0.0, weight_decay=recipe.weight_decay), matrices, 0.2 * hidden_size**0.5),
        ]
        for optimizer, names, _ in self._groups:
            optimizer.init({name: weights[name] for name in names})

    def step(self, weights: Arrays, gradients: Arrays, steps_done: int) -> Arrays:
        gradients, _ = optimizers.clip_grad_norm(gradients, MAX_GRADIENT_NORM)
        updated: Arrays = {}
        for optimizer, names, factor in self._groups:
            optimizer.learning_rate = self._recipe.rate(steps_done) * factor
            updated |= optimizer.apply_gradients({name: gradients[name] for name in names}, weights)
        mx.eval(updated, self.state)
        return updated

    @property
    def state(self) -> Arrays:
        return dict(tree_flatten([optimizer.state for optimizer, _, _ in self._groups], ".optimizer"))

    def restore(self, state: Arrays) -> None:
        for index, (optimizer, _, _) in enumerate(self._groups):
            optimizer.state = tree_map_with_path(
                lambda name, _: state[name], optimizer.state, path=f"optimizer.{index}"
            )


def _is_projection(name: str, weight: mx.array) -> bool:
    return weight.ndim == 2 and name.endswith("_proj.weight")
