"""Middleware that checks the Host, the Origin and the API key before a body is read."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from . import page
from .errors import ApiError
from .settings import Settings

# They hold nothing of a user's.
_OPEN_PATHS = ("/health", "/openapi.json")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")


def host_name(authority: str) -> str | None:
    """Without the port, in lower case. None if it is no host."""
    match = _HOST.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else None


def is_loopback(name: str) -> bool:
    address = _as_address(name)
    return address.is_loopback if address else name.lower() == "localhost"


def origins_pattern(allowed: Sequence[str]) -> str:
    """In any letter case, and with `*` for any text."""
    options = (re.escape(origin).replace(r"\*", ".*") for origin in allowed)
    return f"(?i:{'|'.join(options)})" if allowed else "(?!)"


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._on_network = not is_loopback(settings.host)
        own = socket.gethostname().lower().removesuffix(".local")
        self._names = {settings.host.lower(), *settings.allowed_hosts}
        if self._on_network:
            self._names |= {own, f"{own}.local"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.check(scope["path"], Headers(scope=scope))
        await self._app(scope, receive, send)

    def check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_allowed_host(host_name(host)):
            raise ApiError(403, f"The host {host!r} is not this server's. If it is yours, pass it to --allowed-hosts.")
        is_allowed = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        if not (is_allowed or re.fullmatch(origins_pattern(self._settings.allowed_origins), origin or "")):
            raise ApiError(403, f"Pages from {origin!r} may not call this server. To let them, use --allowed-origins.")
        if (key := self._settings.api_key) and path not in _OPEN_PATHS and not page.is_open(path):
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            sent = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in sent):
                ways = "Authorization: Bearer KEY, or as x-api-key: KEY"
                message = f"The API key is missing or wrong. Send the server's --api-key as {ways}"
                raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _is_allowed_host(self, name: str | None) -> bool:
        """Against DNS rebinding. That attack needs a domain name, so IP addresses are safe to allow."""
        if name is None:
            return False
        return name in self._names or is_loopback(name) or (self._on_network and _as_address(name) is not None)
