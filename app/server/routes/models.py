"""The routes that say what is served."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from rwkv7 import thread_offload
from rwkv7.server.routes.base import ApiRequest, ApiRoute, documented, json_response

router = APIRouter(prefix="/v1/models", tags=["Models"], route_class=ApiRoute)

_MODEL = {"id": "rwkv7", "object": "model", "created": 1798700000, "owned_by": "rwkv7"}
_MODEL |= {"checkpoint": "rwkv7-g1-1.5b.pth", "precision": "float16", "device": "cuda:0"}


@router.get("", openapi_extra=documented({"object": "list", "data": [_MODEL]}))
async def list_models(request: ApiRequest) -> Response:
    """List the model and its tuned states."""
    models = await thread_offload.run(request.shared.models.describe_all, request.owner)
    return json_response({"object": "list", "data": models})


@router.get("/{name:path}", openapi_extra=documented(_MODEL))
async def get_model(request: ApiRequest, name: Annotated[str, Path(examples=["rwkv7"])]) -> Response:
    """Describe the model or a tuned state."""
    return json_response(await thread_offload.run(request.shared.models.describe, request.owner, name))
