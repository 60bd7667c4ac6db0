"""The options that every generating call takes, checked at the call."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..config.checks import require_bool, require_int
from ..config.sampler import SamplerConfig
from ..prompt_cache import PromptCache
from ..text.messages import require_text

DEFAULT_MAX_TOKENS = 4096

_AUTOREGRESSIVE = ("temp", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logits_processors")


@dataclass(frozen=True, kw_only=True)
class Options:
    raw: bool = False
    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: Sequence[str] = ()
    seed: int | None = None
    sampler: SamplerConfig | None = None
    retry_empty: bool = True
    images: Sequence[object] = ()
    tools: Sequence[Mapping[str, Any]] | None = None
    enable_thinking: bool = False
    prompt_cache: PromptCache | None = None
    prompt_progress_callback: Callable[[int, int], object] | None = None

    def __post_init__(self) -> None:
        for name in ("raw", "retry_empty", "enable_thinking"):
            require_bool(name, getattr(self, name))
        if require_int("max_tokens", self.max_tokens, -1) == 0:
            raise ValueError("max_tokens must be at least 1, or -1 for no limit, not 0.")
        if self.seed is not None:
            require_int("seed", self.seed, 0)
        if not all(require_text("Each of stop", stop) for stop in self.stop):
            raise ValueError("stop holds an empty string, which would end every reply at once. Remove it.")
        for name, kind in (("sampler", SamplerConfig), ("prompt_cache", PromptCache)):
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"{name} must be an mlx_dgemma.{kind.__name__}, not {getattr(self, name)!r}.")
        if self.prompt_progress_callback is not None and not callable(self.prompt_progress_callback):
            raise TypeError("prompt_progress_callback must be a function of (done, total).")


def read_options(given: Mapping[str, Any]) -> Options:
    """None stands for the default, and one stop string or image for a list of it."""
    known = [field.name for field in fields(Options)]
    for name in given.keys() - set(known):
        raise TypeError(f"Unknown option {name!r}. {_advice(name, known)}")
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in ("stop", "images"):
        options[name] = as_tuple(options.get(name))
    return Options(**options)


def as_tuple(value: object) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _advice(name: str, known: list[str]) -> str:
    if name in _AUTOREGRESSIVE:
        return "This sampler has no such setting. Its temperatures are sampler=SamplerConfig(t_max=..., t_min=...)."
    if name in (field.name for field in fields(SamplerConfig)):
        return f"Pass it as sampler=SamplerConfig({name}=...)."
    if close := difflib.get_close_matches(name, known, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(known)}."
