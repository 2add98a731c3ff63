"""`/openapi.json` and `/docs`."""

import functools

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from rwkv7.server.errors import json_response
from rwkv7.server.reference.document import openapi
from rwkv7.server.reference.page import render

_POLICY = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}


def add_reference_routes(app: Starlette) -> None:
    document = functools.cache(openapi)

    # Not coroutines, so they run on a thread: the document takes a while to build.
    def as_json(request: Request) -> Response:
        return json_response(document())

    def as_page(request: Request) -> Response:
        return HTMLResponse(render(document(), str(request.base_url).rstrip("/")), headers=_POLICY)

    app.add_route("/openapi.json", as_json, methods=["GET"], include_in_schema=False)
    app.add_route("/docs", as_page, methods=["GET"], include_in_schema=False)
