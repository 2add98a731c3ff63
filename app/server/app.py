"""The application: its routes for generating, and those about the model and stored responses."""

from dataclasses import replace

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rwkv7 import offload, web
from rwkv7.errors import EngineError, RequestError
from rwkv7.server.bodies import Bodies
from rwkv7.server.calls import answer, attempt_of, owner_of, read_body
from rwkv7.server.errors import handle_error, json_response
from rwkv7.server.front import Front
from rwkv7.server.limits import Overloaded, ShuttingDown
from rwkv7.server.metrics import Metrics
from rwkv7.server.models import Models
from rwkv7.server.protocols.body import Body
from rwkv7.server.protocols.choices import ChatBody, CompletionBody
from rwkv7.server.protocols.messages import MessagesBody
from rwkv7.server.protocols.responses import ResponsesBody
from rwkv7.server.reference.routes import add_reference_routes
from rwkv7.server.request_log import RequestLog
from rwkv7.server.response import GenerationResponse, Shared
from rwkv7.server.session_routes import add_session_routes
from rwkv7.server.settings import Limits, Settings
from rwkv7.server.token_routes import add_token_routes
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.sessions.errors import StoreError

_DEFAULTS = Settings()
# Claude Code and Codex name their makers' models for side tasks, whichever model their user has chosen.
_STAND_INS: dict[type[Body], tuple[str, ...]] = {MessagesBody: ("claude-",), ResponsesBody: ("gpt-", "codex-")}


def create_app(
    service: Service,
    served_name: str,
    settings: Settings = _DEFAULTS,
    shared: Shared | None = None,
    log: RequestLog | None = None,
) -> FastAPI:
    app = FastAPI(title="rwkv7", openapi_url=None)
    for kind in (RequestError, EngineError, Overloaded, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle_error)

    limits = settings.limits
    shared, metrics = shared or Shared.create(settings), Metrics(service.engine)
    app.state.bodies = Bodies(limits.max_pending_bytes)
    models = Models([served_name, *settings.more_names], service.engine)
    routes = _Routes(service, models, shared, limits)
    app.add_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_route("/v1/responses", routes.respond, methods=["POST"])
    app.add_route("/v1/messages", routes.message, methods=["POST"])
    app.add_route("/v1/messages/count_tokens", routes.count_tokens, methods=["POST"])
    app.add_route("/v1/models", routes.models, methods=["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, methods=["GET"])
    app.add_route("/health", routes.health, methods=["GET"])
    app.add_route("/metrics", metrics.respond, methods=["GET"])
    add_session_routes(app, service, shared, limits)
    add_token_routes(app, service, models, limits)
    add_reference_routes(app)
    web.add_routes(app)
    # `add_middleware` would put it inside the layer that answers with 500.
    app.middleware_stack = Front(app, settings, metrics, log)
    return app


class _Routes:
    def __init__(self, service: Service, models: Models, shared: Shared, limits: Limits) -> None:
        self._service = service
        self._models = models
        self._shared = shared
        self._limits = limits

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def respond(self, request: Request) -> Response:
        return await self._generate(request, ResponsesBody)

    async def message(self, request: Request) -> Response:
        return await self._generate(request, MessagesBody)

    async def count_tokens(self, request: Request) -> Response:
        data = await read_body(request, self._limits.max_body)

        def count() -> object:
            body = MessagesBody.parse(data, self._limits)
            base = replace(self._base_request(request, body), max_prompt_tokens=None)  # a longer one is worth counting
            generation, _ = body.prepare(self._service, base, self._models.name)
            return {"input_tokens": generation.replies[0].prompt_tokens}

        return await answer(count)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._models.describe, self._models.listed))})

    async def model(self, request: Request) -> Response:
        return json_response(self._models.describe(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        if self._shared.gate.draining:
            raise ShuttingDown
        if not self._service.engine.healthy:
            raise EngineError("The engine has stopped or stalled.")
        if failure := self._service.sessions.store.failure:
            raise StoreError(failure)
        return json_response({"status": "ok"})

    async def _generate(self, request: Request, schema: type[Body]) -> Response:
        data = await read_body(request, self._limits.max_body)
        return await offload.run(self._prepare, request, schema, data)

    def _prepare(self, request: Request, schema: type[Body], data: bytes) -> Response:
        body = schema.parse(data, self._limits)
        base = self._base_request(request, body)
        if base.session_id is None:
            # This spares the tokenising. A turn is refused later, once it is known as an attempt.
            self._shared.gate.check(base.owner)
        else:
            base = replace(base, attempt=attempt_of(request, body.given()))
        generation, wire = body.prepare(self._service, base, body.model or self._models.name)
        return GenerationResponse(generation, wire, self._shared, stream=bool(body.stream))

    def _base_request(self, request: Request, body: Body) -> GenerationRequest:
        session_id = request.headers.get("x-session-id", body.session_id)
        if body.session_id not in (None, session_id):
            raise RequestError("session_id and the X-Session-Id header differ", "session_id")
        return GenerationRequest(
            owner=owner_of(request),
            session_id=session_id,
            session_turn=body.session_turn,
            stream=bool(body.stream),
            state=self._models.state_for(body.model, body.state, _STAND_INS.get(type(body), ())),
            add_special_tokens=body.add_special_tokens is not False,
            max_prompt_tokens=self._limits.max_prompt_tokens,
            max_request_tokens=self._limits.max_request_tokens,
        )
