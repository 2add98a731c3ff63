"""Reading a row's fields as OpenAI's messages, be they ShareGPT's, Alpaca's, or a question and its answer."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rwkv7.chat.messages import as_list, as_object
from rwkv7.cli.datafiles.rows import DataRow, Json, read_rows
from rwkv7.cli.datafiles.tables import plain_name
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames
from rwkv7.tuning.examples import THOUGHT_NAMES

_CONVERSATION_NAMES = ("messages", "conversations", "conversation")
_QUESTION_NAMES = ("prompt", "prompts", "question", "questions", "instruction", "query", "problem", "q", "问题")
# These are the question only if no field above is there. Beside one, `input` is its context and `user` an id.
_OTHER_QUESTION_NAMES = ("input", "inputs", "user", "human")
_CONTEXT_NAMES = ("input", "context")
_ANSWER_NAMES = (
    *("answer", "answers", "response", "responses", "output", "outputs", "completion", "reply", "solution"),
    *("target", "targets", "assistant", "gpt", "bot", "a", "答案", "回答"),
)
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_MEDIA_NAMES = ("image", "images", "video", "videos", "audios")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def read_data_file(path: Path, encoding: str | None, columns: ColumnNames, plain_field: str) -> list[DataRow]:
    """Read a file's rows, and refuse a named column that none has, which would pass for one of empty cells."""
    named = columns.given()
    known = {*_CONVERSATION_NAMES, *_QUESTION_NAMES, *_OTHER_QUESTION_NAMES, *_ANSWER_NAMES, "text"}
    rows = read_rows(path, encoding, plain_field, known.union(map(plain_name, named.values())))
    for role, name in named.items():
        present = (plain_name(field) for row in rows for field in row.fields)
        if rows and plain_name(name) not in present:
            first = f"{rows[0].place} has {list(rows[0].fields)!r:.200}"
            raise RequestError(f"--{role}-column: nothing has a value for {name!r}; {first}.")
    return rows


class RowFields:
    """A row's filled fields, by plain name. Reading one takes it out, so `rest` holds what nothing has read."""

    def __init__(self, fields: Mapping[str, Any], columns: ColumnNames) -> None:
        self.rest = _by_plain_name(fields)
        self._listed = f"it has values for {list(self.rest)!r:.200}"
        self._columns = columns
        # Taken out first, so that a column with a usual name is not also read in its usual role.
        chosen = {role: plain_name(name) for role, name in columns.given().items()}
        self._chosen = {role: self.rest.pop(name, None) for role, name in chosen.items()}

    def missing(self, what: str, *roles: str) -> RequestError:
        """Return the error for a row that lacks `what`, which any of the columns `roles` would give."""
        for role in roles:
            if role in self._chosen:
                return RequestError(f"has no value for {getattr(self._columns, role)!r}; {self._listed}")
        options = " or ".join(f"--{role}-column" for role in roles)
        return RequestError(f"has no {what}; {self._listed}. Fill it in, or name its field with {options}.")

    def text(self) -> Any:
        return self._take("text", ("text",))

    def answer(self) -> Any:
        return self._take("answer", _ANSWER_NAMES)

    def thought(self) -> Any:
        return self._take("thought", THOUGHT_NAMES)

    def system(self) -> Any:
        return self._take("system", _SYSTEM_NAMES)

    def tools(self) -> list[Any] | None:
        tools = self._take(None, ("tools", "functions"))
        return None if tools is None else list(map(_tool, as_list(_decoded(tools, "tools"), "tools")))

    def messages(self) -> list[Json] | None:
        """Return the conversation, or the history and the question, after any system text. None without either."""
        conversation = None if "question" in self._chosen else self._take(None, _CONVERSATION_NAMES)
        messages = self._question() if conversation is None else to_messages(conversation, "messages")
        return self.in_context(messages) if messages else None

    def drop_reference(self) -> None:
        """Take out a data set's own text and thought, which would otherwise be read as settings of those names."""
        for name in ("text", *THOUGHT_NAMES) if self.has_answer() else ("text",):
            if isinstance(self.rest.get(name), str):
                del self.rest[name]

    def has_answer(self) -> bool:
        return not self.rest.keys().isdisjoint(_ANSWER_NAMES)

    def has_question(self) -> bool:
        """Return whether a field with a usual name holds a question or a conversation."""
        return not self.rest.keys().isdisjoint((*_CONVERSATION_NAMES, *_QUESTION_NAMES, "input", "inputs"))

    def in_context(self, messages: list[Json]) -> list[Json]:
        """Put the row's system text and history before `messages`."""
        for name in _MEDIA_NAMES:
            if name in self.rest:
                raise RequestError(f'has "{name}", but the model reads only text')
        messages = self._history() + messages
        system = self.system()
        if system is None or messages[0] == {"role": "system", "content": system}:
            return messages
        return [{"role": "system", "content": system}, *messages]

    def _question(self) -> list[Json]:
        question = self._take("question", _QUESTION_NAMES)
        if question is None:
            question = self._take("question", _OTHER_QUESTION_NAMES)
        if question is None:
            return []
        if isinstance(question, list):
            return to_messages(question, "the question")
        context = [as_text(self.rest.pop(name), name) for name in _CONTEXT_NAMES if name in self.rest]
        return [{"role": "user", "content": "\n".join([as_text(question, "the question"), *context])}]

    def _history(self) -> list[Json]:
        """Return Alpaca's earlier turns, which are pairs of a question and its answer or as messages."""
        messages = []
        for index, turn in enumerate(as_list(_decoded(self.rest.pop("history", []), "history"), "history")):
            match turn:
                case [str(question), str(answer)]:
                    messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                case _:
                    messages.append(_message(turn, f"history[{index}]"))
        return messages

    def _take(self, role: str | None, names: Collection[str]) -> Any:
        """Take out the user's column for `role`, or else the one field among `names`."""
        if role in self._chosen:
            return self._chosen[role]
        found = {name: self.rest.pop(name) for name in names if name in self.rest}
        values = list(found.values())
        if any(value != values[0] for value in values):
            remedy = f"choose one with --{role}-column" if role else "keep one"
            raise RequestError(f"has both {' and '.join(map(json.dumps, found))}: {remedy}")
        return values[0] if values else None


