"""Putting a request's fields under this server's names, by the tables in `aliases` and `unsupported`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rwkv7.errors import RequestError
from rwkv7.server.protocols.aliases import GROUPS, OVERRIDES, OWN_READERS, READERS, WRAPPERS
from rwkv7.server.protocols.body import Json
from rwkv7.server.protocols.unsupported import UNSUPPORTED, check_neutral

_NESTED = WRAPPERS | GROUPS
TRANSLATED = frozenset(READERS.keys() | _NESTED)  # the names that cannot be taken as they come
_DEEPEST = 2  # as in `extra_body.chat_template_kwargs.enable_thinking`
_ANY_JSON = {"type": "json_object"}
# In any other field, an empty string, list or object is the same as leaving the field out.
_MEANINGFUL_WHEN_EMPTY = {"prompt", "messages", "input", "system", "tools", "state", "session_id", "web_search_options"}


class _Sent(NamedTuple):
    path: str  # where the client put it, such as `options.num_predict`
    name: str  # in the tables
    value: Any


def translate(sent: Json, declared: frozenset[str]) -> tuple[Json, dict[str, str]]:
    """Return the fields among `declared`, and the client's name for each that it sent under another."""
    fields, others = {}, []
    for name, value in sent.items():
        if not value and _is_unset(name, value):
            continue
        if name in declared and name not in TRANSLATED:
            fields[name] = value
        else:
            others.append(_Sent(name, name, value))
    return _Translation(fields, declared).finish(others) if others else (fields, {})


def renamed(error: RequestError, sent_as: Mapping[str, str]) -> RequestError:
    """Return the error with the client's name for the field that it is about."""
    if error.param is None or error.param not in sent_as:
        return error
    name = sent_as[error.param]
    return type(error)(str(error).replace(error.param, name, 1), name)


def _is_unset(name: str, value: object) -> bool:
    return value is None or (value in ("", [], {}) and name not in _MEANINGFUL_WHEN_EMPTY)


class _Translation:
    def __init__(self, fields: Json, declared: frozenset[str]) -> None:
        self._fields = fields
        self._declared = declared
        self._sent_as: dict[str, str] = {}
        self._undeclared: list[_Sent] = []

    def finish(self, others: list[_Sent]) -> tuple[Json, dict[str, str]]:
        # The list grows meanwhile. Members of objects come last, so a field at the top level wins over them.
        for sent in others:
            if sent.name in self._declared and sent.name in TRANSLATED and sent.name not in OWN_READERS:
                self._fields.setdefault(sent.name, sent.value)  # the route's own name, which its response may repeat
            if sent.name in _NESTED and isinstance(sent.value, dict) and sent.path.count(".") < _DEEPEST:
                others += _members(sent)
            elif sent.name in READERS:
                self._read(sent)
            else:
                self._set(sent)
        request = {sent.name: sent.value for sent in self._undeclared} | self._fields
        for path, name, value in self._undeclared:
            if name in UNSUPPORTED and (value not in ("", [], {}) or name == "web_search_options"):
                check_neutral(name, value, request, path)
        return self._fields, {name: path for name, path in self._sent_as.items() if name != path}

    def _read(self, sent: _Sent) -> None:
        try:
            fields = READERS[sent.name](sent.value)
        except RequestError as error:  # about a part of the system text
            place = (error.param or "").replace("system", sent.path, 1)
            raise RequestError(str(error).replace("system", sent.path, 1), place) from None
        except ValueError as error:
            raise RequestError(f"{sent.path} {error}", sent.path) from None
        for name, value in fields.items():
            if sent.name in OVERRIDES:
                self._fields.pop(name, None)
            self._set(_Sent(sent.path, name, value))

    def _set(self, sent: _Sent) -> None:
        if sent.name not in self._declared:
            self._undeclared.append(sent)
        elif sent.name in self._fields:
            self._fields[sent.name] = self._combined(self._fields[sent.name], sent)
        elif not _is_unset(sent.name, sent.value):
            self._fields[sent.name] = sent.value
            self._sent_as[sent.name] = sent.path

    def _combined(self, earlier: Any, sent: _Sent) -> object:
        """Merge a field that came under two names. Clients that serve many backends send several at once."""
        if sent.value == earlier:
            return earlier
        match sent.name:
            case "stop" | "stop_token_ids":
                return list(dict.fromkeys(earlier + sent.value))
            case "logit_bias":
                return earlier | sent.value
            case "system":
                return f"{earlier}\n{sent.value}"
            case "response_format":
                return self._one_constraint(earlier, sent)
        return earlier

    def _one_constraint(self, earlier: object, sent: _Sent) -> object:
        match earlier, sent.value:
            case ({"type": "json_schema"} as schema, other) | (other, {"type": "json_schema"} as schema):
                if other == _ANY_JSON:
                    return schema
        first = self._sent_as["response_format"]
        raise RequestError(f"{first} and {sent.path} both constrain the reply: give only one", sent.path)


def _members(holder: _Sent) -> Iterator[_Sent]:
    for key, value in holder.value.items():
        dotted = f"{holder.name}.{key}"
        name = key if holder.name in WRAPPERS and dotted not in UNSUPPORTED else dotted
        if not _is_unset(name, value):
            yield _Sent(f"{holder.path}.{key}", name, value)
