"""The wire format, on real uvicorn, with an engine that the test controls."""

import json
import re
import threading

import openai
import pytest
from scripted_engine import ScriptedEngine
from server import open_request, serve_scripted

from rwkv7.errors import EngineError
from rwkv7.sampling_params import SamplingParams

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
VALID = {CHAT: {"messages": HI}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI}}


@pytest.fixture(scope="module")
def running():
    engine = ScriptedEngine()
    with serve_scripted(engine) as http:
        yield (
            engine,
            http,
            openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="unused", max_retries=0, timeout=20),
        )


@pytest.fixture
def engine(running):
    running[0].__init__(">\nHello", running[0].tokenizer)
    return running[0]


@pytest.fixture
def http(running, engine):
    return running[1]


@pytest.fixture
def client(running, engine):
    return running[2]


def events(response):
    """Read events as the strictest clients do: by lines, with Unicode's idea of a line."""
    for line in response.iter_lines():
        if line:
            assert line.startswith("data: ") and line.isascii()
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line.removeprefix("data: "))


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_whole_responses_fit_openais_own_schemas(http):
    chat = openai.types.chat.ChatCompletion.model_validate(http.post(CHAT, json=VALID[CHAT]).json())
    assert (chat.model, chat.choices[0].message.content, chat.choices[0].finish_reason) == ("m", "Hello", "stop")
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens, chat.usage.total_tokens) == (36, 8, 44)
    text = openai.types.Completion.model_validate(http.post(TEXT, json={"prompt": "a", "max_tokens": 3}).json())
    assert (text.choices[0].text, text.choices[0].finish_reason) == (">\nH", "length")
    assert openai.types.Model.model_validate(http.get("/v1/models").json()["data"][0]).id == "m"


def test_a_stream_sends_each_token_at_once(http, engine):
    engine.script = None
    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    with http.stream("POST", CHAT, json=body) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        request_id, stream, chunks = engine.held.get(timeout=20), events(response), []
        for update in [(62, ">"), (1, 'a\u2028\x85"\\\n🦜'), (0, "", "stop", 3)]:
            engine.send(request_id, *update)
            chunks.append(next(stream))
        usage, done = stream

    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["delta"], choice["token_ids"], choice["finish_reason"]) for choice in choices] == [
        ({"role": "assistant", "content": ""}, [62], None),
        ({"content": 'a\u2028\x85"\\\n🦜'}, [1], None),
        ({"content": ""}, [0], "stop"),
    ]
    assert len({openai.types.chat.ChatCompletionChunk.model_validate(chunk).id for chunk in [*chunks, usage]}) == 1
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")
    assert usage["usage"]["prompt_tokens_details"] == {"cached_tokens": 3}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"reasoning_effort": "low"}),
        (TEXT, {"echo": True}),
        (RESPONSES, {"reasoning": {"effort": "low"}}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_unicode_line_separators_never_split_an_event(http, engine, route, fields):
    engine.script = ">a\u2028\x85b</think>c\u2028\x85d"
    response = http.post(route, json=VALID[route] | fields | {"stream": True, "max_tokens": 99})
    data = [line[6:] for line in response.text.splitlines() if line and not line.startswith("event: ")]
    text = json.dumps([json.loads(line) for line in data if line != "[DONE]"], ensure_ascii=False)
    assert "a\u2028\x85b" in text and "c\u2028\x85d" in text


def test_waiting_tokens_share_an_event(http):
    chunk, done = events(http.post(TEXT, json={"prompt": "a", "stream": True, "return_token_ids": True}))
    assert (chunk["choices"][0]["text"], chunk["choices"][0]["token_ids"], done) == (
        ">\nHello",
        [*b">\nHello", 0],
        "[DONE]",
    )


def test_the_clients_stream_helper_assembles_choices(client):
    with client.chat.completions.stream(model="m", messages=HI, n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", "Hello")] * 2


def test_several_prompts_and_choices(http, engine):
    response = http.post(TEXT, json={"prompt": ["a", [0, 5], ""], "n": 2, "seed": 7})
    result = openai.types.Completion.model_validate(response.json())
    assert [choice.index for choice in result.choices] == list(range(6))
    assert [list(request.prompt) for request in engine.requests] == [[0, 97]] * 2 + [[0, 5]] * 2 + [[0]] * 2
    assert [request.sampling.seed for request in engine.requests] == [7, 8] * 3
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (5, 48)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"max_tokens": 16, "temperature": 1, "top_p": 1, "presence_penalty": 0, "stop": ()}),
        ({"max_tokens": 5, "max_completion_tokens": 9}, {"max_tokens": 9}),
        ({"max_tokens": 0, "max_completion_tokens": None}, {"max_tokens": 0}),
        ({"temperature": 0, "top_p": 0.3, "top_k": 4}, {"temperature": 0, "top_p": 0.3, "top_k": 4}),
        ({"alpha_presence": 1, "alpha_frequency": 2}, {"presence_penalty": 1, "frequency_penalty": 2}),
        ({"presence_penalty": 0, "alpha_presence": 1}, {"presence_penalty": 0}),
        ({"alpha_decay": 0.5}, {"penalty_decay": 0.5}),
        ({"penalty_decay": 0.9, "ignore_eos": True}, {"penalty_decay": 0.9, "ignore_eos": True}),
        ({"logit_bias": {"7": -100}}, {"logit_bias": {7: -100}}),
        ({"stop": "a", "stop_token_ids": [1], "stop_tokens": ["2", 3]}, {"stop": ("a", "2"), "stop_token_ids": (1, 3)}),
    ],
)
def test_fields_reach_the_engine(http, engine, fields, expected):
    assert http.post(TEXT, json={"prompt": "a"} | fields).status_code == 200
    assert {name: getattr(engine.requests[0].sampling, name) for name in expected} == expected


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_the_leading_token_can_be_left_out(http, engine, route):
    http.post(route, json=VALID[route])
    http.post(route, json=VALID[route] | {"add_special_tokens": False})
    assert list(engine.requests[0].prompt) == [0, *engine.requests[1].prompt]


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_unknown_null_and_neutral_fields_pass(http, route):
    unknown = {"mirostat_tau": 2, "repetition_penalty": 1.0, "user": "ada", "store": False}
    null = dict.fromkeys(["model", "n", "stop", "stream", "stream_options", "logprobs", "seed", "session_id"])
    neutral = {"tools": [], "tool_choice": "auto", "echo": False, "response_format": {"type": "text"}, "best_of": 1}
    assert http.post(route, json=VALID[route] | unknown | null | neutral).status_code == 200


