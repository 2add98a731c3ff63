"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.server.errors import UnknownModel, handle_error, json_response
from rwkv7.server.response import JobResponse
from rwkv7.server.schemas import Body, ChatBody, CompletionBody
from rwkv7.server.waker import Waker
from rwkv7.server.wire import ChatWire, CompletionWire, Wire
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service

# A body up to this size is tokenised in the event loop, in a millisecond or two. A larger one goes to a thread.
_INLINE_BYTES = 4096


def create_app(service: Service, served_name: str) -> FastAPI:
    app = FastAPI(title="rwkv7", openapi_url=None)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)

    routes = _Routes(service, served_name)
    app.add_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_route("/v1/models", routes.models, methods=["GET"])
    app.add_route("/health", routes.health, methods=["GET"])
    return app


class _Routes:
    def __init__(self, service: Service, served_name: str) -> None:
        self._service = service
        self._name = served_name
        self._created = int(time.time())
        self._waker = Waker()

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatWire)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionWire)

    async def models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "rwkv7"}
        return json_response({"object": "list", "data": [model]})

    async def health(self, request: Request) -> Response:
        if not self._service.engine.healthy:
            raise EngineError("The engine has stopped or stalled.")
        return json_response({"status": "ok"})

    async def _generate(self, request: Request, schema: type[Body], wire: type[Wire]) -> Response:
        try:
            data = await request.body()
        except ClientDisconnect:
            raise RequestError("the request body was cut off") from None
        header_id = request.headers.get("x-session-id")
        # A session's request is short, but its history may not be.
        slow = len(data) > _INLINE_BYTES or header_id is not None or b'"session_id"' in data
        if slow:
            body, job = await asyncio.to_thread(self._prepare, schema, data, header_id)
        else:
            body, job = self._prepare(schema, data, header_id)
        return JobResponse(job, wire(self._name, body), self._waker, stream=bool(body.stream), slow_start=slow)

    def _prepare(self, schema: type[Body], data: bytes, header_id: str | None) -> tuple[Body, Job]:
        body = schema.parse(data)
        if body.model and body.model != self._name:
            raise UnknownModel(f"model {body.model!r:.100} is not served here; use {self._name!r}", "model")
        if header_id is not None and body.session_id not in (None, header_id):
            raise RequestError("session_id and the X-Session-Id header differ", "session_id")
        return body, body.job(self._service, body.session_id if header_id is None else header_id)
