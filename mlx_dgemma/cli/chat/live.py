"""A reply on a terminal: the canvas is drawn in place, and finished text scrolls away above it as Markdown."""

import signal
import textwrap
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import click
from rich.text import Text

from ...engine.responses import Draft, GenerationResponse
from ...text.drafts import read_draft
from ...text.terminal import printable
from ...text.tokenizer import Tokenizer
from .conversation import Message, text_of
from .markdown import MarkdownStream, render
from .screen import Screen
from .signals import handling

_THOUGHT_STYLE = "dim italic"
_BAR_CELLS = 20
# Of the finished text, at least this many rows stay in view above a canvas that does not fit.
_CONTEXT_ROWS = 2


class LiveDisplay:
    def __init__(self, screen: Screen, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._screen, self._tokenizer, self._end_tokens = screen, tokenizer, end_tokens
        self._stream = MarkdownStream(screen.console)
        self._thinking = False
        self._height = 0

    def note(self, text: str) -> None:
        self._screen.update_size()
        wrapper = textwrap.TextWrapper(self._screen.console.width, break_long_words=False, break_on_hyphens=False)
        click.echo("\n".join(map(wrapper.fill, printable(text).split("\n"))) + "\n", err=True)

    def show_exchange(self, question: Message, reply: Message | None) -> None:
        self._screen.update_size()
        lines = [Text(f"> {line}", "bold") for line in printable(text_of(question)).splitlines()[-3:]]
        if reply:
            lines += [Text(), *render(self._screen.console, text_of(reply))]
        self._screen.draw([*lines, Text()])

    @contextmanager
    def replying(self) -> Iterator[None]:
        self._stream, self._thinking, self._height = MarkdownStream(self._screen.console), False, 0
        with handling(signal.SIGTSTP, lambda *_: None):  # after Ctrl-Z the shell would prompt inside the live region
            try:
                self._screen.draw([Text()], [Text("Reading", "dim")])
                yield
            finally:
                self._screen.update_size()
                self._screen.draw(self._end_stream())

    def progress(self, done: int, total: int) -> None:
        self._screen.update_size()
        filled = _BAR_CELLS * done // total
        bar = f"Reading {'█' * filled}{'░' * (_BAR_CELLS - filled)} {done:,} of {total:,} tokens"
        self._screen.draw(region=[Text(bar, "dim")])

    def update(self, response: GenerationResponse) -> None:
        self._screen.update_size()
        permanent = [*self._add(response.reasoning, thinking=True), *self._add(response.text, thinking=False)]
        self._screen.draw(permanent, self._region(response))

    def _add(self, text: str, thinking: bool) -> list[Text]:
        if not text:
            return []
        lines = []
        if thinking != self._thinking:
            lines = self._end_stream()
            lines += [Text("Thinking", f"bold {_THOUGHT_STYLE}")] if thinking else []
            self._stream = MarkdownStream(self._screen.console, _THOUGHT_STYLE if thinking else "")
            self._thinking = thinking
        return lines + self._stream.add(text)

    def _end_stream(self) -> list[Text]:
        lines = self._stream.add("", last=True)
        return [*lines, Text()] if self._stream.started else []

    def _region(self, response: GenerationResponse) -> list[Text]:
        console, max_rows = self._screen.console, max(1, self._screen.region_rows - 1)
        finished = self._stream.pending()[-max_rows:]
        status, canvas = f"{response.generation_tokens:,} tokens", []
        if draft := response.draft:
            status = f"step {draft.step} · {sum(draft.accepted)} of {len(draft.accepted)} settled · {status}"
            start = Text.assemble(finished.pop(), self._stream.trailing_space) if finished else Text()
            canvas = list(
                Text.assemble(start, self._canvas_text(draft, response.in_thought)).wrap(console, console.width)
            )
        above = [row for line in finished for row in line.wrap(console, console.width)]
        canvas = canvas[: max(1, max_rows - min(len(above), _CONTEXT_ROWS))]
        rows = [*above, *canvas][-max_rows:]
        # A canvas takes more rows in one step and fewer in the next, and the status should not jump with it.
        self._height = min(max_rows, max(self._height, len(rows))) if draft else 0
        return [*rows, *[Text()] * (self._height - len(rows)), Text(f"{status} · Ctrl-C stops", "dim")]

    def _canvas_text(self, draft: Draft, in_thought: bool) -> Text:
        text, after_thought = Text(), False
        for run in read_draft(self._tokenizer, draft.tokens, draft.accepted, self._end_tokens, in_thought):
            style = "" if run.accepted else "dim"
            gap = "\n\n" if after_thought and not run.thought else ""
            text.append(gap + printable(run.text), f"italic {style}" if run.thought else style)
            after_thought = run.thought
        return text
