"""The Messages API through Anthropic's client."""

from typing import Literal

import pydantic
import pytest

pytestmark = pytest.mark.clients

GREEDY = {"model": "demo", "max_tokens": 200, "extra_body": {"temperature": 0}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather", "input_schema": CITY}


class Mood(pydantic.BaseModel):
    mood: Literal["calm", "glad"]


@pytest.fixture
def anthropic(quiet):
    return pytest.importorskip("anthropic", reason="needs anthropic, from the `clients` extra")


@pytest.fixture
def messages(anthropic, server):
    settings = {"api_key": "unused", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **settings) as client:
        yield client.messages


def said(content):
    return [{"role": "user", "content": content}]


def ask(messages, history, **fields):
    """The reply, which must be the same streamed and whole."""

    def essence(message):
        blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = messages.create(**GREEDY | fields, messages=history)
    with messages.stream(**GREEDY | fields, messages=history) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    return whole


def test_a_reply_is_that_of_chat(messages, client):
    system, question = [{"type": "text", "text": "Be brief."}], said([{"type": "text", "text": "What is a river?"}])
    message = ask(messages, question, system=system)
    history = [{"role": "system", "content": system}, *question]
    chat = client.chat.completions.create(model="demo", temperature=0, messages=history)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "end_turn")
    counted = messages.count_tokens(model="demo", system=system, messages=question).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == chat.usage.prompt_tokens


def test_why_a_reply_ended(messages):
    stopped = ask(messages, said("What is a river?"), stop_sequences=["xyz", " of wa"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " of wa")
    at_once = ask(messages, said("What is a river?"), stop_sequences=[first := stopped.content[0].text[:5]])
    assert (at_once.stop_reason, at_once.stop_sequence) == ("stop_sequence", first)
    assert ask(messages, said("What is a river?"), stop_sequences=["xyz"]).stop_reason == "end_turn"
    assert ask(messages, said("What is a river?"), max_tokens=3).stop_reason == "max_tokens"


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_a_thought_a_call_and_its_result(messages, choice):
    history = said("What is the weather in Paris?")
    thinking = {"type": "enabled", "budget_tokens": 1024}
    calling = ask(messages, history, tools=[WEATHER], tool_choice=choice, thinking=thinking)
    thought, call = calling.content
    assert thought.thinking and (call.name, call.input) == ("get_weather", {"city": "Paris"})
    assert calling.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": '{"temp": 21}'}]}
    history += [{"role": "assistant", "content": calling.content}, *said([result])]
    assert ask(messages, history, tools=[WEATHER]).content[0].text == "It is 21 degrees in Paris."


def test_a_parsed_format(messages):
    schema = {"type": "json_schema", "schema": Mood.model_json_schema() | {"additionalProperties": False}}
    Mood.model_validate_json(ask(messages, said("How are you?"), output_config={"format": schema}).content[0].text)


def test_a_session(messages):
    for text in ("My name is Ada.", "What is my name?"):
        message = messages.create(**GREEDY, messages=said(text), extra_headers={"X-Session-Id": "anthropic"})
    assert message.content[0].text == "Your name is Ada."


def test_errors_have_anthropics_shape(anthropic, messages):
    with pytest.raises(anthropic.BadRequestError, match="'image'") as caught:
        messages.create(**GREEDY, messages=said([{"type": "image", "source": {}}]))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
