"""Every failure, in OpenAI's error shape, or on Anthropic's routes in theirs."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.server.limits import Overloaded, TooLarge
from rwkv7.sessions.errors import SessionConflict, SessionExists, StoreError, StoreFull, UnknownSession, UnknownState
from rwkv7.sessions.responses import UnknownResponse


class UnknownModel(RequestError):
    """A request names a model that is not served here."""


# The first that matches gives the status and the code.
_KNOWN: tuple[tuple[type[Exception], int, str | None], ...] = (
    (UnknownModel, 404, "model_not_found"),
    (UnknownState, 404, "state_not_found"),
    (UnknownSession, 404, "session_not_found"),
    (UnknownResponse, 404, "response_not_found"),
    (TooLarge, 413, "request_too_large"),
    (Overloaded, 429, "overloaded"),
    (SessionConflict, 409, "session_conflict"),
    (SessionExists, 409, "session_exists"),
    (RequestError, 400, None),
    (ClientDisconnect, 400, None),  # which nobody reads
    (StoreFull, 507, "storage_full"),
    (StoreError, 503, "storage_error"),
    (EngineError, 503, "engine_error"),
)
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status code and the JSON body for an error."""
    param = error.param if isinstance(error, RequestError) else None
    status, code, message = 500, None, "Internal error; the server's log has the details."
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif known := next((entry for entry in _KNOWN if isinstance(error, entry[0])), None):
        (_, status, code), message = known, str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def in_anthropic_shape(status: int, body: dict[str, Any]) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": body["error"] | {"type": kind}}


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, so that no text, however broken, can make the response itself fail.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = HTTPException(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    elif isinstance(error, SessionExists):
        headers = {"x-should-retry": "false"}  # OpenAI's clients retry a 409
    elif isinstance(error, Overloaded):
        headers = {"retry-after": "1"}
    status, body = describe(error)
    if request.scope["path"].startswith("/v1/messages"):
        body = in_anthropic_shape(status, body)
    return json_response(body, status, headers)
