"""A folder or a Hub id, to a folder on disk. Only the files that a model needs are fetched."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..config.checks import format_size
from ..config.model import read_config
from .checkpoint import INDEX_FILE, SIDE_FILES, check_quantization_config, shard_names

DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "model"
_OTHER_DISK = "set HF_HOME to a folder on a larger disk"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A Hub that stays silent for this long counts as unreachable, and the cache answers.
_DEFAULT_TIMEOUT = 10


@dataclass(frozen=True)
class Download:
    """What is known before any weights are fetched."""

    folder: Path  # already holds the config
    weight_bytes: int
    missing_bytes: int


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    before_download: Callable[[Download], None] | None = None,
) -> Path:
    """`before_download` may raise to refuse weights that are not yet on this machine."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"The model must be a folder or a Hub id, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if source == "demo" and not (path / "config.json").is_file():
        path = DEMO_FOLDER
    if source and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision picks a version on the Hub, but {path} is a local folder. Leave it out.")
        return path.absolute()
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file. Give the folder that holds config.json and the safetensors files.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(
            f"There is no folder {str(source)!r}. Give a model's folder, or a Hub id like owner/name."
        )
    with _explained(source, revision):
        return _download(source, revision, before_download)


def require_disk_space(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise OSError(
            f"Not enough disk space for {purpose}: it needs {format_size(needed)}, and {existing} has "
            f"{format_size(free)} free. Free some space, or {remedy}."
        )


def _download(repo: str, revision: str | None, before_download: Callable[[Download], None] | None) -> Path:
    from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, snapshot_download

    api = HfApi()
    try:
        info = api.model_info(repo, revision=revision, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _DEFAULT_TIMEOUT))
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:  # the HTTP client, and so its exceptions, depend on the version of huggingface-hub
        return _from_cache(repo, revision, error)

    sizes = {file.path: file.size for file in api.list_repo_tree(repo, revision=info.sha) if isinstance(file, RepoFile)}
    if "config.json" not in sizes:
        raise FileNotFoundError(f"{repo} has no config.json. Give a repository of DiffusionGemma safetensors.")
    # By the revision's name, which the cache then remembers for offline use.
    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    commit = folder.name
    read_config(folder)  # refuses another architecture before anything large is fetched
    check_quantization_config(folder)
    if INDEX_FILE in sizes:
        hf_hub_download(repo, INDEX_FILE, revision=commit)
    shards = shard_names(folder, sizes)
    unneeded = "tokenizer.model" if "tokenizer.json" in sizes else None
    wanted = [name for name in (*SIDE_FILES, *shards) if name in sizes and name != unneeded]
    if missing := sum(sizes[name] for name in wanted if not (folder / name).exists()):
        if before_download:
            before_download(Download(folder, sum(sizes.get(name, 0) for name in shards), missing))
        require_disk_space(folder, missing, f"downloading {repo}", _OTHER_DISK)
        print(f"Downloading {repo} ({format_size(missing)}) to {constants.HF_HUB_CACHE}", file=sys.stderr)
        snapshot_download(repo, revision=commit, allow_patterns=wanted)
    return folder


def _from_cache(repo: str, revision: str | None, cause: Exception) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(repo, "config.json", revision=revision), str):
        raise cause
    return Path(config).parent


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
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
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(f"The disk filled up while downloading {repo}. Free some space, or {_OTHER_DISK}.") from None
        from_network = type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub", "hf_xet"))
        if not from_network:
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ConnectionError(
            f"{repo} is no folder here, is not in the cache, and cannot be fetched from the Hub ({cause}). "
            "Check the connection and HF_HUB_OFFLINE, then try again: finished files are kept."
        ) from None
