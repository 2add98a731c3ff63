"""A file of prompts, checked from end to end before any model loads."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import Prompt, is_batch, parse_prompts
from rwkv7.cli.lines import Line, read_lines
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import SamplingParams

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")  # as plain text, the header and quotes would become prompts
_OBJECT_START = re.compile(r"""[\[\s]*\{\s*["']""")  # also of the near misses, so that they are reported and not run
_SAMPLING_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "penalty_decay",
    "ignore_eos",
)
# The server obeys these, so a reply that passed over them in silence would mislead.
_SERVER_FIELDS = (
    "tools",
    "response_format",
    "logit_bias",
    "stop_token_ids",
    "session_id",
    "suffix",
    "max_completion_tokens",
    "reasoning_effort",
    "thinking_budget",
    "alpha_presence",
    "alpha_frequency",
    "alpha_decay",
)


class Task(NamedTuple):
    """One line's request: `messages` to answer, or else a `prompt` to continue."""

    place: str
    fields: dict[str, Any]  # the line as it was given
    params: SamplingParams
    prompt: Prompt = ""
    messages: object = None


def read_records(path: Path, plain_field: str, what: str) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Each line with its object. In a file of plain text, that has the line as its `plain_field`."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise RequestError(f"{path} is a table. Save it as JSON Lines, or its {what} alone as a .txt file.")
    lines = read_lines(path)
    if not lines:
        raise RequestError(f"{path} holds no {what}.")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _OBJECT_START.match(lines[0].text)
    return ((line, line.json_object() if is_json else {plain_field: line.text}) for line in lines)


def read_tasks(path: Path, params: SamplingParams, *, chat: bool) -> list[Task]:
    return [_task(line, fields, params, chat) for line, fields in read_records(path, "prompt", "prompts")]


def _task(line: Line, fields: dict[str, Any], params: SamplingParams, chat: bool) -> Task:
    # A table written as JSON Lines has null in its empty cells.
    prompt, messages = fields.get("prompt"), fields.get("messages")
    try:
        params = _own_params(fields, params)
        if prompt is None and messages is None:
            given = [name for name, value in fields.items() if value is not None]
            raise RequestError(f'needs "prompt" or "messages", but has values only for {given!r:.100}')
        if prompt is not None and messages is not None:
            raise RequestError('has both "prompt" and "messages": keep one')
        if messages is None and chat:
            if not isinstance(prompt, str):
                raise RequestError("with --chat, prompt must be a string")
            messages = [{"role": "user", "content": prompt}]
        if messages is not None:
            parse_messages(messages)
            return Task(line.place, fields, params, messages=messages)
        if is_batch(prompt) or not isinstance(prompt, str | list):
            raise RequestError("prompt must be one string, or one list of token ids")
        return Task(line.place, fields, params, prompt=parse_prompts(prompt)[0])
    except RequestError as error:
        raise line.error(error) from None


def _own_params(fields: dict[str, Any], params: SamplingParams) -> SamplingParams:
    for name in _SERVER_FIELDS:
        if fields.get(name):
            raise RequestError(f'"{name}" works only over HTTP. Rename the field to have it copied to the output.')
    own = {name: _whole(value) for name in _SAMPLING_FIELDS if (value := fields.get(name)) is not None}
    if not isinstance(own.get("ignore_eos", False), bool):
        raise RequestError("ignore_eos must be true or false")
    return dataclasses.replace(params, **own) if own else params


def _whole(value: Any) -> Any:
    """pandas writes 32 as 32.0 when its column has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
