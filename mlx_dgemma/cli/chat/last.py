"""The last conversation, kept for `--continue`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...system.files import state_folder
from . import storage
from .conversation import ChatState


def last_path() -> Path:
    return state_folder() / "last-chat.json"


def load_last() -> ChatState:
    if not last_path().is_file():
        raise FileNotFoundError(
            "There is no conversation to continue: a chat keeps one unless it has --no-history. Leave --continue out."
        )
    return replace(storage.load(last_path()), files={})  # /save is not to write there


class LastChat:
    """A conversation without messages does not take the place of one that has some."""

    def __init__(self, start: ChatState, note: Callable[[str], None]) -> None:
        self._kept, self._note, self._has_warned = start, note, False

    def keep(self, conversation: ChatState) -> None:
        conversation = replace(conversation, attachments=())
        if conversation == self._kept or not conversation.turns:
            return
        try:
            last_path().parent.mkdir(0o700, parents=True, exist_ok=True)
            storage.write(storage.as_json(conversation), last_path())
            self._kept = conversation
        except (OSError, ValueError) as error:
            if not self._has_warned:
                self._note(f"The conversation is not kept for --continue ({error}). --no-history turns this off.")
            self._has_warned = True
