"""The OpenAPI document. Bodies are described by the classes that check them, so the two cannot drift apart."""

import re
from typing import Any

from rwkv7.sampling_params import SAMPLING_FIELDS
from rwkv7.server.protocols.body import Body
from rwkv7.server.reference.fields import DESCRIPTIONS, TYPES
from rwkv7.server.reference.operations import OPERATIONS, Operation
from rwkv7.server.schemas import Fields

Json = dict[str, Any]

_ABOUT = (
    "OpenAI's and Anthropic's APIs for an RWKV-7 model, with sessions that continue from their recurrent state. "
    "A field of another API that would change the answer is honoured, or refused by name. "
    "Other unknown fields are ignored, and `null` is the same as leaving a field out."
)
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}
_FILE: Json = {"application/octet-stream": {}}
_CAUSE = {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _CAUSE}}, "required": ["error"]}


def openapi() -> Json:
    schemas: Json = {"Error": _ERROR}
    paths: Json = {}
    for operation in OPERATIONS:
        method, path = operation.route.split()
        paths.setdefault(path, {})[method.lower()] = _operation(operation)
        if operation.body:
            schema = _schema(operation.body)
            schemas |= schema.pop("$defs", {}) | {operation.body.__name__: schema}
    info = {"title": "rwkv7", "version": "1", "description": _ABOUT}
    components = {"schemas": schemas, "securitySchemes": _KEYS}
    security: list[Json] = [{}, *({name: []} for name in _KEYS)]  # the first is for a server without keys
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components, "security": security}


def _operation(operation: Operation) -> Json:
    text = {"schema": {"type": "string"}}
    names = re.findall(r"\{(\w+)\}", operation.route)
    parameters: list[Json] = [{"name": name, "in": "path", "required": True, **text} for name in names]
    parameters += [{"name": name, "in": "query", "description": about, **text} for name, about in operation.query]
    content: Json = _FILE if operation.file == "out" else {operation.media_type: {}}
    if "application/json" in content:
        content["application/json"]["schema"] = {"type": "object"}
    if "stream" in operation.returns:
        content = content | {"text/event-stream": text}
    failure = {"description": "An error.", "content": {"application/json": {"schema": _reference("Error")}}}
    described = {
        "operationId": re.sub(r"\W+", "_", operation.route.lower()).strip("_"),
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {"200": {"description": operation.returns, "content": content}, "default": failure},
    }
    if operation.body:
        examples = {title: {"value": value} for title, value in operation.examples}
        body = {"schema": _reference(operation.body.__name__), "examples": examples}
        return described | {"requestBody": {"required": True, "content": {"application/json": body}}}
    return described | {"requestBody": {"required": True, "content": _FILE}} if operation.file == "in" else described


def _schema(body: type[Fields]) -> Json:
    schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
    if issubclass(body, Body):
        schema["properties"] |= {name: {} for name in SAMPLING_FIELDS}
    for name, field in schema["properties"].items():
        field.pop("default", None)
        if not field.keys() & {"type", "anyOf"}:
            field |= TYPES[name]
        field["description"] = DESCRIPTIONS[name]
    return schema


def _reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}