def as_text(value: Any, name: str) -> str:
    """Return a field as text. A number counts, as an answer often is one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RequestError(f"{name} must be a string")
    return str(value)


def to_messages(value: Any, name: str) -> list[Json]:
    return [_message(item, f"{name}[{index}]") for index, item in enumerate(as_list(_decoded(value, name), name))]


def _by_plain_name(fields: Mapping[str, Any]) -> Json:
    """Key the fields by plain name, less the empty ones, which a table saved as JSON has for its empty cells."""
    plain: Json = {}
    for name, value in fields.items():
        if value not in (None, "", []) and plain.setdefault(plain_name(name), value) != value:
            raise RequestError(f"has two fields named {plain_name(name)!r:.60}: keep one")
    return plain


def _decoded(value: Any, name: str) -> Any:
    """Parse a value if it is text, which is how table cells and many data sets hold JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is text, but not valid JSON ({error})") from None


def _message(item: object, where: str) -> Json:
    """Translate one message to OpenAI's form, which is checked later. Fields that are not translated stay."""
    given = as_object(item, where)
    message = _by_plain_name(given)
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", None) or message.pop("value", None) or message.pop("text", None)
    if content is None and any(plain_name(name) in ("content", "value") and given[name] == "" for name in given):
        content = ""
    role = plain_name(role) if isinstance(role, str) else role
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call"):  # ShareGPT has a call in a message of its own
        role, calls, content = "assistant", content, ""
    if calls:
        calls = _decoded(calls, f"{where}'s call")
        message["tool_calls"] = list(map(_wrapped, calls if isinstance(calls, list) else [calls]))
    return {"role": _ROLES.get(role, role) if isinstance(role, str) else role, "content": content, **message}


def _tool(tool: Any) -> Any:
    if isinstance(tool, dict) and "input_schema" in tool:  # Anthropic's name
        tool = tool | {"parameters": tool["input_schema"]}
    return _wrapped(tool)


def _wrapped(function: Any) -> Any:
    """Put a function, or a call of one, inside the object that OpenAI has around it. Data sets often omit that."""
    if isinstance(function, dict) and "name" in function and function.get("type", "function") == "function":
        return function if "function" in function else {"type": "function", "function": function}
    return function
