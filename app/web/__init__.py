"""The chat page: static files that talk to the server through its public API alone."""

import functools
import hashlib
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter(include_in_schema=False)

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


@router.get("/")
async def get_page(request: Request) -> Response:
    return _send(request, "index.html")


@router.get("/web/{name:path}")
async def get_file(request: Request, name: str) -> Response:
    if name == "index.html" or name not in _contents():
        raise HTTPException(404)
    return _send(request, name)


def _send(request: Request, name: str) -> Response:
    content = _contents()[name]
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=headers)


@functools.cache
def _contents() -> dict[str, bytes]:
    served = (file for file in files(__name__).iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES)
    return {file.name: file.read_bytes() for file in served}
