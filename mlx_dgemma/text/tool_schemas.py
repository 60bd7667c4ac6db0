"""Tools' JSON schemas, rewritten in the few keywords that the chat templates print.

Those are `type` (one name), `description`, `nullable`, a string's `enum`, an array's `items`, and an object's
`properties` and `required`. References are written out, and any other keyword is added to the description.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import unquote

from .messages import escape, quote_key, unescape
from .subschemas import NAMED_SCHEMAS, ONE_SCHEMA, Node, map_subschemas

# For the references of all tools together: a few that refer to each other can multiply without bound.
MAX_INLINED_CHARACTERS = 500_000
MAX_REFERENCE_DEPTH = 32

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_DEFINITIONS = ("$defs", "definitions")
# These say nothing about which arguments are right.
_LABELS = ("title", "discriminator", "propertyOrdering", "strict")
_KEYWORDS = {*ONE_SCHEMA, *NAMED_SCHEMAS, *_LABELS, "default", "const", "example", "dependentRequired"}


def require_distinct_names(tools: Sequence[Mapping[str, Any]]) -> None:
    """A call says only a name, so two tools cannot share one. An exact copy of a tool does no harm."""
    first_index: dict[str, int] = {}
    for index, tool in enumerate(tools):
        name = tool["function"]["name"]
        first = first_index.setdefault(name, index)
        if first != index and tools[first]["function"] != tool["function"]:
            raise ValueError(
                f"tools[{first}] and tools[{index}] differ, but both are named {unescape(name)!r}, so a call could "
                "mean either. Rename one."
            )


def declare_tools(tools: list[Node]) -> tuple[list[Node], tuple[str, ...]]:
    """The tools as the templates can print them, and a sentence for each thing that is lost."""
    require_distinct_names(tools)
    inliner, declared, notices = _Inliner(), [], []
    for tool in tools:
        function = dict(tool["function"])
        lost: list[str] = []
        if function.get("parameters"):
            parameters, lost = inliner.run(function["parameters"])
            parameters = _printable(parameters | {"type": "object"})
            # The templates print no description for the parameters as a whole.
            function["description"] = _joined(function["description"], parameters.pop("description", ""))
            function["parameters"] = parameters
        if "response" in function:
            response = function["response"] if isinstance(function["response"], dict) else {}
            if response.keys() - {"type", "description", "title"}:
                lost.append("its response schema is left out, but for the description")
            function["response"] = {"description": response.get("description"), "type": "object"}
        declared.append(tool | {"function": function})
        notices += [unescape(f"In the prompt for the tool {function['name']}, {each}.") for each in dict.fromkeys(lost)]
    return declared, tuple(notices)


class _Inliner:
    """Replaces each `$ref` by what it points to."""

    def __init__(self) -> None:
        self._characters_left = MAX_INLINED_CHARACTERS

    def run(self, root: Node) -> tuple[Node, list[str]]:
        self._find = cache(lambda reference: _target(root, reference))
        self._lost: list[str] = []
        return self._inline(root, ("#",), 0), self._lost

    def _inline(self, schema: Any, ancestors: tuple[str, ...], depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema
        inlined = map_subschemas(
            _without(schema, _DEFINITIONS), lambda each, _: self._inline(each, ancestors, depth + 1)
        )
        references = [str(inlined.pop(key)) for key in ("$ref", "$dynamicRef", "$recursiveRef") if key in inlined]
        for reference in references:
            inlined = _merged(inlined, self._follow(reference, ancestors, depth))
        return inlined

    def _follow(self, reference: str, ancestors: tuple[str, ...], depth: int) -> Node:
        target, size = self._find(reference)
        if target is None:
            self._lost.append(f"$ref {reference[:200]} is left out: it points to nothing in the schema")
            return {}
        stub = {"type": target["type"]} if "type" in target else {}
        if reference in ancestors:
            self._lost.append(f"$ref {reference[:200]} holds itself, and is written out only once")
            name = "the parameters" if reference == "#" else f"the {reference.rpartition('/')[2]} that holds it"
            return stub | {"description": f"Has the same form as {name}."}
        if depth > MAX_REFERENCE_DEPTH or size > self._characters_left:
            limits = f"{MAX_REFERENCE_DEPTH} levels or {MAX_INLINED_CHARACTERS:,} characters"
            self._lost.append(f"references past {limits} are left out")
            return stub
        self._characters_left -= size
        return self._inline(target, (*ancestors, reference), depth + 1)


def _without(schema: Node, keywords: tuple[str, ...]) -> Node:
    return {key: value for key, value in schema.items() if key not in keywords}


def _target(root: Node, reference: str) -> tuple[Node | None, int]:
    """What a JSON pointer into `root` names, and its size. Nothing is fetched."""
    start, *steps = escape(unquote(reference)).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        named = {str(index): each for index, each in enumerate(found)} if isinstance(found, list) else found
        found = named.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(named, dict) else None
    found = {} if found is True else found
    return (found, len(_as_json(found))) if isinstance(found, dict) else (None, 0)


def _merged(first: Node, second: Node) -> Node:
    """One schema with the constraints of both. Keywords that clash go into `allOf`."""
    merged, clashes = dict(first), {}
    for key, value in second.items():
        existing = merged.setdefault(key, value)
        if existing is value or existing == value or key in (*_LABELS, "default"):
            continue
        if key == "description":
            merged[key] = _joined(existing, value)
        elif key == "properties" and isinstance(existing, dict) and isinstance(value, dict):
            both = {
                name: _merged(_as_schema(existing[name]), _as_schema(value[name])) for name in existing if name in value
            }
            merged[key] = existing | value | both
        elif key in ("required", "allOf") and isinstance(existing, list) and isinstance(value, list):
            merged[key] = list({_as_json(each): each for each in existing + value}.values())
        else:
            clashes[key] = value
    return _merged(merged, {"allOf": [clashes]}) if clashes and isinstance(merged.get("allOf", []), list) else merged


def _as_schema(value: Any) -> Node:
    """Schemas written by hand may give a type's name alone, or a description."""
    if isinstance(value, str):
        return {"type" if value.lower() in _TYPES.values() else "description": value}
    if value is True or value is None:
        return {}
    return value if isinstance(value, dict) else {"const": value}


