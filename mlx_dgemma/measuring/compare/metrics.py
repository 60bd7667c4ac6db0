"""How far our steps and passes are from the reference's. Plain numpy, on the top-k logits that a trace stores."""

from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from ...config.sampler import SamplerSettings
from ...sampling.canvas import Canvas, Noise, Prediction, advance
from ..shared.trace import CanvasRecord, RecordedReply

# The sampler approximates the entropy. It must be within these tolerances of the exact value.
_ENTROPY_ATOL, _ENTROPY_RTOL = 5e-4, 0.01
# The reference sums entropies in float32, so a sum this close to a threshold may fall on either side.
_THRESHOLD_FACTORS = (1.0, 0.999, 1.001)


class ReferenceLogits(NamedTuple):
    """The reference's top-k logits, as a trace stores them."""

    temperature: float
    top_tokens: np.ndarray  # [rows, top]
    top_logits: np.ndarray  # [rows, top]
    log_outside_mass: np.ndarray  # [rows], the log-probability of all other tokens


class ReplayedLogits(NamedTuple):
    """Our logits for the same rows, reduced to what can be compared with `ReferenceLogits`."""

    temperature: float  # what our sampler applied
    top_logits: np.ndarray  # [width, top], at the reference's top tokens
    outside: np.ndarray  # [width], the log-sum-exp of the other logits at the reference's temperature
    entropy: np.ndarray  # [width], exact, at the reference's temperature


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    step: int
    temperature: float
    reference_temperature: float
    logit_difference: float  # the largest
    median_logit_difference: float  # the median over positions of each one's largest
    kl: float  # the mean over positions, in nats
    top1_agreement: float
    accepted_overlap: float  # positions that both accept, of those that either does
    accepted: int
    reference_accepted: int
    conditioning_error: float | None  # None in a canvas's last step
    entropy_error: float  # of our sampler on our own logits, divided by the tolerance: above 1 fails
    follows_rules: bool  # see the function of this name


@dataclass(frozen=True, kw_only=True)
class CausalMetrics:
    passes: str  # "a token a pass" or "several tokens in one pass"
    logit_difference: float
    median_logit_difference: float
    kl: float  # at temperature 1


@dataclass(frozen=True)
class LayerErrors:
    """Relative errors of each layer's output and then of the final norm's, each from the reference's input."""

    causal: list[float]
    canvas: list[float]


@dataclass(frozen=True)
class CanvasReport:
    canvas: int
    # Relative errors of the stack's input, then of each layer's output.
    causal_layer_errors: list[float]
    canvas_layer_errors: list[float]
    steps: list[StepMetrics]


@dataclass(frozen=True, kw_only=True)
class FreeRun:
    """A reply that was generated without teacher forcing, compared with the reference's recorded reply."""

    text: str
    steps: int
    same: bool
    similarity: float  # the share of the two replies' tokens that lie in matching runs


@dataclass(frozen=True)
class PromptReport:
    name: str
    canvases: list[CanvasReport]
    causal: list[CausalMetrics]
    free_run: FreeRun


def measure_step(
    record: CanvasRecord,
    step: int,
    ours: ReplayedLogits,
    after: Canvas,
    conditioning: np.ndarray | None,
    settings: SamplerSettings,
    computed: np.ndarray,
) -> StepMetrics:
    """`computed` are the positions that went through the model. Only fast mode leaves any out."""
    assert after.prediction is not None and after.accepted is not None
    differences = np.abs(ours.top_logits - record.top_logits[step]).max(axis=-1)
    accepted, expected = after.accepted, record.accepted[step]
    conditioning_error = None
    if not after.finished and step < len(record.self_conditioning):
        recorded = record.self_conditioning[step]
        conditioning_error = 1.0 if conditioning is None else float(relative_error(conditioning, recorded))
    entropy_errors = np.abs(after.prediction.entropy - ours.entropy) / (_ENTROPY_ATOL + _ENTROPY_RTOL * ours.entropy)
    return StepMetrics(
        step=step + 1,
        temperature=ours.temperature,
        reference_temperature=float(record.temperature[step]),
        logit_difference=float(differences.max()),
        median_logit_difference=float(np.median(differences)),
        kl=float(kl_divergence(reference_logits(record, step), ours).mean()),
        top1_agreement=float(np.mean(after.prediction.argmax == record.argmax[step])),
        accepted_overlap=float((accepted & expected).sum() / (accepted | expected).sum()),
        accepted=int(accepted.sum()),
        reference_accepted=int(expected.sum()),
        conditioning_error=conditioning_error,
        entropy_error=float(entropy_errors[computed].max()),
        follows_rules=follows_rules(record, step, settings),
    )


