"""The chat page: static files that talk to the server through its public API alone."""

import hashlib
from importlib.resources import files
from pathlib import PurePath

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

# Not from `mimetypes`: on Windows it reads the registry, where .js is often text/plain, which browsers refuse.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two the browser itself refuses to parse a string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # ask each time, so that an upgrade never mixes old modules with new
}


class _Asset:
    def __init__(self, content: bytes, media_type: str) -> None:
        self._content = content
        self._media_type = media_type
        self._headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}

    async def get(self, request: Request) -> Response:
        if self._headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=self._headers)
        return Response(self._content, media_type=self._media_type, headers=self._headers)


def add_routes(app: Starlette) -> None:
    """Serve the page at `/` and its files under `/web/`. They hold no user's data, so they need no API key."""
    assets = {
        file.name: _Asset(file.read_bytes(), media_type)
        for file in files(__name__).iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
    page = assets.pop("index.html")

    async def get_asset(request: Request) -> Response:
        if (asset := assets.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        return await asset.get(request)

    app.add_route("/", page.get, methods=["GET"], include_in_schema=False)
    app.add_route("/web/{name}", get_asset, methods=["GET"], include_in_schema=False)
