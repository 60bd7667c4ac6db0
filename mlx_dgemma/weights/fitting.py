"""Whether a model fits in memory, whole or with experts on disk, and what to advise where it does not."""

import math
import shlex
from typing import NamedTuple

from ..config.checks import format_size, require_number
from ..system.device import memory_budget
from ..system.macs import advise_on_memory
from .sizes import WeightSizes

# Of 4-bit experts with their scales. Fewer bits spoil the model, so no refusal advises them.
_FOUR_BITS = 5.0


class MemoryRequest(NamedTuple):
    """What `load` was told of memory. None leaves the choice to it."""

    memory_gb: float | None = None
    resident_experts: float | None = None
    model: str | None = None  # as it was named, for the advice
    can_stream: bool = True  # not for training, or as one of several ranks

    @classmethod
    def checked(cls, memory_gb: object, resident_experts: object, model: str, shard: bool) -> "MemoryRequest":
        limit = None if memory_gb is None else require_number("memory_gb", memory_gb)
        share = None if resident_experts is None else require_number("resident_experts", resident_experts)
        if share is not None and share > 1:
            raise ValueError(f"resident_experts is a share, above 0 and up to 1, not {share:g}. For half, give 0.5.")
        if shard and share not in (None, 1):
            raise ValueError(
                "resident_experts does not work with shard: each rank holds a slice of every expert, and cannot read "
                "that from disk in one piece. Leave out one of the two."
            )
        return cls(limit, share, model, can_stream=not shard)

    @property
    def limit(self) -> int:
        return memory_budget() if self.memory_gb is None else int(self.memory_gb * 1e9)


def choose_slots(sizes: WeightSizes, request: MemoryRequest) -> int | None:
    """For each layer, or None for all experts resident. They may not fit."""
    if request.resident_experts is None:
        return sizes.usual_slots(request.limit) if sizes.must_stream(request.limit) else None
    if request.resident_experts == 1:
        return None
    return min(sizes.experts - 1, max(1, round(request.resident_experts * sizes.experts)))


def needed_bytes(sizes: WeightSizes, request: MemoryRequest) -> int:
    """For the text model as `load` would hold it, and a short request."""
    slots = choose_slots(sizes, request)
    return (sizes.text_bytes if slots is None else sizes.streamed_bytes(slots)) + sizes.short_request_bytes


def require_fit(sizes: WeightSizes, request: MemoryRequest, slots: int | None) -> None:
    """Of the text model, with the slots that `choose_slots` gave."""
    limit, at_hand = request.limit, f"the memory limit of {format_size(request.limit)}"
    if slots is None and sizes.text_bytes > limit:
        advice = advise(sizes, request, sizes.text_bytes + sizes.short_request_bytes, sizes.text_bytes)
        raise ValueError(f"The weights take {format_size(sizes.text_bytes)}, more than {at_hand}. {advice}")
    if slots is not None and (needed := sizes.streamed_bytes(slots) + sizes.short_request_bytes) > limit:
        raise ValueError(
            f"With {slots} of a layer's {sizes.experts} experts in memory and the rest on disk, the model needs "
            f"{format_size(needed)}, more than {at_hand}. {advise(sizes, request, needed, sizes.streamed_bytes(slots))}"
        )


def advise(sizes: WeightSizes, request: MemoryRequest, needed: int, for_text_weights: int) -> str:
    """The remedies where `needed` bytes pass the limit, of which the text model's weights take `for_text_weights`."""
    remedies = []
    streamed = needed - for_text_weights + sizes.least_bytes
    if request.can_stream and streamed <= request.limit and sizes.most_slots(request.limit) >= 1:
        share = math.floor(1000 * sizes.usual_slots(request.limit) / sizes.experts) / 1000
        remedies.append(f"To read more of the experts from disk, which is slower, use --resident-experts {share:g}.")
    remedies.append(advise_on_memory(needed, is_by_flag=request.memory_gb is not None))
    if sizes.expert_bits > _FOUR_BITS:
        source = "" if request.model is None else f" --hf-path {shlex.quote(request.model)}"
        remedies.append(f"A 4-bit model needs less, and comes from: mlx-dgemma convert -q{source}")
    return " ".join(remedies)
