"""A prompt cache as one safetensors file. docs/prompt-cache.md specifies it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ...config.model import FORMAT_KEY, TextConfig
from ...model.cache import Block, Cache, count_tokens, distinct_bytes
from ...model.fingerprint import adapter_fingerprint, fingerprint, tower_fingerprint
from ...system.device import dtype_name
from ...system.files import replacing
from ...system.versioned import Format
from ...weights.loading import Weights
from .prefix import Prefix
from .snapshots import Snapshots

_REMEDY = "Name another file. Without one, the prompts are simply read again."
FORMAT = Format("mlx-dgemma prompt cache", 1, _REMEDY)


@dataclass(frozen=True)
class _StoredImage:
    start: int
    stop: int
    digest: str


@dataclass(frozen=True)
class _Snapshot:
    history: int
    images: list[_StoredImage]
    layers: list[list[int]]  # the numbers of each layer's blocks
    checksum: str


@dataclass(frozen=True)
class _Contents:
    dtype: str
    weights: str
    adapter: str | None
    tower: str | None  # where a snapshot has images
    snapshots: list[_Snapshot]  # the least recently used first


def save(snapshots: Snapshots, file: Path, weights: Weights) -> None:
    weights.ensure_read()
    network = weights.network
    own = {prefix: cache for prefix, cache in snapshots.copy().items() if prefix.owner is network.identity}
    numbers: dict[int, int] = {}
    arrays, described = {}, []
    for index, (prefix, cache) in enumerate(own.items()):
        tokens = arrays[f"tokens.{index}"] = mx.array(prefix.tokens, mx.int32)
        for block in (block for layer in cache.layers for block in layer):
            number = numbers.setdefault(id(block), len(numbers))
            arrays[f"keys.{number}"], arrays[f"values.{number}"] = block
        images = [_StoredImage(start, stop, digest.hex()) for start, stop, digest in prefix.images]
        layers = [[numbers[id(block)] for block in layer] for layer in cache.layers]
        described.append(_Snapshot(prefix.history, images, layers, fingerprint([tokens, *cache.arrays])))
    tower = tower_fingerprint(network) if any(prefix.images for prefix in own) else None
    contents = _Contents(
        dtype_name(network.dtype), weights.network_fingerprint(), adapter_fingerprint(network), tower, described
    )
    with replacing(file, private=True) as partial:
        try:
            with partial.open("wb") as output:  # given a name, MLX would add its own suffix
                mx.save_safetensors(output, arrays, {FORMAT_KEY: FORMAT.dump(contents)})
        except (OSError, RuntimeError) as error:
            raise OSError(f"Cannot write {file} ({error}). Check its folder, and the disk's free space.") from None


def load(snapshots: Snapshots, file: Path, weights: Weights) -> None:
    network, file = weights.network, file.expanduser()
    contents, arrays = _open(file)
    weights.ensure_read()
    _require_same_model(file, contents, weights)
    limit = min(snapshots.max_bytes, weights.memory_limit() - weights.least_bytes() - weights.lendable_bytes)
    blocks: dict[int, Block] = {}
    kept: dict[Prefix, Cache] = {}
    try:
        for index, stored in reversed(list(enumerate(contents.snapshots))):
            for number in {number for layer in stored.layers for number in layer} - blocks.keys():
                blocks[number] = Block(arrays[f"keys.{number}"], arrays[f"values.{number}"])
            tokens = arrays[f"tokens.{index}"]
            cache = Cache(tokens.size, tuple(tuple(blocks[number] for number in layer) for layer in stored.layers))
            if distinct_bytes([*kept.values(), cache]) > limit:
                continue
            mx.eval(tokens, cache.arrays)
            if fingerprint([tokens, *cache.arrays]) != stored.checksum or not _is_whole(cache, network.config.text):
                raise ValueError("a snapshot differs from what was written")
            images = tuple((each.start, each.stop, bytes.fromhex(each.digest)) for each in stored.images)
            kept[Prefix(network.identity, np.array(tokens), images, stored.history)] = cache
    except KeyError as error:
        raise FORMAT.damaged(file, f"it lacks {error}") from None
    except (RuntimeError, ValueError) as error:
        raise FORMAT.damaged(file, str(error)) from None
    snapshots.replace(dict(reversed(kept.items())))


def _open(file: Path) -> tuple[_Contents, dict[str, mx.array]]:
    """The arrays are not read yet."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Give one that PromptCache.save wrote.")
    try:
        loaded: Any = mx.load(str(file), format="safetensors", return_metadata=True)
    except (RuntimeError, ValueError, IndexError):
        raise ValueError(f"{file} is not an {FORMAT.name}, or it is cut off or unreadable. {_REMEDY}") from None
    arrays, metadata = loaded
    return FORMAT.load(_Contents, metadata.get(FORMAT_KEY, "null"), file), arrays


def _require_same_model(file: Path, contents: _Contents, weights: Weights) -> None:
    network = weights.network
    if contents.dtype != dtype_name(network.dtype):
        cause = f"in the type {contents.dtype}, and this model runs in {dtype_name(network.dtype)}"
    elif contents.weights != weights.network_fingerprint():
        cause = "with other weights than this model's, or over another number of ranks"
    elif contents.adapter != (adapter := adapter_fingerprint(network)):
        theirs = "no adapter" if contents.adapter is None else "another adapter" if adapter else "an adapter"
        cause = f"with {theirs}, and this model has {'its own' if adapter else 'none'}"
    elif contents.tower is not None and contents.tower != tower_fingerprint(network):
        cause = "with other weights than those of this model's vision tower"
    else:
        return
    raise ValueError(f"{file} was saved {cause}. Load the model as it was then, or name another file.")


def _is_whole(cache: Cache, config: TextConfig) -> bool:
    return all(
        min(cache.length, layer.window - 1 if layer.window else cache.length) <= count_tokens(blocks) <= cache.length
        and (not layer.window or len(blocks) <= 1)
        for layer, blocks in zip(config.layers, cache.layers, strict=True)
    )
