"""What every route that takes a body reads from a request."""

import json
from collections.abc import Mapping

from fastapi import Request
from starlette.requests import ClientDisconnect

from rwkv7.engine.errors import RequestError
from rwkv7.sessions.log import LOCAL
from rwkv7.sessions.names import digest
from rwkv7.sessions.retries import Attempt


def owner_of(request: Request) -> str:
    """Whose sessions and cached prefixes a request may use."""
    return LOCAL


async def read_body(request: Request) -> bytes:
    try:
        return await request.body()
    except ClientDisconnect:
        raise RequestError("the request body was cut off") from None


def attempt_of(request: Request, fields: Mapping[str, object]) -> Attempt:
    """`fields` are those of the body. A request is the same whether or not it asks for a stream."""
    asked = {name: value for name, value in fields.items() if name not in ("stream", "stream_options", "session_id")}
    key = request.headers.get("idempotency-key")
    return Attempt(
        digest([request.scope["path"], json.dumps(asked, sort_keys=True)]),
        key=digest(key) if key else None,
        is_retry=request.headers.get("x-stainless-retry-count", "0") != "0",  # OpenAI's and Anthropic's clients
    )
