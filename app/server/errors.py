"""The errors that only a server has, and the status, headers and body with which any error is sent."""

from typing import Any

from starlette.exceptions import HTTPException

from rwkv7.errors import EngineError, RequestError

CLIENT_LEFT = 499  # nginx's status for a request that was given up before its response began

# Any other request error is a 400, and any other engine error a 503.
_STATUSES: dict[str | None, int] = {
    "invalid_api_key": 401,
    "host_not_allowed": 403,
    **dict.fromkeys(["model_not_found", "state_not_found", "session_not_found", "response_not_found"], 404),
    **dict.fromkeys(["history_differs", "session_conflict", "session_exists", "state_is_fixed"], 409),
    "request_too_large": 413,
    "record_damaged": 422,  # clients would retry a 503 for ever
    **dict.fromkeys(["overloaded", "too_many_sessions", "too_many_states"], 429),
    "client_left": CLIENT_LEFT,
    "storage_full": 507,
}
# OpenAI's and Anthropic's clients retry a 409 or a 429 by themselves, unless they are told not to.
ERROR_HEADERS = {
    "invalid_api_key": {"www-authenticate": "Bearer"},
    "overloaded": {"retry-after": "1"},
    "too_many_sessions": {"retry-after": "60", "x-should-retry": "false"},
    "too_many_states": {"x-should-retry": "false"},
    "state_is_fixed": {"x-should-retry": "false"},
    "history_differs": {"x-should-retry": "false"},
    "session_exists": {"x-should-retry": "false"},
}


class Unauthorized(RequestError):
    code = "invalid_api_key"


class HostNotAllowed(RequestError):
    code = "host_not_allowed"


class UnknownModel(RequestError):
    code = "model_not_found"


class TooLarge(RequestError):
    code = "request_too_large"


class ClientLeft(RequestError):
    code = "client_left"


class Overloaded(EngineError):
    code = "overloaded"


class ShuttingDown(EngineError):
    code = "shutting_down"

    def __init__(self) -> None:
        super().__init__("the server is shutting down; send the request again")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return an error's status, and its body in OpenAI's shape."""
    code, param, message = None, None, str(error)
    match error:
        case RequestError():
            status, code, param = _STATUSES.get(error.code, 400), error.code, error.param
        case EngineError():
            status, code = _STATUSES.get(error.code, 503), error.code
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = 500, "Internal error; the server's log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def code_of(error: Exception) -> str:
    """Return an error's code for the log and the metrics, where every failure has one."""
    status, body = describe(error)
    return body["error"]["code"] or ("invalid_request" if status < 500 else "internal")
