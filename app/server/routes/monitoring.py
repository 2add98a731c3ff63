"""The routes for probes and scrapers."""

from importlib.metadata import version

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from rwkv7.errors import EngineError
from rwkv7.server.errors import ShuttingDown
from rwkv7.server.routes.base import ApiRequest, ApiRoute, documented, json_response
from rwkv7.sessions.errors import StoreError

router = APIRouter(tags=["Monitoring"], route_class=ApiRoute)

_VERSION = version("rwkv7")


@router.get("/health", openapi_extra=documented({"status": "ok"}))
async def check_health(request: ApiRequest) -> Response:
    """Check that the engine can serve and that the log can be written."""
    if request.shared.admission.draining:
        raise ShuttingDown
    if not request.service.engine.healthy:
        raise EngineError("The engine has stopped or stalled.")
    if failure := request.service.sessions.store.failure:
        raise StoreError(failure)
    return json_response({"status": "ok"})


@router.get("/version", openapi_extra=documented({"version": "0.1.0"}))
async def read_version(request: ApiRequest) -> Response:
    """Read the server's version."""
    return json_response({"version": _VERSION})


@router.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(request: ApiRequest) -> Response:
    """Read the metrics, in Prometheus's text format."""
    return Response(await request.shared.metrics.scrape(), media_type="text/plain; version=0.0.4")
