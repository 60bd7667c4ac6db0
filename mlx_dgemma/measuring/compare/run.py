"""A whole comparison: record the reference or open a trace, replay it in each model, and write the report."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.checks import format_count, format_size
from ...config.model import read_config
from ...config.sampler import SamplerConfig
from ...system import cpu
from ...text.tokenizer import Tokenizer
from ..shared.matching import sample_vocabulary
from ..shared.prompts import PromptTask, tokenize
from ..shared.trace import MAX_CANVASES, Trace, describe_shapes
from .page import write_report_page
from .report import REPORT, Report, make_report

# Recording needs no MLX and replaying no torch, so each side is imported only where it runs.
if TYPE_CHECKING:
    from .candidates import Candidate

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    model_paths: tuple[str, ...]
    revision: str | None
    adapter_path: str | None
    reference_path: str | None
    reference_revision: str | None
    trace_path: Path | None
    record_path: Path | None
    dtype: str | None
    memory: dict[str, float | None]  # keywords of `load`
    device: str | None
    canvases: int
    seed: int
    json_path: Path | None
    html_path: Path | None
    sampler: SamplerConfig
    thresholds: dict[str, float | None]


def run_comparison(job: Comparison, tasks: Sequence[PromptTask], progress: Say) -> Report | None:
    """Without a model it only records, and there is no report."""
    # On recent GPUs, float32 products would otherwise run at a lower precision.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    if job.trace_path:
        trace = Trace(job.trace_path)
        trace.verify()
        return _replay(job, trace, _open_models(job, trace.header.shapes, trace.header.vocabulary), progress)
    with tempfile.TemporaryDirectory(prefix="mlx-dgemma-") as scratch:
        path = job.record_path or Path(scratch, "trace.safetensors")
        candidates = _record(job, tasks, path, progress)
        if job.record_path:
            size = format_size(path.stat().st_size)
            progress(f"Saved {path} ({size}). To replay it: mlx-dgemma compare --trace FILE")
        return _replay(job, Trace(path), candidates, progress) if candidates else None


def _open_models(job: Comparison, shapes: dict[str, list[int]], vocabulary: dict[str, str]) -> list[Candidate]:
    if not job.model_paths:
        return []
    from .candidates import Candidate

    return [Candidate.open(name, job.revision, job.adapter_path, shapes, vocabulary) for name in job.model_paths]


def _record(job: Comparison, tasks: Sequence[PromptTask], path: Path, progress: Say) -> list[Candidate]:
    """Checks the prompts and the models before it loads the reference, and frees the reference before MLX loads."""
    if len(tasks) * job.canvases > MAX_CANVASES:
        raise ValueError(
            f"{format_count(len(tasks), 'prompt')} of {job.canvases} canvases would be more than the "
            f"{MAX_CANVASES} canvases that a trace holds. Use fewer prompts, or lower --canvases."
        )

    from ..reference import devices, loading, recording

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
    progress(f"Recording {job.reference_path} in {reference.dtype} on {devices.device_name(device)}")
    recording.record(reference, tokenizer, prompts, sampler, job.canvases, job.seed, path, progress)
    if candidates:
        del reference
        gc.collect()
        devices.release_memory(device)
    return candidates


def _replay(job: Comparison, trace: Trace, candidates: list[Candidate], progress: Say) -> Report:
    if notice := cpu.slowness_notice():
        progress(notice)
    models = [
        model
        for candidate in candidates
        for model in candidate.compare(trace, job.dtype, job.memory, job.sampler.fast, job.thresholds, progress)
    ]
    report = make_report(trace.header, models)
    if job.json_path:
        REPORT.write(report, job.json_path)
    if job.html_path:
        write_report_page(report, job.html_path)
    return report
