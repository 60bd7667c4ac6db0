"""Opening a model, and reading its weights into a network."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config.checks import format_size
from ..config.model import ModelConfig
from ..config.tuning import Latencies
from ..model.group import ALONE, Group
from ..model.memory import array_bytes
from ..model.streaming.counts import ReadCounts
from ..system.device import BUFFER_CACHE_BYTES, choose_dtype, configure_memory, memory_budget
from ..system.macs import advise_on_memory
from ..system.tuned import Tuning, read_tuning
from ..text.tokenizer import Tokenizer
from .checkpoint import VISION_PREFIXES
from .fitting import MemoryRequest, advise, choose_slots, require_fit
from .hub import locate
from .identity import identify_adapter, identify_checkpoint, join_fingerprints
from .layout import Checkpoint, cast, open_checkpoint, parameters_of, quantize_tree
from .sizes import WeightSizes
from .watching import WatchedFiles

if TYPE_CHECKING:
    from ..model.transformer import Network
    from ..model.vision import Vision
    from .adapters import Adapter
    from .factors import Update
    from .location import Location

# Before a download only the files' size is known, and the tower, which text does not load, is up to this much of it.
_TOWER_SHARE = 0.08
# Under a limit of so many times the files' size, their headers are fetched first, to see whether the model fits.
_SURELY_FITS = 2.5
# What a short request takes beside a rank's share of the real model, for the advice in a refusal.
_REQUEST_BYTES = 1_500_000_000
# Every load samples so many in each of the tower's files, also where no image ever comes.
_SAMPLED_TOWER_TENSORS = 8


class LoadOptions(NamedTuple):
    """The arguments of `load`."""

    path: str | os.PathLike[str]
    adapter_path: str | os.PathLike[str] | None = None
    revision: str | None = None
    dtype: str | None = None
    lazy: bool = False
    memory: MemoryRequest = MemoryRequest()


class OpenedModel(NamedTuple):
    """Checked, with no weights read."""

    checkpoint: Checkpoint
    adapter: Adapter | None
    dtype: mx.Dtype
    tuning: Tuning
    tokenizer: Tokenizer
    memory: MemoryRequest


def open_model(options: LoadOptions, ranks: int = 1) -> OpenedModel:
    """A Hub model is downloaded, unless it cannot fit, or with several `ranks` a share of it."""
    choose_dtype(options.dtype)  # a bad name fails before a download
    before_download = None if options.lazy else partial(_refuse_hopeless_download, options, ranks)
    checkpoint = open_checkpoint(locate(options.path, options.revision, before_download))
    adapter = None
    if options.adapter_path is not None:
        from .adapters import read_adapter

        adapter = read_adapter(options.adapter_path, checkpoint)
    tuning = read_tuning(checkpoint.config.text)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config.text.vocab_size)
    return OpenedModel(checkpoint, adapter, _dtype_for(checkpoint, options, tuning), tuning, tokenizer, options.memory)


def _dtype_for(checkpoint: Checkpoint, options: LoadOptions, tuning: Tuning) -> mx.Dtype:
    return choose_dtype(options.dtype) if options.dtype else checkpoint.default_dtype(tuning.dtype)


class Weights:
    """A network that is in memory already, and what it takes there."""

    resident_share = 1.0  # of the experts, while no request has borrowed their memory
    lendable_bytes = 0  # beyond `least_bytes`, and given up only for requests that cannot run otherwise

    def __init__(self, network: Network) -> None:
        self.network = network
        self.read_counts = ReadCounts()
        self.on_progress: Callable[[int, int], object] | None = None  # the bytes that are read, and those to read

    def ensure_read(self) -> None:
        """Before the network's first pass, on the thread that needs it: lazy arrays cannot cross threads."""

    def held_bytes(self, with_vision: bool = False) -> int:
        """Once they are read. The vision tower counts if it is asked for, or was read for an earlier image."""
        return array_bytes(self.network.parameters())

    def least_bytes(self, with_vision: bool = False) -> int:
        """What they take once they have given up all that they can."""
        return self.held_bytes(with_vision)

    def make_room(self, spare_bytes: int, with_vision: bool) -> None:
        """Between two passes: take at most so much beyond `least_bytes`."""

    def take_back(self, spare_bytes: int, with_vision: bool) -> None:
        """Between two passes that need none of `lendable_bytes`. So much is free beyond those."""

    def memory_limit(self) -> int:
        return memory_budget()

    def advise(self, needed: int) -> str:
        """The remedies for a request that needs so much memory, `least_bytes` included."""
        return advise_on_memory(needed)

    def expect_reads(self, resident: Latencies) -> Latencies:
        """The latencies of passes, from those with all weights in memory."""
        return resident

    def network_fingerprint(self) -> str:
        """Of the weights as they are held, without an adapter."""
        from ..model.fingerprint import weights_fingerprint

        return weights_fingerprint(self.network)

    @cached_property
    def fingerprint(self) -> str:
        """Of the checkpoint and the adapter, for stored files that hold only for these."""
        raise ValueError("This model was not loaded from files, so it has no fingerprint.")


