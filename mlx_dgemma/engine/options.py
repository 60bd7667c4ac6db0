"""The options of the generating calls, checked at the call. Callers give them flat, and they are kept in groups."""

import difflib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from ..config.checks import require_bool, require_choice, require_int, require_number
from ..config.sampler import DECODINGS, SAMPLER_FIELDS, SamplerConfig
from ..sampling.logprobs import MAX_TOP_LOGPROBS
from ..text.messages import require_text
from ..text.patches import IMAGE_TOKENS
from .prompt_cache import PromptCache

DEFAULT_MAX_TOKENS = 4096
# Several times what the real model's context holds.
MAX_PREDICTION_CHARACTERS = 4_000_000
MAX_LOGIT_BIAS, MAX_PENALTY = 100, 2

PENALTY_OPTIONS = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty")
CAUSAL_OPTIONS = ("temperature", "top_p", "top_k", "min_p", *PENALTY_OPTIONS, "speculate", "prediction")
CANVAS_OPTIONS = SAMPLER_FIELDS
# What each decoding has no use for. Every other option applies to all three; `unused_options` has two exceptions.
_UNUSED_BY = {"diffusion": CAUSAL_OPTIONS, "causal": CANVAS_OPTIONS, "auto": ()}

_INSTEAD_OF_A_SAMPLER = (
    "Pass temperature=, top_p=, top_k= or min_p= to the call itself, with decoding='causal' or 'auto'."
)
# mlx-lm's options, each with what to do here.
_FROM_MLX_LM = {
    "temp": "It is called temperature=, and needs decoding='causal' or 'auto' unless it is 0.",
    "logits_processors": f"Pass {', '.join(f'{name}=' for name in PENALTY_OPTIONS)} with decoding='causal'.",
    **dict.fromkeys(
        ("repetition_context_size", "presence_context_size", "frequency_context_size"),
        "A penalty here counts the whole text. Leave it out.",
    ),
    **dict.fromkeys(
        ("draft_model", "num_draft_tokens"),
        "decoding='causal' guesses tokens from the prompt and from prediction=, with no second model.",
    ),
    **dict.fromkeys(
        ("max_kv_size", "kv_bits", "kv_group_size", "quantized_kv_start"),
        "The cache is never cut or quantized: most layers keep only a window anyway. Leave it out.",
    ),
    "prefill_step_size": "mlx-dgemma tune chooses the prefill's chunks. Leave it out.",
}


