"""What a comparison found, as it is saved in JSON, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ...system.versioned import Format
from ...text.tables import one_line
from ..shared.results import Figures, Setup, summarize
from ..shared.trace import Header, top_count
from .checks import CHECKS, CheckResult, Finding, run_checks
from .metrics import FreeRun, LayerErrors, PromptReport, compare_replies
from .thresholds import Thresholds

REPORT = Format("mlx-dgemma comparison", 1, "Give a file that mlx-dgemma compare --json wrote.")


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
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
    checks: list[CheckResult]
    summary: ModelSummary
    own_layer_errors: LayerErrors | None
    prompts: list[PromptReport]

    @property
    def is_fast(self) -> bool:
        """Fast mode changes the algorithm, so it is reported but not judged."""
        return self.mode == "fast"

    @property
    def label(self) -> str:
        return f"{self.setup.model} (fast)" if self.is_fast else self.setup.model


@dataclass(frozen=True, kw_only=True)
class ReferenceRun:
    name: str
    prompt: str
    text: str
    steps: int
    other_seed: FreeRun


@dataclass(frozen=True, kw_only=True)
class Report:
    agrees: bool  # of the models that are judged
    headline: str
    caveat: str | None
    notes: list[str]
    reference: Setup
    reference_speed: Figures
    reference_runs: list[ReferenceRun]
    models: list[ModelReport]


def make_model_report(
    setup: Setup,
    mode: str,
    weight_bytes: int,
    thresholds: tuple[str, Thresholds],
    config_differences: Sequence[str],
    layers: LayerErrors | None,
    prompts: list[PromptReport],
) -> ModelReport:
    results, found = run_checks(layers, prompts, thresholds[1])
    findings = [Finding(check="configuration", place="the configuration", detail=each) for each in config_differences]
    findings += found
    steps = [step for prompt in prompts for canvas in prompt.canvases for step in canvas.steps]
    summary = ModelSummary(
        logit_difference=max(step.logit_difference for step in steps),
        kl=fmean(step.kl for step in steps),
        top1_agreement=fmean(step.top1_agreement for step in steps),
        accepted_overlap=fmean(step.accepted_overlap for step in steps),
        first_divergent_layer=next((each.place for each in found if each.check.endswith("layer_error")), None),
    )
    return ModelReport(
        setup=setup,
        mode=mode,
        weight_bytes=weight_bytes,
        thresholds_for=thresholds[0],
        thresholds=thresholds[1],
        agrees=not findings,
        findings=findings,
        checks=results,
        summary=summary,
        own_layer_errors=layers,
        prompts=prompts,
    )


def _headline(models: Sequence[ModelReport]) -> tuple[str, str | None]:
    """The verdict, and what an agreement does not rule out."""
    if differing := [model for model in models if not model.agrees]:
        headline = "Differs from the reference"
        if len(models) > 1:
            names = one_line(", ".join(model.label for model in differing))
            headline += f": {names} ({len(differing)} of {len(models)} models)"
        if not all(map(_may_be_rounding, differing)):
            return headline, None
        return headline, (
            "Each layer alone agrees, so this may be rounding that piled up, or a fault of long contexts or of the "
            "sampler. --dtype float32 with the model's own folder as --reference tells them apart."
        )
    if all(model.thresholds_for == "float32" for model in models):
        return "Agrees with the reference", None
    if any(model.own_layer_errors is None for model in models):
        return "Agrees with the reference, but only gross faults can show", (
            "This trace is from an earlier release, and cannot replay each layer alone. Record it again."
        )
    limit = max(model.thresholds.max_own_layer_error for model in models)
    return f"Agrees with the reference, but a fault under {100 * limit:g}% of a layer's output cannot show", (
        "Nor may one that touches few positions, such as a single wrong expert or a window off by one. The sharp test "
        "is --dtype float32 with the model's own folder as --reference."
    )


def _may_be_rounding(model: ModelReport) -> bool:
    """Whether only the checks failed in which errors add up from layer to layer."""
    accumulated = all(finding.check in CHECKS.keys() - {"own_layer_error"} for finding in model.findings)
    return accumulated and model.own_layer_errors is not None and not model.thresholds_for.startswith("float32")


def make_report(header: Header, models: list[ModelReport]) -> Report:
    notes = [
        f"Logit differences and KL divergence cover the reference's top {top_count(header.shapes['vocab_size'][0])} "
        "logits at each position only. For KL, all other tokens count as one, so it is a lower bound.",
        "The thresholds come from small models. They are not calibrated on the real weights.",
        "Free runs only inform: the two sides draw different random numbers, as two seeds of the reference do.",
    ]
    if any(prompt.causal_checksum is None for prompt in header.prompts):
        notes.append("This trace is from an earlier release, so the causal logits are not checked.")
    if any(model.is_fast for model in models):
        notes.append("fast changes the algorithm, so it is not judged and does not change the exit code.")
    runs = [
        ReferenceRun(
            name=prompt.name,
            prompt=prompt.text,
            text=prompt.reply.text,
            steps=prompt.reply.steps,
            other_seed=compare_replies(prompt.reply, prompt.other_seed),
        )
        for prompt in header.prompts
    ]
    judged = [model for model in models if not model.is_fast]
    headline, caveat = _headline(judged)
    return Report(
        agrees=all(model.agrees for model in judged),
        headline=headline,
        caveat=caveat,
        notes=notes,
        reference=header.reference,
        reference_speed=summarize([prompt.timing for prompt in header.prompts]),
        reference_runs=runs,
        models=models,
    )