def test_half_a_surrogate_pair_is_read_as_a_replacement_mark(http, engine):
    assert http.post(TEXT, content=rb'{"prompt": "a\ud83e"}').status_code == 200
    assert engine.last_prompt == "a\ufffd"


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        (CHAT, "messages", []),
        (CHAT, "messages", None),
        (CHAT, "tools", [{"type": "function", "function": {}}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "top_logprobs", 2),
        (CHAT, "reasoning_effort", "some"),
        (CHAT, "chat_template_kwargs", {"enable_thinking": 1}),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "thinking_budget", -2),
        (CHAT, "session_id", "../x"),
        (CHAT, "n", 0),
        (CHAT, "n", 129),
        (CHAT, "stream", "yes"),
        (CHAT, "stream_options", {"include_usage": 1}),
        (TEXT, "prompt", []),
        (TEXT, "prompt", [1.5]),
        (TEXT, "prompt", [""] * 16385),
        (TEXT, "logprobs", 21),
        (TEXT, "best_of", 2),
        (TEXT, "alpha_decay", 2),
        (TEXT, "max_completion_tokens", -2),
        (TEXT, "max_tokens", -2),
        (TEXT, "max_tokens", True),
        (TEXT, "temperature", float("nan")),
        (TEXT, "temperature", 10**400),
        (TEXT, "top_p", 1.5),
        (TEXT, "seed", 2**64),
        (TEXT, "stop", 1),
        (TEXT, "stop", [str(number) for number in range(257)]),
        (TEXT, "stop_token_ids", [1] * 1025),
        (TEXT, "logit_bias", {"a": 1}),
        (TEXT, "logit_bias", {"1": 101}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_gets_a_400_that_names_it(http, engine, route, name, value):
    error = error_of(http.post(route, content=json.dumps(VALID[route] | {name: value})), 400)
    assert re.split(r"[.[]", error["param"])[0] == name and name in error["message"]
    assert not engine.requests


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"{}", b"\xff\xfe\xfd", b"[" * 100_000, rb'{"\ud800": 1}'], ids=lambda b: str(b[:4])
)
def test_a_malformed_body_gets_a_400(http, body):
    assert error_of(http.post(CHAT, content=body), 400)["type"] == "invalid_request_error"


@pytest.mark.parametrize(("depth", "status"), [(190, 200), (210, 400), (970, 400)])
def test_a_body_that_could_not_be_written_again_is_refused(http, depth, status):
    body = '{"input": "Hi", "tools": [{"type": "function", "name": "f", "x": %s}]}' % ("[" * depth + "]" * depth)
    assert http.post(RESPONSES, content=body).status_code == status


def test_unknown_model_route_and_method(http, client):
    with pytest.raises(openai.NotFoundError, match="use 'm'") as caught:
        client.chat.completions.create(model="gpt-4", messages=HI)
    assert caught.value.code == "model_not_found"
    assert "/v1/embeddings" in error_of(http.post("/v1/embeddings"), 404)["message"]
    response = http.get(CHAT)
    error_of(response, 405)
    assert response.headers["allow"] == "POST"
    assert {"GET", "PUT", "DELETE"} <= set(http.post("/v1/sessions/s").headers["allow"].split(", "))
    assert (http.head("/health").status_code, http.head("/").status_code) == (200, 200)


