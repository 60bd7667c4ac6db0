"""The paths after a slash command, as they are typed, dragged in, or given by a pattern."""

import glob
import os
import shlex
from itertools import islice
from pathlib import Path

MAX_MATCHES = 1000


def read_paths(argument: str) -> list[Path]:
    """One path with literal spaces, or several with shell quoting, as a terminal inserts for dragged files."""
    try:
        words = [os.path.expanduser(word) for word in shlex.split(argument)]  # noqa: PTH111 (Path's raises on ~nobody)
    except ValueError:  # an apostrophe in a name
        words = []
    as_typed = os.path.expanduser(argument)  # noqa: PTH111
    if not os.path.lexists(as_typed) and (
        len(words) == 1 or any(os.path.lexists(word) or _has_wildcard(word) for word in words)
    ):
        return [Path(word) for word in words]
    return [Path(as_typed)]


def one_path(argument: str) -> Path:
    paths = read_paths(argument)
    if len(paths) > 1:
        raise ValueError("Give one path. If it holds spaces, put it in quotes.")
    return paths[0]


def is_pattern(path: Path) -> bool:
    return _has_wildcard(str(path)) and not os.path.lexists(path)


def matching_files(pattern: Path) -> list[Path]:
    """As in a shell, hidden files need their dot. `**` goes through folders."""
    matches = (Path(name) for name in glob.iglob(str(pattern), recursive=True))  # noqa: PTH207 (Path's has hidden files)
    files = sorted(islice(filter(Path.is_file, matches), MAX_MATCHES + 1))
    if not files:
        raise FileNotFoundError(f"No file matches {pattern}. Check the pattern.")
    if len(files) > MAX_MATCHES:
        raise ValueError(f"Over {MAX_MATCHES:,} files match {pattern}. Narrow the pattern.")
    return files


def _has_wildcard(word: str) -> bool:
    return glob.escape(word) != word
