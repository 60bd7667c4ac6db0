"""Opening a model, and reading its weights into a network."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config.checks import format_size
from ..config.model import ModelConfig
from ..model.group import ALONE, Group
from ..model.memory import array_bytes
from ..system.device import choose_dtype, configure_memory, dtype_name, memory_budget
from ..system.macs import advise_on_memory
from ..system.tuned import Tuning, read_tuning
from ..text.tokenizer import Tokenizer
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES
from .hub import locate
from .layout import Checkpoint, cast, held_type, open_checkpoint, parameters_of, quantize_tree

if TYPE_CHECKING:
    from ..model.transformer import Network
    from ..model.vision import Vision
    from .adapters import Adapter
    from .factors import Update
    from .location import Location

# Before a download only the files' size is known, and the tower, which text does not load, is up to this much of it.
_TOWER_SHARE = 0.08
# What a short request takes beside the real model's weights, for the advice in a refusal.
_REQUEST_BYTES = 1_500_000_000


class LoadOptions(NamedTuple):
    """The arguments of `load`."""

    path: str | os.PathLike[str]
    adapter_path: str | os.PathLike[str] | None = None
    revision: str | None = None
    dtype: str | None = None
    lazy: bool = False


class OpenedModel(NamedTuple):
    """Checked, with no weights read."""

    checkpoint: Checkpoint
    adapter: Adapter | None
    dtype: mx.Dtype
    tuning: Tuning
    tokenizer: Tokenizer


def open_model(options: LoadOptions, ranks: int = 1) -> OpenedModel:
    """A Hub model is downloaded, unless its share for each of `ranks` cannot fit."""
    choose_dtype(options.dtype)  # a bad name fails before a download
    before_download = None if options.lazy else partial(_refuse_hopeless_download, ranks=ranks)
    checkpoint = open_checkpoint(locate(options.path, options.revision, before_download))
    adapter = None
    if options.adapter_path is not None:
        from .adapters import read_adapter

        adapter = read_adapter(options.adapter_path, checkpoint)
    tuning = read_tuning(checkpoint.config.text)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config.text.vocab_size)
    dtype = choose_dtype(options.dtype) if options.dtype else checkpoint.default_dtype(tuning.dtype)
    return OpenedModel(checkpoint, adapter, dtype, tuning, tokenizer)


class Weights:
    """A network that is in memory already, and what it takes there."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def ensure_read(self) -> None:
        """Before the network's first pass, on the thread that needs it: lazy arrays cannot cross threads."""

    def held_bytes(self, with_vision: bool = False) -> int:
        """Once they are read. The vision tower counts if it is asked for, or was read for an earlier image."""
        return array_bytes(self.network.parameters())

    def memory_limit(self) -> int:
        return memory_budget()


class CheckpointWeights(Weights):
    """`config` and `group` are for a network that is one of several shares."""

    _subject = "the weights take"

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: mx.Dtype,
        adapter: Adapter | None = None,
        config: ModelConfig | None = None,
        group: Group = ALONE,
    ) -> None:
        from ..model.transformer import Network  # imports mlx-lm, which a bad folder should not wait for

        # The network must not refer back to this object, or dropping a model would not free it at once.
        read_vision = partial(_read_vision, checkpoint, dtype)
        super().__init__(Network(config or checkpoint.config, dtype, group, read_vision).eval())
        quantize_tree(self.network, checkpoint.schemes)
        self._checkpoint, self._adapter = checkpoint, adapter
        self._lock, self._is_read = threading.Lock(), False
        text, self.vision_bytes = {}, 0
        for name, tensor in checkpoint.tensors.items():
            is_float = tensor.dtype in FLOAT_TYPES
            size = math.prod(tensor.shape) * held_type(name, dtype).size if is_float else tensor.nbytes
            if name.startswith(VISION_PREFIXES):
                self.vision_bytes += size
            else:
                text[name] = size
        self.text_bytes = self._held_of(text)

    def ensure_read(self) -> None:
        with self._lock:
            if not self._is_read:
                self._read_text()
                self._is_read = True

    def held_bytes(self, with_vision: bool = False) -> int:
        return self.text_bytes + (self.vision_bytes if with_vision or self.network.holds_vision else 0)

    def _read_text(self) -> None:
        network = self.network
        _require_fit(self.text_bytes, f"In {dtype_name(network.dtype)} {self._subject}")
        configure_memory()
        _fill(network, self._read, network.dtype)
        if self._adapter:
            from .attaching import attach_updates

            updates = {path: self._own_update(path, update) for path, update in self._adapter.updates.items()}
            attach_updates(network, updates)
        network.join_products()
        mx.clear_cache()

    # A share of the network overrides these.

    def _held_of(self, sizes: dict[str, int]) -> int:
        """From the whole tensors' bytes, by name."""
        return sum(sizes.values())

    def _read(self, name: str) -> mx.array:
        return self._checkpoint.read(name)

    def _own_update(self, path: str, update: Update) -> Update:
        return update


def read_network(checkpoint: Checkpoint, dtype: mx.Dtype) -> Network:
    """With the default variants, for work that needs no engine."""
    weights = CheckpointWeights(checkpoint, dtype)
    weights.ensure_read()
    return weights.network


def _read_vision(checkpoint: Checkpoint, dtype: mx.Dtype) -> Vision:
    from ..model.vision import Vision, tower_dtype

    config = checkpoint.config
    assert config.vision is not None
    vision = Vision(config.vision, config.text.hidden_size)
    quantize_tree(vision, checkpoint.schemes)
    _fill(vision, checkpoint.read, tower_dtype(dtype))
    return vision


def _fill(tree: nn.Module, read: Callable[[str], mx.array], dtype: mx.Dtype) -> None:
    weights = []
    for name in parameters_of(tree):
        weights.append((name, cast(name, read(name), dtype)))
        mx.eval(weights[-1])  # one at a time, so that a cast never holds the model twice
    tree.load_weights(weights, strict=False)  # the checkpoint's shapes are checked, and a share's are narrower
    mx.clear_cache()


def _refuse_hopeless_download(download: Location, ranks: int) -> None:
    if (size := download.weight_bytes // ranks) * (1 - _TOWER_SHARE) > memory_budget():
        _require_fit(size, "The weights take" if ranks == 1 else "A rank's share of the weights takes")


def _require_fit(size: int, subject: str) -> None:
    if size > memory_budget():
        raise ValueError(
            f"{subject} {format_size(size)}, more than the {format_size(memory_budget())} of memory that this device "
            f"can work with. {advise_on_memory(size + _REQUEST_BYTES)}"
        )
