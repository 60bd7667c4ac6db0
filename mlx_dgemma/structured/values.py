"""The grammar of a schema's values: in JSON, or in the notation of the model's tool calls.

llguidance's own grammar for a schema knows JSON only, and takes an object's keys in one order. So the objects and
arrays are written out here, with keys in any order, and most single values are left to llguidance.
"""

import json
import re
from functools import lru_cache

from jsonschema import Draft202012Validator

from ..text.subschemas import Node
from .decimals import STEPS, decimal_range
from .matchers import GrammarError, compile_grammar, literal
from .patterns import search_terminal
from .schemas import ROOT, STRING_LIMITS, Schema, builtin_rule, length_pattern, patterns_of, ref_name, types_of

MAX_WHITESPACE = 40  # under a mask, a model tends to write whitespace for as long as it is allowed
WHITESPACE = rf"[ \t\n\r]{{1,{MAX_WHITESPACE}}}"
MAX_UNORDERED_KEYS = 64  # a rule's parameter has one bit for each

_KEY_CHARACTER = r"""[^\s\x00-\x1f:=,{}\[\]"'`]"""
_BARE_KEY = f"{_KEY_CHARACTER}+( {_KEY_CHARACTER}+)*"
_TERMINALS = rf"""
SPACE: /{WHITESPACE}/
OPEN_OBJECT: "{{" SPACE?
CLOSE_OBJECT: SPACE? "}}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
INTEGER: /-?(0|[1-9][0-9]{{0,299}})/
NUMBER: INTEGER /\.[0-9]+/? | /-?(0|[1-9][0-9]{{0,7}})(\.[0-9]+)?[eE][-+]?[0-2]?[0-9]{{1,2}}/
UNICODE_ESCAPE: /\\u(?i:[0-9a-cef][0-9a-f]{{3}}|d[0-7][0-9a-f]{{2}})/
    | /\\u(?i:d[89ab][0-9a-f]{{2}})\\u(?i:d[c-f][0-9a-f]{{2}})/
CHARACTER: /[^"\\\x00-\x1f]/ | /\\["\\bfnrt]/
STRING: "\"" (CHARACTER | "\\/" | UNICODE_ESCAPE)* "\""
PLAIN_STRING: "\"" CHARACTER* "\""
UNESCAPED: /[^"\\\x00-\x1f]*/
BARE_KEY: /{_BARE_KEY}/
TEXT: /(?s:.*)/
"""
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "propertyNames"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {*STRING_LIMITS},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_PLAIN = {"type"}.union(*_KEYWORDS.values())


class _UnsupportedError(Exception):
    """`_GrammarBuilder` cannot express this schema, as when its parts must be intersected."""


@lru_cache(maxsize=256)
def value_rule(schema: Schema, in_call: bool) -> str:
    """The body of a rule. The fallback is llguidance's JSON grammar, which also serves in a call."""
    try:
        grammar = _GrammarBuilder(schema, in_call).grammar
        compile_grammar(grammar)  # fails for an optional part that cannot be met, which llguidance's own leaves out
    except (_UnsupportedError, GrammarError):
        return builtin_rule(schema.document, WHITESPACE)
    return f"%lark {{\n{grammar}\n}}"


