"""The flags that hold a reply to a schema or a regex."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ...text.documents import read_document
from .flags import INPUT_FILE


def _read_schema(context: click.Context, flag: click.Parameter, value: str | None) -> object:
    if value is None:
        return None
    name = "it"
    try:
        if not value.lstrip().startswith("{"):
            path: Path = INPUT_FILE.convert(os.path.expanduser(value), flag, context)  # noqa: PTH111
            with path.open("rb") as file:
                name, value = value, read_document(file, value)
        schema = json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise click.BadParameter(f"{name} is not JSON ({error}).") from None
    except (ValueError, OSError) as error:
        raise click.BadParameter(str(error)) from None
    if not isinstance(schema, dict):
        raise click.BadParameter(f'{name} must hold one JSON object, such as {{"type": "object"}}.')
    return schema


def schema_options(function: Callable[..., Any]) -> Callable[..., Any]:
    function = click.option("--regex", help="The whole reply matches it.")(function)
    return click.option(
        "--json-schema",
        callback=_read_schema,
        metavar="FILE|JSON",
        help="The reply is JSON that fits this schema. Describe it in the prompt too: the model does not see it.",
    )(function)
