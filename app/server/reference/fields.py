"""What the fields of request bodies mean. A field has the same meaning on every route that takes it."""

from typing import Any

from rwkv7.sampling_params import SAMPLING_FIELDS
from rwkv7.server.protocols.aliases import ALIASES

DESCRIPTIONS = {
    **{name: field.description for name, field in SAMPLING_FIELDS.items()},
    "model": "The served model's name, or that of a tuned state. Optional.",
    "state": "The name of a tuned state to start from.",
    "session_id": "Continue this session, creating it if need be. The request then holds only what is new.",
    "session_turn": "Continue from this many of the session's first turns, and replace the later ones.",
    "stream": "Send server-sent events.",
    "stream_options": "`include_usage` ends the stream with a chunk that has `usage` and no choices.",
    "add_special_tokens": "`false` leaves out the token 0 that comes first.",
    "max_tokens": SAMPLING_FIELDS["max_tokens"].description + " The default is 4096, or 16 for a raw completion.",
    "max_completion_tokens": "Wins over `max_tokens`.",
    "max_output_tokens": "Wins over `max_tokens`.",
    "stop_sequences": SAMPLING_FIELDS["stop"].description,
    "n": "Choices for each prompt.",
    "return_token_ids": "Add `token_ids` to each choice.",
    "response_format": "Holds the reply to a form: `json_object`, `json_schema`, `choice`, `regex` or `grammar`. "
    "`structured_outputs`, `guided_json`, `guided_choice`, `guided_regex`, `guided_grammar`, `json_schema` and "
    "`grammar` do the same.",
    "messages": "The conversation, in text. A final assistant message is continued.",
    "system": "The system text.",
    "tools": "Functions, custom tools and namespaces of them that the model may call. Hosted tools are left out.",
    "tool_choice": "Whether the model may call tools, must call one, or must call a certain one.",
    "parallel_tool_calls": "`false` allows at most one call.",
    "reasoning_effort": "`low`, `medium` or `high` makes the model think first; `none` is the default.",
    "reasoning": "Its `effort` is `none`, `low`, `medium` or `high`.",
    "thinking": "Makes the model think first, for at most `budget_tokens`.",
    "thinking_budget": "Close the thought after this many tokens. By itself it turns thinking on.",
    "enable_thinking": "`true` is `reasoning_effort` `medium`.",
    "chat_template_kwargs": "May hold `enable_thinking`.",
    "logprobs": "Report log-probabilities. In a raw completion, the number of alternatives for each token.",
    "top_logprobs": "The number of alternatives to report for each token.",
    "prompt": "Text. A completion also takes token ids, or a list of prompts.",
    "suffix": "The text after the gap that the model is to fill.",
    "echo": "Put the prompt before the text, and its log-probabilities before the text's.",
    "input": "A user's text, or a list of messages, calls, their outputs, and references to stored items.",
    "instructions": "System text for this response alone.",
    "previous_response_id": "Continue from this stored response, and from its state.",
    "store": "`false` keeps nothing of this response.",
    "text": "In a response, its `format` is that of the reply. In an append, raw text to read.",
    "include": "`message.output_text.logprobs` reports log-probabilities.",
    "metadata": "Strings that are stored with the response.",
    "output_config": "`format` has a JSON schema for the reply, and `effort` is that of its thinking.",
    "tokens": "Token ids.",
    "id": "The new session's id.",
    "turn": "How many of the first turns to keep.",
}
DESCRIPTIONS |= {
    name: f"{DESCRIPTIONS[name]} Other names: {', '.join(f'`{alias}`' for alias in aliases)}."
    for name, aliases in ALIASES.items()
    if aliases
}

# Of the fields whose values are checked by hand, so that the Python API checks them alike.
_OBJECTS = {"type": "array", "items": {"type": "object"}}
_STRING, _OBJECT, _INTEGER = {"type": "string"}, {"type": "object"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}
TYPES: dict[str, dict[str, Any]] = {
    **{name: {"type": "integer" if field.kind is int else "number"} for name, field in SAMPLING_FIELDS.items()},
    "logit_bias": {"type": "object", "additionalProperties": {"type": "number"}},
    "stop": {"anyOf": [_STRING, _STRINGS]},
    "stop_token_ids": {"type": "array", "items": _INTEGER},
    "ignore_eos": {"type": "boolean"},
    "max_completion_tokens": _INTEGER,
    "max_output_tokens": _INTEGER,
    "stop_sequences": _STRINGS,
    "instructions": _STRING,
    "messages": _OBJECTS,
    "tools": _OBJECTS,
    "tool_choice": {"anyOf": [_STRING, _OBJECT]},
    "response_format": _OBJECT,
    "system": {"anyOf": [_STRING, _OBJECTS]},
    "input": {"anyOf": [_STRING, _OBJECTS]},
    "prompt": {"anyOf": [_STRING, {"type": "array"}]},
    "text": _STRING,
}