def measure_causal(passes: str, theirs: ReferenceLogits, ours: ReplayedLogits, rows: list[int]) -> CausalMetrics:
    differences = np.abs(ours.top_logits - theirs.top_logits).max(axis=-1)[rows]
    return CausalMetrics(
        passes=passes,
        logit_difference=float(_finite(differences.max())),
        median_logit_difference=float(_finite(np.median(differences))),
        kl=float(_finite(kl_divergence(theirs, ours)[rows].mean())),
    )


def reference_logits(record: CanvasRecord, step: int) -> ReferenceLogits:
    kept = record.top_tokens[step], record.top_logits[step], record.log_outside_mass[step]
    return ReferenceLogits(float(record.temperature[step]), *kept)


def kl_divergence(logits: ReferenceLogits, ours: ReplayedLogits) -> np.ndarray:
    """KL(reference || ours) by position. Tokens outside the top k count as one, so it is a lower bound."""
    temperature, outside = logits.temperature, logits.log_outside_mass[:, None]
    inside = _log_softmax(logits.top_logits.astype(np.float64) / temperature) + np.log(-np.expm1(outside))
    theirs = np.hstack([inside, outside])
    own = _log_softmax(np.hstack([ours.top_logits.astype(np.float64) / temperature, ours.outside[:, None]]))
    return np.maximum((np.exp(theirs) * (theirs - own)).sum(axis=-1), 0)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The median over positions, because rounding can route a token to another expert and make it an outlier."""
    scale = np.maximum(np.linalg.norm(theirs, axis=-1), 1e-30)
    return _finite(np.median(np.linalg.norm(ours - theirs, axis=-1) / scale, axis=-1))


def compare_replies(recorded: RecordedReply, other: RecordedReply) -> FreeRun:
    similarity = SequenceMatcher(None, recorded.tokens, other.tokens, autojunk=False).ratio()
    return FreeRun(text=other.text, steps=other.steps, same=other.tokens == recorded.tokens, similarity=similarity)


def reference_canvas(record: CanvasRecord, step: int) -> Canvas:
    """The reference's state before `step`, as our sampler's `Canvas`."""
    if not step:
        return Canvas(record.canvas[0])
    stable = 0
    while stable < step - 1 and np.array_equal(record.argmax[step - 1], record.argmax[step - 2 - stable]):
        stable += 1
    prediction = _prediction(record, step - 1)
    return Canvas(record.canvas[step], step, prediction, record.accepted[step - 1], stable_steps=stable)


def reference_noise(record: CanvasRecord, step: int) -> Noise:
    uniforms = np.zeros((record.canvas.shape[1], 2), np.float32)
    return Noise(uniforms, record.noise[step], sampled=record.sampled[step])


def follows_rules(record: CanvasRecord, step: int, settings: SamplerSettings) -> bool:
    """Whether our sampler, given the reference's prediction, accepts, renoises and stops as the reference did."""
    prediction, expected, last = _prediction(record, step), record.accepted[step], step + 1 == len(record.canvas)
    for factor in _THRESHOLD_FACTORS:
        shifted = replace(
            settings,
            entropy_bound=settings.entropy_bound * factor,
            confidence_threshold=settings.confidence_threshold * factor,
        )
        after = advance(reference_canvas(record, step), prediction, reference_noise(record, step), shifted)
        assert after.accepted is not None
        # Of two positions with the same entropy, either may be the one that is accepted.
        accepts = np.array_equal(np.sort(prediction.entropy[after.accepted]), np.sort(prediction.entropy[expected]))
        renoises = last or (after.tokens == record.canvas[step + 1])[after.accepted == expected].all()
        if accepts and renoises and after.finished == last:
            return True
    return False


def _finite(values: np.ndarray) -> np.ndarray:
    """NaN and infinity become a huge number, which fails every threshold and which JSON can hold."""
    return np.nan_to_num(values, nan=1e30, posinf=1e30)


def _prediction(record: CanvasRecord, step: int) -> Prediction:
    return Prediction(record.argmax[step], record.sampled[step], record.entropy[step])


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
