"""A user's JSON schema, checked and reduced to keywords that a grammar enforces. Whatever else is refused."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from ..text.subschemas import Node, map_subschemas
from .formats import FORMAT_PATTERNS
from .matchers import json_rule, matches
from .patterns import translate

MAX_CHARACTERS = 1_000_000
MAX_SUBSCHEMAS = 10_000
MAX_DEPTH = 32
MAX_NUMBER = 2**53  # llguidance holds numbers as floats

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
ROOT = "d0"
STRING_LIMITS = ("minLength", "maxLength", "pattern", "format")

_NUMBER, _COUNT = {"type": "number"}, {"type": "integer", "minimum": 0, "maximum": 2**31}
_STRING, _LIST, _MAP = {"type": "string"}, {"type": "array", "minItems": 1}, {"type": "object"}
_KEYWORDS: dict[str, Node] = {
    "type": {"if": {"type": "array"}, "then": {"items": {"enum": TYPES}, "minItems": 1}, "else": {"enum": TYPES}},
    "required": {"type": "array", "items": _STRING},
    "prefixItems": {"type": "array"},
    "multipleOf": {"type": "number", "exclusiveMinimum": 0},
    "uniqueItems": {"type": "boolean"},
    **dict.fromkeys(("const", "items", "additionalProperties", "propertyNames"), Node()),
    **dict.fromkeys(("$ref", "pattern", "format"), _STRING),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf"), _LIST),
    **dict.fromkeys(("properties", "patternProperties"), _MAP),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _COUNT),
}
_METASCHEMA = Draft202012Validator({"properties": _KEYWORDS})
# A keyword that is neither here nor in `_KEYWORDS` is an annotation, which validators ignore too.
_UNENFORCEABLE = {*Draft202012Validator.VALIDATORS, "dependencies", "$recursiveRef"} - _KEYWORDS.keys()
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description"}
_NO_CONSTRAINT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}


class SchemaError(ValueError):
    """The message names the keyword and its JSON pointer. The caller adds the option or the tool."""


class Schema:
    """A normalized schema: each `$ref` is `#/$defs/NAME` for a name in `definitions`, and `ROOT` names the top."""

    def __init__(self, original: Node) -> None:
        if original.keys() - _ANNOTATIONS and not original.keys() & (_KEYWORDS.keys() | _UNENFORCEABLE):
            raise SchemaError(
                f"none of its keys ({', '.join(original)[:200]}) is a keyword that constrains anything. Pass the "
                'schema itself, as in {"type": "object", "properties": ...}, not an example or an object around it.'
            )
        if not isinstance(original.get("$id", ""), str):
            raise SchemaError("$id at # is malformed: it must be a string.")
        self.definitions: dict[str, Node | bool] = {}
        self.subschemas: list[tuple[str, Node]] = []  # each with its JSON pointer, inner ones first
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, object, str, Any]] = []
        self._register(original, "#", Registry().resolver_with_root(DRAFT202012.create_resource(original)))
        for name, target, pointer, resolver in self._pending:  # reading one can append more
            self.definitions[name] = self._read(target, pointer, resolver, 0)

    @property
    def document(self) -> Node:
        return {"$ref": f"#/$defs/{ROOT}", "$defs": self.definitions}

    def target(self, node: Node) -> Node | bool:
        return self.definitions[ref_name(node)]

    def define(self, node: Node | bool) -> Node | bool:
        """A reference to `node`."""
        if isinstance(node, bool):
            return node
        self.definitions[name := f"d{len(self.definitions)}"] = node
        return {"$ref": f"#/$defs/{name}"}

    @cached_property
    def has_unique_items(self) -> bool:
        return any("uniqueItems" in node for _, node in self.subschemas)

    def is_valid(self, value: object, node: Node | None = None) -> bool:
        """Whether `value` fits the schema, or its subschema `node`."""
        try:
            return _Validator(self.document if node is None else node | {"$defs": self.definitions}).is_valid(value)
        except (RecursionError, OverflowError, UnicodeEncodeError):
            return False

    def _register(self, target: object, pointer: str, resolver: Any) -> str:
        """The name of `target` in `definitions`. A new one is queued to be read."""
        if id(target) not in self._names:
            self._names[id(target)] = f"d{len(self._names)}"
            self._pending.append((self._names[id(target)], target, pointer, resolver))
        return self._names[id(target)]

    def _read(self, given: object, pointer: str, resolver: Any, depth: int) -> Node | bool:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise SchemaError(f"{pointer} must be a schema, which is an object, not {json.dumps(given)[:80]}.")
        if depth > MAX_DEPTH:
            raise SchemaError(f"{pointer} is nested more than {MAX_DEPTH} deep. Move parts of it to $defs.")
        if len(self.subschemas) >= MAX_SUBSCHEMAS:
            raise SchemaError(
                f"it has more than {MAX_SUBSCHEMAS:,} subschemas. Split the task, or share them in $defs."
            )
        if depth and isinstance(given.get("$id"), str):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(given))
        node = _enforceable_keywords(_to_draft_2020(given), pointer)
        if "$ref" in node:
            node["$ref"] = f"#/$defs/{self._resolve(node['$ref'], pointer, resolver)}"
        node = map_subschemas(node, lambda child, step: self._read(child, f"{pointer}/{step}", resolver, depth + 1))
        self.subschemas.append((pointer, node))
        return node

    def _resolve(self, reference: str, pointer: str, resolver: Any) -> str:
        try:
            resolved = resolver.lookup(reference)  # the registry is empty, and has no way to fetch
        except Exception:  # a malformed schema raises whatever the search stumbles on
            raise SchemaError(
                f"$ref at {pointer} points to {reference!r}, which is not in the schema. Nothing is fetched, so put it "
                "in $defs."
            ) from None
        return self._register(resolved.contents, reference, resolved.resolver)


def as_json(given: object) -> str:
    """The JSON text of a dict, or of a class with `model_json_schema()`. It is the key of the caches."""
    if callable(make := getattr(given, "model_json_schema", None)):
        given = make()
    if not isinstance(given, Mapping):
        raise TypeError(f"must be a dict, or a class with model_json_schema(), not {type(given).__name__}.")
    try:
        text = json.dumps(dict(given), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"it is not JSON data ({error}).") from None
    if len(text) > MAX_CHARACTERS:
        raise SchemaError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    return text


def ref_name(node: Node) -> str:
    return str(node["$ref"]).removeprefix("#/$defs/")


def types_of(node: Node) -> list[str]:
    types = node.get("type", TYPES)
    return [types] if isinstance(types, str) else list(types)


def patterns_of(node: Node) -> list[str]:
    """Those of its `format` and its `pattern`. A string must hold a match of each."""
    own = [node["pattern"]] if "pattern" in node else []
    return FORMAT_PATTERNS.get(node.get("format", ""), []) + own


def builtin_rule(node: Node, whitespace: str | None = None) -> str:
    """A rule that leaves `node` to llguidance's JSON grammar."""
    return json_rule(_in_builtin_keywords(node), whitespace)


