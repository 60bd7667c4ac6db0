"""`propertyNames`, rewritten in the two forms that grammars enforce: a list of properties, or limits on a string."""

import json

from ..text.subschemas import Node
from .patterns import translate
from .schemas import STRING_LIMITS, Schema, SchemaError, types_of

_OTHER_KEYS = {"properties", "additionalProperties"}


def rewrite_property_names(schema: Schema, pointer: str, node: Node) -> None:
    names = _resolved(schema, node.pop("propertyNames"))
    listed = _listed_keys(schema, names)
    if listed is None and names.keys() <= {"type"}:
        return
    if listed is None and not names.keys() <= {"type", *STRING_LIMITS}:
        raise SchemaError(
            f"propertyNames at {pointer} cannot be enforced. Give it an enum, or a pattern, a format and lengths."
        )
    limits = {keyword: value for keyword, value in names.items() if keyword in STRING_LIMITS}
    if patterns := node.pop("patternProperties", None):
        if listed is not None or len(patterns) > 1 or "pattern" in limits or node.keys() & _OTHER_KEYS:
            raise SchemaError(f"propertyNames at {pointer} cannot be enforced beside patternProperties. Use one.")
        # pydantic's way to write a key with a pattern and a length
        [(pattern, node["additionalProperties"])] = patterns.items()
        limits["pattern"] = translate(pattern)

    named = node.get("properties", {})
    if listed is None:
        barred = [key for key in (*named, *node.get("required", ())) if not schema.is_valid(key, limits)]
        node |= {"propertyNames": limits, "properties": named | dict.fromkeys(barred, False)}
    else:
        value = schema.define(node.get("additionalProperties", True))  # once, or nested dicts would multiply
        node |= {"properties": {key: named.get(key, value) for key in listed}, "additionalProperties": False}


def _resolved(schema: Schema, node: Node | bool) -> Node:
    if isinstance(node, bool):
        return {} if node else {"enum": []}
    return _resolved(schema, schema.target(node)) if node.keys() == {"$ref"} else node


def _listed_keys(schema: Schema, names: Node) -> list[str] | None:
    """All the keys that fit, or None if the schema does not list them. pydantic lists an IntEnum's as numbers."""
    if names.keys() & {"enum", "const"}:
        values = names["enum"] if "enum" in names else [names["const"]]
        return [each if isinstance(each, str) else json.dumps(each) for each in values if schema.is_valid(each, names)]
    if names.keys() == {"anyOf"}:
        options = [_listed_keys(schema, _resolved(schema, each)) for each in names["anyOf"]]
        return None if None in options else [key for keys in options for key in keys or ()]
    return None if "string" in types_of(names) else []
