"""`mlx-dgemma compare`."""

from __future__ import annotations

import functools
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..config.checks import require_number
from ..measuring.compare.thresholds import Thresholds
from ..system.files import check_outputs
from ..weights.adapter_files import find_adapter
from .shared import measuring
from .shared.common import DEFAULT_MODEL, Callback, Command, dtype_option, sampler_options, say
from .shared.flags import INPUT_FILE, OUTPUT_FILE, refuse
from .shared.measuring import PROMPT_FLAGS, SAMPLER_FLAGS
from .shared.memory_flags import MEMORY_FLAGS, given_memory, memory_options

if TYPE_CHECKING:
    from ..measuring.compare.run import Comparison

_THRESHOLD_HELP = {
    "max_own_layer_error": "A layer's relative error from the reference's input, the median over positions.",
    "max_layer_error": "The same with the errors of the layers before it.",
    "max_conditioning_error": "The same for the self-conditioning signal.",
    "max_median_logit_difference": "The median over positions of the largest logit difference.",
    "max_logit_difference": "The largest logit difference. [default: not judged]",
    "max_kl": "A step's mean KL divergence, in nats.",
    "min_top1_agreement": "The share of positions with the same likeliest token.",
    "min_accepted_overlap": "The overlap of the accepted sets. [default: not judged]",
}


class _CompareCommand(Command):
    failure_code = 2  # 1 says that the steps differ


def _threshold_options(function: Callback) -> Callback:
    def add(inner: Callback, name: str) -> Callback:
        return click.option(_flag(name), type=float, help=_THRESHOLD_HELP[name])(inner)

    return functools.reduce(add, reversed(_THRESHOLD_HELP), function)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@click.command(cls=_CompareCommand)
@click.option(
    "--model",
    "model_paths",
    multiple=True,
    help="A folder or a Hub id to run in MLX. Repeat it for several. "
    f"[default: $MLX_DGEMMA_MODEL, or --reference, or with --trace {DEFAULT_MODEL}]",
)
@click.option("--revision", help="A branch, tag or commit of --model on the Hub.")
@click.option("--adapter-path", help="A LoRA adapter for each --model. Give the reference its fused weights.")
@click.option("--reference", "reference_path", help="What transformers runs. A quantized folder is dequantized.")
@click.option("--reference-revision", help="A branch, tag or commit of --reference on the Hub.")
@click.option("--record", "record_path", type=OUTPUT_FILE, help="Save the reference's run as a trace. Needs no MLX.")
@click.option("--trace", "trace_path", type=INPUT_FILE, help="Replay a saved trace. Needs no torch.")
@dtype_option
@memory_options
@measuring.device_option
@measuring.prompt_options
@click.option("--canvases", type=click.IntRange(1), default=2, show_default=True, help="The most for each prompt.")
@measuring.seed_option
@click.option("--json", "json_path", type=OUTPUT_FILE, help="Save the report as JSON.")
@click.option("--html", "html_path", type=OUTPUT_FILE, help="Save the report as a page with plots.")
@_threshold_options
@sampler_options
def compare(prompt_texts: tuple[str, ...], prompts_path: Path | None, **options: Any) -> None:
    """Check that MLX computes what transformers computes, here or from a trace made on another machine.

    Exits with 0 where the replayed steps agree, 1 where they differ, and 2 for an error. Thresholds depend on the type
    and the quantization. --fast adds a row that shows what that mode costs.
    """
    from ..measuring.compare.run import Comparison, run_comparison
    from ..measuring.compare.tables import as_text

    thresholds = {field.name: options.pop(field.name) for field in fields(Thresholds)}
    job = _checked(Comparison(thresholds=thresholds, memory=given_memory(), **options), prompts_path)
    tasks = [] if job.trace_path else measuring.read_tasks(prompt_texts, prompts_path)
    if report := run_comparison(job, tasks, say):
        click.echo(as_text(report))
        click.get_current_context().exit(0 if report.agrees else 1)


def _checked(job: Comparison, prompts_path: Path | None) -> Comparison:
    from ..measuring.shared.trace import holds_trace

    if (job.reference_path is None) == (job.trace_path is None):
        raise click.UsageError("Give either --reference, to run transformers here, or --trace, to replay a saved run.")
    if job.trace_path:
        recording = ["record_path", "reference_revision", "device", "canvases", "seed", *PROMPT_FLAGS, *SAMPLER_FLAGS]
        refuse(recording, "it was settled when the trace was recorded.")
    if job.record_path and not job.model_paths:
        refuse(
            ["json_path", "html_path", "fast", "revision", "adapter_path", *MEMORY_FLAGS, *job.thresholds],
            "without --model, nothing is compared.",
        )
    else:
        measuring.require_mlx("leave --model out and save a trace with --record")
        job = job if job.model_paths else _with_default_model(job)
    for name, value in job.thresholds.items():
        if value is not None and require_number(_flag(name), value, allow_zero=True) > 1 and name.startswith("min"):
            raise ValueError(f"{_flag(name)} is a share from 0 to 1, not {value:g}.")
    outputs = {"--record": job.record_path, "--json": job.json_path, "--html": job.html_path}
    check_outputs(outputs, [job.trace_path, prompts_path])
    if job.record_path and job.record_path.exists() and not holds_trace(job.record_path):
        raise FileExistsError(f"--record would overwrite {job.record_path}, which is no trace. Choose another name.")
    return job


def _with_default_model(job: Comparison) -> Comparison:
    name: str | None
    if job.adapter_path and (base := find_adapter(job.adapter_path).read_record().base):
        name, reason = base.model, "which the adapter was trained on"
        job = replace(job, revision=job.revision or base.revision)
    elif name := os.environ.get("MLX_DGEMMA_MODEL"):
        reason = "which MLX_DGEMMA_MODEL names"
    elif name := job.reference_path:
        reason, job = "the reference's own checkpoint", replace(job, revision=job.revision or job.reference_revision)
    else:
        name, reason = DEFAULT_MODEL, "the default, which is a 16.5 GB download unless it is here already"
    say(f"With no --model, MLX runs {name}, {reason}.")
    return replace(job, model_paths=(name,))
