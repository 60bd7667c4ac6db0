"""Where a chat's output goes: a live display on a terminal, and plain text anywhere else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ...engine.base import BaseEngine
from ...engine.responses import GenerationResponse
from ...text.terminal import printable
from ...text.tokenizer import Tokenizer
from .conversation import Message
from .live import LiveDisplay
from .screen import Screen


class PlainDisplay:
    """Replies go to stdout as the model wrote them, and all else to stderr."""

    def __init__(self) -> None:
        self._in_thought = False

    def note(self, text: str) -> None:
        click.echo(printable(text), err=True)

    def show_exchange(self, question: Message, reply: Message | None) -> None:
        """Prints nothing: on stdout, a loaded reply would look like a new one."""

    @contextmanager
    def replying(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._end_thought()
            click.echo()

    def progress(self, done: int, total: int) -> None:
        """Prints nothing: there is no progress bar outside a terminal."""

    def update(self, response: GenerationResponse) -> None:
        if response.reasoning:
            click.echo(printable(response.reasoning), nl=False, err=True)
            self._in_thought = True
        if response.text:
            self._end_thought()
            click.echo(printable(response.text), nl=False)

    def _end_thought(self) -> None:
        if self._in_thought:
            click.echo(err=True)
        self._in_thought = False


Display = LiveDisplay | PlainDisplay


def open_display(model: BaseEngine, tokenizer: Tokenizer) -> Display:
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return PlainDisplay()
    return LiveDisplay(Screen(sys.stdout), tokenizer, tokenizer.end_tokens(model.config))
