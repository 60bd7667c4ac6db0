"""Where messages come from: a line editor with a history, or the lines of a pipe."""

import io
import sys
import termios
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ...system.files import state_folder
from ...text.documents import MAX_DOCUMENT_BYTES, read_document
from .commands import COMMANDS

# A longer message is a pasted document. It can be recalled in this chat, and does not swell the file.
MAX_STORED_CHARACTERS = 20_000


def piped_lines(stream: BinaryIO) -> Iterator[str]:
    """One at a time, so that a program can read each reply before it writes its next message."""
    for number in count(1):
        if not (line := stream.readline(MAX_DOCUMENT_BYTES + 1)):
            return
        yield from read_document(io.BytesIO(line), f"Line {number} of stdin").split("\n")


def history_path() -> Path:
    """The name holds the format's version."""
    return state_folder() / "history-v1"


@contextmanager
def typed_messages(history_file: Path | None, note: Callable[[str], None]) -> Iterator[Iterator[str]]:
    editor: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys(),
        history=_open_history(history_file, note),
        completer=_Completer(),
        complete_while_typing=False,
        enable_suspend=True,
        output=create_output(sys.stderr if sys.stderr.isatty() else sys.stdout),
    )
    try:
        with _buffering_keystrokes():
            yield _read(editor)
    finally:
        with suppress(OSError):  # the window may be gone
            editor.output.disable_bracketed_paste()
            editor.output.flush()


def _read(editor: PromptSession[str]) -> Iterator[str]:
    while True:
        try:
            message = editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        editor.output.enable_bracketed_paste()  # a block that is pasted during the reply is one message too
        editor.output.flush()
        yield message


@contextmanager
def _buffering_keystrokes() -> Iterator[None]:
    """What is typed during a reply waits unchanged for the editor, and is not echoed into the canvas."""
    original, mode = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    mode[tty.IFLAG] &= ~termios.ICRNL
    mode[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
    mode[tty.LFLAG] |= termios.NOFLSH  # or Ctrl-C would discard output that the terminal has not yet read
    termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSANOW, original)


def _keys() -> KeyBindings:
    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(lambda event: event.current_buffer.validate_and_handle())
    for combination in (["c-j"], ["escape", "enter"]):
        keys.add(*combination, filter=~is_searching)(lambda event: event.current_buffer.insert_text("\n"))
    return keys


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            return [Completion(each, -len(name)) for each in COMMANDS if each.startswith(name)]
        if name in COMMANDS and "PATH" in COMMANDS[name].argument:
            return PathCompleter(expanduser=True).get_completions(Document(argument), event)
        return []


class _PrivateHistory(FileHistory):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._prepare()

    def store_string(self, string: str) -> None:
        if len(string) <= MAX_STORED_CHARACTERS:
            with suppress(OSError):  # on a full disk, the message is still sent
                self._prepare()  # the user may have deleted it since
                super().store_string(string)

    def _prepare(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        if not self._path.is_file():
            raise OSError(f"{self._path} is not an ordinary file")
        self._path.chmod(0o600)


def _open_history(path: Path | None, note: Callable[[str], None]) -> History:
    try:
        return _PrivateHistory(path) if path else InMemoryHistory()
    except OSError as error:
        note(f"What you type will not be kept for later chats ({error}). --no-history turns this notice off.")
        return InMemoryHistory()
