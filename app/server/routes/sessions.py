"""The routes that read, change, move and erase sessions."""

import hashlib
from typing import Annotated, ClassVar

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import SkipValidation

from rwkv7 import thread_offload
from rwkv7.server.models import named_state
from rwkv7.server.protocols.body import Json, JsonList, RequestBody
from rwkv7.server.protocols.generation_body import SpecialTokens, StartingState, TurnsKept
from rwkv7.server.protocols.openai.writer import usage
from rwkv7.server.routes.base import ApiRequest, ApiRoute, answer_on_thread, documented, json_response, user_says
from rwkv7.server.streaming import running
from rwkv7.service.generation import Generation
from rwkv7.service.request import append_request
from rwkv7.sessions.manager import LARGEST_PAGE, PAGE
from rwkv7.sessions.records import Key, make_key
from rwkv7.sessions.search import search

router = APIRouter(prefix="/v1/sessions", tags=["Sessions"], route_class=ApiRoute)

_SESSION = {"id": "ada", "object": "session", "kind": "chat", "turns": 1, "tokens": 24, "title": "I am Ada."}
_FILE: Json = {"content": {"application/octet-stream": {}}}


class AppendBody(RequestBody):
    misnamed: ClassVar[dict[str, str]] = {"turn": "session_turn"}
    schema_fields: ClassVar[tuple[str, ...]] = ("tools",)

    messages: JsonList | None = None
    """Messages to read, in the form of OpenAI's chat."""
    text: SkipValidation[str | None] = None
    """Raw text to read, in place of messages."""
    tools: JsonList | None = None
    """The session's tools from this turn on."""
    session_turn: TurnsKept = None
    state: StartingState = None
    add_special_tokens: SpecialTokens = None


class UpdateBody(RequestBody):
    title: str | None = None
    """Up to 200 characters. Without one, the title is the start of the first message."""
    system: str | None = None
    """The system text."""
    state: StartingState = None


class CreateBody(UpdateBody):
    id: str
    """The new session's id."""


class SelectBody(RequestBody):
    turn: int
    """The turn's number, from 0."""
    alternative: int
    """Which of its alternatives to go on with. The oldest is 0."""


class ForkBody(RequestBody):
    misnamed: ClassVar[dict[str, str]] = {"session_turn": "turn"}

    id: str
    """The new session's id."""
    turn: int | None = None
    """How many of the first turns to copy. By default, all."""


class RewindBody(RequestBody):
    turn: int
    """How many of the first turns to keep."""


async def _session_key(request: ApiRequest, session_id: Annotated[str, Path(alias="id", examples=["ada"])]) -> Key:
    return make_key(request.owner, session_id)


SessionKey = Annotated[Key, Depends(_session_key)]
PageLimit = Annotated[int, Query(description=f"The most entries to give, from 1 to {LARGEST_PAGE}.")]
PageStart = Annotated[str, Query(description="The last page's `last_id`.")]


def deleted(fields: Json, scrubbed: bool) -> Response:
    """Answer a DELETE. 202 says that no request can reach the text, but the log's files hold it for another reader."""
    if scrubbed:
        return json_response(fields | {"deleted": True})
    return json_response(fields | {"deleted": True, "erasure_pending": True}, 202)


@router.get("", openapi_extra=documented({"object": "list", "data": [_SESSION], "has_more": False, "last_id": "ada"}))
async def list_sessions(
    request: ApiRequest,
    limit: PageLimit = PAGE,
    after: PageStart = "",
    order: Annotated[str, Query(description="`id` or `recent`.")] = "id",
    q: Annotated[str, Query(description="Words that a session's title or transcript must all hold.")] = "",
) -> Response:
    """List or search sessions.

    A search adds an `excerpt` to each. It looks for about a second, so its page may be empty while `has_more` is true.
    With an earlier answer's `ETag` in `If-None-Match`, the answer is 304 if nothing has changed.
    """
    sessions, owner = request.service.sessions, request.owner
    start = make_key(owner, after, "after") if after else None

    def page() -> object:
        if q.strip():
            data, last, more = search(sessions, owner, q, start, limit, order)
        else:
            listed, more = sessions.page(owner, start, limit, order)
            data, last = [session.describe() for session in listed], listed[-1].key if listed else None
        return {"object": "list", "owner": owner, "data": data, "has_more": more, "last_id": last.id if last else None}

    response = await answer_on_thread(page)
    etag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
    if etag in request.headers.get("if-none-match", ""):
        response = Response(status_code=304)
    response.headers["etag"] = etag
    return response


@router.post("", openapi_extra=documented(_SESSION, CreateBody, {"Create": {"id": "grace", "system": "Be brief."}}))
async def create_session(request: ApiRequest) -> Response:
    """Create a chat session that has no turns yet."""
    body = await request.parse(CreateBody)
    key, state = make_key(request.owner, body.id, "id"), await _loaded_state(request, body)
    create = request.service.sessions.create
    return await answer_on_thread(lambda: create(key, body.title or "", body.system or "", state or "").describe())


