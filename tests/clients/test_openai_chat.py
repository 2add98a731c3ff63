"""Chat through the official client: thinking, tools, JSON and log-probabilities, with and without a session."""

import json
from typing import Literal

import openai
import pydantic
import pytest

GREEDY = {"model": "demo", "temperature": 0, "max_tokens": 200}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get the weather", "parameters": CITY},
}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


class Person(pydantic.BaseModel):
    mood: Literal["calm", "glad"]
    age: int = pydantic.Field(ge=1, le=99)
    likes: list[bool] = pydantic.Field(max_length=2)


class Weather(pydantic.BaseModel):
    city: str


def said(text):
    return [{"role": "user", "content": text}]


def named(name):
    return {"type": "function", "function": {"name": name}}


def parts(completion):
    message = completion.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, completion.choices[0].finish_reason


def ask(client, messages, **fields):
    """The reply, which must be the same streamed through the client's helper class and whole."""
    whole = client.chat.completions.create(**GREEDY | fields, messages=messages)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(
        **GREEDY | fields, messages=messages, stream=True, stream_options=usage
    ):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert parts(streamed) == parts(whole)
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return whole


def test_effort_sets_the_length_of_the_thought(client):
    none, low, high = (ask(client, said("What is a river?"), reasoning_effort=e) for e in ("none", "low", "high"))
    assert parts(none)[0] is None and "water" in parts(none)[1]
    assert parts(low)[1:] == parts(high)[1:] == parts(none)[1:]
    assert 0 < len(parts(low)[0]) < len(parts(high)[0]) and "think>" not in parts(high)[0]
    assert 0 < high.usage.completion_tokens_details.reasoning_tokens < high.usage.completion_tokens


@pytest.mark.parametrize(
    "switch", [{"enable_thinking": True}, {"enable_think": True}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_other_names_for_thinking(client, switch):
    assert parts(client.chat.completions.create(**GREEDY, messages=said("Hi"), extra_body=switch))[0]


def test_a_budget_ends_the_thought_and_the_token_limit_ends_the_reply(client):
    cut = ask(client, said("What is a river?"), reasoning_effort="high", extra_body={"thinking_budget": 6})
    assert cut.usage.completion_tokens_details.reasoning_tokens == 6
    assert "water" in parts(cut)[1] and parts(cut)[3] == "stop"
    assert parts(ask(client, said("What is a river?"), reasoning_effort="high", max_tokens=6)) == (
        parts(cut)[0],
        "",
        [],
        "length",
    )


@pytest.mark.parametrize(
    ("fields", "fenced"),
    [
        ({}, False),
        ({"reasoning_effort": "low"}, False),
        ({"tool_choice": "required"}, False),
        ({"tool_choice": named("get_weather")}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "medium"}, True),
    ],
)
def test_a_call_and_its_result(client, fields, fenced):
    messages = said("What is the weather in Paris?")
    calling = ask(client, messages, tools=[ADD, WEATHER], **fields)
    assert parts(calling)[1:] == (None, [("get_weather", {"city": "Paris"})], "tool_calls")
    message = calling.choices[0].message
    assert message.tool_calls[0].id.startswith("call_json_") == fenced
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"temp": 21}'}]
    assert parts(ask(client, messages, tools=[ADD, WEATHER]))[1:] == ("It is 21 degrees in Paris.", [], "stop")


def test_a_fenced_call_that_the_model_chose_is_parsed(client):
    messages = [{"role": "system", "content": "Return only a JSON function call."}, *said("Weather in Paris?")]
    calling = ask(client, messages, tools=[WEATHER])
    assert parts(calling)[2] == [("get_weather", {"city": "Paris"})]
    assert calling.choices[0].message.tool_calls[0].id.startswith("call_json_")


def test_parallel_calls_can_be_switched_off(client):
    question = said("What is the weather in Paris and London?")
    both = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "London"})]
    assert parts(ask(client, question, tools=[WEATHER]))[2] == both
    assert parts(ask(client, question, tools=[WEATHER], parallel_tool_calls=False))[2] == both[:1]


def test_tool_choice_overrules_the_model(client):
    assert parts(ask(client, said("Hello!"), tools=[WEATHER]))[2:] == ([], "stop")
    question = said("What is the weather in Paris?")
    assert parts(ask(client, question, tools=[WEATHER], tool_choice="none")) == parts(ask(client, question))
    strict = {"name": "pick", "parameters": {"properties": {"x": {"enum": ["é🦜", "é🦜🦜"]}}, "required": ["x"]}}
    tools = [WEATHER, {"type": "function", "function": strict}]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("pick")]}}
    for choice in (named("pick"), only):
        name, arguments = parts(ask(client, question, tools=tools, tool_choice=choice))[2][0]
        assert name == "pick" and arguments in ({"x": "é🦜"}, {"x": "é🦜🦜"})


def test_the_stream_helper_parses_arguments(client):
    tools = [openai.pydantic_function_tool(Weather, name="get_weather", description="Get the weather")]
    with client.chat.completions.stream(**GREEDY, messages=said("Weather in London?"), tools=tools) as stream:
        done = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert done == [Weather(city="London")]


