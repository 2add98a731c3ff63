"""What every request passes around its route: an id, CORS, the key check, the answer to an error, metrics and log."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Awaitable

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rwkv7.errors import RequestError
from rwkv7.server.auth import Authenticator
from rwkv7.server.errors import ERROR_HEADERS, code_of, describe
from rwkv7.server.metrics import Metrics
from rwkv7.server.protocols.anthropic.writer import in_anthropic_shape
from rwkv7.server.protocols.writer import compact
from rwkv7.server.request_log import RequestLog
from rwkv7.server.request_record import RequestRecord

_GIVEN_ID = re.compile(rb"[\w.:-]{1,128}")
_PROBES = ("/health", "/metrics")
_ANTHROPIC_PATHS = "/v1/messages"
_EXPOSED_HEADERS = ("content-disposition", "request-id", "retry-after", "x-request-id", "x-should-retry")


class Middleware:
    """Wraps the whole application. It is plain ASGI, which is lean and hides no disconnect."""

    def __init__(
        self, app: ASGIApp, auth: Authenticator, origins: tuple[str, ...], metrics: Metrics, log: RequestLog | None
    ) -> None:
        self._app = app
        self._auth = auth
        self._metrics = metrics
        self._log = log
        self._starts = asyncio.Semaphore(2)  # each is held for two passes of the loop
        self._id_format = secrets.token_hex(6).encode() + b"-%d"
        self._numbers = itertools.count(1)
        self._inner: ASGIApp = self._authenticate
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
            if self._log and not (record.status == 200 and scope["path"] in _PROBES):
                self._log.add(record)

    def _authenticate(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        try:
            RequestRecord.of(scope).owner = self._auth.owner(scope["path"], dict(scope["headers"]))
        except RequestError as error:
            return _error_response(scope, error)(scope, receive, send)
        return self._app(scope, receive, send)


async def handle_error(request: Request, error: Exception) -> Response:
    """Answer what a route or FastAPI has raised."""
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        name = problem["loc"][1]
        return _error_response(request.scope, RequestError(f"{name}: {problem['msg'].lower()}", name))
    if isinstance(error, HTTPException):
        error = HTTPException(error.status_code, f"{error.detail}: {request.method} {path:.200}")
    response = _error_response(request.scope, error)
    if response.status_code == 405:  # FastAPI would name the methods of the path's first route alone
        routes = [route for route in request.app.routes if route.path_regex.match(path)]
        response.headers["allow"] = ", ".join(method for route in routes for method in route.methods)
    return response


def _error_response(scope: Scope, error: Exception) -> Response:
    code = RequestRecord.of(scope).error = code_of(error)
    status, body = describe(error)
    if scope["path"].startswith(_ANTHROPIC_PATHS):
        body = in_anthropic_shape(status, body)
    return Response(compact(body), status, ERROR_HEADERS.get(code), "application/json")
