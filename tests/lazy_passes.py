"""A network's two kinds of pass, alone and without an engine."""

from mlx_dgemma.model.segments import CanvasSegment, CausalSegment


def extend(network, cache, tokens):
    """The cache after a causal pass."""
    return network.forward(network.embed(tokens), [CausalSegment(cache, tokens.size, keys_only=True)]).extended(0)


def predict(network, cache, canvas):
    """A canvas's logits in its first step, before the softcap."""
    passed = network.forward(network.embed_canvas(canvas, None), [CanvasSegment(cache, canvas.size)])
    return network.head(passed.hidden)
