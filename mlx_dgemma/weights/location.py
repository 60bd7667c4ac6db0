"""Where a model's files are, and whether their format needs converting."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NoReturn

from ..config.model import read_config
from .checkpoint import INDEX_FILE, Tensor, by_model_name, files_in, read_index, read_shard_header, shards_in
from .foreign import gguf_files
from .foreign.unreadable import refuse_unreadable

_FOREIGN_NAMES = {
    "NVFP4": re.compile(r"\.weight_(scale_2|global_scale)$"),
    "FP8": re.compile(r"\.weight_scale$"),
    "separate experts": re.compile(r"\.experts\.\d+\.\w+\.weight(_packed)?$"),
}


@dataclass(frozen=True, kw_only=True)
class Location:
    """A model that is on this machine. `hub.HubLocation` is one that may not be."""

    name: str  # as the user gave it
    revision: str | None = None
    folder: Path
    weights: list[str]  # the names of the safetensors shards, or of one GGUF model's parts
    is_gguf: bool = False
    missing_bytes: int = 0  # still to download

    def size(self, name: str) -> int:
        if not (self.folder / name).is_file():
            raise self.missing_part(name)
        return (self.folder / name).stat().st_size

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """A file's content and its size."""
        size = self.size(name)
        with (self.folder / name).open("rb") as file:
            yield file, size

    def read_shard_header(self, name: str) -> list[Tensor]:
        return read_shard_header(self.folder / name)

    def download(self, check: Callable[["Location"], None] | None = None) -> "Location":
        """`check` may raise to refuse the weights before they are fetched."""
        return self

    def missing_part(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(f"{name} is missing from {self.name}. Fetch every file of the model into one folder.")

    @property
    def weight_bytes(self) -> int:
        return sum(map(self.size, self.weights))

    def read_headers(self) -> dict[str, Tensor]:
        return by_model_name(self.folder, [self.read_shard_header(name) for name in self.weights])

    def refuse_if_foreign(self) -> None:
        if self.is_gguf:
            self._advise_conversion("GGUF", gguf_files.model_name(Path(self.weights[0]).name))
        names: Collection[str] = ()
        if (self.folder / INDEX_FILE).is_file():
            names = read_index(self.folder)
        elif self.weights:
            names = self.read_headers()
        if form := foreign_format(names):
            read_config(self.folder)  # converting would not help another architecture
            refuse_unreadable(self.name, self.folder, names)
            is_hub_id = not Path(self.name).expanduser().exists()
            self._advise_conversion(form, Path(self.name).name if is_hub_id else self.folder.resolve().name)

    def _advise_conversion(self, form: str, stem: str) -> NoReturn:
        revision = [] if self.revision is None else ["--revision", self.revision]
        command = ["mlx-dgemma", "convert", "--hf-path", self.name, *revision, "--mlx-path", f"{stem}-mlx"]
        raise ValueError(
            f"{self.name} is in another library's format ({form}). Convert it once, then use the new folder:\n"
            f"  {shlex.join(command)}"
        )


def foreign_format(names: Collection[str]) -> str | None:
    """The format of another library, if any. It goes by tensor names, since the config may not name it."""
    return next((form for form, pattern in _FOREIGN_NAMES.items() if any(map(pattern.search, names))), None)


def in_folder(name: str, folder: Path, tag: str | None = None, revision: str | None = None) -> Location:
    """Safetensors come before GGUF files, unless a `tag` picks one of those."""
    shards = [] if tag else shards_in(folder)
    if not any((folder / shard).exists() for shard in shards):
        files = files_in(folder)
        if tag or gguf_files.models_among(files):
            parts = gguf_files.choose(name.removesuffix(f":{tag}"), files, tag)
            return Location(name=name, revision=revision, folder=folder, weights=parts, is_gguf=True)
    return Location(name=name, revision=revision, folder=folder, weights=shards)


def of_file(name: str, path: Path) -> Location:
    if gguf_files.is_gguf(path):
        return Location(name=name, folder=path.parent, weights=gguf_files.parts_of(path.name), is_gguf=True)
    if path.suffix == ".safetensors" and path.name in (location := in_folder(name, path.parent)).weights:
        return location
    raise NotADirectoryError(
        f"{path} is a file, but no GGUF file. Give the folder that holds config.json and the model*.safetensors files."
    )
