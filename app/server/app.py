"""The application, and OpenAI's routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rwkv7 import web
from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.server.calls import attempt_of, owner_of, read_body
from rwkv7.server.errors import UnknownModel, handle_error, json_response
from rwkv7.server.response import JobResponse
from rwkv7.server.schemas import Body, ChatBody, CompletionBody
from rwkv7.server.session_routes import add_session_routes
from rwkv7.server.waker import Waker
from rwkv7.server.wire import ChatWire, CompletionWire, Wire
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service

# A body up to this size is tokenised in the event loop, in a millisecond or two. A larger one goes to a thread.
_INLINE_BYTES = 4096


def create_app(service: Service, served_name: str) -> FastAPI:
    app = FastAPI(title="rwkv7", openapi_url=None)
    for kind in (RequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle_error)

    waker = Waker()
    routes = _Routes(service, served_name, waker)
    app.add_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_route("/v1/models", routes.models, methods=["GET"])
    app.add_route("/health", routes.health, methods=["GET"])
    add_session_routes(app, service, waker)
    web.add_routes(app)
    return app


class _Routes:
    def __init__(self, service: Service, served_name: str, waker: Waker) -> None:
        self._service = service
        self._name = served_name
        self._created = int(time.time())
        self._waker = waker

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatWire)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionWire)

    async def models(self, request: Request) -> Response:
        common = {"object": "model", "created": self._created, "owned_by": "rwkv7"}
        states = [{"id": name, **common, "parent": self._name} for name in self._service.engine.states]
        return json_response({"object": "list", "data": [{"id": self._name, **common}, *states]})

    async def health(self, request: Request) -> Response:
        if not self._service.engine.healthy:
            raise EngineError("The engine has stopped or stalled.")
        return json_response({"status": "ok"})

    async def _generate(self, request: Request, schema: type[Body], wire: type[Wire]) -> Response:
        data = await read_body(request)
        # A session's request is short, but it reads the store.
        if len(data) > _INLINE_BYTES or "x-session-id" in request.headers or b'"session_id"' in data:
            body, job = await asyncio.to_thread(self._prepare, request, schema, data)
        else:
            body, job = self._prepare(request, schema, data)
        return JobResponse(job, wire(body.model or self._name, body), self._waker, stream=bool(body.stream))

    def _prepare(self, request: Request, schema: type[Body], data: bytes) -> tuple[Body, Job]:
        body = schema.parse(data)
        session_id = request.headers.get("x-session-id", body.session_id)
        if body.session_id not in (None, session_id):
            raise RequestError("session_id and the X-Session-Id header differ", "session_id")
        context = Context(
            owner=owner_of(request),
            session_id=session_id,
            session_turn=body.session_turn,
            state=self._state(body),
            add_special_tokens=body.add_special_tokens is not False,
            attempt=None if session_id is None else attempt_of(request, body.given()),
        )
        return body, body.job(self._service, context)

    def _state(self, body: Body) -> str | None:
        """A state can be named as the model, for clients that have no other field."""
        if not body.model or body.model == self._name:
            return body.state
        if body.model not in self._service.engine.states:
            known = " or ".join(map(repr, (self._name, *self._service.engine.states)))
            raise UnknownModel(f"model {body.model!r:.100} is not served here; use {known}", "model")
        if body.state not in (None, body.model):
            raise RequestError("model and state name different states", "state")
        return body.model
