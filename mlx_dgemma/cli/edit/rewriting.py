"""A file as `edit` shows it to the model, and the file that the reply makes of it."""

import difflib
import re
from collections import Counter
from pathlib import Path

from ..shared.inputs import fence_for, label_of

_BOM = "\ufeff"
_ENDING = re.compile("(\r\n|\r|\n)")
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})[^`]*")
_MARKDOWN = (".md", ".markdown", ".mdx")
# A reply without a fence that keeps none of so many lines is talk about the file.
_FEWEST_LINES_TO_JUDGE = 5


class Original:
    """The model sees the body: LF endings, no BOM, and no empty lines around it. Those come back from the file."""

    def __init__(self, text: str, path: Path | None) -> None:
        self._path = path
        content = text.removeprefix(_BOM)
        inner = content.strip("\r\n")
        self._head = text[: len(text) - len(content.lstrip("\r\n"))]
        self._tail = text[len(self._head) + len(inner) :]
        pieces = _ENDING.split(inner)
        self._lines, self._endings = pieces[::2], pieces[1::2]
        self._usual_ending = Counter(_ENDING.findall(text) or ["\n"]).most_common(1)[0][0]
        self.body = "\n".join(self._lines)
        # Longer than the one that a model writes unasked, so that a reply's wrapper is told from its code blocks.
        self._fence = fence_for(self.body, shortest=4)

    @property
    def prediction(self) -> str:
        return f"{self._fence}\n{self.body}\n{self._fence}"

    def prompt(self, instruction: str) -> str:
        name, kind = (f"{label_of(self._path)}:\n", "file") if self._path else ("", "text")
        return (
            f"{name}{self.prediction}\n\n{instruction}\n\nReply with the whole {kind} after that change, between "
            f"{self._fence} lines as above, and with nothing else. Leave the rest exactly as it is, and omit nothing."
        )

    def rewritten(self, reply: str) -> str:
        """Raises if the reply is not a new version of the file."""
        lines = self._unwrapped(_trimmed(_ENDING.split(reply.removeprefix(_BOM))[::2]))
        if not any(line.strip() for line in lines):
            raise ValueError("The reply is empty.")
        endings = [self._usual_ending] * len(lines)
        if len(set(self._endings) | {self._usual_ending}) > 1:  # each line that stays keeps its own
            for old, new, size in difflib.SequenceMatcher(None, self._lines, lines).get_matching_blocks():
                kept = self._endings[old : old + size]
                endings[new : new + len(kept)] = kept
        endings[-1] = self._tail
        return self._head + "".join(line + ending for line, ending in zip(lines, endings, strict=True))

    def _unwrapped(self, lines: list[str]) -> list[str]:
        fences = _fences(lines)
        own = [number for number, fence in fences.items() if fence.startswith(self._fence)]
        allowed = len(_fences(self._lines))
        if len(own) >= 2:  # as was asked, so what stands around it is talk
            lines = _trimmed(lines[own[0] + 1 : own[-1]])
            if self._may_gain_code_blocks(lines):
                allowed = len(lines)
        elif own and own[0] == 0 and not self._is_wrapped(lines):
            raise ValueError("The reply ends before its code fence closes, so it is not whole.")
        elif self._is_wrapped(lines):
            lines = _trimmed(lines[1:-1])
        else:
            lines = self._without_wrapper(lines)
        gained_at_start = 0 in _fences(lines[:1]) and not _fences(self._lines[:1])
        if gained_at_start or len(_fences(lines)) > allowed or any(self._fence in line for line in lines):
            raise ValueError("The reply has a code fence that the original does not have.")
        return lines

    def _may_gain_code_blocks(self, lines: list[str]) -> bool:
        return self._path is not None and self._path.suffix.lower() in _MARKDOWN and len(_fences(lines)) % 2 == 0

    def _is_wrapped(self, lines: list[str]) -> bool:
        """Whether fences stand at both ends that are not the original's own."""
        fences, before = _fences(lines), _fences(self._lines)
        if len(lines) < 2 or 0 not in fences or lines[-1].strip() != fences.get(len(lines) - 1):
            return False
        gained = len(fences) - len(before)
        return gained % 2 == 0 and (gained > 0 or 0 not in before)

    def _without_wrapper(self, lines: list[str]) -> list[str]:
        old = {line.strip() for line in self._lines} - {""}
        if len(old) >= _FEWEST_LINES_TO_JUDGE and lines and old.isdisjoint(line.strip() for line in lines):
            raise ValueError(f"The reply is not a new version. It begins: {lines[0][:200]}")
        if lines and lines[0] == self._lines[0].lstrip():  # a reply does not start with a space
            return [self._lines[0], *lines[1:]]
        return lines


def _fences(lines: list[str]) -> dict[int, str]:
    return {number: match[1] for number, line in enumerate(lines) if (match := _FENCE.fullmatch(line))}


def _trimmed(lines: list[str]) -> list[str]:
    filled = [number for number, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def as_diff(old: str, new: str, name: str) -> str:
    """As `diff -u` writes it, so that `patch` applies it."""
    before, after = (re.findall("[^\n]*\n|[^\n]+", text) for text in (old, new))
    label = f"{name}\t" if " " in name else name  # where patch takes the name to end
    lines = difflib.unified_diff(before, after, label, label)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
