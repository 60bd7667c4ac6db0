"""What a request's options ask of its reply: a text that fits, and which calls it may or must make."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..text.messages import require_text
from ..text.reply import Parts
from ..text.tool_calls import parse_call
from ..text.tool_schemas import require_distinct_names
from .matchers import GrammarError, compile_grammar, matches
from .patterns import fullmatch_terminal, translate
from .schemas import Schema, SchemaError, as_json
from .soundness import read_schema

MAX_REGEX_CHARACTERS = 100_000

_MODES = ("auto", "none", "required")
_NO_ARGUMENTS = {"additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Constraint:
    schema: Schema | None
    regex: str | None  # translated to a grammar's terminal
    tools: dict[str, Schema]  # those that may be called, each with what its arguments must fit
    must_call: bool
    parallel_calls: bool

    @property
    def constrains_text(self) -> bool:
        return self.schema is not None or self.regex is not None

    @property
    def text_is_free(self) -> bool:
        return not (self.constrains_text or self.must_call)

    @property
    def has_unique_items(self) -> bool:
        return any(schema is not None and schema.has_unique_items for schema in (self.schema, *self.tools.values()))

    def accepts(self, reply: Parts) -> bool:
        """Validates a finished reply directly, without the grammar."""
        calls = reply.tool_calls
        if (self.must_call and not calls) or (len(calls) > 1 and not self.parallel_calls):
            return False
        if not all(call.name in self.tools and self.tools[call.name].is_valid(call.arguments) for call in calls):
            return False
        # Text beside calls must fit too, since clients parse it.
        return not self.constrains_text or bool(calls and not reply.text) or self._accepts_text(reply.text)

    def _accepts_text(self, text: str) -> bool:
        if self.schema is None:
            return matches(f"start: {self.regex}", text)
        try:
            value = json.loads(text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # json.loads takes NaN and lone surrogates
        except (ValueError, RecursionError):
            return False
        return self.schema.is_valid(value)


def read_constraint(
    *,
    json_schema: object = None,
    regex: object = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: object = "auto",
    parallel_tool_calls: bool = True,
) -> Constraint:
    """Checks the options. The shape of `tools` has been checked with the prompt."""
    if json_schema is not None and regex is not None:
        raise ValueError("json_schema and regex cannot be used together. Put the regex in the schema, as a pattern.")
    require_distinct_names(tools or ())
    functions = {tool["function"]["name"]: (index, tool["function"]) for index, tool in enumerate(tools or ())}
    mode, names = _read_choice(tool_choice, list(functions))
    must_call = mode in ("required", "one")
    with _prefix_errors("json_schema"):
        schema = None if json_schema is None else read_schema(as_json(json_schema))
    return Constraint(
        schema=schema,
        regex=None if regex is None else _read_regex(require_text("regex", regex)),
        tools={name: _arguments_schema(*functions[name], must_call) for name in names},
        must_call=must_call,
        parallel_calls=parallel_tool_calls and mode != "one",
    )


@contextmanager
def _prefix_errors(option: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise ValueError(f"{option}: {error}") from None
    except TypeError as error:
        raise TypeError(f"{option} {error}") from None


@lru_cache(maxsize=16)
def _read_regex(regex: str) -> str:
    if len(regex) > MAX_REGEX_CHARACTERS:
        raise ValueError(f"regex has {len(regex):,} characters, and the limit is {MAX_REGEX_CHARACTERS:,}. Shorten it.")
    terminal = fullmatch_terminal(translate(regex, unicode_words=True))
    try:
        matcher = compile_grammar(f"start: {terminal}")
    except GrammarError as error:
        raise ValueError(
            f"regex cannot be enforced ({error}). Write it without lookarounds, \\b and backreferences."
        ) from None
    if not matcher.is_accepting() and not matcher.compute_bitmask()[:32].strip(b"\0"):
        raise ValueError("regex cannot be met: no text matches it. Loosen it.")
    return terminal


def _read_choice(choice: object, known: list[str]) -> tuple[str, list[str]]:
    """The mode, which is "one" for a named tool, and the tools that may be called."""
    match choice:
        case "none":
            return "none", []
        case "auto" | "required":
            mode, names = str(choice), known
        case str(name) | {"type": "function", "function": {"name": name}} | {"type": "function", "name": name}:
            mode, names = "one", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            names = [name for each in listed for name in _read_choice(each, known)[1]]
        case _:
            raise ValueError(
                f"tool_choice must be {', '.join(map(repr, _MODES))}, a tool's name, or "
                f"{{'type': 'function', 'function': {{'name': ...}}}}, not {repr(choice)[:200]}."
            )
    if mode != "auto" and not (known and names):
        raise ValueError("tool_choice asks for a call, but there is no tool to call. Pass tools, or leave it out.")
    for name in names:
        if name not in known:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools: {', '.join(known)}.")
    return mode, names


def _arguments_schema(index: int, function: Mapping[str, Any], must_call: bool) -> Schema:
    """The schema that a call must fit: a strict tool's own, a required call's if enforceable, else any object."""
    name, strict = function["name"], bool(function.get("strict"))
    if parse_call(f"call:{name}{{}}") != (name, {}):
        raise ValueError(f"tools[{index}] is named {name!r}, which no call can hold. Use letters, digits, _ and -.")
    if strict or must_call:
        try:
            with _prefix_errors(f"tools[{index}] ({name}) is strict"):
                return _read_parameters(function.get("parameters"))
        except ValueError:
            if strict:
                raise
    return read_schema(as_json({"type": "object"}))


def _read_parameters(parameters: object) -> Schema:
    """As in the prompt, a tool with no parameters, or with `{}`, takes no arguments."""
    if parameters is None or parameters == {}:
        parameters = _NO_ARGUMENTS
    if not isinstance(parameters, Mapping):
        raise SchemaError(f"its parameters must be a JSON schema, as a dict, not {repr(parameters)[:80]}.")
    kind = parameters.get("type", "object")
    if "object" not in str(kind).lower():
        raise SchemaError(f"type at # cannot be met: arguments are an object, not {repr(kind)[:80]}. Name them in one.")
    return read_schema(as_json({**parameters, "type": "object"}))
