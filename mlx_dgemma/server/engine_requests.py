"""Turns an `ApiRequest` into the engine's tasks. Building prompts is slow, so this runs in a thread."""

from dataclasses import replace

from ..engine.options import read_options
from ..engine.prompt_cache import PromptCache
from ..engine.requests import InfillRequest, Request, ScoreRequest, make_prompt, make_reply_request
from ..engine.tasks.base import Task
from ..text.prompt import Prompt
from .api_request import ApiRequest
from .settings import Served


def count_prompt_tokens(request: ApiRequest, served: Served) -> int:
    shape = read_options(request.options).prompt
    return len(make_prompt(served.model.config, served.tokenizer, request.prompts[0], shape).tokens)


def make_tasks(request: ApiRequest, served: Served, prompt_cache: PromptCache) -> list[Task]:
    return [served.model.prepare(each, prompt_cache) for each in _engine_requests(request, served)]


def _engine_requests(request: ApiRequest, served: Served) -> list[Request]:
    """One for each choice that is generated, and then one for each prompt that is scored."""
    config, tokenizer, options = served.model.config, served.tokenizer, read_options(request.options)
    if request.template is not None:
        prompt = make_prompt(config, tokenizer, request.prompts[0], options.prompt)
        return [InfillRequest(prompt, request.template, options.sampling.seed, options.sampling.sampler, classify=True)]
    choices: list[Request] = []
    scores: list[Request] = []
    for reply in [make_reply_request(config, tokenizer, each, options, request.drafts) for each in request.prompts]:
        if request.generates:
            choices += [replace(reply, sampling=replace(reply.sampling, seed=seed)) for seed in request.seeds()]
        if request.scores_prompts:
            # A dummy token is scored last: its top logprobs give the likeliest token after the prompt.
            tokens = reply.prompt.tokens
            scores.append(ScoreRequest(Prompt(tokens[:1]), [*tokens[1:].tolist(), 0], options.output.logprobs or 1))
    return choices + scores
