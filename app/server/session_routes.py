"""The routes under /v1/sessions, and those that list, fetch and erase stored responses."""

from typing import Any, ClassVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from rwkv7 import offload
from rwkv7.errors import RequestError
from rwkv7.server.calls import answer, attempt_of, owner_of, read_body
from rwkv7.server.errors import json_response
from rwkv7.server.exchange import Exchange
from rwkv7.server.models import named_state
from rwkv7.server.protocols.choices_wire import usage
from rwkv7.server.response import Shared, running
from rwkv7.server.schemas import Fields
from rwkv7.server.settings import Limits
from rwkv7.service.generation import Generation
from rwkv7.service.request import append_request
from rwkv7.service.service import Service
from rwkv7.sessions.manager import PAGE
from rwkv7.sessions.records import Key, make_key
from rwkv7.sessions.response_list import delete_all_responses, page_responses
from rwkv7.sessions.responses import delete_response, read_note


class AppendBody(Fields):
    misnamed: ClassVar[dict[str, str]] = {"turn": "session_turn"}
    schema_fields: ClassVar[tuple[str, ...]] = ("tools",)

    messages: Any = None
    text: Any = None
    tools: Any = None
    session_turn: int | None = None
    state: str | None = None
    add_special_tokens: bool | None = None


class ForkBody(Fields):
    misnamed: ClassVar[dict[str, str]] = {"session_turn": "turn"}

    id: str
    turn: int | None = None


class RewindBody(Fields):
    turn: int


def add_session_routes(app: Starlette, service: Service, shared: Shared, limits: Limits) -> None:
    routes, one = _Routes(service, shared, limits), "/v1/sessions/{id}"
    app.add_route("/v1/sessions", routes.page, methods=["GET"])
    app.add_route(one, routes.session, methods=["GET", "PUT", "DELETE"])
    app.add_route(f"{one}/append", routes.append, methods=["POST"])
    app.add_route(f"{one}/fork", routes.fork, methods=["POST"])
    app.add_route(f"{one}/rewind", routes.rewind, methods=["POST"])
    app.add_route(f"{one}/export", routes.export, methods=["GET"])
    app.add_route("/v1/responses", routes.responses, methods=["GET", "DELETE"])
    app.add_route("/v1/responses/{id}", routes.response, methods=["GET", "DELETE"])


class _Routes:
    def __init__(self, service: Service, shared: Shared, limits: Limits) -> None:
        self._service = service
        self._sessions = service.sessions
        self._shared = shared
        self._limits = limits

    async def page(self, request: Request) -> Response:
        owner, query = owner_of(request), request.query_params
        after = make_key(owner, query["after"], "after") if query.get("after") else None
        limit = _limit(request)

        def page() -> object:
            sessions, more = self._sessions.page(owner, after, limit, query.get("order", "id"))
            data = [session.describe() for session in sessions]
            return {"object": "list", "data": data, "has_more": more, "last_id": data[-1]["id"] if data else None}

        return await answer(page)

    async def session(self, request: Request) -> Response:
        key = _key(request)
        if request.method == "PUT":
            data = await read_body(request, self._limits.max_import)
            return await answer(lambda: self._sessions.restore(key, data).describe())
        if request.method == "DELETE":
            scrubbed = await run_in_threadpool(self._sessions.delete, key)
            return _deleted({"id": key.id, "object": "session"}, scrubbed)
        return await answer(lambda: self._sessions.read(key).describe())

    async def append(self, request: Request) -> Response:
        key, data = _key(request), await read_body(request, self._limits.max_body)
        generation = await offload.run(self._appending, request, key, data)
        async with running(generation, self._shared, Exchange.of(request.scope), request.receive):
            async for _ in generation:
                pass
        return await answer(lambda: self._sessions.load(key).describe() | {"usage": usage(generation.replies)})

    async def fork(self, request: Request) -> Response:
        key, body = _key(request), ForkBody.parse(await read_body(request, self._limits.max_body), self._limits)
        new = make_key(key.owner, body.id, "id")
        return await answer(lambda: self._sessions.fork(key, new, body.turn).describe())

    async def rewind(self, request: Request) -> Response:
        key, body = _key(request), RewindBody.parse(await read_body(request, self._limits.max_body), self._limits)
        return await answer(lambda: self._sessions.rewind(key, body.turn).describe())

    async def export(self, request: Request) -> Response:
        key = _key(request)
        headers = {"content-disposition": f'attachment; filename="{key.id}.safetensors"'}
        data = await run_in_threadpool(self._sessions.export, key)
        return Response(data, headers=headers, media_type="application/octet-stream")

    async def responses(self, request: Request) -> Response:
        owner, query = owner_of(request), request.query_params
        if request.method == "DELETE":
            if query.get("all") != "true":  # or a client whose id is empty by mistake would erase everything
                raise RequestError("name a response in the path, or add ?all=true to erase all of them", "all")
            count, scrubbed = await run_in_threadpool(delete_all_responses, self._sessions, owner)
            return _deleted({"object": "list", "count": count}, scrubbed)
        limit = _limit(request)

        def page() -> object:
            listed, more = page_responses(self._sessions, owner, query.get("after"), limit)
            data = [each.summary for each in listed]
            return {"object": "list", "data": data, "has_more": more, "last_id": listed[-1].cursor if listed else None}

        return await answer(page)

    async def response(self, request: Request) -> Response:
        owner, response_id = owner_of(request), request.path_params["id"]
        if request.method == "DELETE":
            scrubbed = await run_in_threadpool(delete_response, self._sessions, owner, response_id)
            return _deleted({"id": response_id, "object": "response"}, scrubbed)
        if request.query_params.get("stream") == "true":
            raise RequestError("stream is not supported for a stored response", "stream")
        return await answer(lambda: read_note(self._sessions, owner, response_id)["response"])

    def _appending(self, request: Request, key: Key, data: bytes) -> Generation:
        body = AppendBody.parse(data, self._limits)
        appending = append_request(
            body.messages,
            body.text,
            tools=body.tools,
            owner=key.owner,
            session_id=key.id,
            session_turn=body.session_turn,
            state=named_state(body.state),
            add_special_tokens=body.add_special_tokens is not False,
            max_prompt_tokens=self._limits.max_prompt_tokens,
            max_request_tokens=self._limits.max_request_tokens,
            attempt=attempt_of(request, body.given()),
        )
        return self._service.prepare(appending)


def _deleted(fields: dict[str, object], scrubbed: bool) -> Response:
    """202 says that no request can reach the text, but that the log's files still hold it for another reader."""
    if scrubbed:
        return json_response(fields | {"deleted": True})
    return json_response(fields | {"deleted": True, "erasure_pending": True}, 202)


def _limit(request: Request) -> int:
    try:
        return int(request.query_params.get("limit", PAGE))
    except ValueError:
        raise RequestError("limit must be a whole number", "limit") from None


def _key(request: Request) -> Key:
    return make_key(owner_of(request), request.path_params["id"])
