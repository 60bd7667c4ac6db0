"""Rendering streamed Markdown. A line is settled, and can be printed for good, once no later text can change it."""

import functools
from collections.abc import Iterator
from typing import ClassVar

from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from ...text.terminal import printable
from .dialect import MarkdownParser

_PARSER = MarkdownParser()
# The terminal's own colours and background, so that code is readable in a light window and in a dark one.
_CODE_THEME = "ansi_light"
_CODE_CONTEXT_LINES = 20
_MIN_COLUMN_WIDTH = 6  # a wide character, with its padding and rule


class MarkdownStream:
    def __init__(self, console: Console, style: str = "") -> None:
        self._console, self._style = console, style
        self._source = ""  # the last settled block, as context, and then the unsettled text
        self._settled = 0  # the length of that context in characters, which a resize does not change
        self.started = False  # whether any line has settled
        self._pending: dict[int, list[Text]] = {}  # by width

    def add(self, text: str, *, last: bool = False) -> list[Text]:
        """Returns the lines that this text has settled. `last` settles all."""
        self._source += printable(text)
        self._pending.clear()
        end = len(self._source) if last else _settled_length(self._source)
        if end <= self._settled:
            return []
        lines = self._lines_up_to(end)
        self.started = self.started or bool(lines)
        context = _context(self._source[:end])
        self._source, self._settled = context + self._source[end:], len(context)
        return lines

    def pending(self) -> list[Text]:
        """The unsettled lines, as they render so far."""
        if (width := self._console.width) not in self._pending:
            self._pending[width] = self._lines_up_to(len(self._source))
        return self._pending[width]

    @property
    def trailing_space(self) -> str:
        """The whitespace at the end of the text, which rendering drops."""
        return self._source[len(self._source.rstrip()) :]

    def _lines_up_to(self, end: int) -> list[Text]:
        printed = len(_spaced_lines(self._console, self._source[: self._settled])) if self.started else 1
        lines = [line.copy() for line in _spaced_lines(self._console, self._source[:end])[printed:]]
        for line in lines:
            line.stylize_before(self._style)
        return lines


def render(console: Console, source: str) -> list[Text]:
    return _spaced_lines(console, printable(source))[1:]


def _spaced_lines(console: Console, source: str) -> list[Text]:
    """Each block's lines, after a blank one."""
    lines: list[Text] = []
    for block in _blocks(source):
        if rendered := _code_lines(block[0]) if block[0].type == "fence" else _prose_lines(console, block):
            lines += [Text(), *rendered]
    return lines


def _blocks(source: str) -> Iterator[list[Token]]:
    block = []
    for token in _PARSER.parse(source):
        block.append(token)
        if token.level == 0 and token.nesting <= 0:
            yield block
            block = []


def _settled_length(source: str) -> int:
    """Every block but the last is settled. In the last, so are complete code lines and all list items but one."""
    whole_lines = source[: source.rfind("\n") + 1]
    if not (blocks := list(_blocks(whole_lines))):
        return 0
    if blocks[-1][0].type == "fence":
        return len(whole_lines)
    items = [token for token in blocks[-1] if token.type == "list_item_open" and token.level == 1]
    return _offset(source, items[-1] if items else blocks[-1][0])


def _context(settled: str) -> str:
    """The last settled block. Long code is cut to its end if that highlights the same, to save lexing it all again."""
    if not (blocks := list(_blocks(settled))):
        return settled
    first = blocks[-1][0]
    block = settled[_offset(settled, first) :]
    opening, *lines = block.split("\n")
    if first.type != "fence" or len(lines) <= _CODE_CONTEXT_LINES:
        return block
    short = "\n".join([opening, *lines[-_CODE_CONTEXT_LINES:]])
    (alone, *_) = next(_blocks(short))
    compared = slice(-_CODE_CONTEXT_LINES // 2, None)
    return short if _code_lines(alone)[compared] == _code_lines(first)[compared] else block


def _offset(source: str, token: Token) -> int:
    assert token.map is not None
    return sum(len(line) + 1 for line in source.split("\n")[: token.map[0]])


def _code_lines(fence: Token) -> list[Text]:
    """Not wrapped, indented or framed, so that code can be copied from the screen."""
    language = fence.info.strip().partition(" ")[0]
    code = _highlighted(fence.content.removesuffix("\n") + "\n", language) if fence.content else []
    return [*([Text(fence.info.strip(), "dim")] if language else []), *code]


@functools.lru_cache(maxsize=4)  # each piece of a long block needs the block before that piece again
def _highlighted(code: str, language: str) -> list[Text]:
    """Line by line: splitting rich's own highlighted text takes several times as long as the lexing."""
    syntax, theme, lines = Syntax("", language or "text"), Syntax.get_theme(_CODE_THEME), [Text()]
    for kind, text in (syntax.lexer or syntax.default_lexer).get_tokens(code):
        for index, part in enumerate(text.split("\n")):
            if index:
                lines.append(Text())
            lines[-1].append(part, theme.get_style_for_token(kind))
    return lines[:-1]


def _prose_lines(console: Console, block: list[Token]) -> list[Text]:
    for child in (child for token in block for child in token.children or ()):
        if child.type == "softbreak":  # in a chat, a line break is meant
            child.type = "hardbreak"
        elif child.type == "text" and block[0].type == "table_open":
            child.content = child.content.replace("<br>", "\n")
        elif child.type == "link_open" and "title" in child.attrs:
            child.attrs["href"] = f'{child.attrs["href"]} "{child.attrs["title"]}"'
    document = _Markdown("", code_theme=_CODE_THEME, hyperlinks=False)  # a link shows where it leads
    document.parsed = block
    # In a link's address, an entity such as &#x202e; becomes a control character only now.
    lines = [
        Text.assemble(*((printable(segment.text), segment.style or "") for segment in segments))
        for segments in console.render_lines(document, pad=False)
    ]
    for line in lines:
        line.rstrip()
    filled = [index for index, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


class _NestedCode(markdown.CodeBlock):
    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_NestedCode":
        return cls(token.info.strip(), _CODE_THEME)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.lexer_name:
            yield Text(self.lexer_name, "dim")
        language = self.lexer_name.partition(" ")[0] or "text"
        yield Syntax(str(self.text).rstrip(), language, theme=self.theme, word_wrap=True)


class _Item(markdown.ListItem):
    """It keeps its own number, or its plus. Its indent does not depend on items that have yet to come."""

    marker = "•"

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Item":
        item = cls()
        if token.info or token.markup == "+":
            item.marker = token.info + token.markup
        return item

    def render_bullet(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = len(self.marker) + 2
        inside = options.update(width=max(options.max_width - indent, 2))
        for index, line in enumerate(console.render_lines(self.elements, inside, style=self.style) or [[]]):
            yield Segment(" " * indent if index else f" {self.marker} ", console.get_style("markdown.item.bullet"))
            yield from line
            yield Segment.line()

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        return self.render_bullet(console, options)


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            if len(table.columns) * _MIN_COLUMN_WIDTH > options.max_width:  # rich would leave columns out
                columns = ([column.header, *column.cells] for column in table.columns)
                yield from (Text(" | ".join(map(str, row))) for row in zip(*columns, strict=True))
                continue
            for column in table.columns:
                column.overflow = "fold"  # rich would cut a long word off
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _NestedCode,
        "code_block": _NestedCode,
        "list_item_open": _Item,
        "table_open": _Table,
    }
