"""DiffusionGemma on MLX. Only the names in `__all__` are public; every submodule is internal."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .system import cpu as _cpu

__version__ = "0.3.0"
__all__ = [
    "Answer",
    "BatchResponse",
    "Decision",
    "Draft",
    "GenerationResponse",
    "Infill",
    "PromptCache",
    "SamplerConfig",
    "Score",
    "Slot",
    "TokenLogprob",
    "ToolCall",
    "__version__",
    "batch_decide",
    "batch_generate",
    "canvas_logits",
    "complete",
    "convert",
    "decide",
    "generate",
    "infill",
    "load",
    "score",
    "stream_generate",
]

_cpu.preload_openblas()

if _TYPE_CHECKING:
    from .api import (
        batch_decide,
        batch_generate,
        canvas_logits,
        complete,
        decide,
        generate,
        infill,
        load,
        score,
        stream_generate,
    )
    from .config.sampler import SamplerConfig
    from .engine.prompt_cache import PromptCache
    from .engine.responses import Answer, BatchResponse, Decision, Draft, GenerationResponse, Infill, Score
    from .sampling.logprobs import TokenLogprob
    from .text.slots import Slot
    from .text.tool_calls import ToolCall
    from .weights.conversion import convert

# Imported on first use, so that `--help` is instant and the package imports where MLX is absent.
_HOMES = {
    "Answer": "engine.responses",
    "BatchResponse": "engine.responses",
    "Decision": "engine.responses",
    "Draft": "engine.responses",
    "GenerationResponse": "engine.responses",
    "Infill": "engine.responses",
    "PromptCache": "engine.prompt_cache",
    "SamplerConfig": "config.sampler",
    "Score": "engine.responses",
    "Slot": "text.slots",
    "TokenLogprob": "sampling.logprobs",
    "ToolCall": "text.tool_calls",
    "batch_decide": "api",
    "batch_generate": "api",
    "canvas_logits": "api",
    "complete": "api",
    "convert": "weights.conversion",
    "decide": "api",
    "generate": "api",
    "infill": "api",
    "load": "api",
    "score": "api",
    "stream_generate": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
