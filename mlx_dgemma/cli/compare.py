"""`mlx-dgemma compare`."""

from __future__ import annotations

import functools
import gc
import os
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import cpu
from ..config.checks import format_size, require_number
from ..config.sampler import SamplerConfig
from ..measuring.compare.thresholds import Thresholds
from . import measuring
from .common import DEFAULT_MODEL, Callback, Command, dtype_option, sampler_options
from .measuring import INPUT_FILE, OUTPUT_FILE, PROMPT_FLAGS, SAMPLER_FLAGS, refuse, say

if TYPE_CHECKING:
    from ..measuring.compare.candidates import Candidate
    from ..measuring.shared.trace import Trace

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


class _Command(Command):
    failure_code = 2  # 1 says that the steps differ


@dataclass(frozen=True, kw_only=True)
class _Job:
    model_paths: tuple[str, ...]
    revision: str | None
    adapter_path: str | None
    reference_path: str | None
    reference_revision: str | None
    trace_path: Path | None
    record_path: Path | None
    dtype: str | None
    device: str | None
    prompt_texts: tuple[str, ...]
    prompts_path: Path | None
    canvases: int
    seed: int
    json_path: Path | None
    html_path: Path | None
    sampler: SamplerConfig
    thresholds: dict[str, float | None]


def _threshold_options(function: Callback) -> Callback:
    def add(inner: Callback, name: str) -> Callback:
        return click.option(_flag(name), type=float, help=_THRESHOLD_HELP[name])(inner)

    return functools.reduce(add, reversed(_THRESHOLD_HELP), function)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@click.command(cls=_Command)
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
@measuring.device_option
@measuring.prompt_options
@click.option("--canvases", type=click.IntRange(1), default=2, show_default=True, help="The most for each prompt.")
@measuring.seed_option
@click.option("--json", "json_path", type=OUTPUT_FILE, help="Save the report as JSON.")
@click.option("--html", "html_path", type=OUTPUT_FILE, help="Save the report as a page with plots.")
@_threshold_options
@sampler_options
def compare(**options: Any) -> None:
    """Check that MLX computes what transformers computes, here or from a trace made on another machine.

    Exits with 0 where the replayed steps agree, 1 where they differ, and 2 for an error. Thresholds depend on the type
    and the quantization. --fast adds a row that shows what that mode costs.
    """
    thresholds = {field.name: options.pop(field.name) for field in fields(Thresholds)}
    job = _checked(_Job(thresholds=thresholds, **options))
    # On recent GPUs, float32 products would otherwise run at a lower precision.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")

    from ..measuring.shared.trace import Trace

    if job.trace_path:
        trace = Trace(job.trace_path)
        trace.verify()
        _replay(job, trace, _open_models(job, trace.header.shapes, trace.header.vocabulary))
        return
    with tempfile.TemporaryDirectory(prefix="mlx-dgemma-") as scratch:
        path = job.record_path or Path(scratch, "trace.safetensors")
        candidates = _record(job, path)
        if job.record_path:
            say(f"Saved {path} ({format_size(path.stat().st_size)}). To replay it: mlx-dgemma compare --trace FILE")
        if candidates:
            _replay(job, Trace(path), candidates)


def _checked(job: _Job) -> _Job:
    from ..measuring.shared.trace import holds_trace

    if (job.reference_path is None) == (job.trace_path is None):
        raise click.UsageError("Give either --reference, to run transformers here, or --trace, to replay a saved run.")
    if job.trace_path:
        recording = ["record_path", "reference_revision", "device", "canvases", "seed", *PROMPT_FLAGS, *SAMPLER_FLAGS]
        refuse(recording, "it was settled when the trace was recorded.")
    if job.record_path and not job.model_paths:
        refuse(
            ["json_path", "html_path", "fast", "revision", "adapter_path", *job.thresholds],
            "without --model, nothing is compared.",
        )
    else:
        measuring.require_mlx("leave --model out and save a trace with --record")
        job = job if job.model_paths else _with_default_model(job)
    for name, value in job.thresholds.items():
        if value is not None and require_number(_flag(name), value, allow_zero=True) > 1 and name.startswith("min"):
            raise ValueError(f"{_flag(name)} is a share from 0 to 1, not {value:g}.")
    outputs = {"--record": job.record_path, "--json": job.json_path, "--html": job.html_path}
    measuring.check_outputs(outputs, [job.trace_path, job.prompts_path])
    if job.record_path and job.record_path.exists() and not holds_trace(job.record_path):
        raise FileExistsError(f"--record would overwrite {job.record_path}, which is no trace. Choose another name.")
    return job


