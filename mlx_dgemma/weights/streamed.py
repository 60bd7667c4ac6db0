"""Weights of which only some experts are resident, always or for a large request, and the choice among weights."""

import logging
from functools import cached_property, partial

import mlx.core as mx

from ..config.tuning import Latencies
from ..model.streaming.latency import with_reads
from .expert_files import ExpertFiles
from .fitting import advise, choose_slots
from .layout import cast, parameters_of
from .loading import CheckpointWeights, OpenedModel
from .sizes import STREAMING_BUFFER_CACHE_BYTES, WeightSizes

log = logging.getLogger(__name__)


def open_weights(opened: OpenedModel) -> CheckpointWeights:
    """Nothing is read yet."""
    sizes, memory = WeightSizes(opened.checkpoint, opened.dtype), opened.memory
    weights: CheckpointWeights
    if (slots := choose_slots(sizes, memory)) is not None:
        weights = StreamedWeights(opened, slots)
    elif memory.resident_experts is None and sizes.may_have_to_lend(memory.limit):
        weights = LendingWeights(opened)
    else:
        weights = CheckpointWeights(opened.checkpoint, opened.dtype, opened.adapter, memory=memory)
    weights.network.variants = opened.tuning.variants
    return weights


class _WeightsWithStore(CheckpointWeights):
    """A layer's experts may be left to a store, which has up to `most_slots` of them in memory."""

    def __init__(self, opened: OpenedModel, most_slots: int) -> None:
        from ..model.streaming.store import ExpertStore  # imports mlx-lm, as the network does

        super().__init__(opened.checkpoint, opened.dtype, opened.adapter, memory=opened.memory)
        self._files = ExpertFiles(opened.checkpoint, opened.dtype)
        self._layers = self.network.decoder.layers
        for layer in self._layers:  # still lazy: they give the slots their shapes and types
            for linear in layer.experts.children().values():
                linear.update({part: cast(part, array, opened.dtype) for part, array in linear.parameters().items()})
        self.store = ExpertStore([layer.experts for layer in self._layers], self._files.read, most_slots)
        self.read_counts = self.store.reader.counts

    def held_bytes(self, with_vision: bool = False) -> int:
        spare_pools = self.sizes.spare_pool_bytes if self._layers_on_disk() else 0
        return super().held_bytes(with_vision) - self.sizes.expert_bytes + self.store.allowed_bytes + spare_pools

    def least_bytes(self, with_vision: bool = False) -> int:
        has_vision = with_vision or self._adapts_vision
        return self.sizes.least_bytes + (self.sizes.vision_bytes if has_vision else 0)

    def make_room(self, spare_bytes: int, with_vision: bool) -> None:
        if not with_vision:
            self._drop_vision()
        self.store.limit(spare_bytes - self.sizes.buffer_cache_bytes)

    def advise(self, needed: int) -> str:
        return advise(self.sizes, self.memory, needed, self.sizes.least_bytes)

    def network_fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """That of the whole weights, so that a saved prompt cache serves both. It reads the missing experts once."""
        from ..model.fingerprint import weights_fingerprint

        held = parameters_of(self.network)
        on_disk = {name: partial(self._read_cast, name) for name in self._files.names if name not in held}
        digest = weights_fingerprint(self.network, on_disk)
        if on_disk:
            self._files.watched.require_unchanged()
        return digest

    def _read_cast(self, name: str) -> mx.array:
        return cast(name, self._read(name), self.network.dtype)

    def _read_text(self) -> None:
        super()._read_text()
        self._files.watched.require_unchanged()

    def _layers_on_disk(self) -> list[int]:
        return [index for index, layer in enumerate(self._layers) if layer.experts.reads_from_disk]

    def _leave_to_store(self, index: int) -> None:
        from ..model.streaming.store import StreamedExperts

        self._layers[index].experts = StreamedExperts(self.store, index)

    def _drop_vision(self) -> None:
        if self.network.holds_vision and not self._adapts_vision:
            self.network.drop_vision()
            mx.clear_cache()


class StreamedWeights(_WeightsWithStore):
    """Every layer has up to `slots` of its experts in memory."""

    _buffer_cache_bytes = STREAMING_BUFFER_CACHE_BYTES

    def __init__(self, opened: OpenedModel, slots: int) -> None:
        super().__init__(opened, slots)
        self.slots = slots
        self.resident_share = slots / self.sizes.experts
        self._disk_gbps = opened.tuning.disk_gbps
        for index in range(len(self._layers)):
            self._leave_to_store(index)

    def expect_reads(self, resident: Latencies) -> Latencies:
        ms_to_read_all = self.sizes.stored_expert_bytes / self._disk_gbps / 1e6
        return with_reads(resident, self.network.config.text, self.resident_share, ms_to_read_all)

    def _read_text(self) -> None:
        self.require_fit()  # so that no refusal follows the notice
        log.warning(
            f"{self.resident_share:.0%} of the experts stay in memory, and the rest are read from disk: "
            "the same results, but slower."
        )
        super()._read_text()


class LendingWeights(_WeightsWithStore):
    """Whole, until a request does not fit beside them. Then some layers leave their experts to the store."""

    def __init__(self, opened: OpenedModel) -> None:
        super().__init__(opened, opened.checkpoint.config.text.num_experts)
        self.lendable_bytes = self.text_bytes - self.sizes.least_bytes
        self._has_lent = False

    def make_room(self, spare_bytes: int, with_vision: bool) -> None:
        if not self._layers_on_disk():
            self._files.watched.require_unchanged()  # or what is given up now could not be had again
        super().make_room(spare_bytes, with_vision)
        short = {slots.index for slots in self.store.layers if slots.allowed < self.sizes.experts}
        if not (leaving := short.difference(self._layers_on_disk())):
            return
        if not self._has_lent:
            log.warning("To make room for this request, some experts are read from disk: the same results, but slower.")
        self._has_lent = True
        for index in leaving:
            self._leave_to_store(index)
        self.network.forget_compiled_layers()
        mx.clear_cache()

    def take_back(self, spare_bytes: int, with_vision: bool) -> None:
        if not with_vision and spare_bytes < self.sizes.vision_bytes:
            self._drop_vision()
        for index in self._layers_on_disk():
            self._layers[index].experts = self.store.read_whole(index)
            self.network.forget_compiled_layers()
