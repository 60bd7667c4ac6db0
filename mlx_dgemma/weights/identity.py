"""Fingerprints of a checkpoint and of an adapter, from their files and without MLX. Where they lie makes no difference.

Stored files hold these fingerprints, so they must not change.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..config.checks import read_json_object
from ..config.model import FORMAT_KEY
from .adapter_files import find_adapter
from .checkpoint import SIDE_FILES, Tensor, read_headers

_WHOLE_BYTES = 1 << 16
_RUN_BYTES, _FEWEST_RUNS, _MOST_RUNS, _BYTES_PER_RUN = 4096, 4, 16, 1 << 22
# What an adapter's config says of its base model, which may be a path.
_BASE_KEYS = (FORMAT_KEY, "model", "base_model_name_or_path")


def identify_checkpoint(folder: Path) -> str:
    """Of all that decides its replies: the config, the weights, the tokenizer and the template."""
    config = json.dumps(read_json_object(folder / "config.json"), sort_keys=True)
    return digest(
        part.encode() for part in (config, identify_weights(read_headers(folder)), identify_side_files(folder))
    )


def identify_weights(tensors: Mapping[str, Tensor]) -> str:
    """Of a sample of every tensor. Training changes a matrix all over, so that shows; an edit of a few rows may not."""
    return digest(part for name in sorted(tensors) for part in _sample(name, tensors[name]))


def identify_side_files(folder: Path) -> str:
    return digest(name.encode() + _file_digest(folder / name) for name in SIDE_FILES if (folder / name).is_file())


def identify_adapter(path: str | os.PathLike[str]) -> str:
    """Of its settings and all of its weights."""
    files = find_adapter(path)
    settings = {key: value for key, value in files.config.items() if key not in _BASE_KEYS}
    return digest([json.dumps(settings, sort_keys=True).encode(), _file_digest(files.weights)])


def join_fingerprints(checkpoint: str, adapter: str | None) -> str:
    return f"{checkpoint}+{adapter}" if adapter else checkpoint


def digest(parts: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:16]


def _sample(name: str, tensor: Tensor) -> Iterator[bytes]:
    """All of a small tensor, and evenly spaced runs of a large one, from its first byte to its last."""
    yield json.dumps([name, tensor.dtype, tensor.shape]).encode()
    with tensor.file.open("rb", buffering=0) as file:
        if tensor.nbytes <= _WHOLE_BYTES:
            yield os.pread(file.fileno(), tensor.nbytes, tensor.offset)
            return
        runs = min(max(tensor.nbytes // _BYTES_PER_RUN, _FEWEST_RUNS), _MOST_RUNS)
        for run in range(runs):
            yield os.pread(file.fileno(), _RUN_BYTES, tensor.offset + (tensor.nbytes - _RUN_BYTES) * run // (runs - 1))


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
