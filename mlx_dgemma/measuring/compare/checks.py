"""The pass/fail checks: each metric against its threshold, and exact checks of the sampler."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...text.tables import number
from .metrics import CanvasReport, LayerErrors, PromptReport, StepMetrics
from .thresholds import Thresholds


class Check(NamedTuple):
    threshold: str  # a field of `Thresholds`
    label: str


CHECKS = {
    "own_layer_error": Check("max_own_layer_error", "error of a layer alone"),
    "layer_error": Check("max_layer_error", "error up to a layer"),
    "median_logit_difference": Check("max_median_logit_difference", "median logit difference"),
    "logit_difference": Check("max_logit_difference", "largest logit difference"),
    "kl": Check("max_kl", "KL divergence"),
    "top1_agreement": Check("min_top1_agreement", "top-1 agreement"),
    "accepted_overlap": Check("min_accepted_overlap", "overlap of the accepted sets"),
    "conditioning_error": Check("max_conditioning_error", "error of the self-conditioning signal"),
    "causal_median_logit_difference": Check("max_median_logit_difference", "median difference of causal logits"),
    "causal_logit_difference": Check("max_logit_difference", "largest difference of causal logits"),
    "causal_kl": Check("max_kl", "KL divergence of causal logits"),
}
STEP_CHECKS = [check for check in CHECKS if check in StepMetrics.__annotations__]
_STACK_INPUTS = {"causal": "the embedding", "canvas": "the self-conditioning block"}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The first place where one check fails."""

    check: str
    place: str
    detail: str

    def __str__(self) -> str:
        return f"{self.place}: {self.detail}"


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """One check, summed up over all the layers or steps that it covers."""

    check: str
    worst: float
    limit: float
    places: int
    failures: int


class _Value(NamedTuple):
    check: str
    place: str
    value: float


def limit_of(check: str, limits: Thresholds) -> float | None:
    return getattr(limits, CHECKS[check].threshold)


def is_lower_bound(check: str) -> bool:
    return CHECKS[check].threshold.startswith("min")


def worst(check: str, values: Sequence[float]) -> float:
    return min(values) if is_lower_bound(check) else max(values)


def fails(check: str, value: float, limits: Thresholds) -> bool:
    limit = limit_of(check, limits)
    return limit is not None and not (value >= limit if is_lower_bound(check) else value <= limit)


def run_checks(
    layers: LayerErrors | None, prompts: Sequence[PromptReport], limits: Thresholds
) -> tuple[list[CheckResult], list[Finding]]:
    measured = list(_values(layers, prompts))
    results, findings = [], []
    for check, (_, name) in CHECKS.items():
        values, limit = [each for each in measured if each.check == check], limit_of(check, limits)
        if limit is None or not values:
            continue
        failed = [each for each in values if fails(check, each.value, limits)]
        value = worst(check, [each.value for each in values])
        results.append(CheckResult(check=check, worst=value, limit=limit, places=len(values), failures=len(failed)))
        if failed:
            first = failed[0]
            detail = f"the {name} is {number(first.value)}, {'below' if is_lower_bound(check) else 'above'} {limit:g}"
            findings.append(Finding(check=check, place=first.place, detail=detail))
    first_by_check: dict[str, Finding] = {}
    for where, canvas in _canvases(prompts):
        for step in canvas.steps:
            for finding in sampler_findings(step, f"{where}, step {step.step}"):
                first_by_check.setdefault(finding.check, finding)
    return results, [*findings, *first_by_check.values()]


def sampler_findings(step: StepMetrics, place: str = "") -> Iterator[Finding]:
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


def _values(layers: LayerErrors | None, prompts: Sequence[PromptReport]) -> Iterator[_Value]:
    """In the order in which the model computes them, so that a check's first failure is the nearest to the cause."""
    for kind, errors in vars(layers).items() if layers else ():
        for index, error in enumerate(errors):
            part = f"layer {index}" if index + 1 < len(errors) else "the final norm"
            yield _Value("own_layer_error", f"{part} of the {kind} pass", error)
    for where, canvas in _canvases(prompts):
        yield from _layer_values(where, canvas)
        for step in canvas.steps:
            for check in STEP_CHECKS:
                if (value := getattr(step, check)) is not None:
                    yield _Value(check, f"{where}, step {step.step}", value)
    for prompt in prompts:
        for causal in prompt.causal:
            for name in ("median_logit_difference", "logit_difference", "kl"):
                yield _Value(f"causal_{name}", f"'{prompt.name}', {causal.passes}", getattr(causal, name))


def _layer_values(where: str, canvas: CanvasReport) -> Iterator[_Value]:
    for kind, errors, when in (
        ("causal", canvas.causal_layer_errors, "the prefill" if canvas.canvas == 1 else "the commit before it"),
        ("canvas", canvas.canvas_layer_errors, f"step {min(2, len(canvas.steps))}"),
    ):
        for index, error in enumerate(errors):
            place = f"{f'layer {index - 1}' if index else _STACK_INPUTS[kind]} of the {kind} pass ({where}, {when})"
            yield _Value("layer_error", place, error)
            if not index:  # the stack's input comes from the reference's state, so no earlier error is in it
                yield _Value("own_layer_error", place, error)
