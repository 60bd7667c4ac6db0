"""Which files of a folder or a repository make up one GGUF model. This goes by names, and needs no extra."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath

MAGIC = b"GGUF"

_PART = re.compile(r"(?P<model>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|(?:MX|NV)FP4\w*))(?=$|[-./])", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def models_among(names: Collection[str]) -> dict[str, str]:
    """Each model's name, with one of its files."""
    return {model_name(name): name for name in sorted(names) if _is_model(PurePosixPath(name).name.lower())}


def _is_model(file: str) -> bool:
    """Not a vision tower, calibration data, or what macOS leaves beside a file on other systems' disks."""
    is_calibration = "imatrix" in file and not _TAG.search(file)
    return file.endswith(".gguf") and not ("mmproj" in file or is_calibration or file.startswith("._"))


def model_name(file: str) -> str:
    return part["model"] if (part := _PART.fullmatch(file)) else re.sub(r"(?i)\.gguf$", "", file)


def parts_of(file: str) -> list[str]:
    """All the files of a split model, from any one of them."""
    if not (part := _PART.fullmatch(file)) or not 1 <= int(part["number"]) <= int(part["count"]):
        return [file]
    count = part["count"]
    return [f"{part['model']}-{number:05d}-of-{count}{part['suffix']}" for number in range(1, int(count) + 1)]


def choose(place: str, names: Collection[str], tag: str | None) -> list[str]:
    """The files of the one model that `tag` picks: a quantization, such as Q4_K_M, or a file's name."""
    if not (models := models_among(names)):
        raise FileNotFoundError(f"{place} has no GGUF model for :{tag} to pick. Leave that out, or correct the name.")
    tags = {name: found[-1] if (found := _TAG.findall(name)) else name for name in models}
    wanted = None if tag is None else model_name(tag).lower()
    chosen = [
        name for name in models if wanted in (None, tags[name].lower(), name.lower(), PurePosixPath(name).name.lower())
    ]
    if len(chosen) == 1:
        return parts_of(models[chosen[0]])
    folded = [each.lower() for each in tags.values()]
    options = [tags[name] if folded.count(tags[name].lower()) == 1 else name for name in chosen or models]
    example = next((each for each in options if each.upper() == "Q4_K_M"), options[0])
    problem = "several GGUF models" if chosen else f"no GGUF model {tag}, only"
    raise (ValueError if chosen else FileNotFoundError)(
        f"{place} has {problem}: {', '.join(options)}. Pick one, as in: "
        f"mlx-dgemma convert --hf-path {shlex.quote(f'{place}:{example}')}"
    )
