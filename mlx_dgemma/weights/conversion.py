"""`convert`: a checkpoint in any published format to a folder for MLX, or back to one for transformers."""

import errno
import os
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..config.checks import format_size, read_json_object, require_bool
from ..config.model import FORMAT_KEY, read_config
from ..system.device import choose_dtype, memory_budget
from ..text.terminal import printable
from . import report
from .adapter_files import CONFIG_FILE, PEFT_FILE, find_adapter
from .adapters import Adapter, read_adapter
from .foreign.safetensors_source import SafetensorsSource
from .foreign.unreadable import refuse_unreadable
from .hub import find, nearest_folder, require_disk_space
from .layout import open_checkpoint
from .location import Location, foreign_format
from .peft_format import is_export, write_peft
from .plan import Plan, Wishes, make_plan
from .quantization import make_scheme
from .source import NativeSource, WeightSource
from .staging import staged_folder
from .writing import is_written_by_conversion, write_conversion

StrPath = str | os.PathLike[str]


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
    dequantize: bool = False,
    dry_run: bool = False,
    to_peft: bool = False,
) -> Path:
    """Write `hf_path` to the folder `mlx_path`. Progress, notes and the report go to stderr.

    The source is a folder, a GGUF file or a Hub id (`owner/name:Q4_K_M` picks a GGUF file), in BF16, FP8, NVFP4, GGUF
    or MLX's formats. Its quantization is kept unless `quantize` or `dequantize` is set.

    `quantize` gives the experts `q_bits` (4) in `q_mode` (affine, or the source's own where it is repacked), and the
    other text weights 8 bits. `dequantize` writes Google's layout for transformers, in bfloat16. `dtype=None` keeps the
    source's type. `force` replaces an earlier conversion, once the new one is whole, and no other folder.
    `adapter_path` names a LoRA adapter to fuse into the weights. `dry_run` prints sizes to stdout and writes nothing.

    With `to_peft` the model is only checked against: what is written is the adapter, in PEFT's format.
    """
    require_bool("force", force)
    wishes = _read_wishes(quantize, q_bits, q_group_size, q_mode, dtype, dequantize)
    destination = Path(mlx_path).expanduser().resolve()
    if require_bool("to_peft", to_peft):
        if adapter_path is None or wishes != Wishes() or dry_run:
            raise ValueError(
                "to_peft (--to-peft) writes the adapter of adapter_path (--adapter-path), and no weights. Give that, "
                "and leave out -q, --dequantize, --dtype and --dry-run."
            )
        _export_to_peft(read_adapter(adapter_path, open_source(find(hf_path, revision))), destination, force)
        return Path(mlx_path).expanduser()
    if require_bool("dry_run", dry_run):
        with tempfile.TemporaryDirectory() as scratch:
            _rehearse(find(hf_path, revision, Path(scratch)), destination, wishes, adapter_path, force)
        return Path(mlx_path).expanduser()

    location = find(hf_path, revision)
    _check_not_the_source(location, destination)
    source, plan, adapter = _prepare(location, wishes, adapter_path)
    with staged_folder(destination, partial(_check_replaceable, destination, force)) as folder:
        _say(*plan.notes, *_warn_of_memory(plan, wishes))
        local = location.download(partial(_require_disk_space, plan=plan, destination=destination))
        if local is not location:
            source, plan, adapter = _prepare(local, wishes, adapter_path)
        _require_disk_space(local, plan, destination)
        if adapter and adapter.base:
            adapter.warn_of_another_base({} if local.is_gguf else local.read_headers())
        try:
            errors = write_conversion(source, plan, adapter, folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                f"Cannot write {destination}: {error.strerror}. Free some disk space, or choose another disk."
            ) from None
    _say(
        f"Wrote {format_size(sum(plan.sizes.values()))} to {destination}, from {source.description}",
        report.describe_parts(plan, errors),
        report.describe_error(errors),
        *report.describe_use(plan, source.config),
    )
    return Path(mlx_path).expanduser()


def open_source(location: Location) -> WeightSource:
    if location.is_gguf:
        if find_spec("gguf") is None:
            raise OSError(
                "Reading GGUF needs the gguf package, which is not installed. Install the extra, with pip install "
                "'.[gguf]' in the project's folder."
            )
        from .foreign.gguf_source import GgufSource

        return GgufSource(location)
    read_config(location.folder)  # its faults explain more than those of the shards
    tensors = location.read_headers()
    if foreign_format(tensors):
        refuse_unreadable(location.name, location.folder, tensors)
        return SafetensorsSource(location.folder, tensors)
    return NativeSource(open_checkpoint(location.folder, tensors))


