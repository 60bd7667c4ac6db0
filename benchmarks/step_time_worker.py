"""One row of step_time.py. It also runs in mlx-vlm's environment, so it imports each runner only when asked."""

import contextlib
import ctypes
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

PROMPT = [7 * index % 20_000 + 10 for index in range(1024)]


def time_ours(folder: str, dtype: str, steps: int) -> list[float]:
    import mlx_dgemma

    model, tokenizer = mlx_dgemma.load(folder, dtype=dtype)
    responses = mlx_dgemma.stream_generate(model, tokenizer, PROMPT, drafts=True, seed=0)
    return [time.process_time() for _ in itertools.islice(responses, steps + 2)][1:]


def time_mlx_vlm(folder: str, dtype: str, steps: int) -> list[float]:
    import mlx.core as mx
    from mlx_vlm.generate import diffusion
    from mlx_vlm.utils import load_model

    model = load_model(Path(folder))
    model.set_dtype(getattr(mx, dtype))
    model.config.generation_config = {
        "max_denoising_steps": 48,
        "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
        "t_max": 0.8,
        "t_min": 0.4,
        "stability_threshold": 1,
        "confidence_threshold": 0.005,
    }
    times: list[float] = []
    stop_rule = diffusion._diffusion_stable_and_confident

    def clock(*arguments: Any) -> bool:
        """Its loop asks the stop rule once a step, which is where it syncs."""
        stops = stop_rule(*arguments)
        times.append(time.process_time())
        if len(times) == steps + 3:
            raise InterruptedError
        return stops

    options = {"max_tokens": 256, "skip_special_token_ids": [], "temperature": 1.0, "diffusion_full_canvas": True}
    with mock.patch.object(diffusion, "_diffusion_stable_and_confident", clock), contextlib.suppress(InterruptedError):
        text = mock.MagicMock()
        next(
            diffusion.stream_diffusion_generate(
                model, text, text, mx.array([PROMPT]), None, None, diffusion_sampler="entropy-bound", **options
            )
        )
    return times[2:]


if __name__ == "__main__":
    runner, folder, dtype, steps = sys.argv[1:]
    if runner == "vlm-openblas" and sys.platform == "linux":
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    times = (time_ours if runner == "ours" else time_mlx_vlm)(folder, dtype, int(steps))
    print(json.dumps([after - before for before, after in itertools.pairwise(times)]))
