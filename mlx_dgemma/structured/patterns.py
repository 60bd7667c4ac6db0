"""Translates users' regular expressions to Rust's syntax, which llguidance reads.

Python and JavaScript disagree on what `\\d`, `\\w` and `\\s` match. Each is given the narrower set, and under a
negation the wider one, so a text that matches here matches in both languages.
"""

import re
from collections.abc import Iterator

from llguidance import regex_to_lark

_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\f\v"}
_WIDE = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\s\x1c-\x1f\x{feff}"}
_PYTHON_WORD = r"[\p{L}\p{N}_]&&\p{Age:14.0}"  # the letters that Python 3.11 knows
_ATOM = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{,\d+\}|.", re.DOTALL)
_IN_CLASS = re.compile(r"\\.|[\[&~]", re.DOTALL)  # Rust nests classes, and has operators in them
_RUST_ESCAPES = {r"\Z": "$", r"\A": "^", r"\<": "<", r"\>": ">"}
_ANYTHING = "(?s:.*)"


def translate(pattern: str, *, unicode_words: bool = False) -> str:
    """With `unicode_words`, `\\w` holds every letter, as in Python. In a JSON schema it holds those of ASCII."""
    narrow = _NARROW | ({"w": _PYTHON_WORD} if unicode_words else {})

    def translate_escape(escape: str, negated: bool = False) -> str:
        if (name := escape[1:].lower()) not in narrow:
            return _RUST_ESCAPES.get(escape, escape)
        inverse = escape[1].isupper()
        members = (narrow if inverse == negated else _WIDE)[name]
        return f"[^{members}]" if inverse else f"[{members}]"

    def translate_atom(atom: str) -> str:
        if len(atom) > 1 and atom[0] == "[":
            negated = atom[1] == "^"
            return "[" + _IN_CLASS.sub(
                lambda at: translate_escape(at[0], negated) if at[0][1:] else "\\" + at[0], atom[1:]
            )
        return "{0" + atom[1:] if atom.startswith("{,") else translate_escape(atom) if atom[0] == "\\" else atom

    return "".join(map(translate_atom, _ATOM.findall(pattern)))


def fullmatch_terminal(translated: str) -> str:
    """A terminal for the texts that match from end to end."""
    return f"/{regex_to_lark(translated, '')}/" if translated else '""'


def search_terminal(translated: str) -> str:
    """A terminal for the texts that hold a match, which is what a schema's `pattern` asks."""
    return fullmatch_terminal("|".join(map(_padded, _alternatives(translated))))


def _padded(atoms: list[str]) -> str:
    before = "" if atoms[:1] == ["^"] else _ANYTHING
    after = "" if atoms[-1:] == ["$"] else _ANYTHING
    return before + "".join(atoms) + after


def _alternatives(translated: str) -> Iterator[list[str]]:
    atoms: list[str] = []
    depth = 0
    for atom in re.findall(r"\\.|\[\^?\]?|.", translated, re.DOTALL):
        depth += {"(": 1, "[": 1, ")": -1, "]": -1}.get(atom[0], 0)
        if atom == "|" and not depth:
            yield atoms
            atoms = []
        else:
            atoms.append(atom)
    yield atoms
