"""Every failure, in OpenAI's error shape, or on Anthropic's routes in theirs."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rwkv7.errors import EngineError, PromptTooLong, RequestError
from rwkv7.server.access import Forbidden, Unauthorized
from rwkv7.server.exchange import CLIENT_LEFT, Exchange
from rwkv7.server.limits import Overloaded, ShuttingDown, TooLarge
from rwkv7.service.resent import HistoryDiffers
from rwkv7.sessions.errors import (
    DamagedRecord,
    SessionConflict,
    SessionExists,
    StoreError,
    StoreFull,
    TooManySessions,
    UnknownSession,
    UnknownState,
)
from rwkv7.sessions.responses import UnknownResponse


class UnknownModel(RequestError):
    """A request names a model that is not served here."""


# The first that matches gives the status and the code.
_KNOWN: tuple[tuple[type[Exception], int, str | None], ...] = (
    (Unauthorized, 401, "invalid_api_key"),
    (Forbidden, 403, "host_not_allowed"),
    (UnknownModel, 404, "model_not_found"),
    (UnknownState, 404, "state_not_found"),
    (UnknownSession, 404, "session_not_found"),
    (UnknownResponse, 404, "response_not_found"),
    (TooLarge, 413, "request_too_large"),
    (Overloaded, 429, "overloaded"),
    (TooManySessions, 429, "too_many_sessions"),
    (HistoryDiffers, 409, "history_differs"),
    (SessionConflict, 409, "session_conflict"),
    (SessionExists, 409, "session_exists"),
    (PromptTooLong, 400, "context_length_exceeded"),
    (RequestError, 400, None),
    (ClientDisconnect, CLIENT_LEFT, "client_left"),  # which nobody reads
    (DamagedRecord, 422, "record_damaged"),  # clients would retry a 503 for ever
    (StoreFull, 507, "storage_full"),
    (StoreError, 503, "storage_error"),
    (ShuttingDown, 503, "shutting_down"),
    (EngineError, 503, "engine_error"),
)
# OpenAI's and Anthropic's clients retry a 409 or a 429 by themselves, unless they are told not to.
_HEADERS: dict[type[Exception], Mapping[str, str]] = {
    Unauthorized: {"www-authenticate": "Bearer"},
    Overloaded: {"retry-after": "1"},
    TooManySessions: {"retry-after": "60", "x-should-retry": "false"},
    HistoryDiffers: {"x-should-retry": "false"},
    SessionExists: {"x-should-retry": "false"},
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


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


def code_of(error: Exception) -> str:
    """For the log and the metrics, where every failure has one."""
    status, body = describe(error)
    return body["error"]["code"] or ("invalid_request" if status < 500 else "internal")


def in_anthropic_shape(status: int, body: dict[str, Any]) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": body["error"] | {"type": kind}}


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, so that no text, however broken, can make the response itself fail.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    Exchange.of(request.scope).error = code_of(error)
    headers = _HEADERS.get(type(error))
    if isinstance(error, HTTPException):
        headers = error.headers
        error = HTTPException(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    status, body = describe(error)
    if request.scope["path"].startswith("/v1/messages"):
        body = in_anthropic_shape(status, body)
    return json_response(body, status, headers)
