"""An adapter's own base model, for a command that names no other."""

from pathlib import Path

import click
from click.core import ParameterSource

from ...text.terminal import printable
from ...weights.adapter_files import AdapterBase, find_adapter


def default_to_base(context: click.Context, adapter_option: str, model_option: str = "model_path") -> None:
    """Sets the model and its revision among the context's parameters. A typed adapter overrules a stored default."""
    flags, source_of = context.params, context.get_parameter_source
    if model_option not in flags or not flags.get(adapter_option):
        return
    has_own_default = source_of(model_option) != ParameterSource.DEFAULT
    is_typed = source_of(adapter_option) == ParameterSource.COMMANDLINE
    if source_of(model_option) == ParameterSource.COMMANDLINE or (has_own_default and not is_typed):
        return
    if (base := find_base(flags[adapter_option], has_own_default)) is None:
        return
    flags[model_option] = base.model
    if source_of("revision") != ParameterSource.COMMANDLINE and "revision" in flags:
        flags["revision"] = base.revision


def find_base(adapter: str | Path, has_own_default: bool) -> AdapterBase | None:
    """If its folder is gone, the user's own default model stands in for it."""
    if (base := find_adapter(adapter).read_record().base) is None:
        return None
    if Path(base.model).is_absolute() and not Path(base.model).is_dir():
        if has_own_default:
            return None
        raise FileNotFoundError(
            f"{adapter} was trained on {base.model}, and there is no such folder now. Give that model with --model."
        )
    if not click.get_current_context().params.get("quiet"):
        click.echo(printable(f"Using {base.model}, which the adapter was trained on."), err=True)
    return base
