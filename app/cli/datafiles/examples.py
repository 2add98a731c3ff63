"""The examples in a file for `tune`, checked before any model loads."""

import logging
import re
from pathlib import Path
from typing import Any

from rwkv7.chat.messages import parse_messages
from rwkv7.cli.datafiles.fields import RowFields, as_text, read_data_file, to_messages
from rwkv7.cli.datafiles.rows import Json
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames
from rwkv7.tuning.examples import Example, parse_conversation, refuse_unread

log = logging.getLogger(__name__)

_RENDERED_PROMPT = re.compile(r"\nAssistant:\s*(<think>?)?\s*$")


def read_examples(path: Path, encoding: str | None, columns: ColumnNames) -> list[Example]:
    rows = read_data_file(path, encoding, columns, "text")
    if not rows:
        raise RequestError(f"{path} holds no examples.")
    examples = []
    unread: dict[str, None] = {}
    for row in rows:
        with row.named_in_errors():
            fields = RowFields(row.fields, columns)
            examples.append(_example(row.place, fields, columns))
            _check_unread(fields.rest)
        unread |= dict.fromkeys(fields.rest)
    if unread:
        log.info("Fields that are not learnt: %.300s", ", ".join(map(repr, unread)))
    return examples


def _example(place: str, fields: RowFields, columns: ColumnNames) -> Example:
    if columns.text:
        return _text_example(place, fields)
    if "messages" in fields.rest and "text" in fields.rest and not columns.question:
        raise RequestError('has both "messages" and "text": keep one, or give --text-column text')
    answer = fields.answer()
    if answer is None and "text" in fields.rest and not (columns.question or columns.answer):
        return _text_example(place, fields)
    messages = fields.messages()
    if messages is None:
        raise fields.missing("messages, question or text", "question", "text")
    for name in ("label", "kto_tag"):  # of preference data
        if str(fields.rest.get(name)).lower() == "false":
            raise RequestError(f'"{name}" marks it as a bad example, which tuning would imitate: remove it')
    if answer is not None:
        messages = _answered(messages, answer)
    elif not any(message.role == "assistant" for message in parse_messages(messages)):
        raise fields.missing("answer, and no assistant message to learn from", "answer")
    thought = fields.thought()
    if thought is not None:
        if messages[-1]["role"] != "assistant":
            raise fields.missing("answer to go with its thought", "answer")
        if messages[-1].setdefault("thought", thought) != thought:
            raise RequestError("has two different thoughts for its last reply: keep one")
    return parse_conversation(place, messages, fields.tools())


def _text_example(place: str, fields: RowFields) -> Example:
    text = fields.text()
    if text is None:
        raise fields.missing("text", "text")
    if not isinstance(text, str):
        raise RequestError("text must be a string")
    for name, value in {"system text": fields.system(), "tools": fields.tools(), "thought": fields.thought()}.items():
        if value:
            raise RequestError(f"its {name} would be ignored beside a text: give a question and an answer")
    return Example(place, text=text)


def _answered(messages: list[Json], answer: Any) -> list[Json]:
    last = messages[-1]
    if last["role"] == "assistant":
        if last["content"] != answer:
            raise RequestError("has an answer besides the one that ends its messages: keep one")
        return messages
    if isinstance(answer, list):  # TRL's prompt and completion, of which only the completion is learnt
        read_only = [message | {"weight": 0} for message in messages]
        return read_only + to_messages(answer, "the answer")
    if isinstance(last["content"], str) and _RENDERED_PROMPT.search(last["content"]):
        raise RequestError('its question ends in "Assistant:". Remove the role labels, or give it all as one "text".')
    return [*messages, {"role": "assistant", "content": as_text(answer, "the answer")}]


def _check_unread(rest: Json) -> None:
    """Refuse an example whose other fields say that it should be learnt differently."""
    neutral = {"weight": ("1", "1.0"), "reasoning_effort": ("none", "medium"), "enable_thinking": ("True", "False")}
    refuse_unread([name for name, value in rest.items() if str(value) not in neutral.get(name, ())], "")