@router.post(
    "/{id}/append",
    openapi_extra=documented(_SESSION, AppendBody, {"Read a document": {"messages": user_says("The word is heron.")}}),
)
async def append_to_session(request: ApiRequest, key: SessionKey) -> Response:
    """Read messages or text into a session, without generating."""
    generation = await thread_offload.run(_prepare_append, request, key, await request.read())
    async with running(generation, request.shared.admission, request.record, request.receive):
        async for _ in generation:
            pass
    sessions = request.service.sessions
    return await answer_on_thread(lambda: sessions.load(key).describe() | {"usage": usage(generation.replies)})


@router.post("/{id}/fork", openapi_extra=documented(_SESSION | {"id": "ada-2"}, ForkBody, {"Fork": {"id": "ada-2"}}))
async def fork_session(request: ApiRequest, key: SessionKey) -> Response:
    """Copy a session."""
    body = await request.parse(ForkBody)
    new = make_key(key.owner, body.id, "id")
    return await answer_on_thread(lambda: request.service.sessions.fork(key, new, body.turn).describe())


@router.post("/{id}/rewind", openapi_extra=documented(_SESSION, RewindBody, {"Keep one turn": {"turn": 1}}))
async def rewind_session(request: ApiRequest, key: SessionKey) -> Response:
    """Drop a session's later turns."""
    body = await request.parse(RewindBody)
    return await answer_on_thread(lambda: request.service.sessions.rewind(key, body.turn).describe())


@router.post(
    "/{id}/select",
    openapi_extra=documented(_SESSION, SelectBody, {"Return to the first reply": {"turn": 0, "alternative": 0}}),
)
async def select_alternative(request: ApiRequest, key: SessionKey) -> Response:
    """Go on with another alternative of a turn, and with the turns that followed it.

    Turns with `keep_alternatives` make them. The present turns are kept among them.
    """
    body = await request.parse(SelectBody)
    return await answer_on_thread(lambda: request.service.sessions.select(key, body.turn, body.alternative).describe())


@router.get("/{id}/export", response_class=Response, responses={200: _FILE})
async def export_session(request: ApiRequest, key: SessionKey) -> Response:
    """Export a session as a safetensors file."""
    data = await thread_offload.management.run(request.service.sessions.export, key)
    headers = {"content-disposition": f'attachment; filename="{key.id}.safetensors"'}
    return Response(data, headers=headers, media_type="application/octet-stream")


@router.get("/{id}", openapi_extra=documented(_SESSION | {"messages": user_says("I am Ada."), "turn_starts": [0]}))
async def get_session(
    request: ApiRequest,
    key: SessionKey,
    from_turn: Annotated[int, Query(ge=0, lt=2**31, description="Leave out this many of the first turns.")] = 0,
) -> Response:
    """Fetch a session, with its `messages` or its `text`.

    `turn_details` has each turn's `alternative`, its number of `alternatives`, and why it was `cut_off`. `busy` says
    that a request is writing the session.
    """
    sessions = request.service.sessions
    busy = sessions.is_busy(key)  # first, so that a session that is not busy shows the turn that has just ended
    return await answer_on_thread(lambda: sessions.read(key, from_turn).describe() | {"busy": busy})


@router.patch("/{id}", openapi_extra=documented(_SESSION, UpdateBody, {"Rename": {"title": "About Ada"}}))
async def update_session(request: ApiRequest, key: SessionKey) -> Response:
    """Change a session's title, system text or starting state.

    An empty string removes one. After a change of the last two, the next turn reads the history again.
    """
    body = await request.parse(UpdateBody)
    state = await _loaded_state(request, body)
    return await answer_on_thread(
        lambda: request.service.sessions.update(key, body.title, body.system, state).describe()
    )


@router.delete("/{id}", openapi_extra=documented({"id": "ada", "object": "session", "deleted": True}))
async def delete_session(request: ApiRequest, key: SessionKey) -> Response:
    """Erase a session.

    The answer is 202 with `erasure_pending` while another program reads the log.
    """
    scrubbed = await thread_offload.management.run(request.service.sessions.delete, key)
    return deleted({"id": key.id, "object": "session"}, scrubbed)


@router.put("/{id}", openapi_extra=documented(_SESSION) | {"requestBody": _FILE | {"required": True}})
async def import_session(request: ApiRequest, key: SessionKey) -> Response:
    """Import an exported session, under an id that is free."""
    data = await request.read(request.limits.max_import)
    max_tokens = request.limits.max_request_tokens
    return await answer_on_thread(lambda: request.service.sessions.restore(key, data, max_tokens).describe())


async def _loaded_state(request: ApiRequest, body: UpdateBody) -> str | None:
    """Return the body's `state`, or refuse one that is not loaded."""
    state = named_state(body.state)
    await thread_offload.run(request.service.check_state, request.owner, state)
    return state


def _prepare_append(request: ApiRequest, key: Key, data: bytes) -> Generation:
    body = AppendBody.parse(data, request.limits)
    appending = append_request(
        body.messages,
        body.text,
        tools=body.tools,
        owner=key.owner,
        session_id=key.id,
        session_turn=body.session_turn,
        attempt=request.attempt(body),
        state=named_state(body.state),
        add_special_tokens=body.add_special_tokens is not False,
        max_prompt_tokens=request.limits.max_prompt_tokens,
        max_request_tokens=request.limits.max_request_tokens,
    )
    return request.service.prepare(appending)
