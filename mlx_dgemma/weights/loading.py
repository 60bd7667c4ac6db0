"""`load`: a checkpoint to a model and its tokenizer."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn

from ..config.checks import format_size, require_bool
from ..device import choose_dtype, configure_memory, dtype_name, memory_budget
from ..macs import advise_on_memory
from ..text.tokenizer import Tokenizer
from ..tuned import read_tuning
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES
from .hub import locate
from .layout import Checkpoint, cast, held_type, open_checkpoint, parameters_of, quantize_tree

if TYPE_CHECKING:
    from ..model.transformer import Model
    from ..model.vision import Vision
    from .adapters import Adapter
    from .location import Location

# Before a download only the files' size is known, and the tower, which text does not load, is up to this much of it.
_TOWER_SHARE = 0.08
# What a short request takes beside the real model's weights, for the advice in a refusal.
_REQUEST_BYTES = 1_500_000_000


def load(
    path_or_hf_repo: str | os.PathLike[str],
    *,
    adapter_path: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    lazy: bool = False,
) -> tuple[Model, Tokenizer]:
    """Open a folder or a Hub id.

    `dtype` is "float32", "bfloat16" or "float16"; None picks the one that `mlx-dgemma tune` stored, or else the best
    for the device. With `lazy`, names and shapes are checked now, and the weights, the tokenizer and the check of
    memory wait for the first use.
    """
    chosen = choose_dtype(dtype)
    require_bool("lazy", lazy)
    checkpoint = open_checkpoint(locate(path_or_hf_repo, revision, None if lazy else _refuse_hopeless_download))

    adapter = None
    if adapter_path is not None:
        from .adapters import read_adapter

        adapter = read_adapter(adapter_path, checkpoint)
    tuning = read_tuning(checkpoint.config.text)
    model = build_model(checkpoint, chosen if dtype else choose_dtype(tuning.dtype), adapter)
    model.variants, model.prices = tuning.variants, tuning.prices
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config.text.vocab_size)
    if not lazy:
        tokenizer.vocabulary  # noqa: B018 (a bad tokenizer should fail before the weights are read)
        model.ensure_loaded()
    return model, tokenizer


def build_model(checkpoint: Checkpoint, dtype: mx.Dtype, adapter: Adapter | None = None) -> Model:
    """With the default variants. Its weights are read at their first use."""
    from ..model.transformer import Model

    model = Model(checkpoint.config, dtype, _Store(checkpoint, dtype, adapter))
    quantize_tree(model, checkpoint.schemes)
    return model.eval()


class _Store:
    def __init__(self, checkpoint: Checkpoint, dtype: mx.Dtype, adapter: Adapter | None) -> None:
        self._checkpoint, self._dtype, self._adapter = checkpoint, dtype, adapter
        self.text_bytes = self.vision_bytes = 0
        for name, tensor in checkpoint.tensors.items():
            is_float = tensor.dtype in FLOAT_TYPES
            size = math.prod(tensor.shape) * held_type(name, dtype).size if is_float else tensor.nbytes
            if name.startswith(VISION_PREFIXES):
                self.vision_bytes += size
            else:
                self.text_bytes += size

    def read_text(self, model: Model) -> None:
        _require_fit(self.text_bytes, f"In {dtype_name(self._dtype)} the weights take")
        configure_memory()
        self._fill(model, self._dtype)
        if self._adapter:
            self._adapter.attach(model)
        model.join_products()
        mx.clear_cache()

    def read_vision(self) -> Vision:
        from ..model.vision import Vision, tower_dtype

        config = self._checkpoint.config
        assert config.vision is not None
        vision = Vision(config.vision, config.text.hidden_size)
        quantize_tree(vision, self._checkpoint.schemes)
        self._fill(vision, tower_dtype(self._dtype))
        return vision

    def _fill(self, tree: nn.Module, dtype: mx.Dtype) -> None:
        weights = []
        for name in parameters_of(tree):
            weights.append((name, cast(name, self._checkpoint.read(name), dtype)))
            mx.eval(weights[-1])  # one at a time, so that a cast never holds the model twice
        tree.load_weights(weights)
        mx.clear_cache()


def _refuse_hopeless_download(download: Location) -> None:
    if download.weight_bytes * (1 - _TOWER_SHARE) > memory_budget():
        _require_fit(download.weight_bytes, "The weights take")


def _require_fit(size: int, subject: str) -> None:
    if size > memory_budget():
        raise ValueError(
            f"{subject} {format_size(size)}, more than the {format_size(memory_budget())} of memory that this device "
            f"can work with. {advise_on_memory(size + _REQUEST_BYTES)}"
        )
