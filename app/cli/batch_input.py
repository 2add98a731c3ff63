"""The requests in a file for `generate --input`, checked before any model loads.

Each becomes a request body of the server's, so a line takes the same fields as HTTP.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from rwkv7.chat.messages import as_object, parse_messages
from rwkv7.chat.prompts import parse_prompts
from rwkv7.cli.layouts import Columns, Fields, Json
from rwkv7.cli.records import Record, read_records
from rwkv7.errors import RequestError
from rwkv7.server.protocols.body import Body
from rwkv7.server.protocols.choices import ChatBody, CompletionBody
from rwkv7.server.protocols.choices_input import chat_messages
from rwkv7.server.protocols.responses import ResponsesBody
from rwkv7.server.settings import Limits

_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}
_CHAT_ONLY = ChatBody.names() - CompletionBody.names()
_COMPLETION_ONLY = CompletionBody.names() - ChatBody.names()
_STORED = ("session_id", "session_turn", "previous_response_id")
_LIMITS = Limits()


class Task(NamedTuple):
    record: Record
    body: Body | RequestError  # in OpenAI's batch file, a bad request is answered with its error


class Batch(NamedTuple):
    tasks: list[Task]
    is_openai: bool  # the file is in OpenAI's batch format, and so is the output


class InputOptions(NamedTuple):
    encoding: str | None = None
    columns: Columns = Columns()
    chat: bool = False  # answer a prompt as a user's message
    states: Collection[str] = ()  # the names of the tuned states


def read_batch(path: Path, options: InputOptions) -> Batch:
    records = read_records(path, options.encoding, "prompt", options.columns.known())
    if not records:
        raise RequestError(f"{path} holds no prompts.")
    options.columns.check_present(records)
    if records[0].fields.keys() >= {"url", "body"} and records[0].fields.keys() & {"custom_id", "method"}:
        _check_custom_ids(records)
        return Batch([_openai_task(record, options) for record in records], is_openai=True)
    return Batch([_task(record, options) for record in records], is_openai=False)


def _check_custom_ids(records: list[Record]) -> None:
    places: dict[str, str] = {}
    for record in records:
        custom_id = record.fields.get("custom_id")
        if not isinstance(custom_id, str):
            raise RequestError(f'{record.place}: each request of an OpenAI batch file needs a string as "custom_id"')
        if places.setdefault(custom_id, record.place) != record.place:
            raise RequestError(f"{record.place}: custom_id {custom_id!r:.80} is also that of {places[custom_id]}")


def _openai_task(record: Record, options: InputOptions) -> Task:
    url = record.fields.get("url")
    try:
        if record.fields.get("method", "POST") != "POST":
            raise RequestError("method must be POST", "method")
        if not isinstance(url, str) or url not in _ROUTES:
            raise RequestError(f"url must be {' or '.join(_ROUTES)}", "url")
        request = dict(as_object(record.fields.get("body"), "body"))
        if _ROUTES[url] is ResponsesBody:
            request["store"] = False  # nothing could fetch it
        return Task(record, _parse(_ROUTES[url], request, options))
    except RequestError as error:
        return Task(record, error)


def _task(record: Record, options: InputOptions) -> Task:
    with record.named_in_errors():
        fields = Fields(record.fields, options.columns)
        prompt = _take_prompt(fields, record, options.columns)
        fields.drop_reference()
        if prompt is None or options.chat:
            return Task(record, _chat_body(prompt, fields, record, options))
        if fields.system() is not None:
            raise RequestError("system text needs a chat: give --chat, or messages in place of the prompt")
        _refuse_any(_CHAT_ONLY | {"history"}, fields, "a chat: give --chat, or messages in place of the prompt")
        parse_prompts(prompt)
        return Task(record, _parse(CompletionBody, _settings(fields, record) | {"prompt": prompt}, options))


def _take_prompt(fields: Fields, record: Record, columns: Columns) -> Any:
    """The text or tokens to continue, or None if the line is a question or a conversation."""
    if columns.text:
        text = fields.text()
        if text is None:
            raise fields.missing("prompt", "text")
        return text
    if columns.question:
        return None
    match fields.rest:
        case {"prompt": _, "messages": _}:
            raise RequestError('has both "prompt" and "messages": keep one, or give --text-column prompt')
        case {"prompt": [dict(), *_]}:
            return None  # messages, under TRL's name for them
        case {"prompt": _}:
            return fields.rest.pop("prompt")
    if fields.has_question():
        return None
    return "" if record.fields.get("prompt") == "" else fields.text()


def _chat_body(prompt: Any, fields: Fields, record: Record, options: InputOptions) -> Body:
    from_data_set = "messages" not in fields.rest and prompt is None
    if prompt is None:
        messages = fields.messages()
    elif isinstance(prompt, str):
        messages = fields.in_context([{"role": "user", "content": prompt}])
    else:
        raise RequestError("with --chat, prompt must be a string")
    if messages is None:
        raise fields.missing("prompt, question or messages", "question", "text")
    if from_data_set and messages[-1]["role"] == "assistant":
        messages.pop()  # a data set's own answer; at the end of "messages" it is continued, as over HTTP
    parse_messages(chat_messages(None, messages))
    request: Json = {"messages": messages}
    if tools := fields.tools():
        request["tools"] = tools
    _refuse_any(_COMPLETION_ONLY - {"prompt"}, fields, "a prompt to continue, not a chat")
    return _parse(ChatBody, _settings(fields, record) | request, options)


def _refuse_any(names: Collection[str], fields: Fields, needed: str) -> None:
    for name, value in fields.rest.items():
        if value and name in names:
            raise RequestError(f"{name} needs {needed}", name)


def _settings(fields: Fields, record: Record) -> Json:
    """The line's other fields, typed as JSON."""
    return {name: _typed(value) if record.from_table else _whole(value) for name, value in fields.rest.items()}


def _typed(cell: str) -> Any:
    try:
        return _whole(json.loads(cell.lower() if cell.lower() in ("true", "false") else cell))
    except (ValueError, RecursionError):
        return cell


def _whole(value: Any) -> Any:
    """pandas writes 32 as 32.0 when its column has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse(route: type[Body], request: Json, options: InputOptions) -> Body:
    """Check a request as the server does. Its `model` counts only if it names a state, so any provider's file runs."""
    model = request.pop("model", None)
    if isinstance(model, str) and model in options.states and request.setdefault("state", model) != model:
        raise RequestError("model and state name different states", "state")
    for name in _STORED:
        if request.get(name) is not None:
            raise RequestError(f"{name} works only over HTTP: lines are independent, so give each its history", name)
    body = route.parse(json.dumps(request).encode(), _LIMITS)
    body.params()
    if body.state and body.state not in options.states:
        raise RequestError(f"state {body.state!r:.100} is not loaded: give --state NAME=FILE, or rename it", "state")
    return body
