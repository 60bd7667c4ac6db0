"""How fast experts come from the disk: at random places, in their own size, and on as many threads as a pass uses."""

import fcntl
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ...model.streaming.reads import READ_THREADS
from ...weights.checkpoint import is_of_experts
from ...weights.layout import Checkpoint
from .layers import RandomCheckpoint

_MOST_BYTES = 256 << 20


def measure_disk(checkpoint: Checkpoint, scratch: Path) -> float:
    """In GB/s, on a new file, since macOS would serve the model's own from its cache.

    It lies beside those, or in `scratch` if there are none or their folder is read-only.
    """
    tensors = [each for name, each in checkpoint.tensors.items() if is_of_experts(name) and name.endswith(".weight")]
    experts = checkpoint.config.text.num_experts
    random = np.random.default_rng(0)
    count = max(1, _MOST_BYTES * experts * len(tensors) // sum(each.nbytes for each in tensors))
    picks = [divmod(int(each), experts) for each in random.permutation(len(tensors) * experts)[:count]]
    sizes = [tensors[index].nbytes // experts for index, _ in picks]
    folder = tensors[0].file.resolve().parent
    is_beside = not isinstance(checkpoint, RandomCheckpoint) and os.access(folder, os.W_OK)
    with tempfile.TemporaryFile(dir=folder if is_beside else scratch, buffering=0) as file:
        _bypass_cache(file.fileno())  # on a Mac, so that what is written is not kept
        places = []
        for size in sizes:
            places.append((size, file.tell()))
            file.write(random.bytes(size))
        os.fsync(file.fileno())
        return _time_reads(file.fileno(), [places[index] for index in random.permutation(len(places))])


def _time_reads(descriptor: int, places: Sequence[tuple[int, int]]) -> float:
    """Each is a size and an offset."""
    _bypass_cache(descriptor)
    with ThreadPoolExecutor(READ_THREADS) as threads:
        began = time.monotonic()
        total = sum(threads.map(lambda place: len(os.pread(descriptor, *place)), places))
        return total / (time.monotonic() - began) / 1e9


def _bypass_cache(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    elif no_cache := getattr(fcntl, "F_NOCACHE", None):
        fcntl.fcntl(descriptor, no_cache, 1)
