"""LangChain's ChatOpenAI, over chat and over the Responses API."""

from typing import Literal

import pydantic
import pytest

pytestmark = pytest.mark.clients


class Mood(pydantic.BaseModel):
    mood: Literal["calm", "glad"]


def get_weather(city: str) -> str:
    """Get the weather"""
    return '{"temp": 21}'


@pytest.fixture
def model(server, quiet):
    langchain = pytest.importorskip("langchain_openai", reason="needs langchain-openai, from the `clients` extra")
    settings = {"model": "demo", "api_key": "unused", "temperature": 0, "max_tokens": 200, "max_retries": 0}
    return lambda **more: langchain.ChatOpenAI(base_url=f"{server.url}/v1", **settings, **more)


def streamed(model, messages):
    first, *rest = model.stream(messages)
    return sum(rest, first)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_text_tools_and_structured_output(model, use_responses_api):
    chat = model(use_responses_api=use_responses_api, stream_usage=True)
    whole, joined = chat.invoke("What is a river?"), streamed(chat, "What is a river?")
    assert "water" in whole.text and joined.text == whole.text
    assert joined.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]

    agent, history = chat.bind_tools([get_weather]), [("user", "What is the weather in Paris?")]
    calling = streamed(agent, history)
    (call,) = calling.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    history += [calling, {"role": "tool", "tool_call_id": call["id"], "content": get_weather(**call["args"])}]
    assert agent.invoke(history).text == "It is 21 degrees in Paris."

    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Mood, method=method).invoke("How are you?"), Mood)


def test_it_continues_from_the_previous_response(model):
    chat, history = model(use_previous_response_id=True), [("user", "My name is Ada.")]
    first = chat.invoke(history)
    second = chat.invoke([*history, first, ("user", "What is my name?")])
    assert second.text == "Your name is Ada."
    assert second.usage_metadata["input_token_details"]["cache_read"] > first.usage_metadata["input_tokens"]
