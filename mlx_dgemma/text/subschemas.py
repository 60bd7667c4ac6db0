"""Where a JSON schema holds other schemas."""

from collections.abc import Callable
from typing import Any

Node = dict[str, Any]

ONE_SCHEMA = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")


def map_subschemas(node: Node, change: Callable[[Any, str], Any]) -> Node:
    """A copy with `change(subschema, relative_pointer)` in place of each direct subschema. `$defs` is not entered."""
    mapped = dict(node)
    for keyword, value in node.items():
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            mapped[keyword] = {name: change(each, f"{keyword}/{name}") for name, each in value.items()}
        elif keyword in LISTS_OF_SCHEMAS and isinstance(value, list):
            mapped[keyword] = [change(each, f"{keyword}/{index}") for index, each in enumerate(value)]
        elif keyword in ONE_SCHEMA:
            mapped[keyword] = change(value, keyword)
    return mapped