def _in_builtin_keywords(given: Any, _: str = "") -> Any:
    if isinstance(given, bool):
        return given
    node = map_subschemas(given, _in_builtin_keywords)
    if "$defs" in node:
        node["$defs"] = {name: _in_builtin_keywords(each) for name, each in node["$defs"].items()}
    node.pop("uniqueItems", None)  # `RepeatFilter` enforces it
    if "format" in node:
        patterns = [{"pattern": pattern} for pattern in FORMAT_PATTERNS[node.pop("format")]]
        node["allOf"] = [*node.get("allOf", ()), *patterns]
    if isinstance(node.pop("propertyNames", None), dict):
        # It takes one pattern for a key. Any further limit is left to the validation of the finished reply.
        pattern = [*patterns_of(given["propertyNames"]), length_pattern(given["propertyNames"])][0]
        node |= {"patternProperties": {pattern: node.get("additionalProperties", True)}, "additionalProperties": False}
    return node


def length_pattern(node: Node) -> str:
    return f"^(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})$"


def _to_draft_2020(given: Node) -> Node:
    """Rewrites older drafts' tuples and boolean exclusive bounds in draft 2020-12."""
    node = dict(given)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def _enforceable_keywords(given: Node, pointer: str) -> Node:
    """Keeps the keywords that a grammar enforces, drops annotations, and raises for the rest."""

    def refuse(keyword: str, why: str) -> SchemaError:
        return SchemaError(f"{keyword} at {pointer} cannot be enforced{why}")

    for keyword, value in given.items():
        if keyword in _UNENFORCEABLE and value not in _NO_CONSTRAINT.get(keyword, ()):
            raise refuse(keyword, ". Remove it, and check that in the reply yourself.")
    node = {keyword: value for keyword, value in given.items() if keyword in _KEYWORDS}
    for error in _METASCHEMA.iter_errors(node):
        raise SchemaError(f"{error.path[0]} at {pointer} is malformed: {error.message[:200]}.")
    node |= {keyword: int(value) for keyword, value in node.items() if _KEYWORDS[keyword] is _COUNT}

    if (step := node.get("multipleOf")) and Fraction(step) != Fraction(str(step)):
        raise refuse("multipleOf", f": validators round when they divide by {step}. Use an integer of a smaller unit.")
    if node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1:
        raise refuse("minProperties", ", since keys could repeat. Name the keys in required.")
    for keyword in node.keys() & {"const", "enum"}:
        if any(abs(number) > MAX_NUMBER for number in _numbers_in(node[keyword])):
            raise refuse(keyword, " for a number past 2**53. Make it a string.")
    for pattern in node.get("patternProperties", ()):
        try:
            re.compile(pattern)
        except re.error as error:
            raise refuse("patternProperties", f": {error}. Write the pattern as Python's re reads it.") from None
    if "pattern" in node:
        node["pattern"] = translate(node["pattern"])
    if "string" not in types_of(node) or node.get("format") not in FORMAT_PATTERNS:
        node.pop("format", None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    for sign, inclusive, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")):
        for keyword in node.keys() & {inclusive, exclusive}:
            if sign * node[keyword] >= MAX_NUMBER:
                raise refuse(keyword, " from 2**53 on. Make the number a string.")
            node[keyword] = sign * max(sign * node[keyword], -MAX_NUMBER)
        if exclusive in node and "number" in types_of(node):
            # 0.99999999999999999 is below 1 as text but equals 1 as a float, so add an inclusive bound just inside.
            inside = float(f"{node[exclusive] + sign * max(abs(node[exclusive]) * 1e-13, 1e-20):.15g}")
            node[inclusive] = sign * max(sign * inside, sign * node.get(inclusive, inside))
    return node


def _numbers_in(value: object) -> Iterator[float]:
    pending = [value]
    for each in pending:
        if isinstance(each, list | dict):
            pending += each.values() if isinstance(each, dict) else each
        elif isinstance(each, int | float):
            yield each


def _string_keyword(keyword: str) -> Callable[..., Iterator[ValidationError]]:
    """A validator for `pattern` or `format` that uses llguidance, so that it agrees with the grammar."""

    def check(validator: Any, wanted: str, value: object, schema: Node) -> Iterator[ValidationError]:
        if isinstance(value, str) and not matches(_grammar_of(keyword, wanted), json.dumps(value, ensure_ascii=False)):
            yield ValidationError(keyword)

    return check


@lru_cache(maxsize=256)
def _grammar_of(keyword: str, wanted: str) -> str:
    return "start: " + builtin_rule({"type": "string", keyword: wanted})


def _any_of(validator: Any, options: list[Node], value: object, schema: Node) -> Iterator[ValidationError]:
    """jsonschema's own collects every option's errors, which is exponential in a recursive schema."""
    if all(next(validator.descend(value, option), None) for option in options):
        yield ValidationError("anyOf")


_Validator = validators.extend(
    Draft202012Validator, {"pattern": _string_keyword("pattern"), "format": _string_keyword("format"), "anyOf": _any_of}
)
