"""Other APIs' names and forms for the fields that this server honours.

A reader takes the value that a client sent and returns this server's fields. For a value that it cannot read, it
raises `ValueError` with the rest of a sentence that begins with the field's name.
"""

import json
from collections.abc import Callable
from typing import Any

from rwkv7.sampling_params import SAMPLING_FIELDS
from rwkv7.server.protocols.body import Json
from rwkv7.server.protocols.content_parts import system_text

_BAN = -100
_MAX_ITEMS = 2**17  # twice the vocabulary
_THINK_TYPES = {"fast": "none", "free": "medium", "en": "medium", "enShort": "low", "enLong": "high"}

# Objects that hold fields of the request under their usual names, such as Ollama's `options` and Ai00's `sampler`.
WRAPPERS = {"options", "sampler", "sampler_override", "sampling_params", "extra_body", "chat_template_kwargs", "nvext"}
# Objects whose members have names of their own, which the tables write with a dot.
GROUPS = {"reasoning", "thinking", "text", "output_config", "structured_outputs", "names"}
# These win over the field that they set. Any other alias gives way to it.
OVERRIDES = {"max_completion_tokens", "max_output_tokens", "do_sample"}

# Fields that differ only in name.
ALIASES: dict[str, tuple[str, ...]] = {name: field.aliases for name, field in SAMPLING_FIELDS.items()}
ALIASES["max_tokens"] += ("max_length", "max_tokens_to_sample")
ALIASES["min_tokens"] += ("min_length",)
ALIASES["seed"] += ("sampler_seed", "random_seed")
ALIASES["logit_bias"] += ("bias",)
ALIASES["stop"] += ("stop_tokens", "stop_sequence", "stopping_strings")
ALIASES["ignore_eos"] += ("ban_eos_token", "bypass_eos")
ALIASES["add_special_tokens"] = ("add_bos_token", "pad_zero")
ALIASES["system"] = ("instructions", "system_prompt")
ALIASES["enable_thinking"] = ("enable_think", "reasoning.enabled")
ALIASES["reasoning_effort"] = ("reasoning.effort",)
ALIASES["thinking_budget"] = (
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "max_thinking_tokens",
    "reasoning_budget",
)


def as_integer(value: Any) -> Any:
    """Turn a whole number that was written as a float into an integer, and leave any other value as it is."""
    return int(value) if type(value) is float and value.is_integer() else value


def _token_id(value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        return int(value)
    token = as_integer(value)
    if type(token) is not int:
        raise ValueError(f"takes token ids, not {value!r:.40}")
    return token


def _items(value: object) -> list[Any]:
    if not isinstance(value, list) or len(value) > _MAX_ITEMS:
        raise ValueError(f"must be a list of at most {_MAX_ITEMS} items")
    return value


def _switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError("must be true or false")


def _stop(value: object) -> Json:
    """Read stop strings, among which TabbyAPI and rwkv_lightning also take token ids."""
    stops = [value] if isinstance(value, str) else _items(value)
    token_ids = [_token_id(stop) for stop in stops if not isinstance(stop, str)]
    return {"stop": [stop for stop in stops if isinstance(stop, str)], "stop_token_ids": token_ids}


def _logit_bias(value: object) -> Json:
    """Read an object, or llama.cpp's list of pairs, in which `false` bans a token."""
    if not isinstance(value, dict | list) or len(value) > _MAX_ITEMS:
        raise ValueError(f"must map at most {_MAX_ITEMS} token ids to numbers")
    pairs = value.items() if isinstance(value, dict) else value
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("must map token ids to numbers")
    return {"logit_bias": {_token_id(token): _BAN if bias is False else bias for token, bias in pairs}}


def _banned_tokens(value: object) -> Json:
    tokens = _items(value.split(",", _MAX_ITEMS) if isinstance(value, str) else value)
    return {"logit_bias": dict.fromkeys(map(_token_id, tokens), _BAN)}


def _limit(value: object) -> Json:
    """Read a limit on tokens. In llama.cpp and Ollama, -2 fills the context, which has no end here."""
    return {"max_tokens": -1 if value == -2 else value}


def _think(value: object) -> Json:
    """Read a switch or an effort."""
    return {"reasoning_effort": value} if isinstance(value, str) else {"enable_thinking": _switch(value)}


def _think_type(value: object) -> Json:
    if not isinstance(value, str) or value not in _THINK_TYPES:
        raise ValueError(f"must be one of {', '.join(_THINK_TYPES)}")
    return {"reasoning_effort": _THINK_TYPES[value]}


def _response_format(value: object) -> Json:
    match value:
        case {"type": "text"}:
            return {}
        case {"schema": _, **rest} if rest.get("type") in ("json_schema", None):  # as Responses and Messages write it
            return {"response_format": {"type": "json_schema", "json_schema": value}}
    return {"response_format": value}


def _schema(value: object) -> Json:
    """Read a JSON schema: bare, as text, or in OpenAI's wrapper."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("must be a JSON schema") from None
    if isinstance(value, dict) and "schema" in value and value.keys() <= {"schema", "name", "description", "strict"}:
        value = value["schema"]
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def _any_json(value: object) -> Json:
    return {"response_format": {"type": "json_object"}} if _switch(value) else {}


def _constraint(kind: str) -> Callable[[object], Json]:
    return lambda value: {"response_format": {"type": kind, kind: value}}


def _renamed(name: str) -> Callable[[object], Json]:
    return OWN_READERS.get(name) or (lambda value: {name: value})


# This server's fields that clients write in several forms.
OWN_READERS: dict[str, Callable[[object], Json]] = {
    "stop": _stop,
    "stop_token_ids": lambda value: {"stop_token_ids": list(map(_token_id, _items(value)))},
    "logit_bias": _logit_bias,
    "system": lambda value: {"system": system_text(value, "system")},
    "response_format": _response_format,
}

READERS: dict[str, Callable[[object], Json]] = {
    **OWN_READERS,
    **{alias: _renamed(name) for name, aliases in ALIASES.items() for alias in aliases},
    **dict.fromkeys(["n_predict", "num_predict"], _limit),
    **dict.fromkeys(["custom_token_bans", "banned_tokens", "suppress_tokens"], _banned_tokens),
    "do_sample": lambda value: {} if _switch(value) else {"temperature": 0},
    # Thinking
    **dict.fromkeys(["think", "thinking", "reasoning"], _think),
    "thinking.type": lambda value: {"enable_thinking": value != "disabled"},
    "think_type": _think_type,
    # Constraints
    **dict.fromkeys(["text.format", "output_config.format", "output_format"], _response_format),
    **dict.fromkeys(["structured_outputs.json", "guided_json", "json_schema", "response_schema"], _schema),
    **dict.fromkeys(["structured_outputs.choice", "guided_choice"], _constraint("choice")),
    **dict.fromkeys(["structured_outputs.regex", "guided_regex", "regex", "regex_pattern"], _constraint("regex")),
    **dict.fromkeys(
        ["structured_outputs.grammar", "guided_grammar", "grammar", "grammar_string", "ebnf"], _constraint("grammar")
    ),
    **dict.fromkeys(["structured_outputs.json_object", "guided_json_object"], _any_json),
    "format": lambda value: _any_json(True) if value == "json" else _schema(value),
}
