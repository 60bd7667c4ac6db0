"""Whether a schema's parts, each enforceable alone, can be enforced and met together."""

import json
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from .matchers import GrammarError, compile_grammar, json_rule
from .schemas import Node, Schema, SchemaError, map_subschemas, name_of, types_of

# Deep enough for a union of references to objects, each with a reference to its tag.
_OUTLINE_DEPTH = 4


@lru_cache(maxsize=256)
def read_schema(text: str) -> Schema:
    """No `oneOf` is left in it."""
    schema = Schema(json.loads(text))
    _require_an_end(schema)
    for place, node in schema.places:
        if "oneOf" in node:
            _replace_one_of(schema, place, node)
    if reason := _fault(schema.whole):
        _name_the_fault(schema)
        raise SchemaError(f"it cannot be {_verdict(reason)}")
    return schema


def _fault(node: Node) -> str | None:
    try:
        compile_grammar(f"start: {json_rule(node)}")
    except GrammarError as error:
        return str(error)
    return None


def _verdict(reason: str) -> str:
    if reason.startswith("Unsatisfiable schema: "):
        return f"met ({reason.removeprefix('Unsatisfiable schema: ').partition(':')[0]}). Loosen it."
    return f"enforced ({reason}). Remove it, and check that in the reply yourself."


def _name_the_fault(schema: Schema) -> None:
    """llguidance says why, but not where. The keywords at fault are those without which the smallest part compiles."""
    for depth in (1, _OUTLINE_DEPTH):
        for place, node in schema.places:
            if reason := _fault(part := _outline(schema, node, depth)):
                blamed = [key for key in part if not _fault({k: v for k, v in part.items() if k != key})] or list(part)
                keywords = " with ".join([key for key in blamed if key != "type"] or blamed)
                raise SchemaError(f"{keywords} at {place} cannot be {_verdict(reason)}")


def _outline(schema: Schema, node: Node, depth: int) -> Node:
    """Its first levels, without references. It accepts all that `node` accepts."""

    def inner(child: Node | bool, _: str = "") -> Node | bool:
        return child if isinstance(child, bool) else depth == 1 or _outline(schema, child, depth - 1)

    outline = map_subschemas(node, inner)
    if outline.pop("$ref", None):
        outline["allOf"] = [*outline.get("allOf", ()), inner(schema.target(node))]
    if options := outline.pop("oneOf", None):
        outline["allOf"] = [*outline.get("allOf", ()), {"anyOf": options}]
    return outline


def _replace_one_of(schema: Schema, place: str, node: Node) -> None:
    """It is `anyOf` if no value fits two options. llguidance can prove that, but not for references or numbers."""
    options = node.pop("oneOf")
    outlines = [each if isinstance(each, bool) else _outline(schema, each, _OUTLINE_DEPTH) for each in options]
    numbers = {
        each["const"] for each in outlines if isinstance(each, dict) and isinstance(each.get("const"), int | float)
    }
    if len(numbers) < len(options) and (reason := _fault(_outline(schema, node, 2) | {"oneOf": outlines})):
        if not reason.startswith("oneOf"):
            _name_the_fault(schema)
            raise SchemaError(f"oneOf at {place} cannot be {_verdict(reason)}")
        raise SchemaError(
            f"oneOf at {place} cannot be enforced, since a value may fit two of its options. Use anyOf, or give each "
            "option a required property with a const of its own."
        )
    node |= {"allOf": [*node.get("allOf", ()), {"anyOf": options}]} if "anyOf" in node else {"anyOf": options}


def _require_an_end(schema: Schema) -> None:
    """llguidance takes a definition that must hold itself, and a reply would go on for ever."""
    try:
        TopologicalSorter({name: set(_aliases(node)) for name, node in schema.definitions.items()}).prepare()
        finite = _finite_definitions(schema)
    except CycleError as error:
        finite = schema.definitions.keys() - set(error.args[1])
    for place, node in reversed(schema.places):
        if "$ref" in node and name_of(node) not in finite:
            raise SchemaError(
                f"$ref at {place} cannot be met, since it leads to a definition that must hold itself without end. "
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
    """The definitions that apply to the same value."""
    if isinstance(node, dict):
        if "$ref" in node:
            yield name_of(node)
        for child in (*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from _aliases(child)


def _is_finite(node: Node | bool, finite: set[str]) -> bool:
    if isinstance(node, bool):
        return True
    named, least, first = node.get("properties", {}), node.get("minItems", 0), node.get("prefixItems", [])
    needed = {
        "object": [named.get(key, node.get("additionalProperties", True)) for key in node.get("required", ())],
        "array": [*first, node.get("items", True)][:least],
    }
    return (
        ("$ref" not in node or name_of(node) in finite)
        and all(_is_finite(each, finite) for each in node.get("allOf", ()))
        and all(any(_is_finite(each, finite) for each in node[key]) for key in node.keys() & {"anyOf", "oneOf"})
        and any(all(_is_finite(each, finite) for each in needed.get(kind, ())) for kind in types_of(node))
    )
