"""Whether two variants compute the same, part by part.

From end to end they need not, in 16 bits: rounding sends a token to another expert, and later layers spread that.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.transformer import Network
from ..shared.shadowing import shadowed
from .passes import PASSES, TimedPass

# On the relative error of each part's output, the median over rows.
BOUNDS = {"float32": 1e-4, "float16": 0.004, "bfloat16": 0.03}

Outputs = Mapping[object, np.ndarray]


def run_apart(network: Network, timed_on: str) -> tuple[TimedPass, Outputs]:
    """Every layer and the head start from the stack's input, and the sampler from logits that are always the same."""
    seen: defaultdict[object, list[mx.array]] = defaultdict(list)
    run_layer, head = network.run_layer, network.head

    def layer_alone(index: int, x: mx.array, *rest: Any) -> tuple[mx.array, Any]:
        output, blocks = run_layer(index, x, *rest)
        seen[index, len(x) == 1].append(output)  # a single token runs other kernels
        return x, blocks

    def head_alone(hidden: mx.array) -> mx.array:
        seen["head", len(hidden) == 1].append(logits := head(hidden))
        spread = mx.linspace(5, 10, len(hidden))[:, None]  # from unsure rows to sure ones
        return (spread * mx.random.normal(logits.shape, key=mx.random.key(0))).astype(mx.bfloat16).astype(logits.dtype)

    with shadowed(network, "run_layer", layer_alone), shadowed(network, "head", head_alone):
        work = PASSES[timed_on](network)
        seen.clear()  # the context's prefill
        seen.update({name: [output] for name, output in work.check().items()})
    return work, {part: _as_numpy(mx.concatenate(outputs)) for part, outputs in seen.items()}


def largest_error(ours: Outputs, plain: Outputs) -> float:
    errors = []
    for part, expected in plain.items():
        by_row = np.linalg.norm(ours[part] - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
        errors.append(np.median(by_row) if np.isfinite(by_row).all() else np.inf)
    return float(max(errors))


def _as_numpy(array: mx.array) -> np.ndarray:
    mx.eval(wide := array.astype(mx.float32))  # here a kernel that fails raises; inside numpy it may end the process
    return np.array(wide)
