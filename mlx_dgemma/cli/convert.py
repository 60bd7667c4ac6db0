"""`mlx-dgemma convert`."""

import shlex
from typing import Any

import click

from ..config.checks import DTYPE_NAMES
from ..weights.quantization import MODES
from .shared.adapter_base import default_to_base
from .shared.common import Command, revision_option


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--hf-path", "--model", help="A folder, a GGUF file, or a Hub id (owner/name:Q4_K_M). [default: the adapter's base]"
)
@click.option("--mlx-path", default="mlx_model", show_default=True, help="The folder to write.")
@click.option("-q", "--quantize", is_flag=True, help="4-bit experts, and 8 bits for the other text weights.")
@click.option("--q-bits", type=int, help="The experts' bits: 2, 3, 4, 5, 6 or 8.")
@click.option("--q-group-size", type=int, help="32, 64 (the default) or 128; fixed in the other modes.")
@click.option(
    "--q-mode",
    type=click.Choice(MODES, case_sensitive=False),
    help="The experts' format. [default: affine; an NVFP4 source keeps its own]",
)
@click.option("-d", "--dequantize", is_flag=True, help="Write Google's BF16 layout, which transformers loads.")
@click.option("--dtype", type=click.Choice(DTYPE_NAMES, case_sensitive=False), help="[default: the source's]")
@click.option("--adapter-path", help="A folder with a LoRA adapter to fuse into the weights.")
@click.option("--to-peft", is_flag=True, help="Write that adapter in PEFT's format, and no model.")
@revision_option
@click.option("--force", is_flag=True, help="Replace an earlier conversion, once the new one is whole.")
@click.option("--dry-run", is_flag=True, help="Print sizes and the Macs that it fits, from the headers alone.")
@click.pass_context
def convert(context: click.Context, /, **_: Any) -> None:
    """Convert a BF16, FP8, NVFP4, GGUF or MLX checkpoint to an MLX folder. Without -q it keeps its quantization."""
    default_to_base(context, "adapter_path", "hf_path")
    if (arguments := context.params)["hf_path"] is None:
        raise click.UsageError("Missing option '--hf-path' / '--model'.")

    from ..weights.conversion import convert as convert_checkpoint

    folder = convert_checkpoint(**arguments)
    if not (arguments["dry_run"] or arguments["to_peft"]):
        click.echo(f"Chat with it: mlx-dgemma chat --model {shlex.quote(str(folder))}", err=True)
