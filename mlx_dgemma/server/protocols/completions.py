"""OpenAI's completions: a raw prompt."""

from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field

from ...engine.options import PENALTY_OPTIONS
from ...engine.responses import GenerationResponse, Score
from ...sampling.logprobs import MAX_TOP_LOGPROBS, TokenLogprob
from ...text import markers
from ...text.reply import Part, Parts, Text
from ..api_request import ApiRequest
from ..errors import unsupported
from ..fields import FailFastList, Json
from ..jobs import Update
from ..routes import Protocol, Route
from ..settings import Served
from ..spelling import SpeltToken, spell, token_bytes
from .choices import ChoicesBody, ChoicesWriter, non_empty, read_choices
from .openai import error_response


class CompletionBody(ChoicesBody):
    prompt: str | FailFastList[str] | FailFastList[int] | FailFastList[FailFastList[int]]
    echo: bool | None = None
    logprobs: bool | Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def num_logprobs(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


def with_start(prompt: str, served: Served) -> str:
    """Clients send plain text, and the model writes badly without <bos>."""
    start = markers.BOS if markers.BOS in served.tokenizer.vocabulary.markers else ""
    return start + prompt.removeprefix(start)


def read(body: CompletionBody, served: Served) -> ApiRequest:
    prompts = [with_start(each, served) if isinstance(each, str) else each for each in body.prompts]
    options: Json = {"raw": True, "logprobs": body.num_logprobs}
    if not body.echo or body.num_logprobs is None:
        return read_choices(body, served.settings, prompts, options)
    if body.stream:
        raise unsupported("stream", "a prompt's logprobs come all at once. Leave out stream, or echo")
    # The prompt's probabilities are causal, so those of the reply are too, unless it asks otherwise.
    request = read_choices(body, replace(served.settings, decoding="causal"), prompts, options, scores_prompts=True)
    limit, options = request.options["max_tokens"], request.options
    # This is how evaluation harnesses ask. The pass that scores the prompt also shows its likeliest next token.
    is_free = not options["stop"] and options["json_schema"] is None and options["regex"] is None
    is_free = is_free and not any(options.get(name) for name in PENALTY_OPTIONS)
    if limit == 0 or (is_free and (limit, options.get("temperature"), options["decoding"]) == (1, 0, "causal")):
        return replace(request, generates=False, options=options | {"max_tokens": 1})
    return request


class CompletionWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        echoed = body.prompts if body.echo else [""] * len(body.prompts)
        texts = [each if isinstance(each, str) else served.tokenizer.decode(each) for each in echoed]
        self._echoes = [text for text in texts for _ in range(request.n)]
        pairs = zip(body.prompts, request.prompts, strict=True)
        self._first_tokens = [self._first_token(sent, used) if request.scores_prompts else [] for sent, used in pairs]
        self._scores: dict[int, list[TokenLogprob]] = {}  # by prompt
        self._writes_a_token = 0 not in (body.max_tokens, body.max_completion_tokens)
        self._offsets = [0 if request.scores_prompts else len(echo) for echo in self._echoes]

    def opening(self, prompt_tokens: int) -> list[Json]:
        return [self.chunk(index, {"text": echo}) for index, echo in enumerate(self._echoes) if echo]

    def add(self, index: int, update: Update) -> list[Json]:
        if not isinstance(update, Score):
            return super().add(index, update)
        request = self.request
        prompt = index - request.num_choices if request.generates else index
        *self._scores[prompt], after = update.tokens
        if not request.generates:
            response = self._greedy_response(after, prompt_tokens=len(update.tokens))
            text = Parts(ordered=response.ordered).text
            for choice in range(prompt * request.n, (prompt + 1) * request.n):
                self.responses[choice].append(response)
                self.spelt[choice] = [SpeltToken(each, text.encode(), text) for each in response.logprobs]
        return []

    def delta(self, index: int, parts: list[Part]) -> Json:
        new = Parts(ordered=parts)
        return {"text": new.text} | non_empty(reasoning_content=new.reasoning)

    def content(self, index: int, parts: list[Part]) -> Json:
        content = self.delta(index, parts)
        return content | {"text": self._echoes[index] + content["text"]}

    def logprobs(self, index: int, spelt: list[SpeltToken]) -> Json:
        prompt, count = index // self.request.n, self.request.options["logprobs"]
        echoed = self._scores.get(prompt, [])
        scored = [*echoed, *(each.scored for each in spelt)]
        # Nothing comes before a prompt's first token, so it has no probability.
        first = self._first_tokens[prompt]
        texts = spell([*first, *(each.token for each in echoed)], self._echoes[index], self.served.tokenizer)
        texts += [each.text for each in spelt]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets[index])
        nothing = [None] * len(first)
        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [*nothing, *(each.logprob for each in scored)],
            "top_logprobs": [*nothing, *(self._by_text(each.top[:count]) for each in scored)],
        }

    def _first_token(self, sent: Any, used: Any) -> list[int]:
        """The prompt's first token, or nothing if that is a <bos> that the server added."""
        if sent != used:
            return []
        return (self.served.tokenizer.encode(sent[:100], False) if isinstance(sent, str) else sent)[:1]

    def _token_text(self, token: int) -> str:
        return token_bytes(token, self.served.tokenizer).decode(errors="replace")

    def _by_text(self, top: list[tuple[int, float]]) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, logprob in top:
            by_text.setdefault(self._token_text(token), logprob)
        return by_text

    def _greedy_response(self, after: TokenLogprob, prompt_tokens: int) -> GenerationResponse:
        """The token after the prompt. Even an end token is listed: harnesses always drop the last logprob."""
        logprobs = [TokenLogprob(*after.top[0], after.top)] if self._writes_a_token else []
        tokenizer, tokens = self.served.tokenizer, [each.token for each in logprobs]
        text = "".join(self._token_text(token) for token in tokens if token not in tokenizer.marker_names)
        return GenerationResponse(
            logprobs=logprobs,
            prompt_tokens=prompt_tokens,
            generation_tokens=len(tokens),
            finish_reason="stop" if {*tokens} & {*tokenizer.end_tokens(self.served.model.config)} else "length",
            ordered=[Text(text)],
        )


ROUTES: list[Route] = [
    Protocol(path="/v1/completions", errors=error_response, body=CompletionBody, read=read, writer=CompletionWriter)
]
