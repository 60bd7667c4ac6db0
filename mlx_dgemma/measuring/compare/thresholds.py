"""The largest differences that count as rounding error. docs/compare.md says how these were chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..shared.results import Setup


@dataclass(frozen=True)
class Thresholds:
    """Each is a flag of `compare`. None turns its check off."""

    max_own_layer_error: float
    max_layer_error: float
    max_conditioning_error: float
    max_median_logit_difference: float
    max_kl: float
    min_top1_agreement: float
    # Off by default: rounding can send one token to another expert or across the entropy bound, which breaks these.
    max_logit_difference: float | None = None
    min_accepted_overlap: float | None = None


# From the tightest to the loosest.
DEFAULTS = {
    "float32": Thresholds(1e-4, 1e-4, 1e-3, 2e-3, 1e-3, 0.9),
    "float16": Thresholds(0.004, 0.02, 0.04, 0.15, 0.15, 0.75),
    "bfloat16": Thresholds(0.03, 0.2, 0.25, 2.5, 1.0, 0.4),
    "6 or 8 bits": Thresholds(0.07, 0.35, 0.45, 3.5, 1.5, 0.2),
    "4 or 5 bits": Thresholds(0.2, 0.4, 0.9, 4.5, 2.0, 0.2),
    "2 or 3 bits": Thresholds(0.7, 0.95, 1.8, 15.0, 10.0, 0.1),
}


def choose_thresholds(ours: Setup, theirs: Setup, flags: Mapping[str, float | None]) -> tuple[str, Thresholds]:
    """The row of the less precise side. Quantization is ignored where both sides hold the same quantized weights."""
    rows = [ours.dtype, theirs.dtype]
    if ours.quantization != theirs.quantization:
        rows += [_bits_row(side.quantization) for side in (ours, theirs) if side.quantization]
    name = max(rows, key=list(DEFAULTS).index)
    given = {flag: value for flag, value in flags.items() if value is not None}
    return f"{name} and flags" if given else name, replace(DEFAULTS[name], **given)


def _bits_row(quantization: str) -> str:
    fewest = quantization.partition("-")[0]
    return next((name for name in DEFAULTS if fewest in name.split()), list(DEFAULTS)[-1])
