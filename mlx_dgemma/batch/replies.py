"""The JSONL file that a batch's replies go to. A rerun keeps each reply whose question is still asked."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..system.files import replacing
from ..system.versioned import Format

REPLIES = Format("mlx-dgemma batch reply", 1, "Choose another --output.")
_LINE_START = b'{"format_version": '

Json = dict[str, Any]


def as_line(reply: Json) -> str:
    """Readable in any language, and safe in a terminal and for readers that split at U+2028."""
    text = json.dumps(REPLIES.stamp | reply, ensure_ascii=False)
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text) + "\n"


class ReplyFile:
    """A reply's `key` is a digest of all that its line asked, so it outlives a change of the line's number."""

    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.stale_path = path, path.with_name(f"{path.stem}.stale{path.suffix}")
        self._replies = _read(path)
        _read(self.stale_path)  # refuses a stranger's file of that name
        for reply in self._replies:
            earlier = reply["settings"]
            for name in sorted(name for name in {*earlier, *settings} if earlier.get(name) != settings.get(name)):
                then, now = (each.get(name, "unset") for each in (earlier, settings))
                raise ValueError(
                    f"{path} holds replies made with other settings: {name} was {then!r}, and is {now!r} now. Use "
                    "the same settings to go on, or choose another --output."
                )

    @property
    def replies(self) -> Sequence[Json]:
        return self._replies

    def require_model(self, fingerprint: str) -> int:
        """The settings hold only paths, and what lies there can be replaced. Returns how many replies cannot tell."""
        recorded = [reply["fingerprint"] for reply in self._replies if "fingerprint" in reply]
        if any(each != fingerprint for each in recorded):
            raise ValueError(
                f"{self.path} holds replies made with other weights: the files of the model or its adapter have "
                "changed since. Put the earlier ones back to go on, or choose another --output."
            )
        return len(self._replies) - len(recorded)

    def match(self, keys: Mapping[int, str]) -> tuple[set[int], int]:
        """The lines that have their reply, and the number of replies that no line asks for, which are moved aside."""
        by_key: dict[str, deque[Json]] = defaultdict(deque)
        for reply in self._replies:
            by_key[reply["key"]].append(reply)
        self._replies = [by_key[key].popleft() | {"line": line} for line, key in keys.items() if by_key.get(key)]
        if stale := [reply for replies in by_key.values() for reply in replies]:
            _write(self.stale_path, [*_read(self.stale_path), *stale])
        elif self.stale_path.exists():
            self.stale_path.chmod(0o600)
        self.sort()
        return {reply["line"] for reply in self._replies}, len(stale)

    def append(self, reply: Json) -> None:
        with open(self.path, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(as_line(reply))
            file.flush()
            os.fsync(file.fileno())
        self._replies.append(reply)

    def sort(self) -> None:
        _write(self.path, sorted(self._replies, key=lambda reply: reply["line"]))


def _write(path: Path, replies: Iterable[Json]) -> None:
    with replacing(path, private=True) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(map(as_line, replies))


def _read(path: Path) -> list[Json]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    replies: list[Json] = []
    for number, line in numbered:
        try:
            reply = json.loads(line)
        except (ValueError, RecursionError):
            reply = None
            ours = bool(replies) or _LINE_START.startswith(line[: len(_LINE_START)])
            if ours and number == numbered[-1][0]:
                break  # torn by a kill, so it is made again
        if not _is_reply(reply):
            raise ValueError(
                f"{path}, line {number}, is not a reply that this release can go on from, so the file is left alone. "
                "Choose another --output, or remove that line."
            )
        REPLIES.check_version(reply, path)
        replies.append(reply)
    return replies


def _is_reply(reply: Any) -> bool:
    return (
        isinstance(reply, dict)
        and REPLIES.version_key in reply
        and isinstance(reply.get("key"), str)
        and isinstance(reply.get("settings"), dict)
    )
