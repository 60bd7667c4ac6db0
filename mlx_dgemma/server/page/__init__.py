"""The chat page's routes: its files, and what it needs to know of this server."""

from pathlib import Path

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response

from ...config.model import ModelConfig
from ...text.images import MAX_PIXELS
from ..errors import json_response
from ..settings import MAX_HISTORY_BYTES, MAX_IMAGES, Settings

_FOLDER = Path(__file__).parent / "static"
_PREFIX = "/page/"
_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript"}
# The browser runs the page's own files, and shows only images that the page already holds.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types dompurify"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could leave a browser with modules of two releases
}


def is_open(path: str) -> bool:
    """The page's files hold nothing of a user's, and have to load before it can ask for the key."""
    return path == "/" or path.startswith(_PREFIX)


def router(settings: Settings, config: ModelConfig) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.is_file()}

    @routes.get("/")
    async def index() -> Response:
        return await file("index.html")

    @routes.get(_PREFIX + "{name:path}")
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(
            files[name], media_type=_MEDIA_TYPES.get(files[name].suffix, "text/plain"), headers=_HEADERS
        )

    @routes.get("/defaults")
    async def defaults() -> Response:
        return json_response(
            {
                "model": settings.model_name,
                "think": settings.think,
                "decoding": settings.decoding,
                "max_images": MAX_IMAGES if config.vision else 0,
                "max_pixels": MAX_PIXELS,
                "max_body_bytes": MAX_HISTORY_BYTES,
            }
        )

    return routes
