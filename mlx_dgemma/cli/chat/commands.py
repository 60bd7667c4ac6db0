"""The slash commands."""

import difflib
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...config.checks import format_count, format_size
from ...engine.responses import summarize
from ...text.documents import NoPdfReaderError
from . import clipboard, storage
from .attachments import FileTooLongError, attach_file, attach_image, check_images
from .conversation import Attachment, ChatState, text_of
from .editor import compose
from .paths import is_pattern, matching_files, one_path, read_paths
from .session import Session

# One word, so that a message may start with /usr/bin or /* a comment */.
_COMMAND = re.compile(r"(/[A-Za-z]+|/\?)(?:\s+(.*))?", re.DOTALL)
_SETTING = re.compile(r"(?:parameter\s+)?([\w-]+)(?:\s*=\s*|\s+)(\S+)")  # Ollama's users type "parameter"
_KEYS = (
    ("Ctrl-J", "Start a new line. A pasted block is one message."),
    ("Up, Ctrl-R", "Go back in what you typed, or search it."),
    ("Tab", "Complete a command or a path."),
    ("Ctrl-C", "Stop the reply, or drop what you are typing."),
    ("Ctrl-D", "Leave."),
)


class SlashCommand(NamedTuple):
    run: Callable[[Session, str], str]  # returns what to tell the user
    argument: str
    summary: str


def is_command(line: str) -> bool:
    return _COMMAND.fullmatch(line) is not None


def run_command(session: Session, line: str) -> None:
    match = _COMMAND.fullmatch(line)
    assert match is not None
    name, argument = match[1].lower(), (match[2] or "").strip()
    if (command := COMMANDS.get(_ALIASES.get(name, name))) is None:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, COMMANDS, 1))
        raise ValueError(f"There is no command {name}.{guess} See /help. To send it as text, start with a space.")
    if argument and not command.argument:
        raise ValueError(f"{name} takes nothing after it. To send it as text, start with a space.")
    if not argument and command.argument.startswith("PATH"):
        raise ValueError(f"{name} needs a path after it. Type one, or drag a file into the window.")
    if note := command.run(session, argument):
        session.display.note(note)


def _help(session: Session, _: str) -> str:
    commands = [(f"{name} {command.argument}", command.summary) for name, command in COMMANDS.items()]
    return "\n".join(f"{usage:<20}{summary}".rstrip() for usage, summary in [*commands, ("", ""), *_KEYS])


def _reset(session: Session, _: str) -> str:
    session.switch_to(ChatState(system=session.conversation.system, thinking=session.conversation.thinking))
    return "Started a new conversation. /undo brings the last one back."


def _system(session: Session, text: str) -> str:
    if text:
        session.change(replace(session.conversation, system="" if text.lower() == "off" else text))
    system = session.conversation.system
    return f"System prompt: {system}" if system else "There is no system prompt."


def _think(session: Session, choice: str) -> str:
    thinking = {"on": True, "off": False, "": not session.conversation.thinking}.get(choice.lower())
    if thinking is None:
        raise ValueError("/think takes on or off. Alone, it switches between them.")
    session.change(session.validated(replace(session.conversation, thinking=thinking)))
    return f"Thinking is {'on' if thinking else 'off'}."


def _file(session: Session, paths: str) -> str:
    return _attach(session, paths, lambda path: attach_file(path, session.model.config, session.tokenizer))


def _image(session: Session, paths: str) -> str:
    return _attach(session, paths, lambda path: attach_image(path, session.model.config))


def _attach(session: Session, argument: str, read: Callable[[Path], tuple[Attachment, int]]) -> str:
    """A file that a pattern found is skipped if it is empty or of another kind. One that is named must be read."""
    is_named: dict[Path, bool] = {}
    for given in read_paths(argument):
        if is_pattern(given):
            is_named |= {path: False for path in matching_files(given) if path not in is_named}
        else:
            is_named[given] = True
    added, skipped = [], []
    context = session.model.config.text.max_position_embeddings
    for path in is_named:
        try:
            added.append(read(path))
        except ValueError as error:
            if is_named[path] or isinstance(error, FileTooLongError | NoPdfReaderError):
                raise
            skipped.append(str(error))
        if sum(tokens for _, tokens in added) >= context:
            raise ValueError(f"Together they are longer than the model's context of {context:,} tokens. Attach fewer.")
    if not added:
        raise ValueError(f"None of the files that match can be attached. {skipped[0]}")
    attachments = (*session.conversation.attachments, *(attachment for attachment, _ in added))
    session.change(replace(session.conversation, attachments=attachments))
    names = ", ".join(f"{attachment.name} ({format_count(tokens, 'token')})" for attachment, tokens in added)
    return "\n".join([*(f"Skipped: {reason}" for reason in skipped), f"Attached to your next message: {names}."])


def _set(session: Session, argument: str) -> str:
    if not argument:
        return f"{session.settings.describe()}\n/set NAME VALUE changes one of: {', '.join(session.settings.keys)}."
    if (match := _SETTING.fullmatch(argument)) is None:
        raise ValueError("/set takes a name and a value, as in /set decoding auto. Alone, it lists the names.")
    session.settings.set(*match.groups())
    return session.settings.describe()


