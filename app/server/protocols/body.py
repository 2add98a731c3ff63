"""Reading and checking a request's JSON body. Each field's docstring is its description in the API reference."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, SkipValidation, ValidationError
from pydantic_core import from_json

from rwkv7 import thread_offload
from rwkv7.errors import RequestError
from rwkv7.options.server import Limits
from rwkv7.server.errors import TooLarge

Json = dict[str, Any]
JsonList = SkipValidation[list[Json]]  # the code that reads it checks it, for the Python API too


class NestedObject(BaseModel):
    """An object inside a body."""

    model_config = ConfigDict(strict=True)


class RequestBody(BaseModel):
    """A request's body. Only JSON types are checked here; values are checked where the Python API's are."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)

    misnamed: ClassVar[dict[str, str]] = {}  # a neighbouring route's name for a field, and this route's
    schema_fields: ClassVar[tuple[str, ...]] = ()  # those that hold JSON schemas

    @classmethod
    def json_schema(cls) -> Json:
        return cls.model_json_schema(ref_template="#/components/schemas/{model}")

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> Self:
        return cls._checked(load_object(data, limits.max_nesting), len(data), limits)

    @classmethod
    def _checked(cls, fields: Json, size: int, limits: Limits) -> Self:
        """Validate the fields of a body of `size` bytes."""
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise _request_error(error) from None
        for name, own_name in cls.misnamed.items():
            if fields.get(name) not in (None, getattr(body, own_name)):
                raise RequestError(f"this route takes {own_name}, not {name}", name)
        if size > limits.max_schema:
            body._check_schemas(limits.max_schema)
        body._check_values(limits)
        return body

    def identity(self) -> Json:
        """Return the known fields that are set. They identify a request among its retries, in which others may vary."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def _check_values(self, limits: Limits) -> None:
        """Refuse what the fields' types allow, but the limits do not."""

    def _check_schemas(self, most: int) -> None:
        size = 0
        for name in filter(vars(self).get, self.schema_fields):
            text = json.dumps(getattr(self, name), separators=(",", ":"), ensure_ascii=False, default=vars)
            size += len(text.encode(errors="replace"))
            if size > most:
                raise TooLarge(
                    f"{name}: the request's tools and format are larger than the limit of {most} bytes", name
                )


def load_object(data: bytes, deepest: int) -> Json:
    thread_offload.charge(len(data))
    try:
        body = _load(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    if data.count(b"[") + data.count(b"{") > deepest and _is_too_deep(body, deepest):
        raise RequestError(f"the request body is nested more than {deepest} levels deep")
    return body


def _load(data: bytes) -> object:
    """Parse JSON, with pydantic's parser if it can: that takes a quarter of the time over token ids."""
    try:
        return from_json(data, cache_strings=False)
    except ValueError:  # It refuses half a surrogate pair, which a client that cuts text in mid-emoji sends.
        return json.loads(data)


def _is_too_deep(body: object, deepest: int) -> bool:
    level: list[Any] = [body]
    for _ in range(deepest):
        items = (item for holder in level for item in (holder.values() if isinstance(holder, dict) else holder))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


def _request_error(error: ValidationError) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    if not problems[0]["loc"]:
        return RequestError("the name of a field in the request body is not valid text")
    name = str(problems[0]["loc"][0])
    # A field that takes several types has a complaint for each.
    complaints = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][0] == name)
    return RequestError(f"{name}: {', or '.join(complaints).lower()}", name)
