"""The routes that upload, fetch and erase tuned states."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from rwkv7 import thread_offload
from rwkv7.server.routes.base import ApiRequest, ApiRoute, answer_on_thread, documented, json_response

router = APIRouter(prefix="/v1/states", tags=["Tuned states"], route_class=ApiRoute)

_STATE = {"id": "pirate", "object": "state", "bytes": 12590000, "sha256": "9f86d0…", "created": 1798700000}
_FILE = {"content": {"application/octet-stream": {"x-file-name": "pirate.pth"}}}

Name = Annotated[str, Path(examples=["pirate"])]


@router.put("/{name}", openapi_extra=documented(_STATE) | {"requestBody": _FILE | {"required": True}})
async def put_state(request: ApiRequest, name: Name) -> Response:
    """Add or replace a tuned state.

    The body is its .pth or safetensors file. A request then picks it with `state` or `model`.
    """
    states = request.service.tuned_states
    file = await request.read(states.largest_file)
    return await answer_on_thread(lambda: states.put(request.owner, name, file).describe())


@router.get("", openapi_extra=documented({"object": "list", "data": [_STATE]}))
async def list_states(request: ApiRequest) -> Response:
    """List the states that you have uploaded."""
    records = await thread_offload.management.run(request.service.tuned_states.records, request.owner)
    return json_response({"object": "list", "data": [record.describe() for record in records]})


@router.get("/{name}", response_class=Response, responses={200: _FILE})
async def get_state(request: ApiRequest, name: Name) -> Response:
    """Fetch a state's file, as it was uploaded."""
    file = await thread_offload.management.run(request.service.tuned_states.file, request.owner, name)
    return Response(file, media_type="application/octet-stream")


@router.delete("/{name}", openapi_extra=documented({"id": "pirate", "object": "state", "deleted": True}))
async def delete_state(request: ApiRequest, name: Name) -> Response:
    """Erase a tuned state.

    Its sessions stay. They go on once it is uploaded again, or a turn names another `state`.
    """
    await thread_offload.management.run(request.service.tuned_states.delete, request.owner, name)
    return json_response({"id": name, "object": "state", "deleted": True})
