"""Weights of which only some experts are resident, and the choice between those and whole ones."""

import logging
from functools import cached_property, partial

import mlx.core as mx

from ..config.tuning import Latencies
from ..model.streaming.latency import with_reads
from .expert_files import ExpertFiles, is_of_experts
from .fitting import advise, choose_slots
from .layout import cast
from .loading import CheckpointWeights, OpenedModel
from .sizes import STREAMING_BUFFER_CACHE_BYTES, WeightSizes

log = logging.getLogger(__name__)


def open_weights(opened: OpenedModel) -> CheckpointWeights:
    """Nothing is read yet."""
    slots = choose_slots(WeightSizes(opened.checkpoint, opened.dtype), opened.memory)
    if slots is None:
        weights = CheckpointWeights(opened.checkpoint, opened.dtype, opened.adapter, memory=opened.memory)
    else:
        weights = StreamedWeights(opened, slots)
    weights.network.variants = opened.tuning.variants
    return weights


class StreamedWeights(CheckpointWeights):
    """A layer has up to `slots` of its experts in memory."""

    _buffer_cache_bytes = STREAMING_BUFFER_CACHE_BYTES

    def __init__(self, opened: OpenedModel, slots: int) -> None:
        from ..model.streaming.store import ExpertStore, StreamedExperts  # imports mlx-lm, as the network does

        super().__init__(opened.checkpoint, opened.dtype, opened.adapter, memory=opened.memory)
        self.slots = slots
        self.resident_share = slots / self.sizes.experts
        self._disk_gbps = opened.tuning.disk_gbps
        self._files = ExpertFiles(opened.checkpoint, opened.dtype)
        layers = self.network.decoder.layers
        for layer in layers:  # still lazy: they give the slots their shapes and types
            for linear in layer.experts.children().values():
                linear.update({part: cast(part, array, opened.dtype) for part, array in linear.parameters().items()})
        self.store = ExpertStore([layer.experts for layer in layers], self._files.read, slots)
        for index, layer in enumerate(layers):
            layer.experts = StreamedExperts(self.store, index)
        self.read_counts = self.store.reader.counts

    def held_bytes(self, with_vision: bool = False) -> int:
        resident_experts = self.store.allowed_bytes + self.sizes.spare_pool_bytes
        return super().held_bytes(with_vision) - self.sizes.expert_bytes + resident_experts

    def least_bytes(self, with_vision: bool = False) -> int:
        has_vision = with_vision or self._adapts_vision
        return self.sizes.least_bytes + (self.sizes.vision_bytes if has_vision else 0)

    def make_room(self, spare_bytes: int, with_vision: bool) -> None:
        if self.network.holds_vision and not (with_vision or self._adapts_vision):
            self.network.drop_vision()
            mx.clear_cache()
        self.store.limit(spare_bytes - self.sizes.buffer_cache_bytes)

    def advise(self, needed: int) -> str:
        return advise(self.sizes, self.memory, needed, self.sizes.least_bytes)

    def expect_reads(self, resident: Latencies) -> Latencies:
        ms_to_read_all = self.sizes.stored_expert_bytes / self._disk_gbps / 1e6
        return with_reads(resident, self.network.config.text, self.resident_share, ms_to_read_all)

    def network_fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """That of the whole weights, so that a saved prompt cache serves both. It reads all experts once."""
        from ..model.fingerprint import weights_fingerprint

        on_disk = {name: partial(self._read_cast, name) for name in self.sizes.text if is_of_experts(name)}
        digest = weights_fingerprint(self.network, on_disk)
        self._files.require_unchanged()
        return digest

    def _read_cast(self, name: str) -> mx.array:
        return cast(name, self._read(name), self.network.dtype)

    def _read_text(self) -> None:
        self.require_fit()  # so that no refusal follows the notice
        log.warning(
            f"{self.resident_share:.0%} of the experts stay in memory, and the rest are read from disk: "
            "the same results, but slower."
        )
        super()._read_text()
        self._files.require_unchanged()
