"""Every failure, in OpenAI's error shape."""

import json
from collections.abc import Mapping

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.sessions.store import SessionConflict


class UnknownModel(RequestError):
    """A request names a model that is not served here."""


def describe(error: Exception) -> tuple[int, dict[str, object]]:
    """The status code and the JSON body for an error."""
    param = error.param if isinstance(error, RequestError) else None
    code: str | None
    match error:
        case UnknownModel():
            status, code, message = 404, "model_not_found", str(error)
        case SessionConflict():
            status, code, message = 409, "session_conflict", str(error)
        case RequestError():
            status, code, message = 400, None, str(error)
        case HTTPException():
            status, code, message = error.status_code, None, error.detail
        case EngineError():
            status, code, message = 503, "engine_error", str(error)
        case _:
            status, code, message = 500, None, "Internal error; the server's log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, so that no text, however broken, can make the response itself fail.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = HTTPException(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    status, body = describe(error)
    return json_response(body, status, headers)