def _with_default_model(job: _Job) -> _Job:
    if name := os.environ.get("MLX_DGEMMA_MODEL"):
        reason = "which MLX_DGEMMA_MODEL names"
    elif name := job.reference_path:
        reason, job = "the reference's own checkpoint", replace(job, revision=job.revision or job.reference_revision)
    else:
        name, reason = DEFAULT_MODEL, "the default, which is a 16.5 GB download unless it is here already"
    say(f"With no --model, MLX runs {name}, {reason}.")
    return replace(job, model_paths=(name,))


def _open_models(job: _Job, shapes: dict[str, list[int]], vocabulary: dict[str, str]) -> list[Candidate]:
    if not job.model_paths:
        return []
    from ..measuring.compare.candidates import Candidate

    return [Candidate.open(name, job.revision, job.adapter_path, shapes, vocabulary) for name in job.model_paths]


def _record(job: _Job, path: Path) -> list[Candidate]:
    """All that can be refused is refused before the reference is loaded, and that is freed before MLX loads."""
    from ..config.model import read_config
    from ..measuring.shared.matching import sample_vocabulary
    from ..measuring.shared.prompts import tokenize
    from ..measuring.shared.trace import MAX_CANVASES, describe_shapes
    from ..text.tokenizer import Tokenizer

    tasks = measuring.read_tasks(job.prompt_texts, job.prompts_path)
    if len(tasks) * job.canvases > MAX_CANVASES:
        raise ValueError(
            f"{len(tasks)} prompt(s) of {job.canvases} canvases are more than the {MAX_CANVASES} canvases that a trace "
            "holds. Use fewer prompts, or lower --canvases."
        )

    from ..measuring.reference import devices, loading, recording

    assert job.reference_path is not None
    folder = loading.locate_reference(job.reference_path, job.reference_revision, job.dtype, job.device)
    config, sampler = read_config(folder), replace(job.sampler, fast=False)
    tokenizer = Tokenizer(folder, config.text.vocab_size)
    positions = job.canvases * config.sampler.overridden(sampler).canvas_length
    prompts = {task.name: tokenize(task, config, tokenizer, positions) for task in tasks}
    vocabulary = sample_vocabulary(tokenizer, (token for tokens in prompts.values() for token in tokens))
    candidates = _open_models(job, describe_shapes(config.text), vocabulary)

    reference = loading.load_reference(folder, job.reference_path, job.dtype, job.device)
    device = reference.device
    say(f"Recording {job.reference_path} in {reference.dtype} on {devices.device_name(device)}")
    recording.record(reference, tokenizer, prompts, sampler, job.canvases, job.seed, path, say)
    if candidates:
        del reference
        gc.collect()
        devices.release_memory(device)
    return candidates


def _replay(job: _Job, trace: Trace, candidates: list[Candidate]) -> None:
    from ..measuring.compare.page import write_page
    from ..measuring.compare.report import REPORT, make_report
    from ..measuring.compare.tables import as_text

    if notice := cpu.slowness_notice():
        say(notice)
    models = [
        model
        for candidate in candidates
        for model in candidate.compare(trace, job.dtype, job.sampler.fast, job.thresholds, say)
    ]
    report = make_report(trace.header, models)
    if job.json_path:
        REPORT.write(report, job.json_path)
    if job.html_path:
        write_page(report, job.html_path)
    click.echo(as_text(report))
    click.get_current_context().exit(0 if report.agrees else 1)
