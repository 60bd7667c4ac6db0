"""What generation hands back."""

from dataclasses import dataclass, field
from typing import Literal

from ..text.tool_calls import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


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
    draft: Draft | None = None

    # Totals so far.
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    generation_tokens: int = 0
    denoising_steps: int = 0
    canvases: int = 0  # finished ones, a retried one included
    converged: bool = True  # no canvas was ended by the step cap
    retried: bool = False
    prompt_tps: float = 0.0  # of the tokens that were not cached
    generation_tps: float = 0.0
    peak_memory: float = 0.0  # GB, MLX's peak in this process
    finish_reason: FinishReason | None = None  # set in the last response


def summarize(response: GenerationResponse) -> str:
    """The statistics of a finished reply, for people."""
    cached = f" ({response.cached_tokens} cached)" if response.cached_tokens else ""
    lines = [
        f"Prompt: {response.prompt_tokens} tokens{cached}, {response.prompt_tps:.1f} tokens per second",
        f"Generation: {response.generation_tokens} tokens, {response.generation_tps:.1f} tokens per second, "
        f"{response.denoising_steps / max(1, response.canvases):.1f} steps per canvas",
        f"Peak memory: {response.peak_memory:.2f} GB",
    ]
    if response.retried:
        lines.append("The first canvas was empty, so it was tried again at half the width.")
    if not response.converged:
        lines.append("A canvas reached the step cap without converging, so the text may be flawed.")
    if response.finish_reason == "length":
        lines.append("The reply was cut off: it reached max_tokens, or filled the context.")
    return "\n".join(lines)
