"""A server's offer to commands: it is listed before it loads its model, so that they can wait for it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .finding import WantedModel, find_files
from .messages import RELEASE
from .records import Listing, ServerRecord, full_name

if TYPE_CHECKING:
    from ...engine.engine import Engine
    from .listener import SocketListener


class Hosting:
    def __init__(self, wanted: WantedModel, url: str | None) -> None:
        self._wanted, self._files = wanted, find_files(wanted)
        self._listener: SocketListener | None = None
        record = ServerRecord(
            pid=os.getpid(),
            release=RELEASE,
            model=full_name(wanted.path),
            adapter_path=wanted.adapter_path and full_name(wanted.adapter_path),
            fingerprints=self._files.fingerprints if self._files else None,
            settings=wanted.settings,
            url=url,
        )
        self._listing = Listing(record)
        try:
            self._socket = self._listing.listen()
        except OSError:
            self._listing.close()
            raise

    async def open(self, engine: Engine, listener: SocketListener) -> None:
        """Once the model is loaded. If its files changed meanwhile, it is offered to nobody."""
        from ...system.device import dtype_name

        before, after = self._files, find_files(self._wanted)
        if before and after and before.folder == after.folder and before != after:
            after = None
        await listener.start(self._socket)
        self._listener = listener
        dtype = dtype_name(engine.network.dtype)
        self._listing.update(
            fingerprints=after.fingerprints if after else None,
            dtype=dtype,
            weight_bytes=engine.weights.held_bytes(),
            has_default_dtype=after is not None and (not self._wanted.dtype or dtype == _default_dtype(after.folder)),
        )

    def stop(self) -> None:
        self._listing.withdraw()
        if self._listener:
            self._listener.stop()

    def close(self) -> None:
        self._socket.close()
        self._listing.close()


def _default_dtype(folder: Path) -> str:
    from ...system.device import dtype_name
    from ...system.tuned import read_tuning
    from ...weights.layout import open_checkpoint

    checkpoint = open_checkpoint(folder)
    return dtype_name(checkpoint.default_dtype(read_tuning(checkpoint.config.text).dtype))