def test_a_dead_engine_gives_503(http, engine):
    assert http.get("/health").status_code == 200
    engine.healthy = False
    error_of(http.get("/health"), 503)
    error_of(http.post(CHAT, json={"messages": HI, "stream": True}), 503)


def test_a_failure_in_mid_stream_reaches_the_client(client, engine):
    engine.script = None
    stream = client.chat.completions.create(model="m", messages=HI, n=2, stream=True)
    failing, other = engine.held.get(timeout=20), engine.held.get(timeout=20)
    engine.send(failing, None, "", error=EngineError("it broke"))
    with pytest.raises(openai.APIError, match="it broke"):
        list(stream)
    assert other in {engine.cancelled.get_nowait(), engine.cancelled.get_nowait()}


@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.parametrize(("route", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_failure_ends_the_streams_of_the_other_apis(http, engine, route, last, tokens):
    engine.script = None
    with http.stream("POST", route, json=VALID[route] | {"stream": True}) as response:
        request_id, lines = engine.held.get(timeout=20), response.iter_lines()
        for _ in range(tokens):
            engine.send(request_id, 1, "a")
            next(lines)
        engine.send(request_id, None, "", error=EngineError("it broke"))
        *_, name, data = filter(None, lines)
    assert name == f"event: {last}" and "it broke" in data


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_hanging_up_cancels_the_request_that_follows_a_thought(http, engine, route, stream):
    engine.script = [">hm", None]
    thinking = {"thinking_budget": 9, "thinking": {"type": "adaptive"}}
    with open_request(http.base_url, route, VALID[route] | thinking | {"stream": stream}):
        request_id = engine.held.get(timeout=20)
    assert engine.cancelled.get(timeout=20) == request_id and engine.last_prompt.endswith(">hm\n</think")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 1])
def test_hanging_up_cancels_the_request_and_its_turn(http, engine, stream, tokens):
    body = {"messages": HI, "stream": stream, "session_id": f"hang-up-{stream}-{tokens}"}
    engine.script = None
    with open_request(http.base_url, CHAT, body):
        request_id = engine.held.get(timeout=20)
        for _ in range(tokens):
            engine.send(request_id, 1, "a")
        assert error_of(http.post(CHAT, json=body), 409)["code"] == "session_conflict"
    assert engine.cancelled.get(timeout=20) == request_id

    engine.script = "Hello"
    assert http.post(CHAT, json=body).status_code == 200
    assert engine.prompts[1] == engine.prompts[0]


def test_the_header_and_the_field_name_the_same_session(http, engine):
    http.post(CHAT, json={"messages": HI, "stream": True}, headers={"X-Session-Id": "same"})
    http.post(CHAT, json={"messages": HI, "session_id": "same"})
    assert engine.last_prompt.startswith("User: Hi\n\nAssistant: Hello\n\nUser: Hi")
    error_of(http.post(CHAT, json={"messages": HI, "session_id": "same"}, headers={"X-Session-Id": "other"}), 400)


def test_the_server_answers_while_a_large_prompt_is_tokenised(http, engine, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    encode = engine.tokenizer.encode

    def slow_encode(text, limit=None):
        if len(text) > 1000:
            entered.set()
            release.wait(60)
        return encode(text, limit)

    monkeypatch.setattr(engine.tokenizer, "encode", slow_encode)
    engine.script = ["Hello", None]
    with open_request(http.base_url, CHAT, {"messages": [{"role": "user", "content": "a" * 100_000}]}):
        assert entered.wait(20)
        assert http.get("/health").status_code == 200
        assert "Hello" in http.post(CHAT, json={"messages": HI, "stream": True}).text
    release.set()
    assert engine.held.get(timeout=20) == engine.cancelled.get(timeout=20)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", VALID)
def test_a_plain_request_waits_for_no_thread(http, engine, monkeypatch, route, stream):
    monkeypatch.setattr("asyncio.to_thread", None)
    response = http.post(route, json=VALID[route] | {"stream": stream, "store": False})
    assert response.status_code == 200 and "Hello" in response.text


def test_the_servers_own_sampling_defaults_fill_what_a_request_leaves_open():
    engine = ScriptedEngine("Hello")
    with serve_scripted(engine, sampling=SamplingParams(temperature=0.25, top_k=7)) as http:
        for route, body in VALID.items():
            http.post(route, json=body | {"top_k": 3}).raise_for_status()
    assert [(each.sampling.temperature, each.sampling.top_k) for each in engine.generating] == [(0.25, 3)] * 4
