"""The routes that list, fetch and erase what the Responses API has stored."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from rwkv7 import thread_offload
from rwkv7.errors import RequestError
from rwkv7.server.routes.base import ApiRequest, ApiRoute, answer_on_thread, documented
from rwkv7.server.routes.sessions import PageLimit, PageStart, deleted
from rwkv7.sessions.manager import PAGE
from rwkv7.sessions.response_list import delete_all_responses, page_responses
from rwkv7.sessions.responses import delete_response, read_note

router = APIRouter(prefix="/v1/responses", tags=["Stored responses"], route_class=ApiRoute)

_NAMED = {"id": "resp_ID", "object": "response"}
SAMPLE_RESPONSE = _NAMED | {
    "status": "completed",
    "output": [{"type": "message", "content": [{"type": "output_text", "text": "A stream of water."}]}],
    "usage": {"input_tokens": 16, "output_tokens": 6},
}
_PAGE = {"object": "list", "data": [_NAMED | {"title": "What is a river?"}], "has_more": False, "last_id": "resp_ID"}

ResponseId = Annotated[str, Path(alias="id", examples=["resp_ID"])]


@router.get("", openapi_extra=documented(_PAGE))
async def list_responses(request: ApiRequest, limit: PageLimit = PAGE, after: PageStart = "") -> Response:
    """List stored responses."""

    def page() -> object:
        listed, more = page_responses(request.service.sessions, request.owner, after, limit)
        data = [each.summary for each in listed]
        return {"object": "list", "data": data, "has_more": more, "last_id": listed[-1].cursor if listed else None}

    return await answer_on_thread(page)


@router.delete("", openapi_extra=documented({"object": "list", "count": 2, "deleted": True}))
async def erase_all_responses(
    request: ApiRequest,
    confirmed: Annotated[str, Query(alias="all", description="Must be `true`.", examples=["true"])] = "",
) -> Response:
    """Erase all stored responses.

    The answer is 202 with `erasure_pending` while another program reads the log.
    """
    if confirmed != "true":  # or a client whose id is empty by mistake would erase everything
        raise RequestError("name a response in the path, or add ?all=true to erase all of them", "all")
    count, scrubbed = await thread_offload.management.run(delete_all_responses, request.service.sessions, request.owner)
    return deleted({"object": "list", "count": count}, scrubbed)


@router.get("/{id}", openapi_extra=documented(SAMPLE_RESPONSE))
async def get_response(request: ApiRequest, response_id: ResponseId) -> Response:
    """Fetch a stored response."""
    if request.query_params.get("stream") == "true":
        raise RequestError("stream is not supported for a stored response", "stream")
    return await answer_on_thread(lambda: read_note(request.service.sessions, request.owner, response_id)["response"])


@router.delete("/{id}", openapi_extra=documented(_NAMED | {"deleted": True}))
async def erase_response(request: ApiRequest, response_id: ResponseId) -> Response:
    """Erase a stored response.

    The answer is 202 with `erasure_pending` while another program reads the log.
    """
    scrubbed = await thread_offload.management.run(
        delete_response, request.service.sessions, request.owner, response_id
    )
    return deleted({"id": response_id, "object": "response"}, scrubbed)
