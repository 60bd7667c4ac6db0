"""Whether a schema's parts, each enforceable alone, can be enforced and met together."""

import json
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from ..text.subschemas import Node, map_subschemas
from .keys import rewrite_property_names
from .matchers import GrammarError, compile_grammar
from .schemas import Schema, SchemaError, builtin_rule, ref_name, types_of

# Deep enough for a union of references to objects, each with a reference to its tag.
_TRUNCATED_DEPTH = 4


@lru_cache(maxsize=256)
def read_schema(text: str) -> Schema:
    """Parses and checks a schema. Each `oneOf` becomes an `anyOf`, or is refused."""
    schema = Schema(json.loads(text))
    _check_recursion(schema)
    for pointer, node in schema.subschemas:
        if "propertyNames" in node:
            rewrite_property_names(schema, pointer, node)
    for pointer, node in schema.subschemas:
        if "oneOf" in node:
            _replace_one_of(schema, pointer, node)
    if reason := _compile_error(schema.document):
        _raise_at_keyword(schema)
        raise SchemaError(f"it cannot be {_explain(reason)}")
    return schema


def _compile_error(node: Node) -> str | None:
    try:
        compile_grammar(f"start: {builtin_rule(node)}")
    except GrammarError as error:
        return str(error)
    return None


def _explain(reason: str) -> str:
    if reason.startswith("Unsatisfiable schema: "):
        return f"met ({reason.removeprefix('Unsatisfiable schema: ').partition(':')[0]}). Loosen it."
    return f"enforced ({reason}). Remove it, and check that in the reply yourself."


def _raise_at_keyword(schema: Schema) -> None:
    """llguidance says why but not where, so find the innermost failing subschema and the keywords that make it fail."""
    for depth in (1, _TRUNCATED_DEPTH):
        for pointer, node in schema.subschemas:
            if reason := _compile_error(part := _truncate(schema, node, depth)):
                blamed = [
                    key for key in part if not _compile_error({k: v for k, v in part.items() if k != key})
                ] or list(part)
                keywords = " with ".join([key for key in blamed if key != "type"] or blamed)
                raise SchemaError(f"{keywords} at {pointer} cannot be {_explain(reason)}")


def _truncate(schema: Schema, node: Node, depth: int) -> Node:
    """The first `depth` levels of `node`, with references inlined. It accepts all that `node` accepts."""

    def inner(child: Node | bool, _: str = "") -> Node | bool:
        if isinstance(child, bool):
            return child
        return True if depth == 1 else _truncate(schema, child, depth - 1)

    truncated = map_subschemas(node, inner)
    if truncated.pop("$ref", None):
        truncated["allOf"] = [*truncated.get("allOf", ()), inner(schema.target(node))]
    if options := truncated.pop("oneOf", None):
        truncated["allOf"] = [*truncated.get("allOf", ()), {"anyOf": options}]
    return truncated


def _replace_one_of(schema: Schema, pointer: str, node: Node) -> None:
    """`oneOf` is `anyOf` if no value fits two options. llguidance proves that, but not for references or numbers."""
    options = node.pop("oneOf")
    shallow = [each if isinstance(each, bool) else _truncate(schema, each, _TRUNCATED_DEPTH) for each in options]
    numbers = {
        each["const"] for each in shallow if isinstance(each, dict) and isinstance(each.get("const"), int | float)
    }
    if len(numbers) < len(options) and (reason := _compile_error(_truncate(schema, node, 2) | {"oneOf": shallow})):
        if not reason.startswith("oneOf"):
            _raise_at_keyword(schema)
            raise SchemaError(f"oneOf at {pointer} cannot be {_explain(reason)}")
        raise SchemaError(
            f"oneOf at {pointer} cannot be enforced, since a value may fit two of its options. Use anyOf, or give each "
            "option a required property with a const of its own."
        )
    node |= {"allOf": [*node.get("allOf", ()), {"anyOf": options}]} if "anyOf" in node else {"anyOf": options}


def _check_recursion(schema: Schema) -> None:
    """Refuses a definition that must contain itself. llguidance accepts one, and the reply would never end."""
    try:
        TopologicalSorter({name: set(_aliases(node)) for name, node in schema.definitions.items()}).prepare()
        finite = _finite_definitions(schema)
    except CycleError as error:
        finite = schema.definitions.keys() - set(error.args[1])
    for pointer, node in reversed(schema.subschemas):
        if "$ref" in node and ref_name(node) not in finite:
            raise SchemaError(
                f"$ref at {pointer} cannot be met, since it leads to a definition that must hold itself without end. "
                "Put the inner one in an optional property, in an array, or in a property that may be null."
            )


def _finite_definitions(schema: Schema) -> set[str]:
    finite: set[str] = set()
    while True:
        known = len(finite)
        for name, node in reversed(schema.definitions.items()):
            if name not in finite and _is_finite(node, finite):
                finite.add(name)
        if len(finite) == known:
            return finite


def _aliases(node: Node | bool) -> Iterator[str]:
    """The definitions that `node` refers to without descending into a property or an item."""
    if isinstance(node, dict):
        if "$ref" in node:
            yield ref_name(node)
        for child in (*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from _aliases(child)


def _is_finite(node: Node | bool, finite: set[str]) -> bool:
    if isinstance(node, bool):
        return True
    named, min_items, first = node.get("properties", {}), node.get("minItems", 0), node.get("prefixItems", [])
    needed = {
        "object": [named.get(key, node.get("additionalProperties", True)) for key in node.get("required", ())],
        "array": [*first, node.get("items", True)][:min_items],
    }
    return (
        ("$ref" not in node or ref_name(node) in finite)
        and all(_is_finite(each, finite) for each in node.get("allOf", ()))
        and all(any(_is_finite(each, finite) for each in node[key]) for key in node.keys() & {"anyOf", "oneOf"})
        and any(all(_is_finite(each, finite) for each in needed.get(kind, ())) for kind in types_of(node))
    )
