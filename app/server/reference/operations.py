"""Every public route, with examples. The tests send each example to a server."""

from typing import NamedTuple

from rwkv7.server.protocols.choices import ChatBody, CompletionBody
from rwkv7.server.protocols.messages import MessagesBody
from rwkv7.server.protocols.responses import ResponsesBody
from rwkv7.server.schemas import Fields
from rwkv7.server.session_routes import AppendBody, ForkBody, RewindBody
from rwkv7.server.token_routes import DetokenizeBody, TokenizeBody


class Operation(NamedTuple):
    route: str  # a method and a path
    summary: str
    returns: str
    body: type[Fields] | None = None
    examples: tuple[tuple[str, object], ...] = ()
    query: tuple[tuple[str, str], ...] = ()
    file: str = ""  # "in" or "out", where that is a safetensors file
    media_type: str = "application/json"


def _said(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "Get the weather in a city."}
_WEATHER = _said("What is the weather in Paris?")
_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": _CITY}}
_PENDING = "202 with `erasure_pending` while another program reads the log."
_SESSION = "The session: `id`, `kind`, `turns`, `tokens`, `created`, `updated` and `title`."

OPERATIONS = (
    Operation(
        "POST /v1/chat/completions",
        "Reply to messages",
        "OpenAI's `chat.completion`, or a stream of `chat.completion.chunk`.",
        ChatBody,
        (
            ("Chat", {"messages": _said("What is a river?")}),
            ("Stream a turn of a session", {"messages": _said("My name is Ada."), "session_id": "ada", "stream": True}),
            ("Think first", {"messages": _said("What is a river?"), "reasoning_effort": "low", "thinking_budget": 512}),
            (
                "Call a tool",
                {"messages": _WEATHER, "tools": [{"type": "function", "function": {**_TOOL, "parameters": _CITY}}]},
            ),
            ("Reply in JSON", {"messages": _said("Name a city, in JSON."), "response_format": _FORMAT}),
        ),
    ),
    Operation(
        "POST /v1/completions",
        "Continue raw text",
        "OpenAI's `text_completion`, or a stream of them.",
        CompletionBody,
        (
            ("Continue", {"prompt": "A river is", "max_tokens": 32, "temperature": 0}),
            ("Score a text", {"prompt": "A river is wet.", "max_tokens": 0, "echo": True, "logprobs": 1}),
            ("Fill a gap", {"prompt": "def add(a, b):\n", "suffix": "\n\nprint(add(1, 2))"}),
        ),
    ),
    Operation(
        "POST /v1/responses",
        "Create a response",
        "OpenAI's `response`, or a stream of its events.",
        ResponsesBody,
        (
            ("Respond", {"input": "My name is Ada."}),
            ("Call a tool", {"input": _WEATHER, "tools": [{"type": "function", **_TOOL, "parameters": _CITY}]}),
        ),
    ),
    Operation(
        "GET /v1/responses",
        "List stored responses",
        "`data`, `has_more` and `last_id`.",
        query=(("limit", "From 1 to 1000."), ("after", "The last page's `last_id`.")),
    ),
    Operation(
        "DELETE /v1/responses",
        "Erase all stored responses",
        f"Their `count`, and `deleted`. {_PENDING}",
        query=(("all", "Must be `true`."),),
    ),
    Operation("GET /v1/responses/{id}", "Fetch a stored response", "OpenAI's `response`."),
    Operation("DELETE /v1/responses/{id}", "Delete a stored response", f"Its `id`, and `deleted`. {_PENDING}"),
    Operation(
        "POST /v1/messages",
        "Reply to messages, in Anthropic's format",
        "Anthropic's `message`, or a stream of its events.",
        MessagesBody,
        (
            ("Chat", {"messages": _said("What is a river?"), "max_tokens": 256}),
            ("Call a tool", {"messages": _WEATHER, "tools": [{**_TOOL, "input_schema": _CITY}]}),
        ),
    ),
    Operation(
        "POST /v1/messages/count_tokens",
        "Count the tokens that the model would read",
        "`input_tokens`.",
        MessagesBody,
        (("Count", {"messages": _said("What is a river?")}),),
    ),
    Operation("GET /v1/models", "List the model and its tuned states", "OpenAI's list of `model` objects."),
    Operation("GET /v1/models/{name}", "Describe the model or a tuned state", "OpenAI's `model`."),
    Operation(
        "GET /v1/sessions",
        "List sessions",
        "`data`, `has_more` and `last_id`.",
        query=(("limit", "From 1 to 1000."), ("after", "The last page's `last_id`."), ("order", "`id` or `recent`.")),
    ),
    Operation("GET /v1/sessions/{id}", "Fetch a session", "The session, with its `messages` or `text`."),
    Operation(
        "POST /v1/sessions/{id}/append",
        "Read messages or text without generating",
        _SESSION,
        AppendBody,
        (("Read a document", {"messages": _said("Remember this: the secret word is heron.")}),),
    ),
    Operation("POST /v1/sessions/{id}/fork", "Copy a session", _SESSION, ForkBody, (("Fork", {"id": "ada-2"}),)),
    Operation(
        "POST /v1/sessions/{id}/rewind", "Drop a session's later turns", _SESSION, RewindBody, (("Undo", {"turn": 1}),)
    ),
    Operation("GET /v1/sessions/{id}/export", "Export a session", "A safetensors file.", file="out"),
    Operation("PUT /v1/sessions/{id}", "Import an exported session", _SESSION, file="in"),
    Operation("DELETE /v1/sessions/{id}", "Erase a session", f"Its `id`, and `deleted`. {_PENDING}"),
    Operation(
        "POST /tokenize",
        "Turn text into ids, or show what the model reads for a chat request",
        "`tokens` and `count`. For `messages`, which go with any other field of a chat request, also `text`.",
        TokenizeBody,
        (("Encode", {"prompt": "Hi"}), ("Show a chat's prompt", {"messages": _said("Hi"), "reasoning_effort": "low"})),
    ),
    Operation("POST /detokenize", "Turn ids into text", "`prompt`.", DetokenizeBody, (("Decode", {"tokens": [73]}),)),
    Operation("GET /tokenizer_info", "Describe the tokenizer", "`eos_token`, `bos_token` and `vocab_size`."),
    Operation("GET /health", "Check the engine", "`status`, while the engine can serve and the log can be written."),
    Operation("GET /metrics", "Read the metrics", "Prometheus's text format.", media_type="text/plain"),
)
