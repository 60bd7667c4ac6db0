"""A table gives all objects of a column the same keys, and its export fills the gaps with nulls."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..history import Message


def is_padded(row: Mapping[str, Any]) -> bool:
    """Whether the row shows that it comes from a table: nobody writes a null in a conversation's first message."""
    firsts = (value[0] for value in row.values() if isinstance(value, list) and value)
    return any(isinstance(first, dict) and None in first.values() for first in firsts)


def without_nulls(value: Any) -> Any:
    """At every depth. A schema that only says `"const": null` means it, and so does a null in a list."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict) or value == {"const": None}:
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}


def without_filler(message: Message, tools: Any, padded: bool) -> Message:
    """`tools` are without nulls. An argument stays null where its tool allows that."""
    message = dict(message)
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call(call, tools, padded) for call in calls]
    if padded and isinstance(responses := message.get("tool_responses"), list):
        message["tool_responses"] = [
            each | {"response": without_nulls(each["response"])} if _field(each, "response") else each
            for each in responses
        ]
    return message


def _call(call: Any, tools: Any, padded: bool) -> Any:
    if not isinstance(function := _field(call, "function") or call, dict):
        return call
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        padded = False  # a table does not look into a string
        with suppress(ValueError):  # reading the conversation reports it
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return call
    declared = (_field(tool, "function") for tool in (tools if isinstance(tools, list) else ()))
    schema = next(
        (_field(each, "parameters") for each in declared if _field(each, "name") == function.get("name")), None
    )
    return call | {"function": function | {"arguments": _arguments(arguments, schema, padded)}}


def _arguments(value: Any, schema: Any, padded: bool) -> Any:
    if isinstance(value, list):
        return [_arguments(item, _field(schema, "items"), padded) for item in value]
    if not isinstance(value, dict):
        return value
    properties = _field(schema, "properties")

    def is_meant(key: str) -> bool:
        if (declared := _field(properties, key)) is not None:
            return _allows_null(declared)
        return not padded and properties is None

    kept = {key: item for key, item in value.items() if item is not None or is_meant(key)}
    return {key: _arguments(item, _field(properties, key), padded) for key, item in kept.items()}


def _allows_null(schema: Any) -> bool:
    if _field(schema, "nullable"):
        return True
    if isinstance(options := _field(schema, "anyOf") or _field(schema, "oneOf"), list):
        return any(map(_allows_null, options))
    if isinstance(values := _field(schema, "enum"), list):
        return None in values
    types = _field(schema, "type")
    return not _field(schema, "$ref") if types is None else "null" in (types if isinstance(types, list) else [types])


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
