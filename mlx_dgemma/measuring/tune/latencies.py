"""The latency of a pass by its rows, for the whole model."""

from collections.abc import Callable

import numpy as np

from ...config.tuning import Latencies
from ...model.transformer import Network
from . import passes
from .clock import time_in_turn

CAUSAL_ROWS, CANVAS_ROWS = (1, 2, 4, 8, 16, 32), (64, 128, 256)
_SECONDS = 2.0
_MOST_FOR_HOST = 0.5  # of a token: queueing overlaps the host with the GPU, which at best halves their sum


def measure_latencies(network: Network, all_layers: int, progress: Callable[[str], None]) -> Latencies:
    """The layers that `network` lacks are taken to cost what its own do. The head and the sampler count once."""
    missing = all_layers / len(network.config.text.layers) - 1
    ms = []
    for rows in (*CAUSAL_ROWS, *CANVAS_ROWS):
        progress("the latency of 1 row" if rows == 1 else f"the latency of {rows} rows")
        cache = passes.context(network, passes.CONTEXT)
        if rows in CAUSAL_ROWS:
            other = passes.context(network, passes.CONTEXT)  # two passes that went on from one cache would copy it
            runs = [passes.causal_pass(network, cache, rows).run, passes.causal_layers(network, other, rows)]
        else:
            runs = [passes.canvas_step(network, cache, rows).run, passes.canvas_layers(network, cache, rows)]
        whole, layers = time_in_turn(runs, _SECONDS)
        ms.append(whole + missing * layers)
    # Noise only adds time, so a pass costs at most what any wider one did.
    waited = np.minimum.accumulate(ms[::-1])[::-1]
    progress("the host's share")
    host_ms = min(_measure_host(network), _MOST_FOR_HOST * float(waited[0]))
    return Latencies([*CAUSAL_ROWS, *CANVAS_ROWS], (waited - host_ms).tolist(), host_ms)


def _measure_host(network: Network) -> float:
    """What a token saves by being queued ahead."""
    waiting, queued = time_in_turn([passes.causal_tokens(network, ahead) for ahead in (False, True)], _SECONDS)
    return max(0.0, waiting - queued) / passes.TOKENS
