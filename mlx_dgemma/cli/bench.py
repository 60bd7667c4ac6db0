"""`mlx-dgemma bench`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..config.checks import read_json_object
from ..config.sampler import SamplerConfig
from ..system.files import check_outputs
from ..text.documents import read_text_file
from .loading.model import load_model
from .shared import measuring
from .shared.common import Command, model_options, sampler_options, say, shard_option
from .shared.flags import INPUT_FILE, given_flags, refuse
from .shared.measuring import PROMPT_FLAGS, SAMPLER_FLAGS
from .shared.memory_flags import MEMORY_FLAGS

if TYPE_CHECKING:
    from ..measuring.shared.results import BenchRun


@dataclass(frozen=True, kw_only=True)
class _Job:
    model_path: str
    adapter_path: str | None
    revision: str | None
    dtype: str | None
    shard: bool
    prompt_texts: tuple[str, ...]
    prompts_path: Path | None
    max_tokens: int
    seed: int
    decodings: tuple[str, ...]
    sampler: SamplerConfig
    backend: str
    device: str | None
    compiled: bool | None
    random_weights: bool
    config_path: Path | None
    steps: int


@click.command(cls=Command)
@click.argument("saved", nargs=-1, type=INPUT_FILE, metavar="[RESULT.json]...")
@model_options
@shard_option
@measuring.prompt_options
@click.option("-m", "--max-tokens", type=click.IntRange(1), default=512, show_default=True, help="For each reply.")
@measuring.seed_option
@measuring.decodings_option(default="all, and fast")
@measuring.json_option
@click.option("--backend", type=click.Choice(["mlx", "torch"], case_sensitive=False), default="mlx", show_default=True)
@measuring.device_option
@click.option("--compile/--no-compile", "compiled", default=None, help="Use torch.compile. [default: on CUDA]")
@click.option("--random-weights", is_flag=True, help="For torch: build the model on the device, with no download.")
@click.option("--config", "config_path", type=INPUT_FILE, help="Its config.json. [default: the 26B model's shapes]")
@click.option("--steps", type=click.IntRange(1, 1000), default=16, show_default=True, help="Its steps to time.")
@sampler_options
def bench(saved: tuple[Path, ...], json_path: Path | None, **options: Any) -> None:
    """Time a model on this machine, or set saved results side by side.

    With MLX it runs diffusion, fast, causal and auto, and checks their answers to ten questions. --fast alone runs
    only that mode.
    """
    from ..measuring.bench.tables import side_by_side
    from ..measuring.shared.results import RESULTS, Results, read_results

    job = _Job(**options)
    check_outputs({"--json": json_path}, [*saved, job.prompts_path, job.config_path])
    if saved:
        refuse(given_flags().keys() - {"json_path"}, "saved results are only shown.")
        runs = [run for path in saved for run in read_results(read_text_file(path), path)]
    elif job.backend == "mlx":
        runs = _time_mlx(job)
    else:
        refuse(
            ["adapter_path", "shard", "fast", "decodings", *MEMORY_FLAGS],
            "transformers has no such thing for this model.",
        )
        runs = [_time_random_weights(job) if job.random_weights else _time_torch(job)]
    click.echo(side_by_side(runs))
    if json_path:
        RESULTS.write(Results(runs), json_path)


def _time_mlx(job: _Job) -> list[BenchRun]:
    refuse(["device", "compiled", "random_weights", "config_path", "steps"], "it is for --backend torch.")
    if set(job.decodings) == {"causal"}:
        used = {"t_min", "t_max"} if job.sampler.t_min is not None else set()
        refuse({*SAMPLER_FLAGS, "fast"} - used, "it is for canvases, and causal decoding has none.")
    tasks = measuring.read_tasks(job.prompt_texts, job.prompts_path)
    measuring.require_mlx("use --backend torch")
    model, tokenizer = load_model(job.model_path, job.adapter_path, job.revision, job.dtype, job.shard)

    from ..measuring.bench.questions import QUESTIONS
    from ..measuring.bench.timing import benchmark
    from ..measuring.shared.engine import describe_loaded
    from ..measuring.shared.modes import choose_modes

    setup = describe_loaded(model, job.model_path, job.revision, job.adapter_path)
    questions = () if job.prompt_texts or job.prompts_path else QUESTIONS
    return [
        benchmark(model, tokenizer, setup, tasks, questions, mode, job.max_tokens, job.seed, say)
        for mode in choose_modes(job.decodings, job.sampler)
    ]


def _time_torch(job: _Job) -> BenchRun:
    refuse(["config_path", "steps"], "it is for --random-weights.")
    if "model_path" not in given_flags():
        raise click.UsageError(
            "--backend torch needs --model, such as google/diffusiongemma-26B-A4B-it (52 GB), or --random-weights."
        )
    tasks = measuring.read_tasks(job.prompt_texts, job.prompts_path)

    from ..measuring.reference.loading import load_reference, locate_reference
    from ..measuring.reference.timing import benchmark
    from ..text.tokenizer import Tokenizer

    folder = locate_reference(job.model_path, job.revision, job.dtype, job.device)
    reference = load_reference(folder, job.model_path, job.dtype, job.device)
    tokenizer = Tokenizer(folder, reference.config.text.vocab_size)
    return benchmark(reference, tokenizer, tasks, job.sampler, job.max_tokens, job.seed, job.compiled, say)


def _time_random_weights(job: _Job) -> BenchRun:
    refuse(["model_path", "revision"], "random weights take their shapes from --config.")
    unused = {*PROMPT_FLAGS, "max_tokens", *SAMPLER_FLAGS} - {"canvas_length"}
    refuse(unused, "random weights write no text, and run for --steps steps.")
    raw = read_json_object(job.config_path) if job.config_path else None

    from ..config.published import FULL_SIZE_CONFIG
    from ..measuring.reference.loading import random_reference
    from ..measuring.reference.timing import benchmark_steps

    name = f"the shapes of {job.config_path or 'diffusiongemma-26B-A4B-it'}"
    reference = random_reference(FULL_SIZE_CONFIG if raw is None else raw, name, job.dtype, job.device)
    return benchmark_steps(reference, job.steps, job.sampler.canvas_length, job.seed, job.compiled, say)
