"""A reply to each line of a file, going on from the replies that an earlier run wrote."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ..engine.base import BaseEngine, Prepared
from ..engine.batches import as_finished
from ..engine.options import default_options, read_options
from ..engine.prompt_cache import PromptCache
from ..engine.requests import Request, make_reply_request
from ..engine.responses import GenerationResponse
from ..sampling.logprobs import TokenLogprob
from ..system.files import writing_alone
from ..text.records import naming
from ..text.tokenizer import Tokenizer
from .lines import Line
from .replies import Json, ReplyFile

_REPORTED = ("text", "reasoning", "tool_calls", "finish_reason", "converged", "retried")
_COUNTED = ("prompt_tokens", "generation_tokens", "denoising_steps", "causal_passes", "speculated_tokens", "repairs")


class Batch:
    """Every line is checked before any is run. Its request is made again later, so that only a few are held."""

    def __init__(
        self,
        model: BaseEngine,
        tokenizer: Tokenizer,
        prompt_cache: PromptCache,
        lines: list[Line],
        file: ReplyFile | None,
        settings: Json,
        say: Callable[[str], None],
    ) -> None:
        self.model, self.tokenizer, self.prompt_cache, self._file = model, tokenizer, prompt_cache, file
        self._origin = {"settings": settings, "fingerprint": model.fingerprint}
        if file and (unchecked := file.require_model(model.fingerprint)):
            say(f"{unchecked:,} replies do not record their weights, so those are taken to be the same as now.")
        self._keys, notices = {}, set()
        for line in lines:
            request = self.prepare(line).request
            self._keys[line.number] = _key(line, request)
            for notice in (each for each in request.prompt.notices if each not in notices):
                notices.add(notice)
                say(f"{line.place}: {notice}")
        done, stale = file.match(self._keys) if file else (set(), 0)
        if file and stale:
            say(f"{stale:,} replies answer lines that were changed or removed. They are now in {file.stale_path}.")
        if done:
            say(f"{len(done):,} of {len(lines):,} lines have their reply already.")
        self.pending = [line for line in lines if line.number not in done]

    def run(self, batch_size: int) -> Iterator[tuple[Line, Json | Exception]]:
        """Each pending line with its reply, which is in the file by then, or with what ended it."""
        for index, outcome in as_finished(self.model.run(map(self.prepare, self.pending), batch_size)):
            line = self.pending[index]
            if isinstance(outcome, Exception):
                yield line, outcome
                continue
            reported = self.describe(line, outcome)
            reply = {"line": line.number, "input": line.record, **reported, "key": self._keys[line.number]}
            reply |= self._origin
            if self._file:
                self._file.append(reply)
            yield line, reply
        if self._file:
            self._file.sort()

    def prepare(self, line: Line) -> Prepared:
        with naming(line.place):
            request = make_reply_request(self.model.config, self.tokenizer, line.prompt, read_options(line.options))
            return self.model.prepare(request, self.prompt_cache)

    def describe(self, line: Line, outcome: GenerationResponse) -> Json:
        """The fields of its reply that come from the model."""
        return describe_reply(outcome, self.tokenizer, line.options)


@contextmanager
def open_replies(output: Path | None, settings: Json) -> Iterator[ReplyFile | None]:
    if output is None:
        yield None
        return
    output = output.expanduser().resolve()
    with writing_alone(output):
        yield ReplyFile(output, settings)


def describe_settings(flags: Json, options: Json) -> Json:
    """What the command line says that is not the default, in the types that JSON gives back."""
    defaults = default_options()
    given = flags | options | asdict(options["sampler"]) | {"sampler": None}
    for name in ("model", "adapter_path"):  # one folder has many spellings
        if flags[name] and (folder := Path(flags[name]).expanduser()).exists():
            given[name] = str(folder.resolve())
    changed = {name: value for name, value in given.items() if value not in (None, defaults.get(name))}
    return json.loads(json.dumps(changed))


def _key(line: Line, request: Request) -> str:
    """Of the built prompt too, since an image file can change under the same name."""
    digest = hashlib.sha256(json.dumps(line.record, sort_keys=True).encode())
    digest.update(request.prompt.tokens.astype("<i4").tobytes())
    for image in request.prompt.images:
        digest.update(image.patches.digest)
    return digest.hexdigest()[:32]


def describe_reply(response: GenerationResponse, tokenizer: Tokenizer, options: Json) -> Json:
    whole = asdict(response)
    reported = {name: whole[name] for name in (*_REPORTED, *_COUNTED)}
    if options.get("logprobs") is not None:
        reported["logprobs"] = list(_with_texts(response.logprobs, tokenizer))
    return reported


def _with_texts(logprobs: list[TokenLogprob], tokenizer: Tokenizer) -> Iterator[Json]:
    before: list[int] = []
    for each in logprobs:
        text, *top_texts = (
            tokenizer.marker_names.get(token) or tokenizer.decode_after(before, [token])
            for token in (each.token, *(token for token, _ in each.top))
        )
        yield asdict(each) | {"text": text, "top_texts": top_texts}
        before = [] if each.token in tokenizer.marker_names else [each.token]
