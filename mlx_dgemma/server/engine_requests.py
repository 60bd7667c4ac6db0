"""Turns an `ApiRequest` into the scheduler's requests. Building prompts is slow, so this runs in a thread."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..api import prepare
from ..engine.base import BaseRequest
from ..engine.infilling import InfillRequest
from ..engine.prompt_cache import PromptCache
from ..engine.request import Request
from ..engine.scoring import ScoreRequest
from ..text.images import read_image
from ..text.prompt import Prompt, vision_of
from .api_request import ApiRequest, Json
from .settings import Served


def read_image_part(part: Json, request: ApiRequest, served: Served) -> None:
    """Replaces the part's data URL with its patches."""
    part["image"] = read_image(part["image"], vision_of(served.model.config, request.options["image_tokens"]))


def count_prompt_tokens(request: ApiRequest, served: Served) -> int:
    prompt, _ = prepare(served.model, served.tokenizer, request.prompts[0], request.options)
    return len(prompt.tokens)


def make_engine_requests(
    request: ApiRequest, served: Served, prompt_cache: PromptCache, tell_progress: Callable[[int, int, int], None]
) -> list[BaseRequest]:
    """One for each choice that is generated, and then one for each prompt that is scored."""
    model, tokenizer, _ = served
    given = request.options | {"prompt_cache": prompt_cache}
    if request.template is not None:
        return [InfillRequest(model, tokenizer, request.prompts[0], request.template, given, classify=True)]
    choices: list[BaseRequest] = []
    scores: list[BaseRequest] = []
    for prompt, options in [prepare(model, tokenizer, each, given) for each in request.prompts]:
        for seed in request.seeds() if request.generates else ():
            progress = partial(tell_progress, len(choices)) if request.drafts else None
            own = replace(options, seed=seed, prompt_progress_callback=progress)
            choices.append(Request(model, tokenizer, prompt, own, request.drafts))
        if request.scores_prompts:
            # A dummy token is scored last: its top logprobs give the likeliest token after the prompt.
            rest, own = [*prompt.tokens[1:].tolist(), 0], replace(options, logprobs=options.logprobs or 1)
            scores.append(ScoreRequest(model, tokenizer, Prompt(prompt.tokens[:1]), own, rest))
    return choices + scores
