"""One generating request, from its order to its last byte."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from urllib.parse import quote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from ..generation.api import prepare
from ..generation.request import Request
from ..generation.response import Draft
from ..model.transformer import Model
from ..prompt_cache import PromptCache
from ..text.drafts import Run, read_draft
from ..text.prompt import PromptTooLongError
from ..text.tokenizer import Tokenizer
from .bodies import ChatBody, CompletionBody
from .errors import ApiError, json_response
from .orders import Order, read_chat, read_completion
from .replies import ChatReply, CompletionReply, Reply
from .settings import Settings
from .worker import Job, Worker

IGNORED_HEADER = "X-Ignored-Parameters"
KEEP_ALIVE_SECONDS = 5.0
_KEEP_ALIVE = ": keep-alive\n\n"
# Clients choose these names, so the header and the log take only so many, and so much of each.
_MAX_NAMES, _MAX_NAME_LENGTH, _MAX_LOGGED_NAMES = 40, 64, 1000

log = logging.getLogger(__name__)


class Answerer:
    def __init__(self, model: Model, tokenizer: Tokenizer, settings: Settings) -> None:
        self.worker = Worker(model, settings.batch_size, settings.max_queue)
        self.prompt_cache = PromptCache(settings.prompt_cache_bytes)
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._logged: set[str] = set()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def answer(self, body: ChatBody | CompletionBody, http: HttpRequest) -> Response:
        try:
            if isinstance(body, ChatBody):
                order = read_chat(body, self._settings)
            else:
                order = read_completion(body, self._settings, self._tokenizer)
            job = self.worker.open(order.choices)
            self._watchers.add(watcher := asyncio.create_task(self._close_with_connection(job, http)))
            watcher.add_done_callback(self._watchers.discard)
            requests = await asyncio.to_thread(self._make_requests, order)
        except PromptTooLongError as error:
            raise ApiError(400, str(error), code="context_length_exceeded") from None
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error)) from None
        reply, headers = self._make_reply(order), self._report_ignored(order.ignored)
        self.worker.submit(job, requests)
        if body.stream:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(job, reply), headers=headers, media_type="text/event-stream")
        while event := await job.next():
            reply.add(*event)
        return json_response(reply.whole(), headers=headers)

    async def _close_with_connection(self, job: Job, http: HttpRequest) -> None:
        """The one way that a job ends: this message comes when the client leaves, and also once it is answered."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.worker.close(job)

    def _make_requests(self, order: Order) -> list[Request]:
        model, tokenizer, options = self._model, self._tokenizer, order.options | {"prompt_cache": self.prompt_cache}
        prepared = [prepare(model, tokenizer, prompt, options) for prompt in order.prompts]
        return [
            Request(model, tokenizer, prompt, replace(checked, seed=seed), bool(order.body.drafts))
            for prompt, checked in prepared
            for seed in order.seeds()
        ]

    def _make_reply(self, order: Order) -> Reply:
        body, name = order.body, self._settings.model_name
        if not isinstance(body, CompletionBody):
            return ChatReply(order, name, self._read_draft)
        echoed = body.prompts if body.echo else []
        echoes = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in echoed]
        return CompletionReply(order, name, self._read_draft, echoes)

    def _read_draft(self, draft: Draft) -> Iterator[Run]:
        return read_draft(self._tokenizer, draft.tokens, draft.accepted, self._tokenizer.end_tokens(self._model.config))

    def _report_ignored(self, ignored: Sequence[str]) -> dict[str, str]:
        names = [quote(name, "", errors="replace")[:_MAX_NAME_LENGTH] for name in ignored[:_MAX_NAMES] if name]
        if (new := [name for name in names if name not in self._logged]) and len(self._logged) < _MAX_LOGGED_NAMES:
            self._logged.update(new)
            hint = " This sampler's temperatures are t_max and t_min." * ("temperature" in new)
            log.warning("Accepted without effect, here and from now on: %s.%s", ", ".join(new), hint)
        return {IGNORED_HEADER: ", ".join(names)} if names else {}


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    yield _as_events(reply.opening())
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                event = await job.next()
        except TimeoutError:
            yield _KEEP_ALIVE
            continue
        except ApiError as error:
            yield _as_events([error.body])
            return
        if event is None:
            yield _as_events(reply.closing()) + "data: [DONE]\n\n"
            return
        yield _as_events(reply.add(*event))


def _as_events(chunks: Sequence[object]) -> str:
    """With nothing to send, as after a canvas of padding, it keeps the stream alive."""
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) or _KEEP_ALIVE
