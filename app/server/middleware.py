"""What every request passes around its route: an id, CORS, the key check, the answer to an error, metrics and log."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Awaitable

from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rwkv7.server.auth import Authenticator
from rwkv7.server.errors import CLIENT_LEFT, ERROR_HEADERS, code_of, describe
from rwkv7.server.metrics import Metrics
from rwkv7.server.protocols.anthropic.writer import in_anthropic_shape
from rwkv7.server.protocols.writer import compact
from rwkv7.server.request_log import RequestLog
from rwkv7.server.request_record import RequestRecord

_GIVEN_ID = re.compile(rb"[\w.:-]{1,128}")
_POLLS = (("/health", 200), ("/metrics", 200), ("/v1/sessions", 304))  # they would flood the log
_ANTHROPIC_PATHS = "/v1/messages"
_EXPOSED_HEADERS = ("content-disposition", "request-id", "retry-after", "x-request-id", "x-should-retry")


class Middleware:
    """The one layer around the router. It is plain ASGI, which is lean and hides no disconnect."""

    def __init__(
        self, router: ASGIApp, auth: Authenticator, origins: tuple[str, ...], metrics: Metrics, log: RequestLog | None
    ) -> None:
        self._router = AsyncExitStackMiddleware(router)  # which FastAPI's dependencies need
        self._auth = auth
        self._metrics = metrics
        self._log = log
        self._starts = asyncio.Semaphore(2)  # each is held for two passes of the loop
        self._id_format = secrets.token_hex(6).encode() + b"-%d"
        self._numbers = itertools.count(1)
        self._inner: ASGIApp = self._serve
        if origins:
            self._inner = CORSMiddleware(
                self._inner, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = dict(scope["headers"]).get(b"x-request-id", b"")
        if not _GIVEN_ID.fullmatch(request_id):
            request_id = self._id_format % next(self._numbers)
        record = RequestRecord(scope, request_id, send)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.note_prepared()
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if scope["path"].startswith(_ANTHROPIC_PATHS):
                    message["headers"].append((b"request-id", request_id))
            return send(message)

        self._metrics.begin(record)
        try:
            # About one request starts in each pass of the loop, or a crowd would stop every stream until it was in.
            async with self._starts:
                await asyncio.sleep(0)
            await self._inner(scope, receive, send_with_id)
        finally:
            record.end()
            self._metrics.count(record, scope["route"].path_format if "route" in scope else "other")
            if self._log and (scope["path"], record.status) not in _POLLS:
                self._log.add(record)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        try:
            record.owner = self._auth.owner(scope["path"], dict(scope["headers"]))
            await self._router(scope, receive, send)
        except Exception as error:
            record.error = code_of(error)
            if record.status == CLIENT_LEFT:  # no response has begun
                await _error_response(scope, error)(scope, receive, send)
            if record.error == "internal":
                raise  # for uvicorn to log


def _error_response(scope: Scope, error: Exception) -> Response:
    status, body = describe(error)
    path, headers = scope["path"], ERROR_HEADERS.get(code_of(error))
    if isinstance(error, HTTPException):
        body["error"]["message"] += f": {scope['method']} {path:.200}"
    if status == 405:  # FastAPI would name the methods of the path's first route alone
        routes = [route for route in scope["app"].routes if route.path_regex.match(path)]
        headers = {"allow": ", ".join(method for route in routes for method in route.methods)}
    if path.startswith(_ANTHROPIC_PATHS):
        body = in_anthropic_shape(status, body)
    return Response(compact(body), status, headers, "application/json")