def _edit(session: Session, start: str) -> str:
    if not (text := compose(start)):
        return "Nothing was saved in the editor, so nothing was sent."
    session.display.show_exchange({"role": "user", "content": text}, None)
    session.send(text)
    return ""


def _copy(session: Session, _: str) -> str:
    conversation = session.conversation
    if not conversation.exchanges:
        raise ValueError("There is no reply to copy yet.")
    return clipboard.copy(text_of(conversation.turns[2 * conversation.exchanges - 1]))


def _resend(session: Session, _: str) -> str:
    session.resend()
    return ""


def _retry(session: Session, _: str) -> str:
    session.retry()
    return ""


def _undo(session: Session, _: str) -> str:
    session.undo()
    return f"Undone. {_describe(session.conversation)}"


def _trim(session: Session, _: str) -> str:
    conversation = session.conversation
    if not conversation.exchanges:
        raise ValueError("There are no earlier exchanges to forget. If your message is too long, send a shorter one.")
    dropped = (conversation.exchanges + 1) // 2
    # Forget the saved files, so that /save does not overwrite the whole conversation with half of it.
    session.switch_to(replace(conversation, turns=conversation.turns[2 * dropped :], files={}, carried={}))
    return f"Forgot the oldest {format_count(dropped, 'exchange')}. {_describe(session.conversation)}"


def _stats(session: Session, _: str) -> str:
    lines = [_describe(session.conversation)]
    if reply := session.last_response:
        used, context = reply.prompt_tokens + reply.generation_tokens, session.model.config.text.max_position_embeddings
        lines += [f"Context at the last reply: {used:,} of {context:,} tokens", summarize(reply)]
    return "\n".join([*lines, f"Prompt cache: {format_size(session.prompt_cache.nbytes)}"])


def _save(session: Session, argument: str) -> str:
    conversation = session.conversation
    dated = Path(time.strftime("chat-%Y-%m-%d-%H%M%S.json"))
    path = one_path(argument) if argument else next(reversed(conversation.files), dated)
    storage.save(conversation, path)
    unsent = " Attachments that you have not sent yet are not in it." if conversation.attachments else ""
    return f"Saved {format_count(conversation.exchanges, 'exchange')} to {path.absolute()}.{unsent}"


def _load(session: Session, argument: str) -> str:
    path = one_path(argument)
    conversation = session.validated(storage.load(path))
    check_images(conversation, session.model.config, str(path))
    session.switch_to(conversation)
    return f"Loaded {path}. {show_loaded(session)}"


def show_loaded(session: Session) -> str:
    """Shows where the conversation left off, and returns what it holds."""
    conversation = session.conversation
    if conversation.unanswered:
        session.display.show_exchange(conversation.turns[-1], None)
    elif conversation.turns:
        session.display.show_exchange(*conversation.turns[-2:])
    return _describe(conversation)


def _quit(session: Session, _: str) -> str:
    session.ended = True
    return ""


def _describe(conversation: ChatState) -> str:
    facts = (
        format_count(conversation.exchanges, "exchange"),
        conversation.unanswered and "a message that waits for /retry",
        conversation.system and "a system prompt",
        conversation.thinking and "thinking on",
        conversation.attachments and f"{format_count(len(conversation.attachments), 'attachment')} to send",
    )
    return f"The conversation has {', '.join(fact for fact in facts if fact)}."


COMMANDS = {
    "/help": SlashCommand(_help, "", "Show this list."),
    "/reset": SlashCommand(_reset, "", "Start a new conversation with the same settings."),
    "/system": SlashCommand(_system, "[TEXT|off]", "Show, set or remove the system prompt."),
    "/think": SlashCommand(_think, "[on|off]", "Let the model think before it answers, or not."),
    "/set": SlashCommand(_set, "[NAME VALUE]", "Show or change the decoding and the sampler."),
    "/file": SlashCommand(_file, "PATH...", "Attach text files or PDFs (*.py too) to your next message."),
    "/image": SlashCommand(_image, "PATH...", "Attach images to your next message."),
    "/retry": SlashCommand(_retry, "", "Get a new reply to your last message."),
    "/resend": SlashCommand(_resend, "", "Send a message that got no reply and was set aside."),
    "/edit": SlashCommand(_edit, "[TEXT]", "Write your next message in $EDITOR."),
    "/copy": SlashCommand(_copy, "", "Copy the last reply to the clipboard."),
    "/undo": SlashCommand(_undo, "", "Take back the last message or command."),
    "/trim": SlashCommand(_trim, "", "Forget the older half of the conversation."),
    "/stats": SlashCommand(_stats, "", "Show the context in use, the speed and the memory."),
    "/save": SlashCommand(_save, "[PATH]", "Save the conversation: as JSON, or NAME.md as Markdown."),
    "/load": SlashCommand(_load, "PATH", "Go on with a saved conversation."),
    "/quit": SlashCommand(_quit, "", "Leave."),
}
# The names that other chat programs use.
_ALIASES = {"/?": "/help", "/clear": "/reset", "/exit": "/quit", "/bye": "/quit"}