def _flattened(schema: Node) -> Node:
    """Merges `allOf`, turns a null option into `nullable`, and merges `anyOf` where one schema is equivalent."""
    schema = dict(schema)
    if isinstance(schema.get("allOf"), list):
        for part in schema.pop("allOf"):
            schema = _merged(schema, _flattened(_as_schema(part)))
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(types := schema.get("type"), list) and "null" in types and len(types) > 1:
        others = [each for each in types if each != "null"]
        schema |= {"type": others[0] if len(others) == 1 else others, "nullable": True}
    for key in ("anyOf", "oneOf"):
        if not isinstance(schema.get(key), list):
            continue
        options = [_flattened(_as_schema(option)) for option in schema.pop(key) if option is not False]
        others = [option for option in options if _types_of(option) != ["null"]] or options
        if len(others) < len(options):
            schema["nullable"] = True
        if len(others) == 1:
            schema = _merged(schema, others[0])
            continue
        types = [_types_of(option) for option in others]
        if all(types) and others:
            schema.setdefault("type", list(dict.fromkeys(name for names in types for name in names)))
        keywords = [option.keys() - {"type", "title"} for option in others]
        if all(
            keys == {"enum"} and isinstance(option["enum"], list) for keys, option in zip(keywords, others, strict=True)
        ):
            schema = _merged(schema, {"enum": [value for option in others for value in option["enum"]]})
        elif any(keywords):
            schema[key] = others
    return schema


def _types_of(schema: Node) -> list[str]:
    """The declared types, or those that the other keywords imply. Empty if any value will do."""
    if given := schema.get("type"):
        return [str(each).lower() for each in (given if isinstance(given, list) else [given])]
    if isinstance(schema.get("enum"), list):
        names = [_TYPES.get(type(value), "null") for value in schema["enum"]]
        return list(dict.fromkeys(name for name in names if name != "null")) or names[:1]
    implied = {"object": ("properties", "additionalProperties"), "array": ("items", "prefixItems")}
    return [name for name, keys in implied.items() if any(key in schema for key in keys)]


def _printable(given: Node) -> Node:
    """Rewrites one parameter or field. Keywords that the templates would drop move into its description."""
    schema = _flattened(given)
    kind = " or ".join(_types_of(schema)) or "any"
    if str(schema.get("type")).lower() != kind:
        schema["type"] = kind
    printed = {"type", "description", "nullable"}
    if kind == "string":
        printed.add("enum")
    elif kind == "array" and isinstance(schema.get("items"), dict):
        schema["items"] = _printable_items(schema["items"])
        printed.add("items")
    elif kind == "object":
        if "properties" not in schema:  # the templates would take its keywords for fields
            fields = [key for key, value in schema.items() if isinstance(value, dict) and _is_field(key)]
            schema["properties"] = {key: schema.pop(key) for key in fields}
        printed |= _rewrite_fields(schema)
    rest = {key: schema.pop(key) for key in list(schema) if key not in printed and _belongs_in_description(key, schema)}
    if rest:
        notes = ", ".join(f"{key}: {_as_json(value)}" for key, value in _without_labels(rest).items())
        schema["description"] = _joined(schema.get("description"), f"({notes})")
    if kind == "object":
        schema.setdefault("properties", {})
    return schema


def _printable_items(given: Node) -> Node:
    """The templates print every keyword of `items` that is not null, so only its fields and type need rewriting."""
    items = dict(given)
    if "type" in items and not isinstance(items["type"], str | list):
        del items["type"]
    printed = _rewrite_fields(items)
    return {key: value for key, value in items.items() if key in printed or key not in ("properties", "required")}


def _rewrite_fields(schema: Node) -> set[str]:
    """Rewrites `properties` in place, and returns which of `properties` and `required` can be printed."""
    if isinstance(fields := schema.get("properties"), dict):
        allowed = {name: field for name, field in fields.items() if field is not False}
        schema["properties"] = {quote_key(name): _printable(_as_schema(field)) for name, field in allowed.items()}
    return {key for key, kind in (("properties", dict), ("required", list)) if isinstance(schema.get(key), kind)}


def _is_field(key: str) -> bool:
    return key not in _KEYWORDS and not key.startswith(("$", "x-"))


def _belongs_in_description(key: str, schema: Node) -> bool:
    value = schema[key]
    if key in _LABELS or key.startswith(("$", "x-")) or (value is None and key != "const"):
        return False
    if key in ("properties", "required"):
        return True  # it is malformed, or belongs to another type, and would break the templates
    # A boolean here tells the model nothing: it writes the named fields, or anything if there are none.
    return not (isinstance(value, bool) and key in ("additionalProperties", "unevaluatedProperties", "items"))


def _without_labels(schema: Any, _: str = "") -> Any:
    """Drops the titles that pydantic gives every subschema."""
    return map_subschemas(_without(schema, _LABELS), _without_labels) if isinstance(schema, dict) else schema


def _joined(first: Any, second: Any) -> str:
    first, second = str(first or ""), str(second or "")
    return first if second in first else second if second.startswith(first) else f"{first} {second}"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
