"""Resolves a folder, a file or a Hub id to files on disk. Only the files that a model needs are fetched."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from ..config.checks import format_size
from ..config.model import read_config
from ..text.terminal import printable
from .checkpoint import INDEX_FILE, SIDE_FILES, Tensor, as_tensor, check_quantization_config, damaged_shard, shard_names
from .foreign import gguf_files
from .hub_cache import last_whole_copy, named_snapshot, point_ref, snapshot_folder
from .location import Location, in_folder, of_file

log = logging.getLogger(__name__)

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
    wanted: list[str] = field(default_factory=list)  # the files that the model needs, the weights last
    missing: Mapping[str, int] = field(default_factory=dict)  # the sizes of those whose content the cache lacks
    earlier: Location | None = None  # the whole copy that this one is an update of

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

        if (self.folder / name).is_file():
            return super().read_shard_header(name)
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

    def download(self, check: Callable[[Location], None] | None = None) -> Location:
        """If that fails or `check` refuses it, an earlier copy stays in use."""
        try:
            if check and self.missing:
                check(self)
            self.fetch(self.wanted)
        except (OSError, ValueError) as failure:
            if self.earlier is None:
                raise
            return _keep_using(self.earlier, failure)
        point_ref(self.repo, self.revision, self.commit)
        return Location(
            name=self.name, revision=self.revision, folder=self.folder, weights=self.weights, is_gguf=self.is_gguf
        )

    def fetch(self, names: list[str]) -> None:
        """Into the commit's folder. A file whose content came with another commit is only linked."""
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.utils import tqdm

        if size := sum(self.missing.get(name, 0) for name in names):
            require_disk_space(self.folder, size, f"downloading {self.name}", _DISK_REMEDY)
            log.warning(f"Downloading {self.name} ({format_size(size)}) to {constants.HF_HUB_CACHE}")
        absent = [name for name in names if name in self.sizes and not (self.folder / name).exists()]
        # One at a time and on this thread, where Ctrl-C arrives: snapshot_download would wait for its threads.
        with tqdm(absent, desc="Files", unit="file", disable=not size) as progress:
            for name in progress:
                with _translating_errors(self.repo, self.revision, transferring=name):
                    hf_hub_download(self.repo, name, revision=self.commit)


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    before_download: Callable[[Location], None] | None = None,
) -> Path:
    """The folder of a model that needs no conversion. `before_download` may raise to refuse its weights."""

    def check(remote: Location) -> None:
        remote.refuse_if_foreign()
        check_quantization_config(remote.folder)
        if before_download:
            before_download(remote)

    location = find(source, revision).download(check)
    location.refuse_if_foreign()
    return location.folder


def find(
    source: str | os.PathLike[str], revision: str | None = None, scratch: Path | None = None, offline: bool = False
) -> Location:
    """Fetches no weights. What it does fetch goes to `scratch` if that is given, and else to the Hub's cache.

    With `offline`, a Hub id stands for the copy in that cache, and the Hub is not asked.
    """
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
    if not offline:
        return _find_on_hub(name, place, tag, revision, scratch)
    if (copy := last_whole_copy(name, place, tag, revision)) is None:
        raise FileNotFoundError(f"{name} has not been downloaded.")
    return copy


def pinned_name(source: str, folder: Path) -> tuple[str, str | None]:
    """The source and the revision that stand for a located folder, from any directory and after any update."""
    if folder == DEMO_FOLDER.absolute():
        return "demo", None
    return (str(folder.resolve()), None) if Path(source).expanduser().exists() else (source, folder.name)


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
    from huggingface_hub import HfApi, constants, errors

    with _translating_errors(repo, revision):
        earlier, timeout = last_whole_copy(name, repo, tag, revision), constants.HF_HUB_ETAG_TIMEOUT
        try:
            commit = str(HfApi().model_info(repo, revision=revision, timeout=min(timeout, _DEFAULT_TIMEOUT)).sha)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # the HTTP client, and so its exceptions, depend on the version of huggingface-hub
            return _from_cache(name, named_snapshot(repo, revision), earlier, tag, revision, error)
    try:
        with _translating_errors(repo, revision, transferring="the list of files" if earlier else None):
            location = _describe_commit(name, repo, tag, revision, commit, scratch)
    except (OSError, ValueError) as failure:
        if earlier is None:
            raise
        return earlier if earlier.folder.name == commit else _keep_using(earlier, failure)
    if earlier is None and scratch is None:  # no copy is at stake, and offline the files that did arrive are found
        point_ref(repo, revision, commit)
    location = replace(location, earlier=earlier)
    return location if location.missing or scratch else location.download()


def _describe_commit(
    name: str, repo: str, tag: str | None, revision: str | None, commit: str, scratch: Path | None
) -> HubLocation:
    """Files are asked for by the commit, since asking by a branch would move its ref to a folder without weights."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_download

    files = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    sizes = {file.path: file.size for file in files if isinstance(file, RepoFile)}
    cached = snapshot_folder(repo, commit)
    remote = HubLocation(name=name, revision=revision, folder=cached, weights=[], repo=repo, commit=commit, sizes=sizes)
    has_shards = any(file.endswith(".safetensors") and file.startswith("model") for file in sizes)
    if tag or (gguf_files.models_among(sizes) and not has_shards):
        wanted = gguf_files.choose(repo, sizes, tag)
        remote = replace(remote, weights=wanted, is_gguf=True)
    else:
        if "config.json" not in sizes:
            raise FileNotFoundError(f"{repo} has no config.json. Give a repository of DiffusionGemma weights.")
        folder = Path(hf_hub_download(repo, "config.json", revision=commit, cache_dir=scratch)).parent
        read_config(folder)  # refuses another architecture before anything large is fetched
        if INDEX_FILE in sizes:
            hf_hub_download(repo, INDEX_FILE, revision=commit, cache_dir=scratch)
        remote = replace(remote, folder=folder, weights=shard_names(folder, sizes, remote.read_shard_header))
        unneeded = "tokenizer.model" if "tokenizer.json" in sizes else None
        wanted = [file for file in (*SIDE_FILES, *remote.weights) if file != unneeded]

    def must_be_fetched(file: str) -> bool:
        """The cache keeps files by their content, so a new commit need not mean a download."""
        if file not in sizes or (cached / file).exists():
            return False
        return not cached.parent.exists() or hf_hub_download(repo, file, revision=commit, dry_run=True).will_download

    missing = {file: sizes[file] for file in wanted if must_be_fetched(file)}
    return replace(remote, wanted=wanted, missing=missing, missing_bytes=sum(missing.values()))


def _from_cache(
    name: str, named: Path | None, whole: Location | None, tag: str | None, revision: str | None, cause: Exception
) -> Location:
    if whole:
        return whole if whole.folder == named else _keep_using(whole, "The Hub is out of reach.")
    if named:
        with suppress(FileNotFoundError):
            return in_folder(name, named, tag, revision)  # opening it names the file that is missing
    raise cause


def _keep_using(earlier: Location, cause: object) -> Location:
    notice = f"{earlier.name} was not updated, so the last whole copy (commit {earlier.folder.name[:7]}) stays in use."
    log.warning(printable(f"Warning: {notice} {cause}"))
    return earlier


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
