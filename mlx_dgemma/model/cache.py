"""The keys and values of a prefix, as a value: a pass makes a longer cache, and the one that it was given stays valid.

A layer's rows lie in blocks, which never change and which any caches may share, and after those in a buffer. A pass
writes its own rows into the buffer's spare capacity, so attention reads one array and nothing is copied. Kept rows are
never overwritten: only the longest cache of a buffer writes to it, and any other first moves to a new one.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx

from ..config.model import LayerConfig, TextConfig

# The most tokens in a global layer's block.
BLOCK_TOKENS = 2048
# A new buffer has this many spare rows: a canvas, or that many causal tokens.
SPARE_TOKENS = 256
# One that holds all of a global layer has more, since moving on from it copies more.
GROWTH_TOKENS = 1024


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

    def view(self, start: int | None, stop: int | None) -> "Block":
        """It keeps the whole block alive."""
        return Block(self.keys[:, :, start:stop], self.values[:, :, start:stop])

    def compact(self) -> "Block":
        return Block(*map(mx.contiguous, self))

    def split(self, tokens: int) -> list["Block"]:
        if self.tokens <= tokens:
            return [self]
        return [self.view(start, start + tokens) for start in range(0, self.tokens, tokens)]


def join(blocks: Sequence[Block]) -> Block:
    return Block(*(mx.concatenate(list(arrays), axis=2) for arrays in zip(*blocks, strict=True)))


def count_tokens(blocks: Sequence[Block]) -> int:
    return sum(block.tokens for block in blocks)


@dataclass(eq=False)
class Buffer:
    """The only holder of its arrays. MLX updates an array in place only then, and otherwise copies it silently."""

    rows: Block
    start: int  # the position of its first row
    kept: int  # the length of its longest cache
    last_written: Callable[[], mx.array | None] = lambda: None  # the keys that lie in the spare capacity

    def __post_init__(self) -> None:
        self.capacity = self.rows.tokens

    def takes(self, position: int, tokens: int) -> bool:
        return position == self.kept and position + tokens <= self.start + self.capacity

    def write(self, new: Block, tokens: int, window: int | None) -> Block:
        """After the kept rows. It returns the new rows, with those before them that the first may see."""
        self.last_written = weakref.ref(new.keys)
        # MLX takes an update of a whole array for that array, and this one may be a view of a larger one.
        if tokens == self.capacity:
            new = new.compact()
        (keys, values), first = self.rows, self.kept - self.start
        stop, seen = first + tokens, first - window + 1 if window and first >= window else 0
        keys[:, :, first:stop], values[:, :, first:stop] = new
        return Block(keys[:, :, seen:stop], values[:, :, seen:stop])

    def view(self, start: int, stop: int) -> Block:
        """By position in the text."""
        (keys, values), first, last = self.rows, max(0, start - self.start), stop - self.start
        return Block(keys[:, :, first:last], values[:, :, first:last])


@dataclass(eq=False)
class Cache:
    """A pass may move a cache's rows to new buffers, so a snapshot that threads share goes to a pass as a `cut`."""

    length: int
    layers: tuple[tuple[Block, ...], ...]  # a sliding layer has one block or a buffer, with its latest rows
    buffers: dict[int, Buffer] = field(default_factory=dict)  # by layer

    # How to lay out the rows that come. A longer cache inherits these, and no logit depends on them.
    # Whether a global layer moves all its rows into one buffer, which takes the memory for a copy of them.
    contiguous: bool = True
    expected: int = 0  # the length to size that buffer for
    lookback: int = 0  # how many rows a sliding layer keeps beyond its window, for `cut`

    @classmethod
    def empty(cls, config: TextConfig) -> "Cache":
        return cls(0, ((),) * len(config.layers))

    @property
    def arrays(self) -> list[mx.array]:
        """What to evaluate before the cache is kept, or handed to another thread."""
        blocks = [*(block for layer in self.layers for block in layer), *(each.rows for each in self.buffers.values())]
        return [array for block in blocks for array in block]

    def reserve(self, config: TextConfig, dtype: mx.Dtype, tokens: int) -> None:
        """Allocate or move buffers, so that a pass of `tokens` rows can write in place."""
        layers, buffers = list(self.layers), dict(self.buffers)
        for index, layer in enumerate(config.layers):
            if index in buffers and buffers[index].takes(self.length, tokens):
                continue
            if layer.window and (tokens > SPARE_TOKENS or self.lookback):
                continue  # a prefill's chunk replaces most of the window anyway
            moved, spare = self.held(layer, index), max(tokens, SPARE_TOKENS)
            if layer.window or self.contiguous:
                layers[index] = ()
                spare = spare if layer.window else max(0, self.expected - self.length) + max(tokens, GROWTH_TOKENS)
            else:
                blocks = [piece for block in moved for piece in block.split(BLOCK_TOKENS)]
                moved = [blocks.pop()] if blocks and blocks[-1].tokens + tokens <= BLOCK_TOKENS else []
                layers[index] = tuple(blocks)
            zeros = mx.broadcast_to(mx.array(0, dtype), (1, layer.kv_heads, spare, layer.head_dim))
            rows = join([*moved, Block(zeros, zeros)])
            buffers[index] = Buffer(rows, self.length - count_tokens(moved), self.length)
        self.layers, self.buffers = tuple(layers), buffers

    def held(self, layer: LayerConfig, index: int) -> list[Block]:
        """What the next row may see."""
        blocks, start = list(self.layers[index]), self.length - (layer.window - 1) if layer.window else 0
        if buffer := self.buffers.get(index):
            blocks.append(buffer.view(start, self.length))
        elif layer.window and blocks:
            blocks = [_last(blocks[0], layer.window - 1)]
        return [block for block in blocks if block.tokens]

    def followed_by(self, layer: LayerConfig, index: int, own: Block) -> list[Block]:
        """All that a pass's rows may see. The last block ends with their `own`."""
        buffer, tokens = self.buffers.get(index), own.keys.shape[2]
        if buffer and buffer.takes(self.length, tokens):
            return [*self.layers[index], buffer.write(own, tokens, layer.window)]
        return [join([*self.held(layer, index), own])]

    def extended(self, config: TextConfig, new: Sequence[Block], tokens: int) -> "Cache":
        """With the first `tokens` rows of each layer's `new` block."""
        layers, buffers, length = list(self.layers), {}, self.length + tokens
        for index, (layer, block) in enumerate(zip(config.layers, new, strict=True)):
            buffer = self.buffers.get(index)
            if buffer and buffer.last_written() is block.keys:
                buffer.kept, buffers[index] = max(buffer.kept, length), buffer
                continue
            held = [*(self.held(layer, index) if buffer else layers[index]), block.view(0, tokens)]
            if layer.window:
                held = [_last(join(held), layer.window - 1 + self.lookback).compact()]
            layers[index] = tuple(held)
        return replace(self, length=length, layers=tuple(layers), buffers=buffers)

    def snapshot(self, config: TextConfig, alike: "Cache") -> "Cache":
        """In blocks alone, so that no later pass touches it. It shares the full blocks of `alike`, a prefix of it."""
        layers = []
        for index, layer in enumerate(config.layers):
            blocks, buffer = self.layers[index], self.buffers.get(index)
            if buffer and layer.window:
                blocks = tuple(block.compact() for block in self.held(layer, index))
            elif buffer:
                shared = alike.layers[index]
                shared = shared[:-1] if shared and shared[-1].tokens < BLOCK_TOKENS else shared
                blocks = max(blocks, shared, key=count_tokens)
                rest = buffer.view(count_tokens(blocks), self.length)
                blocks += tuple(piece.compact() for piece in rest.split(BLOCK_TOKENS) if piece.tokens)
            layers.append(blocks)
        return Cache(self.length, tuple(layers))

    def lasting_blocks(self, config: TextConfig) -> list[Block]:
        """Those that it goes on sharing. Its next pass moves the others' rows to buffers."""
        layers = zip(config.layers, self.layers, strict=True)
        return [block for layer, blocks in layers if not (layer.window or self.contiguous) for block in blocks]

    def shortest_cut(self, config: TextConfig) -> int:
        """The least length for which a snapshot still has every row of the windows."""
        cuts = [0]
        for layer, blocks in zip(config.layers, self.layers, strict=True):
            if layer.window and (dropped := self.length - count_tokens(blocks)):
                cuts.append(dropped + layer.window - 1)
        return max(cuts)

    def cut(self, length: int) -> "Cache":
        """A snapshot's first `length` tokens. Under `shortest_cut`, only its global layers are whole."""
        layers = []
        for blocks in self.layers:
            kept, excess = list(blocks), self.length - length
            while kept and excess >= kept[-1].tokens:
                excess -= kept.pop().tokens
            layers.append((*kept[:-1], kept[-1].view(0, -excess)) if kept and excess else tuple(kept))
        return Cache(length, tuple(layers))


def continued(layer: LayerConfig, earlier: Sequence[Block], own: Block) -> list[Block]:
    """All that rows may see which follow others in one pass. `earlier` is what `followed_by` gave for those."""
    if layer.window:
        (window,) = earlier
        return [join([_last(window, layer.window - 1), own])]
    return [*earlier, own]


def distinct_bytes(caches: Iterable[Cache], others: Iterable[Block] = ()) -> int:
    """Of their blocks, and of `others`. One that is shared counts once."""
    blocks = [*(block for cache in caches for layer in cache.layers for block in layer), *others]
    return sum({id(block): block.nbytes for block in blocks}.values())


def _last(block: Block, tokens: int) -> Block:
    return block.view(max(0, block.tokens - tokens), None)