def _read_wishes(
    quantize: bool, bits: int | None, group_size: int | None, mode: str | None, dtype: str | None, dequantize: bool
) -> Wishes:
    if not require_bool("quantize", quantize) and (bits, group_size, mode) != (None, None, None):
        raise ValueError("q_bits, q_group_size and q_mode apply only when quantizing. Add quantize=True (-q).")
    if require_bool("dequantize", dequantize) and quantize:
        raise ValueError("quantize (-q) and dequantize (--dequantize) are opposites. Leave one out.")
    return Wishes(
        experts=make_scheme(mode, bits, group_size, "q_") if quantize else None,
        mode=mode,
        group_size=group_size,
        dtype=None if dtype is None else choose_dtype(dtype),
        dequantize=dequantize,
    )


def _prepare(
    location: Location, wishes: Wishes, adapter_path: StrPath | None
) -> tuple[WeightSource, Plan, Adapter | None]:
    source = open_source(location)
    adapter = None if adapter_path is None else read_adapter(adapter_path, source)
    if adapter:
        adapter.require_fusable()
    return source, make_plan(source, wishes, adapter.paths if adapter else ()), adapter


def _rehearse(location: Location, destination: Path, wishes: Wishes, adapter_path: StrPath | None, force: bool) -> None:
    source, plan, _ = _prepare(location, wishes, adapter_path)
    lines = [
        f"Source: {format_size(location.weight_bytes)} of {source.description}",
        *plan.notes,
        f"Would write {format_size(sum(plan.sizes.values()))} to {destination}",
        report.describe_parts(plan),
        *report.describe_use(plan, source.config),
    ]
    try:
        _check_not_the_source(location, destination)
        _check_replaceable(destination, force)
        _require_disk_space(location, plan, destination)
    except (ValueError, OSError) as refusal:
        lines.append(f"A real run would be refused: {refusal}")
    print(printable("\n".join(lines)))


def _export_to_peft(adapter: Adapter, destination: Path, force: bool) -> None:
    if find_adapter(adapter.file).is_peft:
        raise ValueError(f"{adapter.file.parent} is in PEFT's format already. Use it as it is.")
    with staged_folder(destination, partial(_check_replaceable, destination, force, to_peft=True)) as folder:
        write_peft(adapter.updates, folder)
    _say(
        f"Wrote {destination}. Load it with: peft.PeftModel.from_pretrained(model, {str(destination)!r})",
        "Do not merge it there: the two passes share their weights, so PEFT would add each update twice.",
    )


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def _check_not_the_source(location: Location, destination: Path) -> None:
    homes = {path.resolve() for path in (location.folder, *(location.folder / name for name in location.weights))}
    around = {each for home in homes for each in (home, *home.parents)}
    # By identity, not by name: a Mac's disk ignores letter case.
    if destination.exists() and any(path.exists() and path.samefile(destination) for path in around):
        raise ValueError(f"The output folder {destination} holds the input. Choose another with mlx_path (--mlx-path).")


def _check_replaceable(destination: Path, force: bool, to_peft: bool = False) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{destination} is a file. Choose another folder with mlx_path (--mlx-path).")
    if destination.is_mount():
        raise FileExistsError(f"{destination} is a whole disk. Name a new folder on it with mlx_path (--mlx-path).")
    names = {path.name for path in destination.iterdir()} - {".DS_Store"}
    if not names:
        return
    if to_peft:
        is_ours, added = is_export(destination), names - {CONFIG_FILE, PEFT_FILE}
    else:
        is_ours = "config.json" in names and FORMAT_KEY in read_json_object(destination / "config.json")
        added = {name for name in names if not is_written_by_conversion(name)}
    if not is_ours:
        raise FileExistsError(
            f"{destination} already exists and is not an earlier conversion, so even force (--force) leaves it alone. "
            "Choose another folder with mlx_path (--mlx-path)."
        )
    if not force:
        raise FileExistsError(f"{destination} already exists. Replace it with force=True (--force), or choose another.")
    if added:
        raise FileExistsError(
            f"{destination} also holds {', '.join(sorted(added))}, which would be lost. Move that away first."
        )


def _warn_of_memory(plan: Plan, wishes: Wishes) -> list[str]:
    if plan.for_transformers or report.text_bytes(plan) <= memory_budget():
        return []
    warning = (
        f"Warning: the result needs {format_size(report.text_bytes(plan))} of memory, and this machine can work with "
        f"{format_size(memory_budget())}. Here it would read experts from disk, which is slower."
    )
    return [warning if wishes.experts else f"{warning} For a smaller one, press Ctrl-C and convert with -q."]


def _require_disk_space(location: Location, plan: Plan, destination: Path) -> None:
    same_disk = nearest_folder(location.folder).stat().st_dev == nearest_folder(destination).stat().st_dev
    download = location.missing_bytes if same_disk else 0
    purpose = "the download and its conversion" if download else "the conversion"
    require_disk_space(destination, sum(plan.sizes.values()) + download, purpose, "write to another disk")
