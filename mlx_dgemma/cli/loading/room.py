"""Room for a model beside those that running servers hold."""

import os
from typing import Any, NamedTuple

from ...config.checks import format_size
from ...server.local.records import ListedServer, running_servers
from ..shared.common import USER_ERRORS, inform
from ..shared.memory_flags import given_memory


class _Neighbour(NamedTuple):
    server: ListedServer
    held_bytes: int
    can_stop: bool  # it is idle, and `--keep-alive` started it


def make_room(
    model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None, shard: bool = False
) -> dict[str, Any]:
    """Stops the idle `--keep-alive` processes that are in the way. Returns the memory keywords of `load`."""
    given = given_memory()
    servers = [each for each in running_servers() if each.record.is_ready and each.record.pid != os.getpid()]
    if not servers:
        return given

    from ...system.device import machine_budget
    from ...weights.fitting import MemoryRequest, choose_slots, needed_bytes, require_fit
    from ...weights.loading import LoadOptions, open_model
    from ...weights.sizes import WeightSizes

    request = MemoryRequest.checked(given["memory_gb"], given["resident_experts"], model_path, shard)
    sizes = None  # a rank's share is not known yet, so it counts as all that it may take
    if not shard:
        try:
            opened = open_model(LoadOptions(model_path, adapter_path, revision, dtype, memory=request))
            sizes = WeightSizes(opened.checkpoint, opened.dtype)
            require_fit(sizes, request, choose_slots(sizes, request))
        except USER_ERRORS:
            return given  # nothing is stopped for a model that cannot be loaded, and loading it will say why
    wanted = min(needed_bytes(sizes, request), request.limit) if sizes else request.limit
    total = max(machine_budget(), request.limit)
    staying = _stop_idle([_ask(server) for server in servers], total - wanted)
    if not staying:
        return given
    left = max(0, total - sum(each.held_bytes for each in staying))
    held, remedy = " ".join(map(_describe, staying)), " ".join(str(each.server.record.pid) for each in staying)
    notice = f"{held} That leaves {format_size(left)}. To free the rest, run: mlx-dgemma stop {remedy}"
    if left >= request.limit:
        inform(notice)
        return given
    if not left or (sizes and needed_bytes(sizes, request._replace(memory_gb=left / 1e9)) > left):
        raise ValueError(f"There is not enough memory for {model_path}. {notice}")
    inform(notice)
    return given | {"memory_gb": left / 1e9}


def _ask(server: ListedServer) -> _Neighbour:
    """One that cannot say what it does is taken to be busy."""
    from ...server.local.client import read_status
    from ...server.local.messages import RELEASE

    record = server.record
    try:
        status = read_status(server) if record.release == RELEASE else None
    except OSError:
        status = None
    if status is None:
        return _Neighbour(server, record.weight_bytes or 0, can_stop=False)
    return _Neighbour(server, status.memory_bytes, can_stop=record.url is None and status.is_idle)


def _stop_idle(neighbours: list[_Neighbour], allowed_bytes: int) -> list[_Neighbour]:
    """The largest first, until the others hold no more than is allowed. Returns those."""
    staying = sorted(neighbours, key=lambda each: each.held_bytes, reverse=True)
    for idle in [each for each in staying if each.can_stop]:
        if sum(each.held_bytes for each in staying) > allowed_bytes and idle.server.stop():
            staying.remove(idle)
            record = idle.server.record
            inform(f"Stopped {record.model} (process {record.pid}), which was idle, since both do not fit in memory.")
    return staying


def _describe(neighbour: _Neighbour) -> str:
    record = neighbour.server.record
    starter = "serve" if record.url else "--keep-alive"
    return f"Process {record.pid} ({starter}) holds {format_size(neighbour.held_bytes)} for {record.model}."