class CheckpointWeights(Weights):
    """`config` and `group` are for a network that is one of several shares."""

    slots: int | None = None  # for a layer's experts, where some are on disk
    _buffer_cache_bytes = BUFFER_CACHE_BYTES

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: mx.Dtype,
        adapter: Adapter | None = None,
        config: ModelConfig | None = None,
        group: Group = ALONE,
        memory: MemoryRequest | None = None,
    ) -> None:
        from ..model.transformer import Network  # imports mlx-lm, which a bad folder should not wait for

        # The network must not refer back to this object, or dropping a model would not free it at once.
        read_vision = partial(_read_vision, checkpoint, dtype, _watch_tower(checkpoint))
        super().__init__(Network(config or checkpoint.config, dtype, group, read_vision).eval())
        quantize_tree(self.network, checkpoint.schemes)
        self._checkpoint, self._adapter = checkpoint, adapter
        self._adapts_vision = adapter is not None and any(path.startswith(VISION_PREFIXES) for path in adapter.paths)
        self._lock, self._is_read = threading.Lock(), False
        self.memory, self.sizes = memory or MemoryRequest(), WeightSizes(checkpoint, dtype)
        self.text_bytes, self.vision_bytes = self._held_of(self.sizes.text), self.sizes.vision_bytes

    def ensure_read(self) -> None:
        with self._lock:
            if not self._is_read:
                self._read_text()
                self._is_read = True

    def held_bytes(self, with_vision: bool = False) -> int:
        return self.text_bytes + (self.vision_bytes if with_vision or self.network.holds_vision else 0)

    def memory_limit(self) -> int:
        return self.memory.limit

    def advise(self, needed: int) -> str:
        return advise(self.sizes, self.memory, needed, self.text_bytes)

    @cached_property
    def fingerprint(self) -> str:
        adapter = identify_adapter(self._adapter.file) if self._adapter else None
        return join_fingerprints(identify_checkpoint(self._checkpoint.folder), adapter)

    def _read_text(self) -> None:
        network = self.network
        self.require_fit()
        configure_memory(self.memory.limit, self._buffer_cache_bytes)
        _fill(network, self._read, network.dtype, self.on_progress)
        if self._adapter:
            from .attaching import attach_updates

            updates = {path: self._own_update(path, update) for path, update in self._adapter.updates.items()}
            attach_updates(network, updates)
        network.join_products()
        mx.clear_cache()

    # A share of the network overrides these.

    def require_fit(self) -> None:
        require_fit(self.sizes, self.memory, self.slots)

    def _held_of(self, sizes: dict[str, int]) -> int:
        """From the whole tensors' bytes, by name."""
        return sum(sizes.values())

    def _read(self, name: str) -> mx.array:
        return self._checkpoint.read(name)

    def _own_update(self, path: str, update: Update) -> Update:
        return update


def read_network(checkpoint: Checkpoint, dtype: mx.Dtype, memory_gb: float | None = None) -> Network:
    """With the default variants and all experts resident, for work that needs no engine."""
    weights = CheckpointWeights(checkpoint, dtype, memory=MemoryRequest(memory_gb, can_stream=False))
    weights.ensure_read()
    return weights.network


def _watch_tower(checkpoint: Checkpoint) -> WatchedFiles:
    """It is read long after the rest, when its files may be another model's."""
    tower = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(VISION_PREFIXES)}
    return WatchedFiles(tower, "the vision tower", _SAMPLED_TOWER_TENSORS)


def _read_vision(checkpoint: Checkpoint, dtype: mx.Dtype, files: WatchedFiles) -> Vision:
    from ..model.vision import Vision, tower_dtype

    config = checkpoint.config
    assert config.vision is not None
    vision = Vision(config.vision, config.text.hidden_size)
    quantize_tree(vision, checkpoint.schemes)
    files.require_unchanged()
    _fill(vision, checkpoint.read, tower_dtype(dtype))
    files.require_unchanged()
    return vision


def _fill(
    tree: nn.Module,
    read: Callable[[str], mx.array],
    dtype: mx.Dtype,
    on_progress: Callable[[int, int], object] | None = None,
) -> None:
    sizes = {name: cast(name, lazy, dtype).nbytes for name, lazy in parameters_of(tree).items()}
    weights, total = [], sum(sizes.values())
    for name, done in zip(sizes, accumulate(sizes.values()), strict=True):
        weights.append((name, cast(name, read(name), dtype)))
        mx.eval(weights[-1])  # one at a time, so that a cast never holds the model twice
        if on_progress:
            on_progress(done, total)
    tree.load_weights(weights, strict=False)  # the checkpoint's shapes are checked, and a share's are narrower
    mx.clear_cache()


def _refuse_hopeless_download(options: LoadOptions, ranks: int, download: Location) -> None:
    memory = options.memory
    if ranks > 1:
        if (size := download.weight_bytes // ranks) * (1 - _TOWER_SHARE) > memory.limit:
            require_share_fits(size, memory)
    elif _SURELY_FITS * download.weight_bytes > memory.limit or memory.resident_experts is not None:
        checkpoint = open_checkpoint(download.folder, download.read_headers())
        sizes = WeightSizes(checkpoint, _dtype_for(checkpoint, options, read_tuning(checkpoint.config.text)))
        require_fit(sizes, memory, choose_slots(sizes, memory))


def require_share_fits(size: int, memory: MemoryRequest) -> None:
    if size > memory.limit:
        raise ValueError(
            f"A rank's share of the weights takes {format_size(size)}, more than the memory limit of "
            f"{format_size(memory.limit)}, and ranks cannot read experts from disk. Add a machine, or leave out "
            f"--shard. {advise_on_memory(size + _REQUEST_BYTES, is_by_flag=memory.memory_gb is not None)}"
        )
