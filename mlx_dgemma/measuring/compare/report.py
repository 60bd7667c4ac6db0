"""What a comparison found, as it is saved in JSON, and the verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...text.tables import number
from ...versioned import Format
from ..shared.results import Figures, Setup, summarize
from ..shared.trace import Header, top_count
from .metrics import StepFigures, similarity
from .thresholds import Thresholds

REPORT = Format("mlx-dgemma comparison", 1, "Give a file that mlx-dgemma compare --json wrote.")

# A step's figure, its threshold, and its name for people.
_JUDGED = (
    ("median_logit_difference", "max_median_logit_difference", "the median logit difference"),
    ("logit_difference", "max_logit_difference", "the largest logit difference"),
    ("kl", "max_kl", "the KL divergence"),
    ("top1_agreement", "min_top1_agreement", "top-1 agreement"),
    ("accepted_overlap", "min_accepted_overlap", "the overlap of the accepted sets"),
    ("conditioning_error", "max_conditioning_error", "the error of the self-conditioning signal"),
)


@dataclass(frozen=True)
class CanvasReport:
    canvas: int
    # Relative errors of the stack's input, then of each layer's output.
    causal_layer_errors: list[float]
    canvas_layer_errors: list[float]
    steps: list[StepFigures]


@dataclass(frozen=True, kw_only=True)
class FreeRun:
    text: str
    steps: int
    same: bool  # as the reference's recorded reply
    similarity: float


@dataclass(frozen=True)
class PromptReport:
    name: str
    canvases: list[CanvasReport]
    free_run: FreeRun


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The first place where one check fails."""

    check: str
    place: str
    detail: str

    def __str__(self) -> str:
        return f"{self.place}: {self.detail}"


@dataclass(frozen=True, kw_only=True)
class Summary:
    logit_difference: float  # the largest; the others are means over all steps
    kl: float
    top1_agreement: float
    accepted_overlap: float
    first_divergent_layer: str | None


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    setup: Setup
    mode: str
    weight_bytes: int
    thresholds_for: str
    thresholds: Thresholds
    agrees: bool
    findings: list[Finding]
    summary: Summary
    prompts: list[PromptReport]

    @property
    def label(self) -> str:
        return self.setup.model + " (fast)" * (self.mode == "fast")


@dataclass(frozen=True, kw_only=True)
class ReferenceRun:
    name: str
    prompt: str
    text: str
    steps: int
    other_seed: FreeRun


@dataclass(frozen=True, kw_only=True)
class Report:
    agrees: bool  # fast mode changes the algorithm, so it has no say
    notes: list[str]
    reference: Setup
    reference_speed: Figures
    reference_runs: list[ReferenceRun]
    models: list[ModelReport]


def judge(
    setup: Setup,
    mode: str,
    weight_bytes: int,
    thresholds: tuple[str, Thresholds],
    config_differences: Sequence[str],
    prompts: list[PromptReport],
) -> ModelReport:
    first: dict[str, Finding] = {}
    for prompt in prompts:
        for canvas in prompt.canvases:
            for finding in _findings(prompt.name, canvas, thresholds[1]):
                first.setdefault(finding.check, finding)
    findings = [Finding(check="configuration", place="the configuration", detail=each) for each in config_differences]
    findings += first.values()
    steps = [step for prompt in prompts for canvas in prompt.canvases for step in canvas.steps]
    summary = Summary(
        logit_difference=max(step.logit_difference for step in steps),
        kl=fmean(step.kl for step in steps),
        top1_agreement=fmean(step.top1_agreement for step in steps),
        accepted_overlap=fmean(step.accepted_overlap for step in steps),
        first_divergent_layer=first["layer_error"].place if "layer_error" in first else None,
    )
    return ModelReport(
        setup=setup,
        mode=mode,
        weight_bytes=weight_bytes,
        thresholds_for=thresholds[0],
        thresholds=thresholds[1],
        agrees=not findings,
        findings=findings,
        summary=summary,
        prompts=prompts,
    )


