"""The options that every generating call takes, checked at the call."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..config.checks import require_bool, require_choice, require_int, require_number
from ..config.sampler import DECODINGS, SamplerConfig
from ..sampling.logprobs import MAX_TOP_LOGPROBS
from ..text.images import IMAGE_TOKENS
from ..text.messages import require_text
from .prompt_cache import PromptCache

DEFAULT_MAX_TOKENS = 4096
# Several times what the real model's context holds.
MAX_PREDICTION_CHARACTERS = 4_000_000
# But for a temperature of 0, diffusion takes none of these.
CAUSAL_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "speculate", "prediction")

_NOT_OFFERED = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logits_processors")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Ranks compare its `repr`, which leaves out what has an address."""

    raw: bool = False
    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: Sequence[str] = ()
    seed: int | None = None
    sampler: SamplerConfig | None = None
    retry_empty: bool = True
    images: Sequence[object] = field(default=(), repr=False)
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: object = None
    regex: str | None = None
    enable_thinking: bool = False
    continue_final_message: bool = False
    image_tokens: int | None = None
    decoding: str = "diffusion"
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    speculate: bool | None = None  # on unless False
    prediction: str | None = None
    logprobs: int | None = None
    prompt_cache: PromptCache | None = field(default=None, repr=False)
    prompt_progress_callback: Callable[[int, int], object] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("raw", "retry_empty", "enable_thinking", "continue_final_message", "parallel_tool_calls"):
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
        if self.image_tokens is not None:
            require_choice("image_tokens", self.image_tokens, IMAGE_TOKENS)
        if self.logprobs is not None:
            require_int("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        self._check_causal_values()
        self._check_decoding()
        self._check_answer()

    @property
    def is_constrained(self) -> bool:
        """For tools that have passed the prompt's checks."""
        if self.json_schema is not None or self.regex is not None or self.tool_choice not in ("auto", "none"):
            return True
        strict = any(tool["function"].get("strict") for tool in self.tools or ())
        return bool(self.tools) and (strict or self.tool_choice == "none" or not self.parallel_tool_calls)

    def _check_answer(self) -> None:
        if self.json_schema is None and self.regex is None:
            return
        if self.stop:
            name = "regex" if self.json_schema is None else "json_schema"
            raise ValueError(f"stop could cut the reply short of its {name}. Use one of them.")
        from ..structured.constraint import read_constraint

        read_constraint(json_schema=self.json_schema, regex=self.regex)  # its result is cached for the request

    def _check_causal_values(self) -> None:
        if self.temperature is not None:
            require_number("temperature", self.temperature, allow_zero=True)
        if self.top_k is not None:
            require_int("top_k", self.top_k, 0)
        for name in ("top_p", "min_p"):
            if (value := getattr(self, name)) is not None and require_number(
                name, value, allow_zero=name == "min_p"
            ) > 1:
                raise ValueError(f"{name} is a probability, so it must be at most 1, not {value}.")
        if self.speculate is not None:
            require_bool("speculate", self.speculate)
        if self.prediction is not None:
            if len(require_text("prediction", self.prediction)) > MAX_PREDICTION_CHARACTERS:
                raise ValueError(f"prediction has over {MAX_PREDICTION_CHARACTERS:,} characters. Shorten it.")
            if self.speculate is False:
                raise ValueError("prediction is a guess to check, which speculate=False turns off. Use one of them.")

    def _check_decoding(self) -> None:
        if require_choice("decoding", self.decoding, DECODINGS) == "diffusion":
            for name in unused_in_diffusion(vars(self)):
                advice = " Diffusion takes 0, or t_max and t_min of the sampler." * (name == "temperature")
                raise ValueError(f"{name} is for causal tokens. Set decoding to 'causal' or 'auto' for it.{advice}")
        elif self.decoding == "causal" and self.sampler:
            given = vars(self.sampler)
            if self.temperature is None and self.sampler.t_min is not None:  # it is the default, and t_max its bound
                given = given | {"t_min": None, "t_max": None}
            for name in (name for name, value in given.items() if value is not None and value is not False):
                raise ValueError(f"{name} is for canvases. Set decoding to 'diffusion' or 'auto' for it.")


def unused_in_diffusion(given: Mapping[str, Any]) -> list[str]:
    return [
        name for name in CAUSAL_OPTIONS if given.get(name) is not None and (name, given[name]) != ("temperature", 0)
    ]


def read_options(given: Mapping[str, Any]) -> Options:
    """None stands for the default, and one stop string or image for a list of it."""
    known = [each.name for each in fields(Options)]
    for name in given.keys() - set(known):
        raise TypeError(f"Unknown option {name!r}. {_advice(name, known)}")
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in ("stop", "images"):
        options[name] = as_tuple(options.get(name))
    return Options(**options)


def refuse_others(given: Mapping[str, Any], taken: Sequence[str], refusal: str) -> None:
    """For a call that takes only some of the options. `refusal` has a place for the name."""
    for name in (each.name for each in fields(Options)):
        # A number may be 0, but otherwise what is off or empty asks for nothing.
        if name not in taken and (given.get(name) or type(given.get(name)) in (int, float)):
            raise TypeError(f"{refusal.format(name)} Leave it out.")


def as_tuple(value: object) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _advice(name: str, known: list[str]) -> str:
    if name in _NOT_OFFERED:
        return "This sampler has no such setting."
    if name in (each.name for each in fields(SamplerConfig)):
        return f"Pass it as sampler=SamplerConfig({name}=...)."
    if close := difflib.get_close_matches(name, known, 1, 0.5):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(known)}."
