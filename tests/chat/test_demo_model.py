"""The template and the grammars, with the demo model behind them."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
from generations import chat, complete

from rwkv7 import SamplingParams
from rwkv7.options.engine import EngineOptions
from rwkv7.service.service import Service

GREEDY = SamplingParams(temperature=0, max_tokens=80)
NUMBER = {"type": "number"}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": {"properties": {"b": NUMBER, "a": NUMBER}}}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather for a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
OPEN = {"name": "open_folder", "parameters": {"properties": {"folder": {"type": "string", "format": "path"}}}}


@pytest.fixture(scope="module")
def service():
    with closing(Service.load(EngineOptions(model="demo", device="cpu", dtype="float32"))) as service:
        yield service


def ask(service, question, *later, params=GREEDY, **options):
    generation = chat(service, [{"role": "user", "content": question}, *later], params, **options)
    return generation.wait()[0]


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_arguments_keep_their_values_whatever_the_order_of_the_schema(service):
    reply = ask(service, "What is 12 plus 30?", tools=[{"function": ADD}], tool_choice="required")
    assert calls(reply) == [("add", {"a": 12, "b": 30})]


def test_a_tool_is_called_beside_one_with_an_unknown_format(service):
    reply = ask(service, "What is the weather in Paris?", tools=[{"function": WEATHER}, {"function": OPEN}])
    assert calls(reply) == [("get_weather", {"city": "Paris"})]


def test_a_question_before_a_system_message_is_answered(service):
    assert "water" in ask(service, "What is a river?", {"role": "system", "content": "Keep answers short."}).text


@pytest.mark.parametrize("options", [{}, {"thinking_budget": 5}])
@pytest.mark.parametrize(
    ("kind", "value"), [("choice", [" yes", " no"]), ("regex", " (yes|no)"), ("grammar", 'root ::= " " ("yes" | "no")')]
)
def test_chat_and_raw_text_keep_to_a_format(service, kind, value, options):
    text_format = {"type": kind, kind: value}
    chat = ask(service, "Is a river wet?", response_format=text_format, **options)
    (raw,) = complete(service, ["A river is"], GREEDY, response_format=text_format).wait()
    assert all(re.fullmatch(" (yes|no)", reply.text) and reply.outcome == "stop" for reply in (chat, raw))


def test_the_scores_of_a_reply_are_those_of_reading_its_ids_after_its_prompt(service):
    options = {"tools": [{"function": WEATHER}], "tool_choice": "required", "thinking_budget": 4, "logprobs": 0}
    generation = chat(service, [{"role": "user", "content": "What is the weather in Paris?"}], GREEDY, **options)
    (reply,) = generation.wait()
    assert re.search("\n</think>\n<tool_call>\n.*Paris", service.engine.tokenizer.decode(reply.token_ids))
    whole = [*generation.engine_requests[0].prompt, *reply.token_ids]
    (read,) = complete(service, [whole], SamplingParams(max_tokens=0), logprobs=0, score_prompt=True).wait()
    expected = [scores.logprob for _, scores in read.prompt_scores[-len(reply.token_ids) :]]
    assert [scores.logprob for _, scores in reply.scores] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"thinking_budget": 5}])
def test_min_tokens_outlasts_the_end_of_the_turn(service, options):
    assert len(ask(service, "Hello!", **options).token_ids) < 60
    assert len(ask(service, "Hello!", params=replace(GREEDY, min_tokens=60), **options).token_ids) >= 60
