"""`batch_generate`: replies to many prompts, which share passes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..api import PromptLike, make_request, refuse_drafts
from ..config.checks import require_int
from ..config.sampler import DEFAULT_BATCH_SIZE
from ..model.transformer import Network
from ..text.records import naming
from ..text.tokenizer import Tokenizer
from .base import BaseRequest
from .options import read_options
from .request import Request
from .responses import GenerationResponse, join
from .scheduler import run

_PER_PROMPT = ("seed", "sampler", "max_tokens", "decoding", "temperature", "prediction", "json_schema", "regex")


@dataclass(frozen=True, kw_only=True)
class BatchResponse:
    responses: list[GenerationResponse]  # each prompt's whole reply, in the prompts' order

    @property
    def texts(self) -> list[str]:
        return [response.text for response in self.responses]


def batch_generate(
    model: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[PromptLike],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Any,
) -> BatchResponse:
    """Reply to each of `prompts`, with up to `batch_size` of them under way at once.

    It takes the options of `complete`. `seed`, `sampler`, `max_tokens`, `decoding`, `temperature`, `prediction`,
    `json_schema` and `regex` may be lists, with one entry for each prompt.
    Every prompt is checked before any is run.
    """
    if not isinstance(prompts, list | tuple) or any(isinstance(prompt, Mapping | int) for prompt in prompts):
        raise TypeError("prompts must be a list of prompts. For a single one, pass [prompt] or call complete.")
    require_int("batch_size", batch_size)
    refuse_drafts(options)
    lists = {name: options.pop(name) for name in _PER_PROMPT if isinstance(options.get(name), list | tuple)}
    for name, values in lists.items():
        if len(values) != len(prompts):
            raise ValueError(f"{name} has {len(values)} entries for {len(prompts)} prompts. Give one for each.")
    shared = read_options(
        options | {name: values[0] for name, values in lists.items() if name == "decoding" and values}
    )
    if shared.images:
        raise ValueError("In a batch, images does not say whose they are. Put each in its prompt's messages.")

    progress = _Progress(shared.prompt_progress_callback)
    requests = []
    for index, prompt in enumerate(prompts):
        own = {name: values[index] for name, values in lists.items()}
        own["prompt_progress_callback"] = partial(progress.report, index)
        with naming(f"prompts[{index}]"):
            requests.append(make_request(model, tokenizer, prompt, options | own))
    progress.total = sum(len(request.prompt.tokens) for request in requests)

    replies = {}
    for index, outcome in as_finished(model, requests, batch_size):
        if isinstance(outcome, Exception):
            raise outcome
        replies[index] = outcome
    return BatchResponse(responses=[replies[index] for index in range(len(prompts))])


def as_finished(
    model: Network, requests: Iterable[Request], batch_size: int
) -> Iterator[tuple[int, GenerationResponse | Exception]]:
    """Each request's index, with its whole reply or its failure."""
    under_way: dict[BaseRequest, tuple[int, list[GenerationResponse]]] = {}

    def begin(index: int, request: Request) -> Request:
        under_way[request] = index, []
        return request

    for request, outcome in run(model, (begin(*each) for each in enumerate(requests)), batch_size):
        index, parts = under_way[request]
        if not isinstance(outcome, Exception):
            parts.append(outcome)
            if not outcome.finish_reason:
                continue
            outcome = join(parts)
        del under_way[request]
        yield index, outcome


class _Progress:
    """The prefill of all prompts, as one count."""

    def __init__(self, callback: Callable[[int, int], object] | None) -> None:
        self.total = self._done = 0
        self._callback = callback
        self._by_prompt: dict[int, int] = {}

    def report(self, index: int, done: int, _: int) -> None:
        self._done += done - self._by_prompt.get(index, 0)
        self._by_prompt[index] = done
        if self._callback:
            self._callback(self._done, self.total)
