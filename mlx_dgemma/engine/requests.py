"""What an engine is asked. A request is plain data, so `wire.py` can send it to other ranks or to a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ..config.model import ModelConfig
from ..config.sampler import SamplerConfig
from ..text.prompt import Prompt, build_prompt
from ..text.questions import TypedQuestion
from ..text.slots import Slot
from ..text.tokenizer import Tokenizer
from .calibration import QuestionFit
from .options import Options, OutputOptions, PromptOptions, SamplingOptions

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]

# A prediction is tokenized in slices, which lets other threads run and stops where the context is full.
_SLICE_CHARACTERS = 1 << 15


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt

    def signature(self) -> list[object]:
        """What ranks compare, to be sure that they were asked the same."""
        rest = [getattr(self, each.name) for each in fields(self) if each.name != "prompt"]
        return [self.prompt.tokens, [image.patches.digest for image in self.prompt.images], *rest]


@dataclass(frozen=True, eq=False)
class ReplyRequest(Request):
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    tools: Sequence[Mapping[str, Any]] | None = None
    thinking: bool = False
    prediction: np.ndarray | None = None  # as tokens
    drafts: bool = False

    @property
    def is_constrained(self) -> bool:
        output = self.output
        if output.json_schema is not None or output.regex is not None or output.tool_choice not in ("auto", "none"):
            return True
        strict = any(tool["function"].get("strict") for tool in self.tools or ())
        return bool(self.tools) and (strict or output.tool_choice == "none" or not output.parallel_tool_calls)


@dataclass(frozen=True, eq=False)
class InfillRequest(Request):
    template: Sequence[str | Slot]
    seed: int | None = None
    sampler: SamplerConfig | None = None


@dataclass(frozen=True, eq=False)
class DecideRequest(Request):
    questions: Mapping[str, TypedQuestion]  # those that the prompt asks, by id
    reads: int | None = None
    seed: int = 0
    calibrations: Mapping[str, QuestionFit] = field(default_factory=dict)  # by id


@dataclass(frozen=True, eq=False)
class ScoreRequest(Request):
    continuation: list[int]  # at least one token
    alternatives: int = 0


@dataclass(frozen=True, eq=False)
class LogitsRequest(Request):
    canvas: np.ndarray
    conditioning_logits: np.ndarray | None = None


def make_prompt(config: ModelConfig, tokenizer: Tokenizer, prompt: PromptLike, options: PromptOptions) -> Prompt:
    return build_prompt(config, tokenizer, prompt, **vars(options))


def make_reply_request(
    config: ModelConfig, tokenizer: Tokenizer, prompt: PromptLike, options: Options, drafts: bool = False
) -> ReplyRequest:
    built, sampling = make_prompt(config, tokenizer, prompt, options.prompt), options.sampling
    prediction = None
    if sampling.prediction is not None:
        prediction = _tokenize_prediction(tokenizer, sampling.prediction, config.text.max_position_embeddings)
        sampling = replace(sampling, prediction=None)
    shape = options.prompt
    return ReplyRequest(built, sampling, options.output, shape.tools, shape.enable_thinking, prediction, drafts)


def _tokenize_prediction(tokenizer: Tokenizer, text: str, max_tokens: int) -> np.ndarray:
    tokens: list[int] = []
    for start in range(0, len(text), _SLICE_CHARACTERS):
        tokens += tokenizer.encode_text(text[start : start + _SLICE_CHARACTERS])
        if len(tokens) >= max_tokens:
            break
    return np.array(tokens[:max_tokens], np.int32)
