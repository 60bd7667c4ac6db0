"""A benchmark's result. Every runner reports the same measurements, and the figures come from them in one way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.checks import format_count
from ...system.versioned import Format
from ...text.tables import one_line, pairs
from .prompts import PromptTask, fingerprint

RESULTS = Format("mlx-dgemma benchmark result", 1, "Give a file that mlx-dgemma bench --json wrote.")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One reply."""

    name: str
    prompt_tokens: int
    prefill_seconds: float
    generation_seconds: float  # all that follows the prefill
    generation_tokens: int | None  # without padding and the end token; None with random weights
    steps: int
    canvases: int | None  # None for an autoregressive model, and with random weights
    first_text_seconds: float | None  # from the start of the prefill; None without a reply
    causal_passes: int | None = None  # not counted in `steps`; None from other runners, and from 0.1.0

    @property
    def passes(self) -> int:
        return self.steps + (self.causal_passes or 0)


@dataclass(frozen=True, kw_only=True)
class Figures:
    prefill_tokens_per_second: float | None
    ms_per_step: float | None
    steps_per_canvas: float | None
    tokens_per_second: float | None
    first_text_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What ran, and on what."""

    runner: str
    model: str
    device: str
    dtype: str
    quantization: str | None
    settings: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True)
class BenchAnswer:
    """The reply to one of `bench.questions`."""

    measurement: Measurement
    text: str
    right: bool


@dataclass(frozen=True, kw_only=True)
class ExpertReads:
    """Over a run's replies with their prefills, where experts are read from disk."""

    hit_rate: float  # of the experts that each pass used
    mb_per_token: float | None  # for each token written
    waiting_seconds: float
    waiting_share: float  # of the replies' time


@dataclass(frozen=True, kw_only=True)
class BenchRun:
    setup: Setup
    mode: str
    workload: str  # equal where two runs were given the same work
    figures: Figures
    peak_memory_gb: float
    ms_per_step_by_part: dict[str, float]
    reads: ExpertReads | None = None
    replies: list[Measurement]
    answers: list[BenchAnswer] | None = None


@dataclass(frozen=True)
class Results:
    runs: list[BenchRun]


def make_run(
    setup: Setup,
    mode: str,
    workload: str,
    replies: Sequence[Measurement],
    peak_bytes: int,
    parts: Mapping[str, float] | None = None,
) -> BenchRun:
    return BenchRun(
        setup=setup,
        mode=mode,
        workload=workload,
        figures=summarize(replies),
        peak_memory_gb=peak_bytes / 1e9,
        ms_per_step_by_part=dict(parts or {}),
        replies=list(replies),
    )


def summarize(replies: Sequence[Measurement]) -> Figures:
    """Each rate is a ratio of sums, not a mean of ratios, so that a short reply has little weight."""

    def ratio(numerator: str, denominator: str, scale: float = 1.0) -> float | None:
        tops, bottoms = ([getattr(reply, name) for reply in replies] for name in (numerator, denominator))
        return None if None in tops + bottoms or not sum(bottoms) else scale * sum(tops) / sum(bottoms)

    waits = [reply.first_text_seconds for reply in replies if reply.first_text_seconds is not None]
    return Figures(
        prefill_tokens_per_second=ratio("prompt_tokens", "prefill_seconds"),
        ms_per_step=ratio("generation_seconds", "passes", 1e3),
        steps_per_canvas=ratio("steps", "canvases"),
        tokens_per_second=ratio("generation_tokens", "generation_seconds"),
        first_text_seconds=sum(waits) / len(waits) if waits else None,
    )


def describe(setup: Setup, *more: str) -> str:
    weights = ", ".join(filter(None, [setup.dtype, setup.quantization]))
    lines = [f"{setup.model} ({weights}) on {setup.device}", *more, pairs(setup.settings), pairs(setup.versions)]
    return "\n    ".join(one_line(line) for line in lines if line)


def describe_workload(tasks: Sequence[PromptTask], max_tokens: int) -> str:
    return f"{format_count(len(tasks), 'prompt')} ({fingerprint(tasks)}), up to {max_tokens} tokens each"


def sampler_values(sampler: Mapping[str, Any]) -> dict[str, Any]:
    """The sampler's fields that are set, without `fast`: results store that as the mode, and the reference lacks it."""
    return {name: value for name, value in sampler.items() if value is not None and name != "fast"}


def describe_overrides(overrides: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in sampler_values(overrides).items()}


def read_results(text: str, path: Path) -> list[BenchRun]:
    runs = RESULTS.load(Results, text, path).runs
    if not runs:
        raise RESULTS.damaged(path, "it holds no runs")
    return runs