@pytest.mark.parametrize("effort", ["none", "low"])
def test_every_choice_fits_the_schema(client, effort):
    """The demo model has never seen this schema, so only the grammar can keep it there."""
    request = {"model": "demo", "messages": said("Who are you?"), "n": 4, "seed": 1, "temperature": 5, "top_p": 1}
    completion = client.chat.completions.parse(
        **request, response_format=Person, reasoning_effort=effort, extra_body={"thinking_budget": 8}
    )
    people = [choice.message.parsed for choice in completion.choices]
    assert all(isinstance(person, Person) for person in people) and len(set(map(str, people))) > 1


def test_json_object_and_tools_together(client):
    fields = {"response_format": {"type": "json_object"}, "tools": [WEATHER], "max_tokens": 40}
    assert parts(ask(client, said("Weather in Paris?"), **fields))[2] == [("get_weather", {"city": "Paris"})]
    assert parts(ask(client, said("Hello!"), **fields | {"tools": []}))[1].startswith("{")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": said([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages[0]", "image_url"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"uniqueItems": True}}}},
            "response_format",
            "uniqueItems",
        ),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(client, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**GREEDY | {"messages": said("Hi"), "stream": True} | fields)
    assert caught.value.param.startswith(param)


def test_logprobs_are_the_official_packages_warm_or_cold(client, judge):
    text = "Tell me something new about the many things in this world. What is a river?"
    request = GREEDY | {"messages": said(text), "logprobs": True, "top_logprobs": 3}
    filters = {"temperature": 0.7, "top_p": 0.1, "logit_bias": {"5": -100}, "seed": 0}
    cold = client.chat.completions.create(**request | filters, extra_body={"return_token_ids": True})
    warm = list(
        client.chat.completions.create(**request | filters, stream=True, stream_options={"include_usage": True})
    )
    assert cold.usage.prompt_tokens_details.cached_tokens == 0 < warm[-1].usage.prompt_tokens_details.cached_tokens

    entries = cold.choices[0].logprobs.content
    written = bytes(byte for entry in entries for byte in entry.bytes).decode()
    assert written.rstrip() == f"> {cold.choices[0].message.content}"  # the model closes the empty thought's tag
    prompt = [0, *judge.encode(f"User: {text}\n\n"), *judge.encode("Assistant: <think></think")]
    generated = cold.choices[0].token_ids
    rows = judge.logprobs([*prompt, *generated])[len(prompt) - 1 :]
    for found in (entries, [entry for chunk in warm[:-1] for entry in chunk.choices[0].logprobs.content]):
        assert len(found) == len(entries) == len(generated) > 5
        for entry, token, row in zip(found, generated, rows, strict=False):
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-3)


def test_a_session_thinks_and_calls_as_the_whole_history_does(client, http):
    history, before = [], None
    turns = [
        (said("My name is Ada."), {"reasoning_effort": "high", "tools": [WEATHER]}),
        (said("Weather in Paris?"), {"reasoning_effort": "low", "extra_body": {"thinking_budget": 4}}),
        (None, {"reasoning_effort": "low"}),
        (said("Weather in London?"), {"tool_choice": "none"}),
        (said("Weather in London?"), {"tool_choice": named("get_weather")}),
        (None, {}),
        (said("What is my name?"), {"reasoning_effort": "medium"}),
    ]
    reused = []
    for new, fields in turns:
        new = new or [{"role": "tool", "tool_call_id": before.tool_calls[0].id, "content": '{"temp": 21}'}]
        turn = client.chat.completions.create(**GREEDY | fields, messages=new, extra_headers={"X-Session-Id": "agent"})
        whole = client.chat.completions.create(**GREEDY | fields | {"tools": [WEATHER]}, messages=history + new)
        assert (parts(turn), turn.usage.prompt_tokens) == (parts(whole), whole.usage.prompt_tokens)
        reused.append(turn.usage.prompt_tokens - turn.usage.prompt_tokens_details.cached_tokens < 40)
        before = turn.choices[0].message
        history += [*new, before.model_dump(exclude_none=True, exclude={"reasoning_content"})]
    assert "Ada" in before.content
    assert reused[1:3] + reused[5:] == [True] * 4  # hiding the tools for a turn costs a reading of the history
    logged = http.get("/v1/sessions/agent").json()["messages"]
    assert logged[0] == said("My name is Ada.")[0] and logged[1]["reasoning_content"] and logged[3]["tool_calls"]


def test_a_repeated_request_gets_the_same_thought_and_call(client, http):
    request = GREEDY | {"messages": said("Weather in Paris?"), "tools": [WEATHER], "reasoning_effort": "low"}
    request["extra_headers"] = {"X-Session-Id": "repeat", "Idempotency-Key": "1"}
    first = client.chat.completions.create(**request)
    again = ask(client, **request)
    assert again.choices == first.choices and http.get("/v1/sessions/repeat").json()["turns"] == 1


def test_tools_can_be_appended_with_a_document(client, http):
    appended = http.post("/v1/sessions/primed/append", json={"messages": said("Hello!"), "tools": [WEATHER]}).json()
    turn = client.chat.completions.create(
        **GREEDY, messages=said("Weather in Paris?"), extra_body={"session_id": "primed"}
    )
    assert turn.usage.prompt_tokens_details.cached_tokens == appended["tokens"]
    assert parts(turn)[2] == [("get_weather", {"city": "Paris"})]
