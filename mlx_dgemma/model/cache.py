"""The keys and values of a prefix, as an immutable value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from ..config.model import LayerConfig, TextConfig

# A global layer's last block is copied to take new tokens while it stays within this; after that it is only shared.
BLOCK_TOKENS = 1024


class Block(NamedTuple):
    """Both arrays are [1, kv_heads, tokens, head_dim], or a stack of them in training. The keys are already rotated."""

    keys: mx.array
    values: mx.array

    @property
    def tokens(self) -> int:
        return self.keys.shape[2]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


def join(blocks: Sequence[Block]) -> Block:
    return Block(*(mx.concatenate(list(arrays), axis=2) for arrays in zip(*blocks, strict=True)))


@dataclass(frozen=True, eq=False)
class Cache:
    """Per layer, its blocks in order. A sliding layer has at most one, with the last `window - 1` tokens."""

    length: int
    layers: tuple[tuple[Block, ...], ...]

    @classmethod
    def empty(cls, config: TextConfig) -> "Cache":
        return cls(0, ((),) * len(config.layers))

    @property
    def arrays(self) -> list[mx.array]:
        """What to evaluate before the cache is kept, or handed to another thread."""
        return [array for layer in self.layers for block in layer for array in block]

    def extended(self, config: TextConfig, new: Sequence[Block]) -> "Cache":
        layers = zip(config.layers, self.layers, new, strict=True)
        return Cache(self.length + new[0].tokens, tuple(append(*layer) for layer in layers))


def append(layer: LayerConfig, held: tuple[Block, ...], new: Block) -> tuple[Block, ...]:
    if layer.window is not None:
        whole = join([*held, new])
        start = max(0, whole.tokens - (layer.window - 1))
        return (_compact(whole, start),) if start < whole.tokens else ()
    if held and held[-1].tokens + new.tokens <= BLOCK_TOKENS:
        return (*held[:-1], join([held[-1], new]))
    return (*held, _compact(new, 0))


def _compact(block: Block, start: int) -> Block:
    # A bare slice would keep its whole parent alive.
    return Block(*(mx.contiguous(array[:, :, start:]) for array in block))
