"""Saved defaults: `config.toml`, whose keys are the flags' long names. Only the commands read it."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...system.files import config_folder
from ...system.versioned import Format
from ...text.documents import read_text_file

_CONFIG = Format("mlx-dgemma config", 1, "Repair it.", version_key="format-version")
_MAX_BYTES = 1_000_000
# To these commands the same flags mean something else, such as the type to store or the folder to write.
_ONLY_FROM_TOP = {
    "compare": (),
    "convert": (),
    "demo": (),
    "eval": ("model_path", "revision", "dtype", "memory_gb", "resident_experts"),
    "finetune": ("model_path", "revision"),
}
# A flag that is typed, and the saved defaults that could not go with it.
_DISPLACED_BY = {
    "raw": ("system", "enable_thinking"),
    "json_schema": ("regex", "stop"),
    "regex": ("json_schema", "stop"),
    "stop": ("json_schema", "regex"),
    "prediction": ("speculate", "prediction_file"),
    "prediction_file": ("speculate", "prediction"),
}


def config_path() -> Path:
    return config_folder() / "config.toml"


def read_defaults(context: click.Context, args: list[str]) -> dict[str, Any]:
    """The `default_map` for the context's command, which is about to parse `args`."""
    path, root = config_path(), context.find_root()
    flags = flags_by_key(context.command)  # `ps` and `stop` have none, so they work whatever the file holds
    if not flags or not isinstance(root.command, click.Group) or not path.exists():
        return {}
    top, tables = _read_file(path)
    _check_keys(root, context.command, top, tables, path)
    name, saved = str(context.command.name), {}
    shared = _ONLY_FROM_TOP.get(name)
    for key, value in top.items():
        if key == "json" and name == "bench":  # a switch elsewhere, and here a file's name
            continue
        if key in flags and (shared is None or flags[key].name in shared):
            saved[str(flags[key].name)] = _checked(flags[key], key, value, f"{path}, as {name} reads it")
    for key, value in tables.get(name, {}).items():
        saved[str(flags[key].name)] = _checked(flags[key], key, value, f"{path}, under [{name}]")
    displaced = _displaced(context, args, saved)
    return {name: value for name, value in saved.items() if name not in displaced}


def saved_names() -> set[str]:
    """The running command's parameters whose values are the file's."""
    context = click.get_current_context()
    return {name for name in context.params if context.get_parameter_source(name) == ParameterSource.DEFAULT_MAP}


def name_origin(context: click.Context, message: str) -> str:
    """An error about a setting that the user did not type says where it is from."""
    words = set(re.findall(r"[\w-]+", message))
    keys = [
        key
        for key, flag in flags_by_key(context.command).items()
        if context.get_parameter_source(str(flag.name)) == ParameterSource.DEFAULT_MAP
        and words & {f"--{key}", key.replace("-", "_")}
        and key != "model"  # the word is in most messages
    ]
    return f"{message} ({config_path()} sets {' and '.join(keys)}.)" if keys else message


def flags_by_key(command: click.Command) -> dict[str, click.Option]:
    return {
        name.removeprefix("--"): flag
        for flag in command.params
        if isinstance(flag, click.Option)
        for name in (*flag.opts, *flag.secondary_opts)
        if name.startswith("--")
    }


def as_key(name: str) -> str:
    return name.lower().removeprefix("--").replace("_", "-")


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The keys at the top, and the commands' tables."""
    try:
        content = _by_key(tomllib.loads(read_text_file(path, _MAX_BYTES)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        example = 'decoding = "auto"'
        raise ValueError(f"{path} is not TOML: {error}. Write lines like {example}, with text in quotes.") from None
    _CONFIG.check_version(_CONFIG.stamp | content, path)
    content.pop(_CONFIG.version_key, None)
    tables = {key: _by_key(value, path) for key, value in content.items() if isinstance(value, dict)}
    return {key: value for key, value in content.items() if key not in tables}, tables


def _by_key(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for name, value in table.items():
        if as_key(name) in read:
            raise ValueError(f"{path} has {as_key(name)} twice, in two spellings. Remove one.")
        read[as_key(name)] = value
    return read


def _check_keys(
    root: click.Context, own: click.Command, top: Collection[str], tables: Mapping[str, Collection[str]], path: Path
) -> None:
    """All of the file, whichever command runs. Other commands are imported only where the file needs that."""
    group = root.command
    assert isinstance(group, click.Group)
    names = group.list_commands(root)

    def keys_of(name: str) -> set[str]:
        command = group.get_command(root, name)
        return set(flags_by_key(command)) if command else set()

    for name, keys in tables.items():
        if name not in names:
            raise ValueError(f"{path} has [{name}], and there is no such command. {_suggest(name, names)}")
        for key in sorted(set(keys) - keys_of(name)):
            raise ValueError(f"{path} has {key!r} under [{name}], which has no --{key}. {_suggest(key, keys_of(name))}")
    if others := set(top) - set(flags_by_key(own)):
        known = {key for name in names for key in keys_of(name)}
        for key in sorted(others - known):
            raise ValueError(f"{path} has the key {key!r}, and no command has --{key}. {_suggest(key, known)}")


def _suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"Did you mean {close[0]}?" if close else "Remove it."


def _checked(flag: click.Option, key: str, value: object, place: str) -> Any:
    """The value as it would be typed, so that 2.5 is no more a whole number here than after a flag."""
    if flag.name == "shard":
        raise ValueError(f"{place}: shard cannot be saved. Remove it, and give --shard to the command of mlx.launch.")
    if flag.is_flag:
        if not isinstance(value, bool):
            raise ValueError(f"{place}: {key} must be true or false, without quotes.")
        return not value if f"--{key}" in flag.secondary_opts else value
    words = []
    for each in value if flag.multiple and isinstance(value, list) else [value]:
        if isinstance(each, bool | list | dict):
            wanted = "texts or numbers" if flag.multiple else "one text or number"
            raise ValueError(f"{place}: {key} takes {wanted}. Write what you would type after --{key}.")
        words.append(_as_word(flag, key, str(each), place))
    return words if flag.multiple else words[0]


def _as_word(flag: click.Option, key: str, word: str, place: str) -> str:
    if isinstance(flag.type, click.Path):
        return os.path.expanduser(word)  # noqa: PTH111 (pathlib raises on ~nobody)
    try:
        flag.type.convert(word, flag, None)
    except click.BadParameter as error:
        raise ValueError(f"{place}: {key} has a bad value. {error.message}") from None
    return word


def _displaced(context: click.Context, args: list[str], saved: Mapping[str, Any]) -> set[str]:
    parsed, _, typed = context.command.make_parser(context).parse_args(list(args))
    names = {str(flag.name) for flag in typed if parsed.get(str(flag.name)) is not False}
    displaced = {other for name in names for other in _DISPLACED_BY.get(name, ())}
    model = parsed["model_path"] if "model_path" in names else os.environ.get("MLX_DGEMMA_MODEL")
    if model and saved.get("model_path", model) != model:  # they belong to the saved model
        displaced |= {"revision", "adapter_path"}
    if os.environ.get("MLX_DGEMMA_MEMORY_GB"):  # the library reads it, so click does not rank it
        displaced.add("memory_gb")
    return displaced
