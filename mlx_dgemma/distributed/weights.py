"""Reading one rank's share of a checkpoint, without ever holding the rest."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..weights.checkpoint import FLOAT_TYPES, mapped_bytes
from ..weights.factors import Update
from ..weights.loading import CheckpointWeights, OpenedModel, require_share_fits
from .ranks import Ranks
from .shares import INPUTS, Share

_STORED_TYPES = FLOAT_TYPES | {"U32": "uint32", "U8": "uint8"}


class SharedWeights(CheckpointWeights):
    def __init__(self, opened: OpenedModel, ranks: Ranks) -> None:
        checkpoint = opened.checkpoint
        groups = {path: scheme.group_size for path, scheme in checkpoint.schemes.items()}
        self._shares = [Share(checkpoint.config.text, groups, index, ranks.count) for index in range(ranks.count)]
        self._share = self._shares[ranks.index]
        self.least_memory: int | None = None  # among the ranks, once they have settled it
        config = replace(checkpoint.config, text=self._share.config)
        super().__init__(checkpoint, opened.dtype, opened.adapter, config, ranks, opened.memory)

    def memory_limit(self) -> int:
        return self.least_memory or super().memory_limit()

    def require_fit(self) -> None:
        require_share_fits(self.text_bytes, self.memory)

    def _held_of(self, sizes: dict[str, int]) -> int:
        """The largest share's, so that every rank plans alike."""
        return max(share.held_of(sizes) for share in self._shares)

    def _read(self, name: str) -> mx.array:
        if (cut := self._share.cut(name)) is None:
            return super()._read(name)
        tensor = self._checkpoint.tensors[name]
        stored: Any = mapped_bytes(tensor).reshape(*tensor.shape[:-1], -1)  # in bytes, since numpy has no bfloat16
        own = np.concatenate([stored[index] for index in cut.slices(stored.shape)], axis=cut.axis)
        return mx.array(own).view(getattr(mx, _STORED_TYPES[tensor.dtype]))

    def _own_update(self, path: str, update: Update) -> Update:
        """An adapter is small, so it is read whole. Its factors are stored transposed."""
        if (cut := self._share.cut(f"{path}.weight")) is None:
            return update
        (part,) = cut.parts
        a, b = update.a, update.b
        a, b = (a[part.start : part.stop], b) if cut.axis == INPUTS else (a, b[:, part.start : part.stop])
        mx.eval(own := update._replace(a=mx.contiguous(a), b=mx.contiguous(b)))
        return own
