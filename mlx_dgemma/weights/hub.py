"""Resolves a folder, a file or a Hub id to files on disk. Only the files that a model needs are fetched."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from ..config.checks import format_size
from ..config.model import read_config
from .checkpoint import INDEX_FILE, SIDE_FILES, Tensor, as_tensor, check_quantization_config, damaged_shard, shard_names
from .foreign import gguf_files
from .location import Location, in_folder, of_file

DEMO_FOLDER = Path(__file__).with_name("demo_model")
_DISK_REMEDY = "set HF_HOME to a folder on a larger disk"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A Hub that stays silent for this long counts as unreachable, and the cache answers.
_DEFAULT_TIMEOUT = 10
_HEADER_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True, kw_only=True)
class HubLocation(Location):
    """A model whose weights are still to download. Tensor headers come by range requests, without usable offsets."""

    repo: str
    commit: str
    sizes: Mapping[str, int]
    wanted: list[str]  # the files to download

    def size(self, name: str) -> int:
        if name not in self.sizes:
            raise self.missing_part(name)
        return self.sizes[name]

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        from huggingface_hub import HfFileSystem

        size, hub = self.size(name), HfFileSystem(skip_instance_cache=True)
        with (
            _translating_errors(self.repo, self.revision),
            hub.open(f"{self.repo}/{name}", revision=self.commit, block_size=_HEADER_BLOCK_BYTES, size=size) as file,
        ):
            yield file, size

    def read_shard_header(self, name: str) -> list[Tensor]:
        from huggingface_hub import HfApi, errors

        size, place = self.size(name), f"{name} of {self.repo}"
        with _translating_errors(self.repo, self.revision):
            try:
                entries = HfApi().parse_safetensors_file_metadata(self.repo, name, revision=self.commit).tensors
            except errors.SafetensorsParsingError as error:
                raise damaged_shard(place, error) from None
        tensors = [as_tensor(self.folder / name, key, asdict(entry), 0) for key, entry in entries.items()]
        if any(tensor.offset + tensor.nbytes > size for tensor in tensors):
            raise damaged_shard(place, "its header claims more than the file holds")
        return tensors

    def download(self) -> Location:
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.utils import tqdm

        require_disk_space(self.folder, self.missing_bytes, f"downloading {self.name}", _DISK_REMEDY)
        size = format_size(self.missing_bytes)
        print(f"Downloading {self.name} ({size}) to {constants.HF_HUB_CACHE}", file=sys.stderr)
        # Offline use needs one download by the revision's name, to store its ref. For shards, config.json was that.
        folder, revision = self.folder, self.revision if self.is_gguf else self.commit
        # One at a time and on this thread, where Ctrl-C arrives: snapshot_download would wait for its threads.
        with tqdm([name for name in self.wanted if name in self.sizes], desc="Files", unit="file") as names:
            for name in names:
                with _translating_errors(self.repo, self.revision, transferring=name):
                    folder = Path(hf_hub_download(self.repo, name, revision=revision)).parents[name.count("/")]
        return Location(name=self.name, folder=folder, weights=self.weights, is_gguf=self.is_gguf)


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    before_download: Callable[[Location], None] | None = None,
) -> Path:
    """The folder of a model that needs no conversion. `before_download` may raise to refuse its weights."""
    location = find(source, revision)
    location.refuse_if_foreign()
    if location.missing_bytes:
        check_quantization_config(location.folder)
        if before_download:
            before_download(location)
    return location.download().folder


def find(source: str | os.PathLike[str], revision: str | None = None, scratch: Path | None = None) -> Location:
    """Fetches no weights. What it does fetch goes to `scratch` if that is given, and else to the Hub's cache."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"The model must be a folder or a Hub id, not {type(source).__name__}.")
    name = place = os.fspath(source)
    tag = None
    if ":" in name.rstrip(":") and not Path(name).expanduser().exists():
        place, _, tag = name.rpartition(":")
    path = Path(place).expanduser()
    if source == "demo" and not (path / "config.json").is_file():
        path = DEMO_FOLDER
    if place and (path.is_dir() or (path.is_file() and not tag)):
        if revision is not None:
            raise ValueError(f"revision picks a version on the Hub, but {path} is on this machine. Leave it out.")
        return in_folder(name, path.absolute(), tag) if path.is_dir() else of_file(name, path.absolute())
    if place.lower().endswith(".gguf") and not tag:
        raise FileNotFoundError(
            f"There is no file {place!r}. Give a GGUF file, or one on the Hub as owner/name:Q4_K_M."
        )
    if not isinstance(source, str) or not _HUB_ID.fullmatch(place):
        raise FileNotFoundError(f"There is no folder {name!r}. Give a model's folder, or a Hub id like owner/name.")
    with _translating_errors(place, revision):
        return _find_on_hub(name, place, tag, revision, scratch)


