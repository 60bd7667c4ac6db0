"""What goes through the socket: values in the engine's wire format, each after its length.

A connection carries one call, which is a tuple of its name and its arguments. The server answers with any number of
("output", value), and then ("end", None) or ("error", (kind, message)). Hanging up cancels the call.
"""

import struct
from typing import NamedTuple

from ... import __version__
from ...engine import wire
from ...text.prompt import PromptTooLongError

# Raised when the calls change. The digest tells of changes to requests and responses.
_CALLS_VERSION = 1
RELEASE = f"{__version__}+{_CALLS_VERSION}.{wire.layout_digest()}"

LENGTH = struct.Struct("!Q")
# About 90 images at the largest budget. Text that fills the context takes a few megabytes.
MAX_MESSAGE_BYTES = 1_000_000_000

# What commands tell apart, the narrowest first.
_ERROR_KINDS = {each.__name__: each for each in (PromptTooLongError, ValueError, TypeError, OSError, MemoryError)}


class ServerStatus(NamedTuple):
    batch_size: int
    commands: int  # those that are attached
    replies: int  # running or waiting, from commands and over HTTP
    memory_bytes: int
    prompt_cache_bytes: int
    seconds_left: float | None  # if it stays idle from now on; infinite if it never ends by itself, None for `serve`

    @property
    def is_idle(self) -> bool:
        return not self.commands and not self.replies


def framed(*message: object) -> bytes:
    body = wire.encode(message).encode()
    require_size(len(body))
    return LENGTH.pack(len(body)) + body


def require_size(size: int) -> int:
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"The request is over the {MAX_MESSAGE_BYTES // 10**9} GB that a server takes. Add --no-server."
        )
    return size


def describe_error(error: BaseException) -> tuple[str, str]:
    for name, kind in _ERROR_KINDS.items():
        if isinstance(error, kind):
            return name, str(error)
    return "", f"{type(error).__name__} in the server: {error}"


def rebuild_error(kind: str, message: str) -> Exception:
    return _ERROR_KINDS.get(kind, RuntimeError)(message)
