"""A batch's losses and gradients: in one graph, or layer by layer to save memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..model.transformer import Network
from .batches import PassRows, TrainingBatch
from .loss import chunks, condition, cross_entropy, embed, run_layer, run_passes

Arrays = dict[str, mx.array]

_TABLE = "embed_tokens"


def trainable(network: Network) -> Arrays:
    return dict(tree_flatten(network.trainable_parameters()))


def set_weights(network: Network, weights: Arrays) -> None:
    if weights:
        network.update(tree_unflatten(list(weights.items())))


def in_one_graph(network: Network, batch: TrainingBatch) -> tuple[mx.array, Arrays]:
    """The next-token loss and the canvas loss, and the gradient of their sum."""

    def objective(_: tuple[()]) -> tuple[mx.array, mx.array]:
        last = run_passes(network, batch, stepwise=False).hidden[-1]
        losses = mx.stack(
            [cross_entropy(network, *pair) for pair in zip(last, (batch.causal, batch.canvas), strict=True)]
        )
        return losses.sum(), losses

    (_, losses), gradients, _ = _differentiate(network, trainable(network), objective, ())
    mx.eval(losses, gradients)
    return losses, gradients


def layer_by_layer(network: Network, batch: TrainingBatch) -> tuple[mx.array, Arrays]:
    """The same, holding the temporaries of one layer or of one chunk of logits at a time.

    `mx.checkpoint` would leave the order of evaluation, and so the peak, to MLX.
    """
    first, conditioning, hidden = run_passes(network, batch, stepwise=True)
    backward = _Backward(network)
    pairs = zip(hidden.pop(), (batch.causal, batch.canvas), strict=True)
    losses, cotangents = zip(*(backward.through_head(x, rows) for x, rows in pairs), strict=True)
    for index in reversed(range(len(hidden))):
        layer = partial(run_layer, network, index, stacks=batch.stacks)
        cotangents = backward.through(layer, hidden.pop(), cotangents, f".layers.{index}.")
    given = () if conditioning is None else (conditioning,)
    cotangents = backward.through(
        lambda given: embed(network, batch, *given), given, cotangents, _TABLE, "conditioning"
    )
    if first is not None and any(_TABLE in name for name in backward.gradients):
        for chunk in chunks(network, first.shape[0]):
            backward.through(lambda x: [condition(network, x)], first[chunk], [cotangents[0][chunk]], _TABLE)
    return mx.stack(list(losses)), backward.gradients


class _Backward:
    """Adds up the weights' gradients while it goes back through the model. Each call evaluates what it returns."""

    def __init__(self, network: Network) -> None:
        self._model = network
        self._weights = trainable(network)
        self.gradients = {name: mx.zeros_like(weight) for name, weight in self._weights.items()}

    def through_head(self, x: mx.array, rows: PassRows) -> tuple[mx.array, mx.array]:
        losses, cotangents = [], []
        for chunk in chunks(self._model, x.shape[0]):
            objective = partial(cross_entropy, self._model, rows=rows, chunk=chunk)
            loss, cotangent = self._add(objective, x[chunk], _TABLE, "decoder.norm.")
            losses.append(loss)
            cotangents.append(cotangent)
        return mx.stack(losses).sum(), mx.concatenate(cotangents)

    def through(self, stage: Callable[[Any], Sequence[mx.array]], inputs: Any, cotangents: Any, *parts: str) -> Any:
        def objective(inputs: Any) -> mx.array:
            return mx.stack([(y * dy).sum() for y, dy in zip(stage(inputs), cotangents, strict=True)]).sum()

        return self._add(objective, inputs, *parts)[1]

    def _add(self, objective: Callable[[Any], mx.array], inputs: Any, *parts: str) -> tuple[mx.array, Any]:
        """`objective` uses the weights that have one of `parts` in their name."""
        weights = {name: weight for name, weight in self._weights.items() if any(part in name for part in parts)}
        value, gradients, cotangents = _differentiate(self._model, weights, objective, inputs)
        self.gradients |= {name: self.gradients[name] + gradient for name, gradient in gradients.items()}
        mx.eval(value, cotangents, [self.gradients[name] for name in weights])
        return value, cotangents


def _differentiate(
    network: Network, weights: Arrays, objective: Callable[[Any], Any], inputs: Any
) -> tuple[Any, Arrays, Any]:
    """The objective's value, and its gradients for `weights` and for `inputs`."""

    def traced(arguments: tuple[Arrays, Any]) -> Any:
        set_weights(network, arguments[0])
        return objective(arguments[1])

    try:
        value, (for_weights, for_inputs) = mx.value_and_grad(traced)((weights, inputs))
    finally:
        set_weights(network, weights)
    return value, for_weights, for_inputs
