"""The two formats of a line of results: rwkv7's own, and OpenAI's batch output.

In both, a line shows which input, options and weights it was made from, so that a later run can go on from it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rwkv7.chat.reply import Reply
from rwkv7.cli.datafiles.rows import DataRow, Json
from rwkv7.errors import RequestError
from rwkv7.server.errors import code_of, describe
from rwkv7.server.protocols.writer import ResponseWriter
from rwkv7.states.names import digest

_VERSION = 1


class BatchResponse(NamedTuple):
    replies: Sequence[Reply]
    writer: ResponseWriter


BatchResult = BatchResponse | RequestError


class ModelIdentity(NamedTuple):
    """What made the results. None where a line does not say."""

    name: str | None = None
    fingerprint: str | None = None


class OutputFormat(Protocol):
    def head(self, index: int, row: DataRow) -> Json:
        """Return the fields that are known before the reply. They open the line."""

    def tail(self, index: int, row: DataRow, model: ModelIdentity, result: BatchResult) -> Json:
        """Return the other fields."""

    def is_result(self, line: Json) -> bool: ...

    def mismatch(self, line: Json, number: int, index: int, row: DataRow) -> str | None:
        """Return why line `number` of an existing file is not the result of `row`, or None if it is."""

    def model_of(self, line: Json) -> ModelIdentity: ...


class OwnFormat:
    """Each line repeats its input and the options. A request that fails stops the run."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options

    def head(self, index: int, row: DataRow) -> Json:
        return {"format": _VERSION, "index": index, "input": row.fields, "options": self._options}

    def tail(self, index: int, row: DataRow, model: ModelIdentity, result: BatchResult) -> Json:
        if isinstance(result, RequestError):
            raise RequestError(f"{row.place}: {result}")
        first, response = result.replies[0], result.writer.whole(result.replies)
        return {"model": model.name, "fingerprint": model.fingerprint, **_summary(first, response)}

    def is_result(self, line: Json) -> bool:
        return _is_newer(line) or line.keys() >= {"format", "index", "input", "options", "model", "text"}

    def mismatch(self, line: Json, number: int, index: int, row: DataRow) -> str | None:
        if _is_newer(line):
            return "was written by a newer release of rwkv7"
        if line["index"] != index:
            return f"has lost or gained lines: line {number} holds result {line['index']}, not {index}"
        if line["input"] != row.fields:
            return f"was made from other input: its line {number} does not answer {row.place}"
        if line["options"] != self._options:
            return f"was made with the options {json.dumps(line['options'])}, not {json.dumps(self._options)}"
        return None

    def model_of(self, line: Json) -> ModelIdentity:
        return ModelIdentity(line["model"], line.get("fingerprint"))


class OpenAIFormat:
    """OpenAI's fields and no others. `id` is a hash of the input and options, and `request_id` names the weights."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options

    def head(self, index: int, row: DataRow) -> Json:
        made_from = digest(json.dumps([row.fields, self._options], sort_keys=True))
        return {"id": f"batch_req_{made_from}", "custom_id": row.fields["custom_id"]}

    def tail(self, index: int, row: DataRow, model: ModelIdentity, result: BatchResult) -> Json:
        if isinstance(result, RequestError):
            status, body = describe(result)
            error = {"code": code_of(result), "message": str(result)}
        else:
            status, body, error = 200, result.writer.whole(result.replies), None
        response = {"status_code": status, "request_id": f"req_{model.fingerprint}_{index}", "body": body}
        return {"response": response, "error": error}

    def is_result(self, line: Json) -> bool:
        match line:
            case {"id": str(), "custom_id": str(), "response": {"request_id": str()}}:
                return True
        return False

    def mismatch(self, line: Json, number: int, index: int, row: DataRow) -> str | None:
        if line["id"] != self.head(index, row)["id"]:
            return f"was made from other input or with other options: its line {number} does not answer {row.place}"
        return None

    def model_of(self, line: Json) -> ModelIdentity:
        return ModelIdentity(fingerprint=line["response"]["request_id"].removeprefix("req_").rpartition("_")[0])


def _is_newer(line: Json) -> bool:
    return isinstance(line.get("format"), int) and line["format"] > _VERSION


def _summary(first: Reply, response: Mapping[str, Any]) -> Json:
    """Return the first reply and the token counts, with the response's `choices` if they hold more than its text."""
    choices, usage = response["choices"], response["usage"]
    summary = {"text": first.text, "finish_reason": first.outcome}
    summary |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    parts = {**choices[0], **choices[0].get("message", {})}
    extras = {name for name, value in parts.items() if value} - {"finish_reason", "message", "role", "content", "text"}
    is_plain = len(choices) == 1 and not extras and parts.get("text", first.text) == first.text
    return summary if is_plain else summary | {"choices": choices}