class _GrammarBuilder:
    """Each method returns the name of a rule or a terminal, or a sequence of them."""

    def __init__(self, schema: Schema, in_call: bool) -> None:
        self._in_call = in_call
        self._names: dict[str, str] = {}
        self._lines = [f"start: {ROOT}", _TERMINALS]
        for name, node in (schema.definitions | {"any": {"type": types_of({})}}).items():
            body = self._value(node)
            self._lines.append(f"{name}: {body}")
        self.grammar = "\n".join(self._lines)

    def _define(self, *options: str, terminal: bool = False) -> str:
        if not options:
            raise _UnsupportedError
        body = " | ".join(options)
        if (key := f"{terminal}{body}") not in self._names:
            self._names[key] = f"{'T' if terminal else 'r'}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def _value(self, node: Node | bool) -> str:
        if node is False:
            raise _UnsupportedError
        if node is True or not node:
            return "any"
        if node.keys() == {"$ref"}:
            return ref_name(node)
        if node.keys() == {"anyOf"}:
            return self._define(*(self._value(each) for each in node["anyOf"] if each is not False))
        if node.keys() == {"allOf"} and len(node["allOf"]) == 1:
            return self._value(node["allOf"][0])
        if node.keys() - {"type"} in ({"enum"}, {"const"}, {"enum", "const"}):
            return self._enum(node)
        if not node.keys() <= _PLAIN:
            if "$ref" in json.dumps(node) or {"object", "array"} & set(types_of(node)):
                raise _UnsupportedError
            return self._define(builtin_rule(node))
        return self._define(*(self._of_type(kind, node) for kind in types_of(node)))

    def _of_type(self, kind: str, node: Node) -> str:
        if kind in ("object", "array"):
            return self._object(node) if kind == "object" else self._array(node)
        keywords = _KEYWORDS.get("number" if kind == "integer" else kind, ())
        limits = {keyword: value for keyword, value in node.items() if keyword in keywords}
        if limits:  # raises if no value fits them; as a plain terminal that would be a silent dead end
            compile_grammar("start: " + builtin_rule({"type": kind, **limits}))
        if kind == "string" and self._in_call:
            return self._quoted(_text_terminal(limits))
        if kind == "number" and limits and (step := limits.get("multipleOf")) in (None, *STEPS):
            # `Schema` gave exclusive bounds inclusive ones.
            return self._define(decimal_range(limits.get("minimum"), limits.get("maximum"), step), terminal=True)
        if limits or kind in ("boolean", "null"):
            return self._define(builtin_rule({"type": kind, **limits}))
        return kind.upper()

    def _quoted(self, *texts: str) -> str:
        return f"<quote> {self._define(*texts, terminal=True)} <quote>"

    def _enum(self, node: Node) -> str:
        others = Draft202012Validator({keyword: value for keyword, value in node.items() if keyword != "enum"})
        values = list(filter(others.is_valid, node.get("enum") or [node["const"]]))
        if any(isinstance(value, dict | list) for value in values):
            raise _UnsupportedError
        quoted = [literal(value) for value in values if isinstance(value, str) and self._in_call]
        bare = [_json_literal(value) for value in values if not (isinstance(value, str) and self._in_call)]
        return self._define(
            *([self._quoted(*quoted)] if quoted else []), *([self._define(*bare, terminal=True)] if bare else [])
        )

    def _array(self, node: Node) -> str:
        first, rest = node.get("prefixItems", []), node.get("items", True)
        min_items, max_items = node.get("minItems", 0), node.get("maxItems")
        if rest is False:
            max_items = len(first) if max_items is None else min(max_items, len(first))
        if max_items is not None and max_items < min_items:
            raise _UnsupportedError
        if max_items == 0:
            return "OPEN_ARRAY CLOSE_ARRAY"
        first = (first or [rest])[:max_items]
        after = ""  # built from the end
        if max_items is None or max_items > len(first):
            counts = f"{max(0, min_items - len(first))},{'' if max_items is None else max_items - len(first)}"
            after = f"(COMMA {self._value(rest)}){{{counts}}}"
        for index, item in reversed(list(enumerate(first))):
            after = self._define(f"{'COMMA' if index else ''} {self._value(item)} {after}")
            if index >= min_items:
                after += "?"
        return f"OPEN_ARRAY {after} CLOSE_ARRAY"

    def _object(self, node: Node) -> str:
        """Additional keys are allowed only after the required ones, so the masks steer the model to those first."""
        named, additional = node.get("properties", {}), node.get("additionalProperties", True)
        required = {key: named.get(key, additional) for key in node.get("required", ())}
        wanted = required | {key: value for key, value in named.items() if value is not False}
        if len(wanted) > MAX_UNORDERED_KEYS:
            raise _UnsupportedError
        entries = [self._define(f"{self._key(key)} COLON {self._value(value)}") for key, value in wanted.items()]
        extra = additional is not False and self._define(
            f"{self._additional_key([*named, *required], node.get('propertyNames'))} COLON {self._value(additional)}"
        )
        if not entries:
            return f"OPEN_OBJECT {f'({extra} (COMMA {extra})*)?' if extra else ''} CLOSE_OBJECT"

        # A parametric rule of llguidance: its parameter has a bit set for each key that has been written.
        more, rest = f"more{len(self._lines)}", f"rest{len(self._lines)}"
        complete = f"%if is_ones([0:{len(required)}])" if required else ""
        follows = [f"COMMA {each} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(entries)]
        extras = f"| {self._define(f'(COMMA {extra})+')} {rest}::_ {complete}" if extra else ""
        self._lines += [f'{rest}::_: "" {complete} | {" | ".join(follows)}', f"{more}::_: {rest}::_ {extras}"]
        starts = [f"{each} {more}::{1 << bit:#x}" for bit, each in enumerate(entries)]
        starts += [f"{extra} {more}::0x0"] if extra and not required else []
        return f"OPEN_OBJECT {self._define(*starts)}{'' if required else '?'} CLOSE_OBJECT"

    def _key(self, key: str) -> str:
        if not self._in_call:
            return self._define(_json_literal(key), terminal=True)
        return self._define(self._quoted(literal(key)), *([literal(key)] if re.fullmatch(_BARE_KEY, key) else []))

    def _additional_key(self, declared: list[str], limits: Node | None) -> str:
        if self._in_call:
            other = f" & ~({' | '.join(map(literal, declared))})" if declared else ""
            if limits:
                other += f" & {_text_terminal(limits)}"
            return self._define(self._define(f"BARE_KEY{other}", terminal=True), self._quoted(f"TEXT{other}"))
        if not (declared or limits):
            return "STRING"
        # No \u escapes here: they could spell a declared key a second way. Limits apply to text with no escapes at all.
        key = f'("\\"" (UNESCAPED & {_text_terminal(limits)}) "\\"")' if limits else "PLAIN_STRING"
        other = f" & ~({' | '.join(map(_json_literal, declared))})" if declared else ""
        return self._define(key + other, terminal=True)


def _text_terminal(limits: Node) -> str:
    return " & ".join(map(search_terminal, [length_pattern(limits), *patterns_of(limits)]))


def _json_literal(value: object) -> str:
    return " | ".join(dict.fromkeys(literal(json.dumps(value, ensure_ascii=escaped)) for escaped in (False, True)))
