"""`convert`: a checkpoint to a folder in mlx-community's layout, streamed tensor by tensor."""

import errno
import os
import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import mlx.core as mx

from ..config.checks import format_size, read_json_object, require_bool
from ..config.model import FORMAT_KEY, read_config
from ..device import choose_dtype, memory_budget
from .adapters import read_adapter
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES
from .hub import Download, locate, require_disk_space
from .layout import Checkpoint, open_checkpoint
from .plan import make_plan
from .quantization import Scheme, make_scheme
from .staging import staged_folder
from .writing import is_written_by_conversion, write_conversion


def convert(
    hf_path: str | os.PathLike[str],
    mlx_path: str | os.PathLike[str] = "mlx_model",
    *,
    quantize: bool = False,
    q_bits: int | None = None,
    q_group_size: int | None = None,
    q_mode: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    force: bool = False,
    adapter_path: str | os.PathLike[str] | None = None,
) -> Path:
    """Write `hf_path`, a folder or a Hub id, to the folder `mlx_path`. Progress and notes go to stderr.

    `quantize` gives the experts `q_bits` (4) in `q_mode` (affine), and the other text weights 8 bits. `dtype=None`
    keeps the source's type. `force` replaces an earlier conversion, once the new one is whole, and no other folder.
    `adapter_path` names a LoRA adapter to fuse into the weights.
    """
    require_bool("force", force)
    if not require_bool("quantize", quantize) and (q_bits, q_group_size, q_mode) != (None, None, None):
        raise ValueError("q_bits, q_group_size and q_mode apply only when quantizing. Add quantize=True (-q).")
    experts = make_scheme(q_mode, q_bits, q_group_size, "q_") if quantize else None
    chosen = None if dtype is None else choose_dtype(dtype)
    destination = Path(mlx_path).expanduser().resolve()
    _check_not_the_source(Path(hf_path).expanduser().resolve(), destination)

    with staged_folder(destination, partial(_check_replaceable, destination, force)) as folder:
        forecast = _Forecast(destination, experts, chosen)
        source = open_checkpoint(locate(hf_path, revision, forecast.before_download))
        plan = make_plan(source.config, source.schemes, experts, chosen or _stored_dtype(source))
        adapter = None if adapter_path is None else read_adapter(adapter_path, source)
        if adapter and (again := len(source.schemes.keys() & adapter.paths)):
            plan.notes.append(f"Fusing the adapter rounds {again} quantized matrices again.")
        forecast.check(plan.sizes)
        for note in plan.notes:
            print(note, file=sys.stderr)
        try:
            write_conversion(source, plan, adapter, folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                f"Cannot write {destination}: {error.strerror}. Free some disk space, or choose another disk."
            ) from None
    print(f"Wrote {format_size(sum(plan.sizes.values()))} to {destination}", file=sys.stderr)
    return Path(mlx_path).expanduser()


def _check_not_the_source(source: Path, destination: Path) -> None:
    # By identity, not by name: a Mac's disk ignores letter case.
    if destination.exists() and any(path.exists() and path.samefile(destination) for path in (source, *source.parents)):
        raise ValueError(f"The output folder {destination} holds the input. Choose another with mlx_path (--mlx-path).")


def _check_replaceable(destination: Path, force: bool) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{destination} is a file. Choose another folder with mlx_path (--mlx-path).")
    if destination.is_mount():
        raise FileExistsError(f"{destination} is a whole disk. Name a new folder on it with mlx_path (--mlx-path).")
    names = {path.name for path in destination.iterdir()} - {".DS_Store"}
    if not names:
        return
    if "config.json" not in names or FORMAT_KEY not in read_json_object(destination / "config.json"):
        raise FileExistsError(
            f"{destination} already exists and is not an earlier conversion, so even force (--force) leaves it alone. "
            "Choose another folder with mlx_path (--mlx-path)."
        )
    if not force:
        raise FileExistsError(f"{destination} already exists. Replace it with force=True (--force), or choose another.")
    if added := sorted(name for name in names if not is_written_by_conversion(name)):
        raise FileExistsError(
            f"{destination} also holds {', '.join(added)}, which would be lost. Move that away first."
        )


class _Forecast:
    """Refuses a result that the disk cannot hold, and warns once of one that this machine cannot run."""

    def __init__(self, destination: Path, experts: Scheme | None, dtype: mx.Dtype | None) -> None:
        self._destination, self._experts, self._dtype = destination, experts, dtype
        self._warned = False

    def before_download(self, download: Download) -> None:
        sizes: Mapping[str, int] = {"all": download.weight_bytes}
        if self._experts or self._dtype:
            sizes = make_plan(read_config(download.folder), {}, self._experts, self._dtype or mx.bfloat16).sizes
        same_disk = download.folder.stat().st_dev == self._destination.parent.stat().st_dev
        self.check(sizes, download.missing_bytes * same_disk)

    def check(self, sizes: Mapping[str, int], download_bytes: int = 0) -> None:
        text = sum(size for name, size in sizes.items() if not name.startswith(VISION_PREFIXES))
        if text > memory_budget() and not self._warned:
            self._warned = True
            advice = "a lower --q-bits with -q" if self._experts else "-q (quantize=True)"
            print(
                f"Warning: the result needs {format_size(text)} of memory, and this machine can work with "
                f"{format_size(memory_budget())}. To run it here, press Ctrl-C and convert with {advice}.",
                file=sys.stderr,
            )
        purpose = "the download and its conversion" if download_bytes else "the conversion"
        require_disk_space(self._destination, sum(sizes.values()) + download_bytes, purpose, "write to another disk")


def _stored_dtype(source: Checkpoint) -> mx.Dtype:
    counts = Counter(tensor.dtype for tensor in source.tensors.values() if tensor.dtype in FLOAT_TYPES)
    return choose_dtype(FLOAT_TYPES[counts.most_common(1)[0][0]])
