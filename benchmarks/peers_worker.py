"""One peer of peers.py: a job on stdin, its measurements on stdout. It runs in the peer's own environment."""

import contextlib
import ctypes
import json
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

Reply = Callable[[dict[str, Any], int], dict[str, Any]]


def load_mlx_vlm(job: dict[str, Any]) -> tuple[Any, Reply, dict[str, str]]:
    import mlx.core as mx
    from mlx_vlm import load
    from mlx_vlm.generate.common import generation_stream, wired_limit
    from mlx_vlm.generate.diffusion import stream_diffusion_generate

    model, processor = load(job["model"])
    tokenizer = getattr(processor, "tokenizer", processor)
    faithful = {"diffusion_sampler": "entropy-bound", "temperature": 1.0, "diffusion_full_canvas": True}
    options = faithful if job["mode"] == "checkpoint's sampler" else {}

    def reply(prompt: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        inputs = (model, processor, tokenizer, mx.array([prompt["tokens"]]), None, None)
        tokens, canvases, first_text = 0, 0, None
        with wired_limit(model, [generation_stream]):
            began = time.perf_counter()
            for last in stream_diffusion_generate(*inputs, max_tokens=max_tokens, skip_special_token_ids=[], **options):
                canvases += last.diffusion_block_complete
                if not (last.diffusion_block_complete or last.finish_reason or last.token == job["pad_token"]):
                    tokens, first_text = tokens + 1, first_text or time.perf_counter() - began
            return _measurement(last, began, first_text, tokens, last.diffusion_denoising_steps, canvases)

    return model, reply, {name: str(value) for name, value in options.items()}


def load_mlx_lm(job: dict[str, Any]) -> tuple[Any, Reply, dict[str, str]]:
    from mlx_lm import load, stream_generate

    model, tokenizer = load(job["model"])[:2]

    def reply(prompt: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        ids = tokenizer.apply_chat_template(prompt["messages"], add_generation_prompt=True, enable_thinking=False)
        began, first_text = time.perf_counter(), None
        for response in stream_generate(model, tokenizer, ids, max_tokens=max_tokens):
            last, first_text = response, first_text or time.perf_counter() - began
        tokens = last.generation_tokens - 1 if last.finish_reason == "stop" else last.generation_tokens
        return _measurement(last, began, first_text if tokens else None, tokens, last.generation_tokens, None)

    return model, reply, {"sampler": "greedy"}


def _measurement(
    last: Any, began: float, first_text: float | None, tokens: int, steps: int, canvases: int | None
) -> dict[str, Any]:
    prefill = last.prompt_tokens / last.prompt_tps
    return {
        "prompt_tokens": last.prompt_tokens,
        "prefill_seconds": prefill,
        "generation_seconds": time.perf_counter() - began - prefill,
        "generation_tokens": tokens,
        "steps": steps,
        "canvases": canvases,
        "first_text_seconds": first_text,
    }


def measure(job: dict[str, Any]) -> dict[str, Any]:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    model, reply, settings = {"mlx-vlm": load_mlx_vlm, "mlx-lm": load_mlx_lm}[job["runner"]](job)
    reply(job["prompts"][0], min(job["max_tokens"], 32))  # the warm-up
    mx.reset_peak_memory()
    mx.random.seed(0)
    replies = [{"name": prompt["name"]} | reply(prompt, job["max_tokens"]) for prompt in job["prompts"]]
    floats = [array for _, array in tree_flatten(model.parameters()) if mx.issubdtype(array.dtype, mx.floating)]
    used = {(each.bits, each.mode, each.group_size) for each in model.modules() if "scales" in each}
    setup = {
        "dtype": str(max(floats, key=lambda array: array.size).dtype).removeprefix("mlx.core."),
        "quantization": " + ".join(f"{bits}-bit {mode}/{group}" for bits, mode, group in sorted(used)) or None,
        "settings": settings,
        "versions": {name: metadata.version(name) for name in (job["runner"], "mlx")},
    }
    return {"setup": setup, "replies": replies, "peak_bytes": mx.get_peak_memory()}


if __name__ == "__main__":
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the same BLAS that mlx-dgemma gets
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    print(json.dumps(measure(json.load(sys.stdin))))
