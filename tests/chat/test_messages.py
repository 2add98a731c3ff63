import numpy
import pytest

from rwkv7 import RequestError
from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.raw_prompts import is_batch, parse_prompts


def test_developer_parts_and_null_content():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "s"},
        {"role": "user", "content": parts, "name": "ada"},
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
    ]
    assert parse_messages(messages) == [Message("system", "s"), Message("user", "a\nb"), Message("assistant", "")]


@pytest.mark.parametrize(
    ("fields", "text", "thought"),
    [
        ({"content": None, "refusal": "No."}, "No.", ""),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No.", ""),
        ({"content": "a", "reasoning": "hm"}, "a", "hm"),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]}, "a", "hm"),
        ({"content": [{"type": "redacted_thinking", "data": "x"}], "reasoning": {"id": 1}}, "", ""),
    ],
)
def test_refusals_and_thoughts_in_a_history(fields, text, thought):
    assert parse_messages([{"role": "assistant", **fields}]) == [Message("assistant", text, reasoning=thought)]


def test_a_message_survives_its_json_form():
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "call_1"},
    ]
    assert [message.to_json() for message in parse_messages(messages)] == messages


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ("Hi", "messages"),
        ({"role": "user", "content": "Hi"}, "messages"),
        (["Hi"], "messages[0]"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{"role": ["user"], "content": "Hi"}], "messages[0].role"),
        ([{"role": "user", "content": "Hi"}, {"role": "function", "content": "1"}], "messages[1].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": ["Hi"]}], "messages[0].content[0]"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0].type"),
        ([{"role": "user", "content": [{"type": "text", "text": 1}]}], "messages[0].content[0].text"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "messages[0].tool_calls[0].function"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "messages[0].tool_calls[0].function.name"),
        ([{"role": "assistant", "tool_calls": "f"}], "messages[0].tool_calls"),
        ([{"role": "user", "content": "", "tool_calls": [{}]}], "messages[0].tool_calls"),
        ([{"role": "user", "content": "Hi", "images": ["aGk="]}], "messages[0].images"),
        ([{"role": "tool", "content": "1", "tool_call_id": 1}], "messages[0].tool_call_id"),
    ],
)
def test_a_bad_message_is_named(messages, param):
    with pytest.raises(RequestError) as caught:
        parse_messages(messages)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("given", "prompts", "batch"),
    [
        ("a", ["a"], False),
        ([1, 2], [[1, 2]], False),
        (range(2), [[0, 1]], False),
        (list(numpy.arange(2)), [[0, 1]], False),
        (["a", [1]], ["a", [1]], True),
        ([], [], True),
    ],
)
def test_forms_of_prompt(given, prompts, batch):
    assert parse_prompts(given) == prompts
    assert is_batch(given) == batch


@pytest.mark.parametrize("prompt", [None, 1, b"a", [1, "a"], ["a", 1], [1.0], [True], [[[1]]], {"a": 1}])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(RequestError, match="prompt must be"):
        parse_prompts(prompt)
