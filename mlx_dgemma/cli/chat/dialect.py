r"""The Markdown that replies are read as.

CommonMark takes the stars out of 2*3*4, and the backslash out of me\.config. Here, what may be either markup or text is
text. The page has the same rules, in view/dialect.js.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_BlockRule = Callable[[StateBlock, int, int, bool], bool]
_MAX_LEVEL = 16  # of lists and quotes, counting items; the parser drops what is nested too deeply
_DISPLAY_OPENER = re.compile(r"^(?:\$\$|\\\[|\\begin\{[a-zA-Z]+\*?\})|(?:\$\$|\\\[)$")
_ESCAPE = re.compile(r"\\[!-~]")


class MarkdownParser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})  # rich would drop the <T> of List<T>
        self.enable(["strikethrough", "table"]).disable(["reference", "lheading", "entity", "autolink", "image"])
        quote = _restricted(rules_block.blockquote, r">(\s|$)")  # not >>> or >=
        listing = _restricted(rules_block.list_block, r"([-+*]|\d{1,3}[.)])\s+\S")  # not "42." alone, or a year
        self.block.ruler.at("blockquote", quote, {"alt": ["paragraph", "blockquote", "list"]})
        self.block.ruler.at("list", listing, {"alt": ["paragraph", "blockquote"]})
        self.block.ruler.before("paragraph", "display", _display_lines, {"alt": ["paragraph"]})
        self.block.ruler.at("paragraph", _indented_paragraph)
        self.inline.ruler.at("newline", _line_break)
        self.inline.ruler.at("escape", _backslash)
        self.core.ruler.before("inline", "spare_cells", _keep_spare_cells)
        self.core.ruler.after("inline", "stars", _keep_stars)

    def validateLink(self, url: str) -> bool:
        """handlers[0](event) is no link."""
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLink(self, url: str) -> str:
        return url


def _line(state: StateBlock, index: int) -> str:
    return state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]].rstrip()


def _restricted(rule: _BlockRule, start: str) -> _BlockRule:
    """The block begins only at a line that matches `start`."""

    def restricted(state: StateBlock, first: int, end: int, silent: bool) -> bool:
        may_begin = re.match(start, _line(state, first)) is not None and (silent or state.level < _MAX_LEVEL)
        return may_begin and rule(state, first, end, silent)

    return restricted


def _display_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula of several lines is one paragraph, even where a line begins with a minus."""
    if not (opener := _DISPLAY_OPENER.search(_line(state, first))):
        return False
    closer = opener[0].replace("[", "]").replace("begin", "end")
    if closer in opener.string.replace(opener[0], "", 1):
        return False
    if silent:
        return True
    stop = first + 1
    while stop < end and state.sCount[stop] >= state.blkIndent:
        if not (line := _line(state, stop)) or line.startswith("```"):
            break
        stop += 1
        if closer in line:
            break
    state.push("paragraph_open", "p", 1).map = [first, stop]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = state.getLines(first, stop, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    state.line = stop
    return True


def _indented_paragraph(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Its first line keeps its indentation, as the others do."""
    rules_block.paragraph(state, first, end, silent)
    inline = state.tokens[-2]
    inline.content = " " * (state.sCount[first] - state.blkIndent) + inline.content
    return True


def _line_break(state: StateInline, silent: bool) -> bool:
    """The spaces after it stay, since code is not always fenced."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.pending = state.pending.rstrip()
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """It keeps the next character from being markup, and stays."""
    if not (escape := _ESCAPE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += escape[0]
    state.pos = escape.end()
    return True


def _keep_spare_cells(state: StateCore) -> None:
    """A row with more cells than the table has columns keeps the rest in its last cell."""
    lines = state.src.split("\n")
    written: list[str] = []
    for index, (token, following) in enumerate(pairwise(state.tokens)):
        if token.type == "tr_open" and following.type == "td_open" and token.map:
            written = re.split(r"(?<!\\)\|", re.sub(r"^[\s>]*\|?|(?<!\\)\|\s*$", "", lines[token.map[0]]))
        elif token.type == "td_close" and following.type == "td_open":
            written = written[1:]
        elif token.type == "td_close" and len(written) > 1:
            state.tokens[index - 1].content = "|".join(written).strip()


def _keep_stars(state: StateCore) -> None:
    """Turns the pairs of markers that are no emphasis back into text."""
    for tokens in (block.children for block in state.tokens if block.children):
        opened = []
        for end, token in enumerate(tokens):
            if token.tag not in ("em", "strong", "s"):
                continue
            if token.nesting > 0:
                opened.append(end)
                continue
            start = opened.pop()
            before, after = _text(tokens[max(0, start - 2) : start])[-1:], _text(tokens[end + 1 : end + 3])[:1]
            if not _is_emphasis(token.markup, before or " ", _text(tokens[start + 1 : end]), after or " "):
                for marker in (tokens[start], token):
                    marker.type, marker.tag, marker.nesting, marker.content = "text", "", 0, marker.markup


def _text(tokens: Sequence[Token]) -> str:
    return "".join(token.content if token.type == "text" else "\ufffc" for token in tokens)


def _is_emphasis(marker: str, before: str, inside: str, after: str) -> bool:
    if marker.startswith("_"):  # __init__
        return False
    if _is_in_word(before) or before in ")]":  # 2*3*4
        return False
    if before in "\"'" and inside.startswith(before):  # "*" or "*"
        return False
    if len(marker) > 1:
        is_glob = re.fullmatch("/.*/", inside)  # **/tests/**
        return not is_glob and not (_is_in_word(after) and " " in inside)
    is_in_code = before in "./^}" or re.search(r"^[.,;/)\]}]|[/(\[{^]$", inside) or after in "(["  # COUNT(*)
    return not is_in_code and not _is_in_word(after)


def _is_in_word(character: str) -> bool:
    """Scripts that put no space beside an emphasis have no words in this sense."""
    unspaced = unicodedata.east_asian_width(character) == "W" or unicodedata.name(character, "").startswith("THAI")
    return character.isalnum() and not unspaced
