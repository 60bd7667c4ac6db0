"""Turns an `ApiRequest` into the engine's tasks. Building prompts is slow, so this runs in a thread."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial

from ..engine.ledger import PassNeeds
from ..engine.options import read_options
from ..engine.prompt_cache import PromptCache
from ..engine.requests import InfillRequest, Request, ScoreRequest, make_prompt, make_reply_request
from ..engine.tasks.base import Task
from ..text.prompt import Prompt, PromptTooLongError
from .api_request import ApiRequest
from .settings import MAX_COUNTED_TOKENS, Served
from .transcript import Transcript


def count_prompt_tokens(request: ApiRequest, served: Served) -> int:
    """Also past the context: agents count to learn by how much to shorten."""
    config, shape = served.model.config, read_options(request.options).prompt
    limit = max(MAX_COUNTED_TOKENS, config.text.max_position_embeddings)
    config = replace(config, text=replace(config.text, max_position_embeddings=limit))
    return len(make_prompt(config, served.tokenizer, request.prompts[0], shape).tokens)


def make_tasks(request: ApiRequest, served: Served, prompt_cache: PromptCache) -> list[Task]:
    if request.may_shorten and isinstance(request.source, Transcript):
        _shorten(request.source, request, served)
    requests = _engine_requests(request, served)
    if isinstance(request.source, Transcript) and _fits_only_without_images(requests[0].prompt, served):
        request.source.leave_out_old_images("the vision tower does not fit in memory beside this conversation.")
        requests = _engine_requests(request, served)
    return [served.model.prepare(each, prompt_cache) for each in requests]


def _shorten(transcript: Transcript, request: ApiRequest, served: Served) -> None:
    """Leaves out the oldest messages until the reply has room, or else until the prompt alone fits."""
    context, options = served.model.context_length, read_options(request.options)
    longest_reply = context if options.output.max_tokens == -1 else options.output.max_tokens

    @cache
    def length(cut: int) -> int:
        transcript.cut_at(cut)
        try:
            return len(make_prompt(served.model.config, served.tokenizer, transcript.messages(), options.prompt).tokens)
        except PromptTooLongError:
            return context

    def leaves(room: int, cut: int) -> bool:
        return length(cut) + room <= context

    # Few places, since the prompt cache is of no use to the turn in which the cut moves.
    cuts = transcript.cuts(step=context // 2 + 1)
    for room in (min(longest_reply, context // 4), 1):
        place = 0 if leaves(room, 0) else bisect_left(cuts, True, key=partial(leaves, room))
        if place < len(cuts):
            transcript.cut_at(cuts[place])
            return
    transcript.cut_at(cuts[-1])  # so that the error gives the length of what has to stay


def _fits_only_without_images(prompt: Prompt, served: Served) -> bool:
    """An agent keeps to the context that `/v1/models` names, which is that of text."""
    model = served.model
    with_tower = PassNeeds(model.config.sampler.canvas_length, with_vision=True)
    return bool(prompt.images) and model.ledger.fitting_tokens(with_tower) < len(prompt.tokens) <= model.context_length


def _engine_requests(request: ApiRequest, served: Served) -> list[Request]:
    """One for each choice that is generated, and then one for each prompt that is scored."""
    if request.decision:
        decider, pictures = request.decision
        return [decider.request(request.prompts[0], [picture.outcome for picture in pictures])]
    config, tokenizer, options = served.model.config, served.tokenizer, read_options(request.options)
    if request.template is not None:
        prompt = make_prompt(config, tokenizer, request.prompts[0], options.prompt)
        return [InfillRequest(prompt, request.template, options.sampling.seed, options.sampling.sampler)]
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
