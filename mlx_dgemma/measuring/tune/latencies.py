"""The latency of a pass by its rows, for the whole model."""

from collections.abc import Callable

import numpy as np

from ...config.tuning import Latencies
from ...model.transformer import Network
from . import passes
from .clock import time_in_turn

CAUSAL_ROWS, CANVAS_ROWS = (1, 2, 4, 8, 16, 32), (64, 128, 256)
_SECONDS = 2.0


def measure_latencies(network: Network, all_layers: int, progress: Callable[[str], None]) -> Latencies:
    """The layers that `model` lacks are taken to cost what its own do. The head and the sampler count once."""
    missing = all_layers / len(network.config.text.layers) - 1
    ms = []
    for rows in (*CAUSAL_ROWS, *CANVAS_ROWS):
        progress(f"the latency of {rows} row{'s' * (rows > 1)}")
        cache = passes.context(network, passes.CONTEXT)
        if rows in CAUSAL_ROWS:
            other = passes.context(network, passes.CONTEXT)  # two passes that went on from one cache would copy it
            runs = [passes.causal_pass(network, cache, rows).run, passes.causal_layers(network, other, rows)]
        else:
            runs = [passes.canvas_step(network, cache, rows).run, passes.canvas_layers(network, cache, rows)]
        whole, layers = time_in_turn(runs, _SECONDS)
        ms.append(whole + missing * layers)
    # Noise only adds time, so a pass costs at most what any wider one did.
    return Latencies([*CAUSAL_ROWS, *CANVAS_ROWS], np.minimum.accumulate(ms[::-1])[::-1].tolist())