def _findings(prompt: str, canvas: CanvasReport, limits: Thresholds) -> Iterator[Finding]:
    """In the order of computation, so that the first is the nearest to the cause."""
    where = f"'{prompt}', canvas {canvas.canvas}"
    causal = "the prefill" if canvas.canvas == 1 else "the commit before it"
    for errors, entry, kind, when in (
        (canvas.causal_layer_errors, "the embedding", "causal", causal),
        (canvas.canvas_layer_errors, "the self-conditioning block", "canvas", f"step {min(2, len(canvas.steps))}"),
    ):
        for index, error in enumerate(errors):
            if error > limits.max_layer_error:
                yield Finding(
                    check="layer_error",
                    place=f"{f'layer {index - 1}' if index else entry} of the {kind} pass ({where}, {when})",
                    detail=f"its output is off by {number(error)} of its size, above {limits.max_layer_error:g}",
                )
    for step in canvas.steps:
        yield from _step_findings(f"{where}, step {step.step}", step, limits)


def _step_findings(place: str, step: StepFigures, limits: Thresholds) -> Iterator[Finding]:
    for check, flag, name in _JUDGED:
        value, limit, is_floor = getattr(step, check), getattr(limits, flag), flag.startswith("min")
        if value is not None and limit is not None and not (value >= limit if is_floor else value <= limit):
            detail = f"{name} is {number(value)}, {'below' if is_floor else 'above'} {limit:g}"
            yield Finding(check=check, place=place, detail=detail)
    if not math.isclose(step.temperature, step.reference_temperature, rel_tol=1e-5):
        yield Finding(
            check="temperature",
            place=f"the temperature schedule ({place})",
            detail=f"the temperature is {step.temperature:.5g}, not {step.reference_temperature:.5g}",
        )
    if step.entropy_error > 1:
        yield Finding(
            check="entropy_error",
            place=f"the sampler's entropy ({place})",
            detail="its entropies are not those of its own logits at the reference's temperature",
        )
    if not step.follows_rules:
        yield Finding(
            check="follows_rules",
            place=f"the sampler's rules ({place})",
            detail="given the reference's prediction, it does not accept, renoise and stop as the reference did",
        )


def make_report(header: Header, models: list[ModelReport]) -> Report:
    notes = [
        f"Logit differences and KL divergence cover the reference's top {top_count(header.shapes['vocab_size'][0])} "
        "logits at each position only. For KL, all other tokens count as one, so it is a lower bound.",
        "The thresholds come from small models. They are not calibrated on the real weights.",
        "Free runs only inform: the two sides draw different random numbers, as two seeds of the reference do.",
    ]
    if any(not model.thresholds_for.startswith("float32") for model in models):
        notes.append(
            "Thresholds for 16-bit types and quantized weights are wide, and let a small fault through. The sharp test "
            "is --dtype float32 with the model's own folder as --reference."
        )
    if any(model.mode == "fast" for model in models):
        notes.append("fast changes the algorithm, so it is not judged and does not change the exit code.")
    runs = [
        ReferenceRun(
            name=prompt.name,
            prompt=prompt.text,
            text=prompt.reply.text,
            steps=prompt.reply.steps,
            other_seed=FreeRun(
                text=prompt.other_seed.text,
                steps=prompt.other_seed.steps,
                same=prompt.other_seed.tokens == prompt.reply.tokens,
                similarity=similarity(prompt.reply.tokens, prompt.other_seed.tokens),
            ),
        )
        for prompt in header.prompts
    ]
    return Report(
        agrees=all(model.agrees for model in models if model.mode != "fast"),
        notes=notes,
        reference=header.reference,
        reference_speed=summarize([prompt.timing for prompt in header.prompts]),
        reference_runs=runs,
        models=models,
    )
