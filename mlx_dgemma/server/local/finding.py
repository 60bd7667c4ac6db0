"""Which running server has the model that a command asks for. It never uses the network."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...weights.hub import find
from ...weights.identity import identify_adapter, identify_checkpoint
from .client import RemoteEngine
from .messages import RELEASE
from .records import Fingerprints, ListedServer, ServerRecord, running_servers

_POLL_SECONDS = 0.1


class WantedModel(NamedTuple):
    path: str
    adapter_path: str | None
    revision: str | None
    dtype: str | None
    settings: dict[str, str]  # the flags and variables that were given, and that act when a model is loaded


class ModelFiles(NamedTuple):
    folder: Path
    fingerprints: Fingerprints


def find_files(wanted: WantedModel) -> ModelFiles | None:
    """None if they are not on this machine or cannot be read. Loading them will say why."""
    try:
        location = find(wanted.path, wanted.revision, offline=True)
        if location.is_gguf:
            return None
        adapter = None if wanted.adapter_path is None else identify_adapter(wanted.adapter_path)
        return ModelFiles(location.folder, Fingerprints(identify_checkpoint(location.folder), adapter))
    except (OSError, ValueError):
        return None


def find_holders(wanted: WantedModel, say: Callable[[str], None]) -> tuple[list[ListedServer], Path | None]:
    """The servers with these weights and this adapter, and the weights' folder. It waits for one that is loading."""
    while servers := running_servers():
        files = find_files(wanted)
        holders = [each for each in servers if files and each.record.fingerprints == files.fingerprints]
        downloading = [each for each in servers if not each.record.fingerprints and each.record.model == wanted.path]
        ready = [each for each in holders if each.record.is_ready]
        coming = [each for each in [*holders, *downloading] if not each.record.is_ready]
        coming = [each for each in coming if not _obstacle_before_load(each.record, wanted)]
        if not coming or any(not obstacle(each.record, wanted) for each in ready):
            return ready, files.folder if files else None
        say(f"Waiting for process {coming[0].record.pid}, which is loading this model.")
        while coming[0] in running_servers():
            time.sleep(_POLL_SECONDS)
    return [], None


def obstacle(record: ServerRecord, wanted: WantedModel) -> str | None:
    """Why a server with the right weights cannot be used."""
    if found := _obstacle_before_load(record, wanted):
        return found
    if record.dtype != wanted.dtype and not (wanted.dtype is None and record.has_default_dtype):
        return f"it has them in another type (--dtype {record.dtype})"
    return None


def attach(
    wanted: WantedModel, keep_alive: float | None, say: Callable[[str], None]
) -> tuple[RemoteEngine | None, list[str]]:
    """The first server that can be used, or else a sentence on each that has the weights and cannot."""
    (holders, folder), refusals = find_holders(wanted, say), []
    for server in holders:
        assert folder is not None
        if not (cause := obstacle(server.record, wanted)):
            try:
                return RemoteEngine(server, folder, keep_alive), []
            except OSError:
                cause = "it does not answer"
        refusals.append(f"Process {server.record.pid} holds these weights, but is not used: {cause}.")
    return None, refusals


def _obstacle_before_load(record: ServerRecord, wanted: WantedModel) -> str | None:
    if record.release != RELEASE:
        return f"it runs another version of mlx-dgemma ({record.release})"
    for name, value in wanted.settings.items():
        if record.settings.get(name) != value:
            return f"it was not started with {name} set to {value}"
    return None
