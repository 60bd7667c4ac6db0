"""The schema or the pattern that a request puts on its reply. Whatever is present applies, or is refused."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from .errors import ApiError, unsupported
from .fields import ApiModel, GenerationBody, Json, ResponseFormat

ANY_OBJECT = {"type": "object"}
# Where one protocol or server takes a constraint.
CONSTRAINT_FIELDS = (
    *("response_format", "output_format", "format", "json_schema", "response_schema", "schema", "regex", "grammar"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_CONSTRAINT_HOLDERS = ("text", "output_config")


class AskedSchema(NamedTuple):
    path: str  # in the request
    schema: Json
    instruction: str | None = None  # shows it to the model


def read_formats(formats: Mapping[str, ResponseFormat | None]) -> AskedSchema | None:
    """`formats` has each field in which the protocol takes one."""
    asked = {path: schema for path, given in formats.items() if given and (schema := _read_format(path, given))}
    if len(asked) > 1:
        raise _two_schemas(*asked)
    return next(iter(asked.values()), None)


def read_constraint(body: GenerationBody, from_format: AskedSchema | None) -> Json:
    """The library's options."""
    if body.regex == "":
        raise ApiError(400, "regex is empty, so only an empty reply would match it. Leave it out.", param="regex")
    if from_format is None:
        return {"json_schema": body.json_schema, "regex": body.regex}
    if body.json_schema is not None:
        raise _two_schemas("json_schema", from_format.path)
    return {"json_schema": from_format.schema, "regex": body.regex}


def refuse_stray_constraints(body: ApiModel) -> None:
    """Those in a field that the route does not read, as when a client mixes up two protocols."""
    undeclared = {"": body.model_extra or {}}
    for name in _CONSTRAINT_HOLDERS:
        holder = vars(body).get(name) or body.extra(name)
        fields = holder.model_extra if isinstance(holder, ApiModel) else holder
        if isinstance(fields, dict):
            undeclared[f"{name}."] = fields
    for prefix, fields in undeclared.items():
        for name in CONSTRAINT_FIELDS:
            harmless: tuple[object, ...] = (None, "", {}, {"type": "text"}) if name.endswith("format") else (None, "")
            if fields.get(name) not in harmless:
                raise unsupported(prefix + name, body.ON_CONSTRAINTS)


def _read_format(path: str, given: ResponseFormat) -> AskedSchema | None:
    holders = [each for each in (given, given.json_schema) if each and each.given_schema is not None]
    if len(holders) > 1:
        raise _two_schemas(f"{path}.schema", f"{path}.json_schema")
    if not holders:
        # Other fields here are most likely a schema's own, one level too high.
        has_others = given.model_extra and given.type != "text"
        if given.type == "json_schema" or given.json_schema or has_others:
            message = f"{path} asks for a format, but has no schema. Add one, under the key 'schema'."
            raise ApiError(400, message, param=path)
        return AskedSchema(path, ANY_OBJECT) if given.type == "json_object" else None
    if given.type == "text":
        raise ApiError(400, f"{path} has a schema, and the type text. Set its type to json_schema.", param=path)
    holder, schema = holders[0], holders[0].given_schema or {}
    name = f" ({holder.name})" if holder.name and holder.name != schema.get("title") else ""
    shown = json.dumps(_in_order(schema), ensure_ascii=False)
    lines = [f"Give your answer as JSON that fits this schema{name}:", shown]
    if given.type == "json_object" and not schema:
        schema = ANY_OBJECT
    return AskedSchema(path, schema, "\n".join([*lines, holder.description] if holder.description else lines))


def _in_order(value: object, sorts: bool = True) -> object:
    """Keywords are sorted, so that every SDK gives one prompt for a class. Its fields keep their order."""
    if isinstance(value, dict):
        return {key: _in_order(value[key], key != "properties") for key in (sorted(value) if sorts else value)}
    return [_in_order(each) for each in value] if isinstance(value, list) else value


def _two_schemas(first: str, second: str) -> ApiError:
    return ApiError(400, f"{first} and {second} each give a schema. Send one of them.", param=first)
