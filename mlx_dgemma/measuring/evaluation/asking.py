"""One setting's replies, through the batch runner. They are kept on disk until the whole run has ended."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...batch.lines import Line
from ...batch.replies import Json
from ...batch.run import Batch, open_replies
from ...config.model import ModelConfig
from ...engine.base import Prepared
from ...engine.engine import Engine
from ...engine.options import DEFAULT_MAX_TOKENS, read_options
from ...engine.prompt_cache import PromptCache
from ...engine.requests import DecideRequest, ReplyRequest, Request
from ...engine.responses import Decision
from ...system.files import state_folder
from ...text import markers
from ...text.forms import Form
from ...text.messages import escape
from ...text.prompt import build_prompt, prompt_from_rendered
from ...text.records import naming
from ...text.tokenizer import Tokenizer
from .cases import Case, Chat, Choosing

# What a reply may spend on its working, before a number or a call.
WORKING_TOKENS = 1024
_WARM_UP_TOKENS = _WARM_UP_STEPS = 4
_KEPT_SECONDS = 30 * 24 * 3600


def make_request(config: ModelConfig, tokenizer: Tokenizer, case: Case, options: Mapping[str, Any]) -> Request:
    """`options` are flat. Where `enable_thinking` or `max_tokens` is None, the case decides."""
    asked, given = case.asked, dict(options)
    if isinstance(asked, Choosing):
        messages = Form(tokenizer, asked.questions.values()).messages(asked.state)
        return DecideRequest(build_prompt(config, tokenizer, messages), asked.questions, seed=given.get("seed", 0))
    tools, thinking = None, False
    if isinstance(asked, Chat):
        tools = asked.tools or None
        thinking = asked.thinking if given.get("enable_thinking") is None else given["enable_thinking"]
        rendered = tokenizer.template.render(asked.conversation, thinking, add_generation_prompt=True)
        images = asked.conversation.images[: rendered.count(markers.IMAGE)]
        prompt = replace(prompt_from_rendered(config, tokenizer, rendered, images), notices=asked.conversation.notices)
    else:
        prompt = prompt_from_rendered(config, tokenizer, markers.BOS + escape(asked), ())
        given["stop"] = "\n"
    if given.get("max_tokens") is None:
        given["max_tokens"] = _room_for(case, thinking, config, tokenizer)
    checked = read_options(given)
    return ReplyRequest(prompt, checked.sampling, checked.output, tools, thinking)


def _room_for(case: Case, thinking: bool, config: ModelConfig, tokenizer: Tokenizer) -> int:
    """Far more than a right reply takes, and little enough that a model that never ends does not hold up the run."""
    room = 3 * len(tokenizer.encode_text(case.answer + json.dumps(case.calls))) + config.sampler.canvas_length
    if thinking:
        return room + DEFAULT_MAX_TOKENS
    return room + WORKING_TOKENS if case.match in ("number", "calls") else room


class _TimedBatch(Batch):
    """A line's prompt is a `Case`. A reply's `seconds` are those since the reply before, so that they add up."""

    def prepare(self, line: Line) -> Prepared:
        with naming(line.place):
            request = make_request(self.model.config, self.tokenizer, line.prompt, line.options)
            return self.model.prepare(request, self.prompt_cache)

    def describe(self, line: Line, outcome: Any) -> Json:
        if isinstance(outcome, Decision):
            text = line.prompt.asked.as_text({name: answer.choice for name, answer in outcome.answers.items()})
            reply = _plain_reply(text, "stop", outcome.passes)
        else:
            reply = super().describe(line, outcome) | {"passes": outcome.denoising_steps + outcome.causal_passes}
        return reply | {"seconds": self.seconds}

    def run(self, batch_size: int) -> Iterator[tuple[Line, Json | Exception]]:
        self._since = time.perf_counter()
        for finished in super().run(batch_size):
            yield finished
            self._since = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._since


class KeptReplies:
    """The files from which a killed run goes on, one for each setting. What no run came back for is deleted."""

    def __init__(self) -> None:
        self._folder = state_folder() / "eval"
        self._used: list[Path] = []
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"Cannot keep the replies ({error}). Set XDG_STATE_HOME to a folder to write in.") from None
        for path in self._folder.glob("*.jsonl"):
            with suppress(FileNotFoundError):  # another run has just ended
                if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                    path.unlink()

    def path_for(self, identity: object) -> Path:
        """`identity` is all that decides the replies and their times."""
        name = hashlib.sha256(json.dumps(identity, sort_keys=True, default=vars).encode()).hexdigest()[:24]
        self._used.append(self._folder / f"{name}.jsonl")
        return self._used[-1]

    def discard(self) -> None:
        for path in self._used:
            for each in self._folder.glob(f"{path.stem}*.jsonl"):
                each.unlink(missing_ok=True)


def ask_all(
    model: Engine,
    cases: Sequence[Case],
    options: Json,
    batch_size: int,
    path: Path,
    label: str,
    say: Callable[[str], None],
) -> list[Json]:
    """A reply for each case. Its seed is the same in every setting. One that fails has the finish_reason "error"."""
    lines = [
        Line(index, case.place, {"row": index}, case, options | {"seed": options["seed"] + index})
        for index, case in enumerate(cases)
    ]
    with open_replies(path, {}) as file:
        assert file is not None
        batch = _TimedBatch(model, model.tokenizer, PromptCache(), lines, file, {}, say)
        replies = {reply["line"]: reply for reply in file.replies}
        _warm_up(model, batch.pending)
        with tqdm(desc=label, total=len(lines), initial=len(replies), unit=" rows", leave=False, disable=None) as bar:
            for line, reply in batch.run(batch_size):
                if isinstance(reply, Exception):
                    with bar.external_write_mode():
                        say(f"{line.place} got no reply, and counts as wrong: {reply}")
                    reply = _plain_reply("", "error", 0) | {"seconds": batch.seconds}
                replies[line.number] = reply
                bar.update()
    return [replies[line.number] for line in lines]


def _plain_reply(text: str, finish_reason: str, passes: int) -> Json:
    return {"text": text, "tool_calls": [], "finish_reason": finish_reason, "converged": True, "passes": passes}


def _warm_up(model: Engine, lines: Sequence[Line]) -> None:
    """Or the first setting's time would include building the kernels and reading the vision tower."""
    chats = [line for line in lines if isinstance(line.prompt.asked, Chat)]
    with_images = [line for line in chats if line.prompt.asked.conversation.images]
    for line in (with_images or chats or lines)[:1]:
        decoding, variants = line.options["decoding"], []
        brief: Json = {"max_tokens": _WARM_UP_TOKENS, "retry_empty": False, "seed": 0}
        if decoding != "diffusion":
            variants.append(line.options | brief)
        if decoding != "causal":  # so short a reply in auto would not come to a canvas
            variants.append(brief | {"sampler": replace(line.options["sampler"], max_denoising_steps=_WARM_UP_STEPS)})
        requests = (make_request(model.config, model.tokenizer, line.prompt, each) for each in variants)
        for _ in model.run(map(model.prepare, requests), 1):  # a failure is reported when its row is run
            pass
