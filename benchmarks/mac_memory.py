"""For Macs of each size: how much of the real model is resident, and the context that fits. Computed, with no weights.

The checkpoints have the real tensors' headers over a hole, and go through `load`.
"""

import json
import math
import struct
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import mlx.core as mx

import mlx_dgemma
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.engine.ledger import PassNeeds
from mlx_dgemma.system.macs import WORKING_SETS
from mlx_dgemma.text.tables import layout
from mlx_dgemma.weights.layout import build_trees, parameters_of
from mlx_dgemma.weights.plan import recipe_schemes
from mlx_dgemma.weights.quantization import Scheme, as_settings

from .shapes import REAL_VISION


def write_sparse_shard(path: Path, rows: Iterable[tuple[str, str, Sequence[int]]]) -> None:
    """A real header over a hole."""
    header, end = {}, 0
    for name, dtype, shape in rows:
        size = math.prod(shape) * {"BF16": 2, "U32": 4}[dtype]
        header[name], end = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}, end + size
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(8 + len(encoded) + end)


def write_hollow_checkpoint(folder: Path, bits: int) -> Path:
    """The real model, with experts of 4 or 8 bits, or with 16 in Google's BF16."""
    raw = FULL_SIZE_CONFIG | {"vision_config": REAL_VISION}
    config, experts = parse_config(raw), Scheme(64, bits, "affine")
    schemes = recipe_schemes(config, experts) if bits < 16 else {}
    tensors = parameters_of(*build_trees(config, schemes))
    rows = [(name, "U32" if array.dtype == mx.uint32 else "BF16", array.shape) for name, array in tensors.items()]
    write_sparse_shard(folder / "model.safetensors", rows)
    settings = {"quantization": as_settings(experts, schemes)} if schemes else {}
    (folder / "config.json").write_text(json.dumps(raw | settings))
    return folder


def describe(folder: Path, limit: int, resident_experts: float | None = None) -> list[str]:
    model, _ = mlx_dgemma.load(
        folder, dtype="float16", lazy=True, memory_gb=limit / 1e9, resident_experts=resident_experts
    )
    weights = model.weights
    try:
        weights.require_fit()
    except ValueError:
        return ["refused", "-", "-"]
    with_images = model.ledger.fitting_tokens(PassNeeds(256, with_vision=True))
    return [f"{weights.resident_share:.0%}", f"{model.context_length:,}", f"{with_images:,}"]


@click.command(help=__doc__)
def main() -> None:
    rows = [["Experts' bits", "Mac, GB", "Limit, GB", "Resident", "Context", "With images"]]
    for bits, macs in ((4, (8, 16, 18, 24, 32)), (8, (8, 16, 24, 32, 48)), (16, (8, 16, 24, 32, 64, 96))):
        with tempfile.TemporaryDirectory() as name:
            folder = write_hollow_checkpoint(Path(name), bits)
            for mac in macs:
                limit = WORKING_SETS[mac]
                rows.append([str(bits), str(mac), f"{limit / 1e9:.1f}", *describe(folder, limit)])
                if (bits, mac) == (4, 24):
                    rows.append(["4", "24, --resident-experts 1", rows[-1][2], *describe(folder, limit, 1)])
    print(layout(rows))


if __name__ == "__main__":
    main()
