"""The Hub's cache on this machine: a folder for each commit of a model, and a ref from each branch to one of them."""

from contextlib import suppress
from pathlib import Path

from ..system.files import replacing
from .location import Location, in_folder

_DEFAULT_BRANCH = "main"


def snapshot_folder(repo: str, commit: str) -> Path:
    return _storage(repo) / "snapshots" / commit


def named_snapshot(repo: str, revision: str | None) -> Path | None:
    """The folder of a commit, or of the one that a branch or a tag last stood for."""
    ref = _ref(repo, revision)
    commit = ref.read_text().strip() if ref.is_file() else revision
    return folder if commit and (folder := snapshot_folder(repo, commit)).is_dir() else None


def last_whole_copy(name: str, repo: str, tag: str | None, revision: str | None) -> Location | None:
    """Other programs move a ref as soon as they fetch one file, so the copy may be in a folder that no ref names."""
    if (named := named_snapshot(repo, revision)) is None:
        return None
    folders = [named]
    if revision in (None, _DEFAULT_BRANCH):
        taken = {ref.read_text().strip() for ref in (_storage(repo) / "refs").rglob("[!.]*") if ref.is_file()}
        unnamed = (folder for folder in named.parent.iterdir() if folder.is_dir() and folder.name not in taken)
        folders += sorted(unnamed, key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in folders:
        with suppress(OSError, ValueError):
            copy = in_folder(name, folder, tag, revision)
            needed = copy.weights if copy.is_gguf else [*copy.weights, "config.json"]
            if copy.weights and all((folder / file).is_file() for file in needed):
                return copy
    return None


def point_ref(repo: str, revision: str | None, commit: str) -> None:
    """From now on the revision stands for this commit when the Hub is out of reach."""
    ref = _ref(repo, revision)
    with suppress(OSError):  # a cache may be read-only
        if revision != commit and not (ref.is_file() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            with replacing(ref) as partial:
                partial.write_text(commit)


def _ref(repo: str, revision: str | None) -> Path:
    return _storage(repo) / "refs" / (revision or _DEFAULT_BRANCH)


def _storage(repo: str) -> Path:
    """The library's own function for the name would import its HTTP client, which finding a server must not await."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repo.replace('/', '--')}"
