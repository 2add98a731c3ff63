"""Requests in the shapes that real clients send, from tests/data/requests, against the demo model."""

import json
import re
from pathlib import Path

import pytest

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
RIVER = [{"role": "user", "content": "What is a river?"}]
MOOD = {
    "type": "object",
    "properties": {"mood": {"const": "calm"}},
    "required": ["mood"],
    "additionalProperties": False,
}


def request(name):
    return json.loads((Path(__file__).parents[1] / "data/requests" / f"{name}.json").read_text())


@pytest.fixture
def post(http):
    def post(route, body):
        response = http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return post


def text_of(answer):
    if "choices" in answer:
        (choice,) = answer["choices"]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    return (answer["output"][-1] if "output" in answer else answer)["content"][-1]["text"]


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("tool-map", "get_weather", {"city": "Paris"}),
        ("tool-format", "get_weather", {"city": "Paris"}),
        ("argument-order", "add", {"a": 12, "b": 30}),
    ],
)
def test_the_right_call_is_made(post, name, function, arguments):
    (call,) = post(CHAT, request(name))["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (function, arguments)


def test_a_schema_inside_json_object_is_enforced(post):
    assert json.loads(text_of(post(CHAT, request("json-object-with-schema")))) in ({"mood": "good"}, {"mood": "bad"})


@pytest.mark.parametrize(("name", "field"), [("ai00-default-state", "state"), ("model-rwkv", "model")])
def test_other_servers_default_names_mean_the_served_model(post, name, field):
    assert text_of(post(CHAT, request(name))) == text_of(post(CHAT, request(name) | {field: None}))


def test_a_seed_of_minus_one_is_random(post):
    assert len({text_of(post(TEXT, request("seed-minus-one"))) for _ in range(5)}) > 1


def test_functions_stay_usable_among_other_tools(post):
    body = request("mixed-tools")
    assert post(RESPONSES, body)["output"]
    body |= {"input": "What is the weather in Paris?", "max_output_tokens": 60}
    (call,) = post(RESPONSES, body)["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Paris"})
    (call,) = post(RESPONSES, body | {"tool_choice": {"type": "function", "name": "count_books"}})["output"]
    assert (call["namespace"], call["name"]) == ("shelf", "count_books")


def test_an_item_reference_reads_the_stored_item(post):
    second = request("item-reference-2")
    second["input"][1]["id"] = post(RESPONSES, request("item-reference-1"))["output"][0]["id"]
    assert "Ada" in text_of(post(RESPONSES, second))


def test_a_changing_billing_line_leaves_the_prefix_cached(post):
    first, second = (post(MESSAGES, request(f"changing-header-{number}"))["usage"] for number in (1, 2))
    assert second["cache_read_input_tokens"] > first["input_tokens"] / 2


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_system_message_after_the_users_leaves_the_question_to_answer(post, route):
    body = request("system-after-user")
    if route == RESPONSES:
        body["input"] = body.pop("messages")
    assert "water" in text_of(post(route, body))


def test_a_tool_reference_is_read_as_the_tools_name(post):
    referring, naming = request("tool-reference"), request("tool-reference")
    naming["messages"][-1]["content"][0]["content"] = "get_weather"
    assert post(f"{MESSAGES}/count_tokens", referring) == post(f"{MESSAGES}/count_tokens", naming)
    assert post(MESSAGES, referring)["content"]


@pytest.mark.parametrize(
    ("route", "fields", "pattern"),
    [
        (CHAT, {"guided_choice": ["north", "south"]}, "north|south"),
        (CHAT, {"structured_outputs": {"regex": r"\d{3}-\d{2}"}}, r"\d{3}-\d{2}"),
        (CHAT, {"grammar": 'root ::= "<" [xy] ">"'}, "<[xy]>"),
        (CHAT, {"json_schema": MOOD}, '{"mood": ?"calm"}'),
        (TEXT, {"structured_outputs": {"choice": ["north", "south"]}}, " ?(north|south)"),
        (TEXT, {"guided_json": json.dumps(MOOD)}, r'\s*{"mood": ?"calm"}'),
        (RESPONSES, {"guided_grammar": 'start: "up" | "down"'}, "up|down"),
        (MESSAGES, {"guided_regex": "[A-C]{4}"}, "[A-C]{4}"),
    ],
)
def test_other_servers_constraints_are_enforced(post, route, fields, pattern):
    asked = {TEXT: {"prompt": "A river"}, RESPONSES: {"input": RIVER}}.get(route, {"messages": RIVER})
    assert re.fullmatch(pattern, text_of(post(route, asked | fields | {"max_tokens": 40, "temperature": 0})))
