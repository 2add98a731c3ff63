"""The Responses API through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

GREEDY = {"model": "demo", "temperature": 0, "max_output_tokens": 200}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}


class Mood(pydantic.BaseModel):
    mood: Literal["calm", "glad"]


def respond(client, text, previous=None, **fields):
    return client.responses.create(**GREEDY | fields, input=text, previous_response_id=previous and previous.id)


def test_a_response_resumes_from_the_state_of_the_one_before(client, http):
    first = respond(client, "My name is Ada.")
    second = respond(client, "What is a river?", first)
    third = respond(client, "What is my name?", second)
    history = [{"role": "user", "content": "My name is Ada."}, *first.output]
    history += [{"role": "user", "content": [{"type": "input_text", "text": "What is a river?"}]}, *second.output]
    whole = respond(client, [*history, {"role": "user", "content": "What is my name?"}], store=False)
    assert (third.output_text, third.usage.input_tokens) == ("Your name is Ada.", whole.usage.input_tokens)
    assert third.usage.input_tokens_details.cached_tokens > second.usage.input_tokens
    assert client.responses.retrieve(second.id) == second
    assert not any(session["id"] in third.id for session in http.get("/v1/sessions").json()["data"])


def test_children_of_one_response_know_nothing_of_each_other(client):
    root, names = respond(client, "Hello!"), ["Ada", "Priya", "Omar"]
    with ThreadPoolExecutor(3) as pool:
        children = list(pool.map(lambda name: respond(client, f"My name is {name}.", root), names))
    children.append(respond(client, "My name is Zoe.", root))
    for name, child in zip([*names, "Zoe"], children, strict=True):
        answer = respond(client, "What is my name?", child, store=False)
        assert answer.output_text == f"Your name is {name}."
        assert answer.usage.input_tokens_details.cached_tokens > root.usage.input_tokens + 10
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(answer.id)


def test_instructions_are_not_handed_down_but_system_input_is(client):
    def length(system, **fields):
        first = respond(client, [*system, {"role": "user", "content": "Hello!"}], **fields)
        return respond(client, "Hello!", first, max_output_tokens=1).usage.input_tokens

    assert length([], instructions="Be brief.") == length([]) < length([{"role": "developer", "content": "Be brief."}])


def test_a_deleted_response_is_gone_and_its_children_stay(client):
    first = respond(client, "My name is Ada.")
    second = respond(client, "Hello!", first)
    client.responses.delete(first.id)
    for attempt in (lambda: client.responses.retrieve(first.id), lambda: respond(client, "Hi", first)):
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            attempt()
    assert respond(client, "What is my name?", second).output_text == "Your name is Ada."


def test_a_streamed_thought_and_call_and_then_the_result(client):
    request = GREEDY | {"input": "Weather in Paris and London?", "tools": [WEATHER], "reasoning": {"effort": "low"}}
    with client.responses.stream(**request) as stream:
        events, calling = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, *calls = calling.output
    assert [call.parsed_arguments for call in calls] == [{"city": "Paris"}, {"city": "London"}]
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in calling.output
    ]
    deltas = [(event.item_id, event.delta) for event in events if event.type.endswith(".delta")]
    for item, text in [(thought, thought.content[0].text), *((call, call.arguments) for call in calls)]:
        assert "".join(delta for item_id, delta in deltas if item_id == item.id) == text

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": json.dumps({"temp": degrees})}
        for call, degrees in zip(calls, (21, 14), strict=True)
    ]
    chained = respond(client, results, calling, tools=[WEATHER])
    items = [item.model_dump(exclude_none=True) for item in calling.output]
    resent = respond(client, [{"role": "user", "content": request["input"]}, *items, *results], tools=[WEATHER])
    assert chained.output_text == resent.output_text == "It is 21 degrees in Paris. It is 14 degrees in London."
    assert chained.usage.input_tokens == resent.usage.input_tokens


def test_a_named_tool_and_a_parsed_format(client):
    forced = respond(
        client, "Weather in Paris?", tools=[WEATHER], tool_choice={"type": "function", "name": "get_weather"}
    )
    assert [item.type for item in forced.output] == ["function_call"]
    assert isinstance(client.responses.parse(**GREEDY, input="How are you?", text_format=Mood).output_parsed, Mood)


def test_a_response_that_is_cut_off_is_incomplete(client):
    with client.responses.stream(
        **GREEDY | {"max_output_tokens": 4}, input="What is a river?", top_logprobs=2
    ) as stream:
        streamed = [entry.token for e in stream if e.type == "response.output_text.delta" for entry in e.logprobs]
        response = stream.get_final_response()
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert streamed == [entry.token for entry in response.output[0].content[0].logprobs]
    assert "".join(streamed) == f"> {response.output_text}" == "> A river is"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "computer_call", "id": "1"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"conversation": "1"}, "conversation"),
        ({"background": True}, "background"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_errors_name_this_apis_fields(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**GREEDY | {"input": "Hi"} | fields)
    assert caught.value.param == param
