"""DiffusionGemma on MLX. Only the names in `__all__` are public; every submodule is internal."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import cpu as _cpu

__version__ = "0.2.0"
__all__ = [
    "BatchResponse",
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
    "batch_generate",
    "canvas_logits",
    "complete",
    "convert",
    "generate",
    "infill",
    "load",
    "score",
    "stream_generate",
]

_cpu.preload_openblas()

if _TYPE_CHECKING:
    from .config.sampler import SamplerConfig
    from .generation.api import complete, generate, stream_generate
    from .generation.batching import BatchResponse, batch_generate
    from .generation.infilling import Infill, infill
    from .generation.logits import canvas_logits
    from .generation.response import Draft, GenerationResponse
    from .generation.scoring import Score, score
    from .prompt_cache import PromptCache
    from .sampling.logprobs import TokenLogprob
    from .text.slots import Slot
    from .text.tool_calls import ToolCall
    from .weights.conversion import convert
    from .weights.loading import load

# Imported on first use, so that `--help` is instant and the package imports where MLX is absent.
_HOMES = {
    "BatchResponse": "generation.batching",
    "Draft": "generation.response",
    "GenerationResponse": "generation.response",
    "Infill": "generation.infilling",
    "PromptCache": "prompt_cache",
    "SamplerConfig": "config.sampler",
    "Score": "generation.scoring",
    "Slot": "text.slots",
    "TokenLogprob": "sampling.logprobs",
    "ToolCall": "text.tool_calls",
    "batch_generate": "generation.batching",
    "canvas_logits": "generation.logits",
    "complete": "generation.api",
    "convert": "weights.conversion",
    "generate": "generation.api",
    "infill": "generation.infilling",
    "load": "weights.loading",
    "score": "generation.scoring",
    "stream_generate": "generation.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
