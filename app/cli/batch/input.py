"""The requests in a file for `generate --input`, checked before any model loads.

Each becomes a request body of the server's, so a line takes the same fields as HTTP.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from rwkv7.chat.messages import as_object, parse_messages
from rwkv7.chat.raw_prompts import parse_prompts
from rwkv7.cli.datafiles.fields import RowFields, read_data_file
from rwkv7.cli.datafiles.rows import DataRow, Json
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames
from rwkv7.options.engine import EngineOptions
from rwkv7.options.server import Limits
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.aliases import as_integer
from rwkv7.server.protocols.generation_body import GenerationBody
from rwkv7.server.protocols.openai.body import ChatBody, CompletionBody
from rwkv7.server.protocols.openai.input import chat_messages
from rwkv7.server.protocols.responses.body import ResponsesBody

_ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}
_CHAT_ONLY = ChatBody.names() - CompletionBody.names()
_COMPLETION_ONLY = CompletionBody.names() - ChatBody.names()
_STORED = ("session_id", "session_turn", "previous_response_id")
_LIMITS = Limits()


class BatchRequest(NamedTuple):
    row: DataRow
    body: GenerationBody | RequestError  # in OpenAI's batch file, a bad request is answered with its error


class BatchInput(NamedTuple):
    requests: list[BatchRequest]
    is_openai: bool  # the file is in OpenAI's batch format, and so is the output


class BatchOptions(NamedTuple):
    engine: EngineOptions
    params: SamplingParams  # for the fields that a line leaves open
    state: str | None  # the tuned state of the lines that name none
    chat: bool  # answer a prompt as a user's message
    encoding: str | None
    columns: ColumnNames


def read_batch(path: Path, options: BatchOptions) -> BatchInput:
    rows = read_data_file(path, options.encoding, options.columns, "prompt")
    if not rows:
        raise RequestError(f"{path} holds no prompts.")
    if rows[0].fields.keys() >= {"url", "body"} and rows[0].fields.keys() & {"custom_id", "method"}:
        _check_custom_ids(rows)
        return BatchInput([_openai_request(row, options) for row in rows], is_openai=True)
    return BatchInput([_own_request(row, options) for row in rows], is_openai=False)


def _check_custom_ids(rows: list[DataRow]) -> None:
    places: dict[str, str] = {}
    for row in rows:
        custom_id = row.fields.get("custom_id")
        if not isinstance(custom_id, str):
            raise RequestError(f'{row.place}: each request of an OpenAI batch file needs a string as "custom_id"')
        if places.setdefault(custom_id, row.place) != row.place:
            raise RequestError(f"{row.place}: custom_id {custom_id!r:.80} is also that of {places[custom_id]}")


def _openai_request(row: DataRow, options: BatchOptions) -> BatchRequest:
    url = row.fields.get("url")
    try:
        if row.fields.get("method", "POST") != "POST":
            raise RequestError("method must be POST", "method")
        if not isinstance(url, str) or url not in _ROUTES:
            raise RequestError(f"url must be {' or '.join(_ROUTES)}", "url")
        request = dict(as_object(row.fields.get("body"), "body"))
        if _ROUTES[url] is ResponsesBody:
            request["store"] = False  # nothing could fetch it
        return BatchRequest(row, _parse(_ROUTES[url], request, options))
    except RequestError as error:
        return BatchRequest(row, error)


def _own_request(row: DataRow, options: BatchOptions) -> BatchRequest:
    with row.named_in_errors():
        fields = RowFields(row.fields, options.columns)
        prompt = _take_prompt(fields, row, options.columns)
        fields.drop_reference()
        if prompt is None or options.chat:
            return BatchRequest(row, _chat_body(prompt, fields, row, options))
        if fields.system() is not None:
            raise RequestError("system text needs a chat: give --chat, or messages in place of the prompt")
        _refuse_any(_CHAT_ONLY | {"history"}, fields, "a chat: give --chat, or messages in place of the prompt")
        parse_prompts(prompt)
        return BatchRequest(row, _parse(CompletionBody, _settings(fields, row) | {"prompt": prompt}, options))


def _take_prompt(fields: RowFields, row: DataRow, columns: ColumnNames) -> Any:
    """Return the text or tokens to continue, or None if the line is a question or a conversation."""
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
        # Beside messages or an answer, a text is only data, such as the same conversation rendered.
        is_only_data = "messages" in fields.rest or fields.has_answer()
        if isinstance(fields.rest.get("text"), str) and not is_only_data:
            raise RequestError('has both a question and "text": join them, or give --question-column or --text-column')
        return None
    return "" if row.fields.get("prompt") == "" else fields.text()


def _chat_body(prompt: Any, fields: RowFields, row: DataRow, options: BatchOptions) -> GenerationBody:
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
    return _parse(ChatBody, _settings(fields, row) | request, options)


def _refuse_any(names: Collection[str], fields: RowFields, needed: str) -> None:
    for name, value in fields.rest.items():
        if value and name in names:
            raise RequestError(f"{name} needs {needed}", name)


def _settings(fields: RowFields, row: DataRow) -> Json:
    """Return the line's other fields, typed as JSON. pandas writes 32 as 32.0 when its column has gaps."""
    return {name: _typed(value) if row.from_table else as_integer(value) for name, value in fields.rest.items()}


def _typed(cell: str) -> Any:
    try:
        return as_integer(json.loads(cell.lower() if cell.lower() in ("true", "false") else cell))
    except (ValueError, RecursionError):
        return cell


def _parse(route: type[GenerationBody], request: Json, options: BatchOptions) -> GenerationBody:
    """Check a request as the server does. Its `model` counts only if it names a state, so any provider's file runs."""
    model, states = request.pop("model", None), dict(options.engine.states)
    if isinstance(model, str) and model in states and request.setdefault("state", model) != model:
        raise RequestError("model and state name different states", "state")
    for name in _STORED:
        if request.get(name) is not None:
            raise RequestError(f"{name} works only over HTTP: lines are independent, so give each its history", name)
    try:
        body = route.parse(json.dumps(request).encode(), _LIMITS)
    except RequestError as error:
        if error.param not in request.keys() - route.names():
            raise
        advice = "It is read as the HTTP field of that name: rename it if it is only data"
        raise RequestError(f"{error}. {advice}", error.param) from None
    body.params()
    if body.state and body.state not in states:
        raise RequestError(f"state {body.state!r:.100} is not loaded: give --state NAME=FILE, or rename it", "state")
    return body
