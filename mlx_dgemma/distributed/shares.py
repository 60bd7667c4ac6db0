"""Which part of each matrix a rank holds: some of attention's heads, and some of the inner width of every MLP.

The first product of each keeps some of its outputs and the second the same of its inputs, so the ranks' results add up
to the whole. Every expert is divided, which keeps the load even whatever the router chooses.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..config.model import LayerConfig, TextConfig

# Metal's quickest products want widths that are multiples of this.
_TILE = 64
OUTPUTS, INPUTS = -2, -1


class Cut(NamedTuple):
    """Parts of one axis, which lie side by side in a rank's own array."""

    axis: int
    parts: Sequence[range]
    length: int  # of the whole axis

    def slices(self, shape: Sequence[int]) -> list[Any]:
        """Indices into an array whose axis may count in other units, as packed codes and scales do."""
        size, after = shape[self.axis], (slice(None),) * (-1 - self.axis)
        return [
            (..., slice(part.start * size // self.length, part.stop * size // self.length), *after)
            for part in self.parts
        ]


class Share:
    """`groups` has the quantization group of each module that has one."""

    def __init__(self, config: TextConfig, groups: Mapping[str, int], index: int, count: int) -> None:
        self._groups, self.index, self.count = groups, index, count
        heads = config.num_attention_heads
        if heads % count or any(layer.kv_heads % count and count % layer.kv_heads for layer in config.layers):
            keys = " or ".join(map(str, sorted({layer.kv_heads for layer in config.layers})))
            raise ValueError(
                f"{count} ranks cannot share {heads} attention heads with {keys} key heads evenly. Use a number that "
                "divides the heads, such as 2 or 4."
            )
        # A key head that several ranks' queries need is held by each of them.
        layers = tuple(replace(layer, kv_heads=max(1, layer.kv_heads // count)) for layer in config.layers)
        self.config = replace(config, num_attention_heads=heads // count, layers=layers)
        self._cuts: dict[str, Cut] = {}
        for number, layer in enumerate(config.layers if count > 1 else ()):
            path = f"model.decoder.layers.{number}"
            self._cut_attention(f"{path}.self_attn", layer, heads)
            self._cut_mlp(f"{path}.mlp", config.intermediate_size, number + 1, {"gate_proj": 1, "up_proj": 1})
            self._cut_mlp(f"{path}.experts", config.moe_intermediate_size, number, {"gate_up_proj": 2})

    def cut(self, name: str) -> Cut | None:
        """Of a checkpoint's tensor. None for one that every rank holds whole."""
        path, _, kind = name.rpartition(".")
        return self._cuts.get(path) if kind in ("weight", "scales", "biases") else None

    def held_of(self, sizes: Mapping[str, int]) -> int:
        """Of the whole tensors' bytes, by name."""
        cuts = ((size, self.cut(name)) for name, size in sizes.items())
        return sum(size * sum(map(len, cut.parts)) // cut.length if cut else size for size, cut in cuts)

    def _cut_attention(self, path: str, layer: LayerConfig, heads: int) -> None:
        def of_heads(total: int) -> Cut:
            first, own = self.index * total // self.count, max(1, total // self.count)
            return Cut(OUTPUTS, [range(first * layer.head_dim, (first + own) * layer.head_dim)], total * layer.head_dim)

        queries = self._cuts[f"{path}.q_proj"] = of_heads(heads)
        self._cuts[f"{path}.k_proj"] = self._cuts[f"{path}.v_proj"] = of_heads(layer.kv_heads)
        self._cuts[f"{path}.o_proj"] = queries._replace(axis=INPUTS)
        if len(queries.parts[0]) % self._groups.get(f"{path}.o_proj", 1):
            raise self._too_narrow(f"{path}.o_proj")

    def _cut_mlp(self, path: str, width: int, turn: int, first_products: Mapping[str, int]) -> None:
        """In whole groups. Where those do not divide evenly, the ranks take `turn`s at having one more."""
        group = self._groups.get(f"{path}.down_proj", 1)
        units = (unit for unit in (math.lcm(_TILE, group), group) if width % unit == 0 and width // unit >= self.count)
        if (unit := next(units, None)) is None:
            raise self._too_narrow(f"{path}.down_proj")
        fewest, spare = divmod(width // unit, self.count)
        sizes = [unit * (fewest + 1 if (rank + turn) % self.count < spare else fewest) for rank in range(self.count)]
        start, stop = sum(sizes[: self.index]), sum(sizes[: self.index + 1])
        self._cuts[f"{path}.down_proj"] = Cut(INPUTS, [range(start, stop)], width)
        for name, fused in first_products.items():
            parts = [range(start + each * width, stop + each * width) for each in range(fused)]
            self._cuts[f"{path}.{name}"] = Cut(OUTPUTS, parts, fused * width)

    def _too_narrow(self, path: str) -> ValueError:
        return ValueError(
            f"{path} is too narrow to divide among {self.count} ranks in whole quantization groups. Use fewer ranks, "
            "or convert the model with a smaller --q-group-size."
        )
