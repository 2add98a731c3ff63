"""The two formats of a line of results: rwkv7's own, and OpenAI's batch output.

In both, a line shows which input, options and weights it was made from, so that a later run can go on from it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rwkv7.chat.reply import Reply
from rwkv7.cli.records import Record
from rwkv7.errors import RequestError
from rwkv7.server.errors import code_of, describe
from rwkv7.server.protocols.wire import Wire
from rwkv7.states.names import digest

Json = dict[str, Any]

_VERSION = 1


class Answer(NamedTuple):
    replies: Sequence[Reply]
    wire: Wire


Outcome = Answer | RequestError


class Model(NamedTuple):
    """What made the results. None where a line does not say."""

    name: str | None = None
    fingerprint: str | None = None


class Format(Protocol):
    def head(self, index: int, record: Record) -> Json:
        """The fields that are known before the reply. They open the line."""

    def tail(self, index: int, record: Record, model: Model, outcome: Outcome) -> Json:
        """The other fields."""

    def is_result(self, line: Json) -> bool: ...

    def mismatch(self, line: Json, number: int, index: int, record: Record) -> str | None:
        """Why line `number` of an existing file is not the result of `record`, or None if it is."""

    def model_of(self, line: Json) -> Model: ...


class OwnFormat:
    """Each line repeats its input and the options. A request that fails stops the run."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options

    def head(self, index: int, record: Record) -> Json:
        return {"format": _VERSION, "index": index, "input": record.fields, "options": self._options}

    def tail(self, index: int, record: Record, model: Model, outcome: Outcome) -> Json:
        if isinstance(outcome, RequestError):
            raise RequestError(f"{record.place}: {outcome}")
        first, response = outcome.replies[0], outcome.wire.whole(outcome.replies)
        return {"model": model.name, "fingerprint": model.fingerprint, **_summary(first, response)}

    def is_result(self, line: Json) -> bool:
        return _is_newer(line) or line.keys() >= {"format", "index", "input", "options", "model", "text"}

    def mismatch(self, line: Json, number: int, index: int, record: Record) -> str | None:
        if _is_newer(line):
            return "was written by a newer release of rwkv7"
        if line["index"] != index:
            return f"has lost or gained lines: line {number} holds result {line['index']}, not {index}"
        if line["input"] != record.fields:
            return f"was made from other input: its line {number} does not answer {record.place}"
        if line["options"] != self._options:
            return f"was made with the options {json.dumps(line['options'])}, not {json.dumps(self._options)}"
        return None

    def model_of(self, line: Json) -> Model:
        return Model(line["model"], line.get("fingerprint"))


class OpenAIFormat:
    """OpenAI's fields and no others. `id` is a hash of the input and options, and `request_id` names the weights."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options

    def head(self, index: int, record: Record) -> Json:
        made_from = digest(json.dumps([record.fields, self._options], sort_keys=True))
        return {"id": f"batch_req_{made_from}", "custom_id": record.fields["custom_id"]}

    def tail(self, index: int, record: Record, model: Model, outcome: Outcome) -> Json:
        if isinstance(outcome, RequestError):
            status, body = describe(outcome)
            error = {"code": code_of(outcome), "message": str(outcome)}
        else:
            status, body, error = 200, outcome.wire.whole(outcome.replies), None
        response = {"status_code": status, "request_id": f"req_{model.fingerprint}_{index}", "body": body}
        return {"response": response, "error": error}

    def is_result(self, line: Json) -> bool:
        match line:
            case {"id": str(), "custom_id": str(), "response": {"request_id": str()}}:
                return True
        return False

    def mismatch(self, line: Json, number: int, index: int, record: Record) -> str | None:
        if line["id"] != self.head(index, record)["id"]:
            return f"was made from other input or with other options: its line {number} does not answer {record.place}"
        return None

    def model_of(self, line: Json) -> Model:
        return Model(fingerprint=line["response"]["request_id"].removeprefix("req_").rpartition("_")[0])


def _is_newer(line: Json) -> bool:
    return isinstance(line.get("format"), int) and line["format"] > _VERSION


def _summary(first: Reply, response: Mapping[str, Any]) -> Json:
    """The first reply and the counts of tokens, with the HTTP response's `choices` if they hold more than its text."""
    choices, usage = response["choices"], response["usage"]
    summary = {"text": first.text, "finish_reason": first.outcome}
    summary |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    parts = {**choices[0], **choices[0].get("message", {})}
    extras = {name for name, value in parts.items() if value} - {"finish_reason", "message", "role", "content", "text"}
    is_plain = len(choices) == 1 and not extras and parts.get("text", first.text) == first.text
    return summary if is_plain else summary | {"choices": choices}
