"""What the engine hands back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ..config.checks import format_size
from ..sampling.logprobs import TokenLogprob
from ..text.reply import Part, merge_parts
from ..text.tool_calls import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
LOW_COVERAGE = 0.5  # under it, the model mostly wanted to write something other than an answer's labels
NOT_CONVERGED = "A canvas reached the step cap without converging, so the text may be flawed."


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The canvas after one denoising step."""

    step: int  # from 1 in each canvas
    offset: int  # the canvas's place in the reply, in positions
    tokens: list[int]  # each position's likeliest token
    entropy: list[float]
    accepted: list[bool]


@dataclass(frozen=True, kw_only=True)
class GenerationResponse:
    # What is new since the response before.
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without padding and the end token
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)  # one for each of `tokens`, if they were asked for
    draft: Draft | None = None

    # Totals so far.
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    generation_tokens: int = 0
    denoising_steps: int = 0
    canvases: int = 0  # finished ones, a retried one included
    causal_passes: int = 0  # those that wrote tokens
    speculated_tokens: int = 0  # guesses that were kept
    repairs: int = 0  # canvases that did not fit a schema, a regex or the tools, and were finished causally
    converged: bool = True  # no canvas was ended by the step cap
    retried: bool = False
    prompt_tps: float = 0.0  # of the tokens that were not cached
    generation_tps: float = 0.0
    peak_memory: float = 0.0  # GB, MLX's peak in this process
    streamed_bytes: int = 0  # the experts that its passes read from disk; 0 where all are resident
    finish_reason: FinishReason | None = None  # set in the last response

    # For the server and the chat.
    positions: int = field(default=0, repr=False)  # what counts against max_tokens
    ordered: list[Part] = field(default_factory=list, repr=False)  # the new thought, text and calls, in their order
    stop_string: str | None = field(default=None, repr=False)
    reasoning_tokens: int = field(default=0, repr=False)
    in_thought: bool = field(default=False, repr=False)  # whether the draft's canvas begins inside a thought


@dataclass(frozen=True, kw_only=True)
class BatchResponse:
    responses: list[GenerationResponse]  # each prompt's whole reply, in the prompts' order

    @property
    def texts(self) -> list[str]:
        return [response.text for response in self.responses]


@dataclass(frozen=True, kw_only=True)
class FilledSlot:
    text: str
    probabilities: dict[str, float] | None = None  # by choice, where the slot has choices
    coverage: float | None = None  # how likely the model was to write any of them


@dataclass(frozen=True, kw_only=True)
class Infill:
    text: str  # the fixed parts included
    slots: list[FilledSlot]
    denoising_steps: int
    converged: bool  # no canvas was ended by the step cap


@dataclass(frozen=True, kw_only=True)
class Answer:
    probabilities: dict[str, float]  # by option: its name, "true" and "false", or "0" and up
    choice: str  # the likeliest
    confidence: float
    coverage: float  # the share of the vocabulary's probability that the options' labels hold
    spread: float  # the most that an option's probability differed between two reads
    abstained: bool = False  # it is under a calibration's threshold
    score: float | None = None  # the expected level, for a score


@dataclass(frozen=True, kw_only=True)
class Decision:
    answers: dict[str, Answer]  # by the questions' ids, in their order
    passes: int  # all that it was in, the prefill included
    prompt_tokens: int  # cached ones included
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class Score:
    tokens: list[TokenLogprob]  # the continuation's

    @property
    def logprobs(self) -> list[float]:
        return [token.logprob for token in self.tokens]

    @property
    def total(self) -> float:
        return sum(self.logprobs)


class Progress(NamedTuple):
    """The prompt's tokens that are prefilled. Every task gives one as it starts, and one after each chunk."""

    done: int
    total: int


def join(responses: Iterable[GenerationResponse]) -> GenerationResponse:
    parts = list(responses)
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        tool_calls=[call for part in parts for call in part.tool_calls],
        logprobs=[logprob for part in parts for logprob in part.logprobs],
        ordered=merge_parts(each for part in parts for each in part.ordered),
    )


def summarize(response: GenerationResponse) -> str:
    """The statistics of a finished reply, for people."""
    cached = f" ({response.cached_tokens} cached)" if response.cached_tokens else ""
    passes = []
    if response.denoising_steps:
        passes.append(f"{response.denoising_steps / max(1, response.canvases):.1f} steps per canvas")
    if response.causal_passes:
        passes.append(f"{response.causal_passes} causal passes, {response.speculated_tokens} tokens guessed right")
    lines = [
        f"Prompt: {response.prompt_tokens} tokens{cached}, {response.prompt_tps:.1f} tokens per second",
        f"Generation: {response.generation_tokens} tokens, {response.generation_tps:.1f} tokens per second, "
        + ", ".join(passes),
        f"Peak memory: {response.peak_memory:.2f} GB",
    ]
    if response.streamed_bytes:
        lines.append(f"Experts read from disk: {format_size(response.streamed_bytes)}")
    if response.retried:
        lines.append("The reply was empty or ended inside a thought, so it was tried again.")
    if response.repairs:
        lines.append(f"{response.repairs} of its canvases did not fit what was asked for, and were finished causally.")
    if not response.converged:
        lines.append(NOT_CONVERGED)
    if response.finish_reason == "length":
        lines.append("The reply was cut off: it reached max_tokens, or filled the context.")
    return "\n".join(lines)
