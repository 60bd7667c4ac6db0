"""What is judged: each figure against its limit, and the sampler's checks, which need none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...text.tables import number
from .metrics import CanvasReport, LayerErrors, PromptReport, StepFigures
from .thresholds import Thresholds

# A check's threshold, and its name for people.
JUDGED = {
    "own_layer_error": ("max_own_layer_error", "error of a layer alone"),
    "layer_error": ("max_layer_error", "error up to a layer"),
    "median_logit_difference": ("max_median_logit_difference", "median logit difference"),
    "logit_difference": ("max_logit_difference", "largest logit difference"),
    "kl": ("max_kl", "KL divergence"),
    "top1_agreement": ("min_top1_agreement", "top-1 agreement"),
    "accepted_overlap": ("min_accepted_overlap", "overlap of the accepted sets"),
    "conditioning_error": ("max_conditioning_error", "error of the self-conditioning signal"),
    "causal_median_logit_difference": ("max_median_logit_difference", "median difference of causal logits"),
    "causal_logit_difference": ("max_logit_difference", "largest difference of causal logits"),
    "causal_kl": ("max_kl", "KL divergence of causal logits"),
}
STEP_CHECKS = [check for check in JUDGED if check in StepFigures.__annotations__]
_ENTRIES = {"causal": "the embedding", "canvas": "the self-conditioning block"}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The first place where one check fails."""

    check: str
    place: str
    detail: str

    def __str__(self) -> str:
        return f"{self.place}: {self.detail}"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of one check, over all its places."""

    check: str
    worst: float
    limit: float
    places: int
    failures: int


class _Figure(NamedTuple):
    check: str
    place: str
    value: float


def limit_of(check: str, limits: Thresholds) -> float | None:
    return getattr(limits, JUDGED[check][0])


def is_floor(check: str) -> bool:
    return JUDGED[check][0].startswith("min")


def worst(check: str, values: Sequence[float]) -> float:
    return min(values) if is_floor(check) else max(values)


def fails(check: str, value: float, limits: Thresholds) -> bool:
    limit = limit_of(check, limits)
    return limit is not None and not (value >= limit if is_floor(check) else value <= limit)


def run_checks(
    layers: LayerErrors | None, prompts: Sequence[PromptReport], limits: Thresholds
) -> tuple[list[Outcome], list[Finding]]:
    figures = list(_figures(layers, prompts))
    outcomes, findings = [], []
    for check, (_, name) in JUDGED.items():
        own, limit = [figure for figure in figures if figure.check == check], limit_of(check, limits)
        if limit is None or not own:
            continue
        failed = [figure for figure in own if fails(check, figure.value, limits)]
        value = worst(check, [figure.value for figure in own])
        outcomes.append(Outcome(check=check, worst=value, limit=limit, places=len(own), failures=len(failed)))
        for first in failed[:1]:
            detail = f"the {name} is {number(first.value)}, {'below' if is_floor(check) else 'above'} {limit:g}"
            findings.append(Finding(check=check, place=first.place, detail=detail))
    of_sampler: dict[str, Finding] = {}
    for where, canvas in _canvases(prompts):
        for step in canvas.steps:
            for finding in sampler_findings(step, f"{where}, step {step.step}"):
                of_sampler.setdefault(finding.check, finding)
    return outcomes, [*findings, *of_sampler.values()]


def sampler_findings(step: StepFigures, place: str = "") -> Iterator[Finding]:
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


def _canvases(prompts: Sequence[PromptReport]) -> Iterator[tuple[str, CanvasReport]]:
    return ((f"'{prompt.name}', canvas {canvas.canvas}", canvas) for prompt in prompts for canvas in prompt.canvases)


def _figures(layers: LayerErrors | None, prompts: Sequence[PromptReport]) -> Iterator[_Figure]:
    """For each check in the order of computation, so that its first failure is the nearest to the cause."""
    for kind, errors in vars(layers).items() if layers else ():
        for index, error in enumerate(errors):
            part = f"layer {index}" if index + 1 < len(errors) else "the final norm"
            yield _Figure("own_layer_error", f"{part} of the {kind} pass", error)
    for where, canvas in _canvases(prompts):
        yield from _layer_figures(where, canvas)
        for step in canvas.steps:
            for check in STEP_CHECKS:
                if (value := getattr(step, check)) is not None:
                    yield _Figure(check, f"{where}, step {step.step}", value)
    for prompt in prompts:
        for causal in prompt.causal:
            for name in ("median_logit_difference", "logit_difference", "kl"):
                yield _Figure(f"causal_{name}", f"'{prompt.name}', {causal.passes}", getattr(causal, name))


def _layer_figures(where: str, canvas: CanvasReport) -> Iterator[_Figure]:
    for kind, errors, when in (
        ("causal", canvas.causal_layer_errors, "the prefill" if canvas.canvas == 1 else "the commit before it"),
        ("canvas", canvas.canvas_layer_errors, f"step {min(2, len(canvas.steps))}"),
    ):
        for index, error in enumerate(errors):
            place = f"{f'layer {index - 1}' if index else _ENTRIES[kind]} of the {kind} pass ({where}, {when})"
            yield _Figure("layer_error", place, error)
            if not index:  # the stack's input is made from the reference's tokens and signal, so it stands alone
                yield _Figure("own_layer_error", place, error)