def nearest_folder(folder: Path) -> Path:
    """The folder itself, or its closest ancestor that exists."""
    return next(path for path in (folder, *folder.parents) if path.exists())


def require_disk_space(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    existing = nearest_folder(folder)
    if needed > (free := shutil.disk_usage(existing).free):
        raise OSError(
            f"Not enough disk space for {purpose}: it needs {format_size(needed)}, and {existing} has "
            f"{format_size(free)} free. Free some space, or {remedy}."
        )


def _find_on_hub(name: str, repo: str, tag: str | None, revision: str | None, scratch: Path | None) -> Location:
    from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download
    from huggingface_hub.file_download import repo_folder_name

    api = HfApi()
    try:
        info = api.model_info(repo, revision=revision, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _DEFAULT_TIMEOUT))
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:  # the HTTP client, and so its exceptions, depend on the version of huggingface-hub
        return _from_cache(name, repo, tag, revision, error)

    files = api.list_repo_tree(repo, revision=info.sha, recursive=True)
    sizes = {file.path: file.size for file in files if isinstance(file, RepoFile)}
    has_shards = any(file.endswith(".safetensors") and file.startswith("model") for file in sizes)
    if is_gguf := bool(tag or (gguf_files.models_among(sizes) and not has_shards)):
        commit, cache = str(info.sha), Path(constants.HF_HUB_CACHE)
        folder = cache / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots" / commit
        wanted = weights = gguf_files.choose(repo, sizes, tag)
    else:
        if "config.json" not in sizes:
            raise FileNotFoundError(f"{repo} has no config.json. Give a repository of DiffusionGemma weights.")
        # By the revision's name, so that the cache stores its ref for offline use.
        folder = Path(hf_hub_download(repo, "config.json", revision=revision, cache_dir=scratch)).parent
        commit = folder.name
        read_config(folder)  # refuses another architecture before anything large is fetched
        if INDEX_FILE in sizes:
            hf_hub_download(repo, INDEX_FILE, revision=commit, cache_dir=scratch)
        weights = shard_names(folder, sizes)
        unneeded = "tokenizer.model" if "tokenizer.json" in sizes else None
        wanted = [file for file in (*SIDE_FILES, *weights) if file != unneeded]
    missing = sum(sizes.get(file, 0) for file in wanted if not (folder / file).exists())
    known = Location(
        name=name, revision=revision, folder=folder, weights=weights, is_gguf=is_gguf, missing_bytes=missing
    )
    return HubLocation(**vars(known), repo=repo, commit=commit, sizes=sizes, wanted=wanted) if missing else known


def _from_cache(name: str, repo: str, tag: str | None, revision: str | None, cause: Exception) -> Location:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        return in_folder(name, folder, tag, revision)
    except FileNotFoundError:
        raise cause from None


@contextmanager
def _translating_errors(repo: str, revision: str | None, transferring: str | None = None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then log in with: hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise FileNotFoundError(
            f"{repo!r} is neither a folder nor a model on the Hub. Check the spelling; if it is private, log in with: "
            "hf auth login"
        ) from None
    except Exception as error:
        # xet, the Hub's default transport, raises built-in exceptions whose cause is only in their message.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise OSError(f"The disk filled up while downloading {repo}. Free some space, or {_DISK_REMEDY}.") from None
        from_network = type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub", "hf_xet"))
        cause = str(error).partition("\n")[0] or type(error).__name__
        if transferring and (from_network or isinstance(error, RuntimeError | ConnectionError | TimeoutError)):
            raise ConnectionError(
                f"The transfer of {transferring} from {repo} failed ({cause}). Try again: finished files are kept. "
                "If it keeps failing, set HF_HUB_DISABLE_XET=1 to download over plain HTTP."
            ) from None
        if not from_network:
            raise
        raise ConnectionError(
            f"{repo} is no folder here, is not in the cache, and cannot be fetched from the Hub ({cause}). "
            "Check the connection and HF_HUB_OFFLINE, then try again: finished files are kept."
        ) from None
