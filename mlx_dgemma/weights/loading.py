"""`load`: a checkpoint to a model and its tokenizer."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn

from ..config.checks import format_size, require_bool
from ..distributed.agreement import settle
from ..distributed.ranks import ALONE, Ranks, join_ranks
from ..distributed.shares import INPUTS, Share
from ..system.device import choose_dtype, configure_memory, dtype_name, memory_budget
from ..system.macs import advise_on_memory
from ..system.tuned import read_tuning
from ..text.tokenizer import Tokenizer
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES, read_cut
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
_STORED_TYPES = FLOAT_TYPES | {"U32": "uint32", "U8": "uint8"}


def load(
    path_or_hf_repo: str | os.PathLike[str],
    *,
    adapter_path: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    lazy: bool = False,
    shard: bool = False,
) -> tuple[Network, Tokenizer]:
    """Open a folder or a Hub id.

    `dtype` is "float32", "bfloat16" or "float16"; None picks the one that `mlx-dgemma tune` stored, or else the best
    for the device. With `lazy`, names and shapes are checked now, and the weights, the tokenizer and the check of
    memory wait for the first use. With `shard`, each rank of `mlx.launch` holds a share of the model, and all of them
    must make the same calls.
    """
    chosen = choose_dtype(dtype)
    require_bool("lazy", lazy)
    ranks = join_ranks() if require_bool("shard", shard) else ALONE
    with ranks.together():
        before_download = None if lazy else partial(_refuse_hopeless_download, ranks=ranks.count)
        checkpoint = open_checkpoint(locate(path_or_hf_repo, revision, before_download))
        adapter = None
        if adapter_path is not None:
            from .adapters import read_adapter

            adapter = read_adapter(adapter_path, checkpoint)
        tuning = read_tuning(checkpoint.config.text)
        model = build_model(checkpoint, chosen if dtype else choose_dtype(tuning.dtype), adapter, ranks)
        model.variants, model.prices = tuning.variants, tuning.prices
    if shard:
        settle(model, checkpoint, adapter)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config.text.vocab_size)
    if not lazy:
        with ranks.together():
            tokenizer.vocabulary  # noqa: B018 (a bad tokenizer should fail before the weights are read)
            model.ensure_loaded()
    return model, tokenizer


def build_model(
    checkpoint: Checkpoint, dtype: mx.Dtype, adapter: Adapter | None = None, ranks: Ranks = ALONE
) -> Network:
    """With the default variants. Its weights are read at their first use."""
    from ..model.transformer import Network

    config, groups = checkpoint.config, {path: scheme.group_size for path, scheme in checkpoint.schemes.items()}
    shares = [Share(config.text, groups, index, ranks.count) for index in range(ranks.count)]
    store = _Store(checkpoint, dtype, adapter, shares, ranks.index)
    model = Network(replace(config, text=shares[ranks.index].config), dtype, store, ranks)
    quantize_tree(model, checkpoint.schemes)
    return model.eval()


class _Store:
    def __init__(
        self, checkpoint: Checkpoint, dtype: mx.Dtype, adapter: Adapter | None, shares: list[Share], rank: int
    ) -> None:
        self._checkpoint, self._dtype, self._adapter, self._share = checkpoint, dtype, adapter, shares[rank]
        text, self.vision_bytes = {}, 0
        for name, tensor in checkpoint.tensors.items():
            is_float = tensor.dtype in FLOAT_TYPES
            size = math.prod(tensor.shape) * held_type(name, dtype).size if is_float else tensor.nbytes
            if name.startswith(VISION_PREFIXES):
                self.vision_bytes += size
            else:
                text[name] = size
        # The largest share's, so that every rank plans alike.
        self.text_bytes = max(share.held_of(text) for share in shares)

    def read_text(self, model: Network) -> None:
        subject = "the weights take" if model.ranks.count == 1 else "a rank's share of the weights takes"
        _require_fit(self.text_bytes, f"In {dtype_name(self._dtype)} {subject}")
        configure_memory()
        self._fill(model, self._dtype)
        if self._adapter:
            from .attaching import attach_updates  # imports mlx-lm, which a bad folder should not wait for

            updates = {path: self._own_update(path, update) for path, update in self._adapter.updates.items()}
            attach_updates(model, updates)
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
            weights.append((name, cast(name, self._read(name), dtype)))
            mx.eval(weights[-1])  # one at a time, so that a cast never holds the model twice
        tree.load_weights(weights, strict=False)  # the checkpoint's shapes are checked, and a share's are narrower
        mx.clear_cache()

    def _read(self, name: str) -> mx.array:
        if (cut := self._share.cut(name)) is None:
            return self._checkpoint.read(name)
        tensor = self._checkpoint.tensors[name]
        return mx.array(read_cut(tensor, cut)).view(getattr(mx, _STORED_TYPES[tensor.dtype]))

    def _own_update(self, path: str, update: Update) -> Update:
        """An adapter is small, so it is read whole. Its factors are stored transposed."""
        if (cut := self._share.cut(f"{path}.weight")) is None:
            return update
        (part,) = cut.parts
        a, b = update.a, update.b
        a, b = (a[part.start : part.stop], b) if cut.axis == INPUTS else (a, b[:, part.start : part.stop])
        mx.eval(own := update._replace(a=mx.contiguous(a), b=mx.contiguous(b)))
        return own


def _refuse_hopeless_download(download: Location, ranks: int) -> None:
    if (size := download.weight_bytes // ranks) * (1 - _TOWER_SHARE) > memory_budget():
        _require_fit(size, "The weights take" if ranks == 1 else "A rank's share of the weights takes")


def _require_fit(size: int, subject: str) -> None:
    if size > memory_budget():
        raise ValueError(
            f"{subject} {format_size(size)}, more than the {format_size(memory_budget())} of memory that this device "
            f"can work with. {advise_on_memory(size + _REQUEST_BYTES)}"
        )
