"""The public calls that generate one reply."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .config.checks import require_bool
from .engine.options import Options, read_options
from .engine.request import Request
from .engine.responses import GenerationResponse, join, summarize
from .engine.scheduler import run_alone
from .model.transformer import Network
from .text.prompt import Prompt, build_prompt
from .text.terminal import printable
from .text.tokenizer import Tokenizer

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


def stream_generate(
    model: Network, tokenizer: Tokenizer, prompt: PromptLike, *, drafts: bool = False, **options: Any
) -> Iterator[GenerationResponse]:
    """Yield a response for each finished canvas or causal pass and, with `drafts`, for each denoising step.

    `prompt` is one user turn, chat messages, or token ids. The options are `raw`, `max_tokens`, `stop`, `seed`,
    `sampler`, `retry_empty`, `images`, `image_tokens`, `tools`, `tool_choice`, `parallel_tool_calls`, `json_schema`,
    `regex`, `enable_thinking`, `continue_final_message`, `decoding`, `temperature`, `top_p`, `top_k`, `min_p`,
    `speculate`, `prediction`, `logprobs`, `prompt_cache` and `prompt_progress_callback`.
    Bad input raises at this call, not at the first `next()`.
    """
    return run_alone(model, make_request(model, tokenizer, prompt, options, require_bool("drafts", drafts)))


def complete(model: Network, tokenizer: Tokenizer, prompt: PromptLike, **options: Any) -> GenerationResponse:
    """The whole reply in one response. It takes the options of `stream_generate`."""
    refuse_drafts(options)
    return join(stream_generate(model, tokenizer, prompt, **options))


def generate(model: Network, tokenizer: Tokenizer, prompt: PromptLike, *, verbose: bool = False, **options: Any) -> str:
    """The reply's text. `verbose` prints it as it comes, and the statistics on stderr."""
    refuse_drafts(options)
    if options.get("logprobs") is not None:
        raise ValueError("generate returns only text, so logprobs would be lost. Use complete.")
    if options.get("tools"):
        raise ValueError("generate returns only text, so tool calls would be lost. With tools, use complete.")
    require_bool("verbose", verbose)
    responses = stream_generate(model, tokenizer, prompt, **options)
    return join(_printing(responses) if verbose else responses).text


def make_request(
    model: Network, tokenizer: Tokenizer, prompt: PromptLike, options: Mapping[str, Any], drafts: bool = False
) -> Request:
    """Checks everything and computes nothing."""
    built, checked = prepare(model, tokenizer, prompt, options)
    for notice in built.notices:
        warnings.warn(notice, stacklevel=3)
    return Request(model, tokenizer, built, checked, drafts)


def prepare(
    model: Network, tokenizer: Tokenizer, prompt: PromptLike | Prompt, options: Mapping[str, Any]
) -> tuple[Prompt, Options]:
    if not isinstance(model, Network) or not isinstance(tokenizer, Tokenizer):
        raise TypeError("The first two arguments must be the model and the tokenizer that mlx_dgemma.load returns.")
    checked = read_options(options)
    if isinstance(prompt, Prompt):  # from the leading rank
        return prompt, checked
    built = build_prompt(
        model.config,
        tokenizer,
        prompt,
        raw=checked.raw,
        images=checked.images,
        tools=checked.tools,
        enable_thinking=checked.enable_thinking,
        continue_final_message=checked.continue_final_message,
        image_tokens=checked.image_tokens,
    )
    model.ensure_loaded()
    return built, checked


def refuse_drafts(options: Mapping[str, Any]) -> None:
    if "drafts" in options:
        raise TypeError("drafts is an option of stream_generate only. Call that to see each step.")


def _printing(responses: Iterable[GenerationResponse]) -> Iterator[GenerationResponse]:
    for response in responses:
        print(printable(response.text), end="\n" if response.finish_reason else "", flush=True)
        if response.finish_reason:
            print(summarize(response), file=sys.stderr)
        yield response
