"""What every request passes on its way to a route: an id, the rules for other sites, its key, and the records."""

import asyncio
import itertools
import re
import secrets

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rwkv7.server.access import Access, Forbidden, Unauthorized
from rwkv7.server.errors import handle_error
from rwkv7.server.exchange import Exchange
from rwkv7.server.metrics import Metrics
from rwkv7.server.request_log import RequestLog
from rwkv7.server.settings import Settings

_GIVEN_ID = re.compile(rb"[\w.:-]{1,128}")
_PROBES = ("/health", "/metrics")


class Front:
    """Plain ASGI, around the whole application."""

    def __init__(self, app: Starlette, settings: Settings, metrics: Metrics, log: RequestLog | None) -> None:
        self._app = app.build_middleware_stack()
        self._routes: dict[object, str] = {
            route.endpoint: route.path_format for route in app.routes if isinstance(route, Route)
        }
        self._access = Access(settings)
        self._metrics = metrics
        self._log = log
        self._turnstile = asyncio.Semaphore(2)  # each is held for two passes
        self._id_form, self._numbers = secrets.token_hex(6).encode() + b"-%d", itertools.count(1)
        self._inner = _with_cors(self._admit, settings.origins) if settings.origins else self._admit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = dict(scope["headers"]).get(b"x-request-id")
        if not (request_id and _GIVEN_ID.fullmatch(request_id)):
            request_id = self._id_form % next(self._numbers)
        exchange = Exchange(scope, request_id, send)
        self._metrics.begin(exchange)
        try:
            # About one request starts in each pass of the loop, or a crowd would stop every stream until it was in.
            async with self._turnstile:
                await asyncio.sleep(0)
            await self._inner(scope, receive, exchange.send)
        finally:
            exchange.end()
            self._metrics.count(exchange, self._routes.get(scope.get("endpoint"), "other"))
            if self._log and not (exchange.status == 200 and scope["path"] in _PROBES):
                self._log.add(exchange)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            Exchange.of(scope).owner = self._access.owner(scope, dict(scope["headers"]))
        except (Unauthorized, Forbidden) as error:
            refusal = await handle_error(Request(scope), error)
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    exposed = ["content-disposition", "request-id", "retry-after", "x-request-id", "x-should-retry"]
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)
