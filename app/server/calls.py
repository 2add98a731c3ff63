"""What the routes have in common."""

import json
from collections.abc import Callable, Mapping

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from rwkv7.errors import RequestError
from rwkv7.server.bodies import Bodies, check_length
from rwkv7.server.errors import json_response
from rwkv7.server.exchange import Exchange
from rwkv7.sessions.idempotency import Attempt
from rwkv7.states.names import digest


def owner_of(request: Request) -> str:
    """Whose sessions and cached prefixes a request may use."""
    owner = Exchange.of(request.scope).owner
    assert owner, "an open route has no owner"
    return owner


async def read_body(request: Request, limit: int) -> bytes:
    """A body that says it is too large is refused unread, and any other as soon as it is."""
    # Any web page can make a browser post other types to this server, without asking it first.
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if "origin" in request.headers and request.method == "POST" and not is_json:
        raise RequestError("a request from a browser needs Content-Type: application/json", "Content-Type")
    check_length(int(request.headers.get("content-length", 0)), limit)
    bodies: Bodies = request.app.state.bodies
    return await bodies.read(request.receive, Exchange.of(request.scope), limit)


async def answer(work: Callable[[], object]) -> Response:
    # Not on asyncio's threads: this can take long, and turns need those.
    return await run_in_threadpool(lambda: json_response(work()))


def attempt_of(request: Request, fields: Mapping[str, object]) -> Attempt:
    """`fields` are those of the body. A request is the same whether or not it asks for a stream."""
    asked = {name: value for name, value in fields.items() if name not in ("stream", "stream_options", "session_id")}
    key = request.headers.get("idempotency-key")
    return Attempt(
        digest([request.scope["path"], json.dumps(asked, sort_keys=True, default=vars)]),
        key=digest(key) if key else None,
        is_retry=request.headers.get("x-stainless-retry-count", "0") != "0",  # OpenAI's and Anthropic's clients
    )
