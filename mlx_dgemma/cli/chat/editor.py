"""A message written in the user's editor."""

import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager

import click


def compose(start: str) -> str:
    """Empty if the file was not saved."""
    try:
        with _ordinary_terminal():
            return (click.edit(start, extension=".md") or "").rstrip()
    except click.ClickException as error:
        raise OSError(f"{error.message}. Nothing was sent. $VISUAL or $EDITOR names the editor.") from None


@contextmanager
def _ordinary_terminal() -> Iterator[None]:
    """Between prompts the chat turns echo off and bracketed paste on, which an editor does not expect."""
    if not sys.stdin.isatty():
        yield
        return
    chats, mode = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    mode[tty.IFLAG] |= termios.ICRNL
    mode[tty.LFLAG] |= termios.ECHO | termios.ICANON
    termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
    _bracket_pastes("l")
    try:
        yield
    finally:
        _bracket_pastes("h")
        termios.tcsetattr(sys.stdin, termios.TCSANOW, chats)


def _bracket_pastes(state: str) -> None:
    if terminal := next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None):
        terminal.write(f"\x1b[?2004{state}")
        terminal.flush()
