"""The API reference: the OpenAPI document that FastAPI makes of the routes, and the page that shows it."""

import re

from fastapi import APIRouter, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse

from rwkv7 import thread_offload
from rwkv7.server.docs_page import render
from rwkv7.server.protocols.body import Json
from rwkv7.server.routes.base import ApiRequest, ApiRoute, answer_on_thread

router = APIRouter(include_in_schema=False, route_class=ApiRoute)

_ABOUT = (
    "OpenAI's and Anthropic's APIs for an RWKV-7 model, with sessions that continue from their recurrent state. "
    "A field of another API that would change the answer is honoured, or refused by name. "
    "Other unknown fields are ignored, and `null` is the same as leaving a field out."
)
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}
_CAUSE = {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _CAUSE}}, "required": ["error"]}
_FAILURE = {
    "description": "An error.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}
_PREFIX = re.compile(r"(/[\w.~%-]+)*")
_POLICY = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'", "cache-control": "no-store"}


@router.get("/openapi.json")
async def get_document(request: ApiRequest) -> Response:
    return await answer_on_thread(lambda: _document(request))


@router.get("/docs")
async def get_page(request: ApiRequest) -> Response:
    return HTMLResponse(await thread_offload.management.run(lambda: render(_document(request))), headers=_POLICY)


def _document(request: ApiRequest) -> Json:
    servers = [{"url": _public_url(request)}]
    document = get_openapi(title="rwkv7", version="1", description=_ABOUT, routes=request.app.routes, servers=servers)
    schemas: Json = {"Error": _ERROR}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["summary"], _, operation["description"] = operation["description"].partition("\n\n")
            operation["responses"] = {"200": operation["responses"]["200"], "default": _FAILURE}
            if request.shared.settings.keys and not request.shared.auth.is_open(path):
                operation["security"] = [{name: []} for name in _KEYS]
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if body:  # client generators name their types after components
                schema = body["schema"]
                schemas |= schema.pop("$defs", {})
                schemas[schema["title"]] = schema
                body["schema"] = {"$ref": f"#/components/schemas/{schema['title']}"}
    return document | {"components": {"schemas": schemas, "securitySchemes": _KEYS}}


def _public_url(request: ApiRequest) -> str:
    """Return the server's address as this client wrote it, which a proxy passes on in `X-Forwarded-` headers."""

    def forwarded(name: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()  # the outermost proxy's

    scheme = "https" if forwarded("proto") == "https" else request.url.scheme
    prefix = forwarded("prefix").rstrip("/")
    return f"{scheme}://{forwarded('host') or request.url.netloc}{prefix if _PREFIX.fullmatch(prefix) else ''}"