def unused_options(decoding: str, given: Mapping[str, Any]) -> list[str]:
    """Those of `given` that would have no effect. The fields of `SamplerConfig` stand in it by their own names."""
    unused = [name for name in _UNUSED_BY[decoding] if given.get(name) is not None]
    used = set()
    if given.get("temperature") == 0:  # in diffusion it takes the likeliest tokens
        used.add("temperature")
    if given.get("temperature") is None and given.get("t_min") is not None:  # the default temperature, and its bound
        used |= {"t_min", "t_max"}
    if given.get("fast") is False:
        used.add("fast")
    return [name for name in unused if name not in used]


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """What shapes the prompt's tokens."""

    raw: bool = False
    images: Sequence[object] = ()
    image_tokens: int | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    enable_thinking: bool = False
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        for name in ("raw", "enable_thinking", "continue_final_message"):
            require_bool(name, getattr(self, name))
        if self.image_tokens is not None:
            require_choice("image_tokens", self.image_tokens, IMAGE_TOKENS)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How tokens are chosen."""

    decoding: str = "diffusion"
    seed: int | None = None
    sampler: SamplerConfig | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    speculate: bool | None = None  # on unless False
    prediction: str | None = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            require_int("seed", self.seed, 0)
        if callable(self.sampler):
            raise TypeError(f"sampler takes a SamplerConfig, not a function such as mlx-lm's. {_INSTEAD_OF_A_SAMPLER}")
        if not isinstance(self.sampler, SamplerConfig | None):
            raise TypeError(f"sampler must be an mlx_dgemma.SamplerConfig, not {self.sampler!r}.")
        self._check_causal_values()
        self._check_penalties()
        self._check_decoding()

    @property
    def adjusts_logits(self) -> bool:
        adds = self.logit_bias or self.presence_penalty or self.frequency_penalty
        return bool(adds) or self.repetition_penalty not in (None, 1)

    def _check_causal_values(self) -> None:
        if self.temperature is not None:
            require_number("temperature", self.temperature, allow_zero=True)
        if self.top_k is not None:
            require_int("top_k", self.top_k, 0)
        for name in ("top_p", "min_p"):
            value = getattr(self, name)
            if value is not None and require_number(name, value, allow_zero=name == "min_p") > 1:
                raise ValueError(f"{name} is a probability, so it must be at most 1, not {value}.")
        if self.speculate is not None:
            require_bool("speculate", self.speculate)
        if self.prediction is not None:
            if len(require_text("prediction", self.prediction)) > MAX_PREDICTION_CHARACTERS:
                raise ValueError(f"prediction has over {MAX_PREDICTION_CHARACTERS:,} characters. Shorten it.")
            if self.speculate is False:
                raise ValueError("prediction is a guess to check, which speculate=False turns off. Use one of them.")

    def _check_penalties(self) -> None:
        if self.repetition_penalty is not None:
            require_number("repetition_penalty", self.repetition_penalty)
        for name in ("presence_penalty", "frequency_penalty"):
            if (value := getattr(self, name)) is not None:
                _require_within(name, value, MAX_PENALTY)
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            raise TypeError(f"logit_bias must be a dict of token id to bias, not {type(self.logit_bias).__name__}.")
        bias = {}
        for token, value in self.logit_bias.items():
            number = int(token) if isinstance(token, str) and token.isdecimal() else token  # JSON's keys are strings
            checked = require_int("Each token id in logit_bias", number, 0)
            bias[checked] = _require_within("Each value in logit_bias", value, MAX_LOGIT_BIAS)
        object.__setattr__(self, "logit_bias", bias)

    def _check_decoding(self) -> None:
        decoding = require_choice("decoding", self.decoding, DECODINGS)
        for name in unused_options(decoding, vars(self) | vars(self.sampler or SamplerConfig())):
            if name in CANVAS_OPTIONS:
                raise ValueError(f"{name} is for canvases. Set decoding to 'diffusion' or 'auto' for it.")
            advice = " Diffusion takes 0, or t_max and t_min of the sampler." if name == "temperature" else ""
            raise ValueError(f"{name} is for causal tokens. Set decoding to 'causal' or 'auto' for it.{advice}")


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What the reply may be, where it ends, and what comes with it."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: Sequence[str] = ()
    retry_empty: bool = True
    logprobs: int | None = None
    json_schema: object = None  # once checked, a dict
    regex: str | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        for name in ("retry_empty", "parallel_tool_calls"):
            require_bool(name, getattr(self, name))
        if require_int("max_tokens", self.max_tokens, -1) == 0:
            raise ValueError("max_tokens must be at least 1, or -1 for no limit, not 0.")
        if not all(require_text("Each of stop", stop) for stop in self.stop):
            raise ValueError("stop holds an empty string, which would end every reply at once. Remove it.")
        if self.logprobs is not None:
            require_int("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        if self.json_schema is not None or self.regex is not None:
            self._check_constraint()

    def _check_constraint(self) -> None:
        if self.stop:
            name = "regex" if self.json_schema is None else "json_schema"
            raise ValueError(f"stop could cut the reply short of its {name}. Use one of them.")
        from ..structured.constraint import read_constraint  # here, so that other requests never import llguidance
        from ..structured.schemas import as_json

        read_constraint(json_schema=self.json_schema, regex=self.regex)  # its result is cached for the request
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", json.loads(as_json(self.json_schema)))


@dataclass(frozen=True)
class Options:
    prompt: PromptOptions
    sampling: SamplingOptions
    output: OutputOptions
    # These stay with the caller, and are no part of a request.
    prompt_cache: PromptCache | None = None
    prompt_progress_callback: Callable[[int, int], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt_cache, PromptCache | None):
            raise TypeError(
                f"prompt_cache must be an mlx_dgemma.PromptCache(), not a {type(self.prompt_cache).__name__}."
            )
        if self.prompt_progress_callback is not None and not callable(self.prompt_progress_callback):
            raise TypeError("prompt_progress_callback must be a function of (done, total).")


PROMPT_OPTIONS, SAMPLING_OPTIONS, OUTPUT_OPTIONS = (
    tuple(each.name for each in fields(group)) for group in (PromptOptions, SamplingOptions, OutputOptions)
)
CALLER_OPTIONS = ("prompt_cache", "prompt_progress_callback")
ALL_OPTIONS = (*PROMPT_OPTIONS, *SAMPLING_OPTIONS, *OUTPUT_OPTIONS, *CALLER_OPTIONS)


def read_options(given: Mapping[str, Any]) -> Options:
    """None stands for the default, and one stop string or image for a list of it."""
    for name in given.keys() - set(ALL_OPTIONS):
        raise TypeError(f"Unknown option {name!r}. {_advice(name)}")
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in ("stop", "images"):
        options[name] = as_tuple(options.get(name))

    def of(names: Sequence[str]) -> dict[str, Any]:
        return {name: options[name] for name in names if name in options}

    groups = PromptOptions(**of(PROMPT_OPTIONS)), SamplingOptions(**of(SAMPLING_OPTIONS))
    return Options(*groups, OutputOptions(**of(OUTPUT_OPTIONS)), **of(CALLER_OPTIONS))


def default_options() -> dict[str, Any]:
    """Flat, with the fields of `SamplerConfig` among them."""
    return vars(PromptOptions()) | vars(SamplingOptions()) | vars(OutputOptions()) | vars(SamplerConfig())


def refuse_others(given: Mapping[str, Any], taken: Sequence[str], refusal: str) -> None:
    """For a call that takes only some of the options. `refusal` has a place for the name."""
    for name in ALL_OPTIONS:
        if name not in taken and _asks_for_something(name, given.get(name)):
            raise TypeError(f"{refusal.format(name)} Leave it out.")


def as_tuple(value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _require_within(name: str, value: object, limit: int) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not -limit <= float(value) <= limit:
        raise ValueError(f"{name} must be from -{limit} to {limit}, not {value}.")
    return float(value)


def _asks_for_something(name: str, value: object) -> bool:
    """What is off or empty does not, but 0 is a number like any other, and an empty schema or regex constrains."""
    if name in ("json_schema", "regex"):
        return value is not None
    return bool(value) or type(value) in (int, float)


def _advice(name: str) -> str:
    if name in _FROM_MLX_LM:
        return _FROM_MLX_LM[name]
    if name in CANVAS_OPTIONS:
        return f"Pass it as sampler=SamplerConfig({name}=...)."
    if close := difflib.get_close_matches(name, ALL_OPTIONS, 1, 0.5):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(ALL_OPTIONS)}."
