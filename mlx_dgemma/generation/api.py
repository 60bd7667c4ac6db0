"""The public calls that generate one reply."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..config.checks import require_bool
from ..model.transformer import Model
from ..text.prompt import Prompt, build_prompt
from ..text.terminal import printable
from ..text.tokenizer import Tokenizer
from .options import Options, read_options
from .request import Request
from .response import GenerationResponse, summarize
from .scheduler import run

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


def stream_generate(
    model: Model, tokenizer: Tokenizer, prompt: PromptLike, *, drafts: bool = False, **options: Any
) -> Iterator[GenerationResponse]:
    """Yield a response for each finished canvas and, with `drafts`, for each step.

    `prompt` is one user turn, chat messages, or token ids. The options are `raw`, `max_tokens`, `stop`, `seed`,
    `sampler`, `retry_empty`, `images`, `tools`, `enable_thinking`, `prompt_cache` and `prompt_progress_callback`.
    Bad input raises at this call, not at the first `next()`.
    """
    return _run_alone(model, make_request(model, tokenizer, prompt, options, require_bool("drafts", drafts)))


def complete(model: Model, tokenizer: Tokenizer, prompt: PromptLike, **options: Any) -> GenerationResponse:
    """The whole reply in one response. It takes the options of `stream_generate`."""
    refuse_drafts(options)
    return join(stream_generate(model, tokenizer, prompt, **options))


def generate(model: Model, tokenizer: Tokenizer, prompt: PromptLike, *, verbose: bool = False, **options: Any) -> str:
    """The reply's text. `verbose` prints it as it comes, and the statistics on stderr."""
    refuse_drafts(options)
    if options.get("tools"):
        raise ValueError("generate returns only text, so tool calls would be lost. With tools, use complete.")
    require_bool("verbose", verbose)
    responses = stream_generate(model, tokenizer, prompt, **options)
    return join(_printing(responses) if verbose else responses).text


def make_request(
    model: Model, tokenizer: Tokenizer, prompt: PromptLike, options: Mapping[str, Any], drafts: bool = False
) -> Request:
    """Checks everything and computes nothing."""
    return Request(model, tokenizer, *prepare(model, tokenizer, prompt, options), drafts)


def prepare(
    model: Model, tokenizer: Tokenizer, prompt: PromptLike, options: Mapping[str, Any]
) -> tuple[Prompt, Options]:
    if not isinstance(model, Model) or not isinstance(tokenizer, Tokenizer):
        raise TypeError("The first two arguments must be the model and the tokenizer that mlx_dgemma.load returns.")
    checked = read_options(options)
    built = build_prompt(
        model.config,
        tokenizer,
        prompt,
        raw=checked.raw,
        images=checked.images,
        tools=checked.tools,
        enable_thinking=checked.enable_thinking,
    )
    model.ensure_loaded()
    return built, checked


def join(responses: Iterable[GenerationResponse]) -> GenerationResponse:
    parts = list(responses)
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        tool_calls=[call for part in parts for call in part.tool_calls],
    )


def _run_alone(model: Model, request: Request) -> Iterator[GenerationResponse]:
    for _, outcome in run(model, [request]):
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome


def refuse_drafts(options: Mapping[str, Any]) -> None:
    if "drafts" in options:
        raise TypeError("drafts is an option of stream_generate only. Call that to see each step.")


def _printing(responses: Iterable[GenerationResponse]) -> Iterator[GenerationResponse]:
    for response in responses:
        print(printable(response.text), end="\n" if response.finish_reason else "", flush=True)
        if response.finish_reason:
            print(summarize(response), file=sys.stderr)
        yield response
