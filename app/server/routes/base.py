"""What every route is built from: its request, its JSON response, and its part of the API reference."""

import inspect
import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from rwkv7 import thread_offload
from rwkv7.errors import RequestError
from rwkv7.options.server import Limits, ServerOptions
from rwkv7.server.auth import Authenticator
from rwkv7.server.limits.admission import AdmissionControl
from rwkv7.server.limits.bodies import BodyReader, check_length
from rwkv7.server.metrics import Metrics
from rwkv7.server.models import ModelNames
from rwkv7.server.protocols.body import Json, RequestBody
from rwkv7.server.protocols.generation_body import GenerationBody
from rwkv7.server.protocols.writer import compact
from rwkv7.server.request_record import RequestRecord
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.sessions.idempotency import Attempt
from rwkv7.states.names import digest

BodyType = TypeVar("BodyType", bound=RequestBody)


class AppState(NamedTuple):
    """What all requests of one application share."""

    service: Service
    settings: ServerOptions
    models: ModelNames
    auth: Authenticator
    body_reader: BodyReader
    admission: AdmissionControl
    metrics: Metrics


class ApiRequest(Request):
    """A request as the routes get it. They read its body themselves, since FastAPI would keep to no memory bound."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self.shared: AppState = self.app.state.shared
        self.service: Service = self.shared.service
        self.limits: Limits = self.shared.settings.limits
        self.record = RequestRecord.of(scope)

    @property
    def owner(self) -> str:
        """Whose sessions and cached prefixes it may use."""
        assert self.record.owner, "an open route has no owner"
        return self.record.owner

    async def read(self, limit: int | None = None) -> bytes:
        """Receive a body of up to `limit` bytes, by default `--max-body`."""
        headers, limit = self.headers, limit or self.limits.max_body
        # Any web page can make a browser post other types to this server, without asking it first.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if not is_json and self.method == "POST" and "origin" in headers:
            raise RequestError("a request from a browser needs Content-Type: application/json", "Content-Type")
        check_length(int(headers.get("content-length", 0)), limit)
        return await self.shared.body_reader.read(self.receive, self.record, limit)

    async def parse(self, body_type: type[BodyType]) -> BodyType:
        return await thread_offload.run(body_type.parse, await self.read(), self.limits)

    def base_request(self, body: GenerationBody) -> GenerationRequest:
        """Say who asks, in which session and within which limits. `body.prepare` adds what is asked."""
        session_id = self.headers.get("x-session-id", body.session_id)
        if body.session_id not in (None, session_id):
            raise RequestError("session_id and the X-Session-Id header differ", "session_id")
        return GenerationRequest(
            params=self.shared.settings.sampling,
            stream=bool(body.stream),
            owner=self.owner,
            session_id=session_id,
            session_turn=body.session_turn,
            attempt=None if session_id is None else self.attempt(body),
            state=self.shared.models.state_for(self.owner, body.model, body.state, body.stand_in_models),
            add_special_tokens=body.add_special_tokens is not False,
            max_prompt_tokens=self.limits.max_prompt_tokens,
            max_request_tokens=self.limits.max_request_tokens,
        )

    def attempt(self, body: RequestBody) -> Attempt:
        """Describe this sending of a session's turn, so that its retry is known. Its digests are a stored format."""
        key = self.headers.get("idempotency-key")
        return Attempt(
            digest([self.scope["path"], json.dumps(body.identity(), sort_keys=True, default=vars)]),
            key=digest(key) if key else None,
            is_retry=self.headers.get("x-stainless-retry-count", "0") != "0",  # OpenAI's and Anthropic's clients
        )


class ApiRoute(APIRoute):
    """A route whose function gets an `ApiRequest`. If it takes nothing else, FastAPI's dependency solver is skipped."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        if list(inspect.signature(endpoint).parameters) == ["request"] and not self.dependencies:
            self.app = self._call_directly

    async def _call_directly(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.endpoint(ApiRequest(scope, receive))
        await response(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(ApiRequest(request.scope, request.receive))
            except RequestValidationError as error:
                problem = error.errors()[0]
                name = problem["loc"][1]
                raise RequestError(f"{name}: {problem['msg'].lower()}", name) from None

        return handle


def json_response(body: object, status: int = 200) -> Response:
    return Response(compact(body), status, media_type="application/json")


async def answer_on_thread(work: Callable[[], object]) -> Response:
    """Answer with the JSON of what `work` returns. Both may take long."""
    return await thread_offload.management.run(lambda: json_response(work()))


def documented(
    answer: Json,
    body: type[RequestBody] | None = None,
    examples: Mapping[str, Json] | None = None,
    *,
    streams: bool = False,
) -> Json:
    """Make a route's `openapi_extra` from a sample answer, which may be abridged, and its body with titled examples."""
    content: Json = {"application/json": {"example": answer}}
    if streams:
        content["text/event-stream"] = {"schema": {"type": "string"}}
    extra: Json = {"responses": {"200": {"content": content}}}
    if body:
        titled = {title: {"value": example} for title, example in (examples or {}).items()}
        media = {"schema": body.json_schema(), "examples": titled}
        extra["requestBody"] = {"required": True, "content": {"application/json": media}}
    return extra


def user_says(text: str) -> list[Json]:
    """Make the `messages` of an example."""
    return [{"role": "user", "content": text}]
