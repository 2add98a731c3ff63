"""Batches, tools, thoughts and formats on the demo model: from `LLM`, from `AsyncLLM` and over HTTP."""

import asyncio
import io
import sys
import time
from typing import Literal

import httpx
import numpy as np
import pydantic
import pytest
from server import serve_in_thread

import rwkv7
from rwkv7 import AsyncLLM, RequestError, SamplingParams
from rwkv7.api import progress
from rwkv7.options.server import Limits

GREEDY = SamplingParams(max_tokens=40, temperature=0)
ENDLESS = SamplingParams(max_tokens=-1, ignore_eos=True)
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


def ask(text):
    return [{"role": "user", "content": text}]


RIVER, PARIS = ask("What is a river?"), ask("What is the weather in Paris?")


@pytest.fixture(scope="module")
def async_llm(tmp_path_factory):
    options = {"device": "cpu", "dtype": "float32", "prefix_cache": False, "max_batch": 4}
    llm = AsyncLLM("demo", data_dir=tmp_path_factory.mktemp("data"), **options)
    yield llm
    asyncio.run(llm.close())


@pytest.fixture(scope="module")
def llm(async_llm):
    return async_llm._blocking


@pytest.fixture(scope="module")
def http(llm):
    limits = Limits(max_request_tokens=300, max_prompt_tokens=200)
    with (
        serve_in_thread(llm._service, limits=limits) as url,
        httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http,
    ):
        yield http


@pytest.mark.parametrize(
    ("messages", "options", "sampling"),
    [
        (RIVER, {}, {"n": 3, "temperature": 2, "top_p": 1, "min_p": 0.001, "repetition_penalty": 1.1}),
        (RIVER, {"reasoning_effort": "low", "thinking_budget": 4}, {"stop": "water"}),
        (PARIS, {"tools": TOOLS}, {}),
        (RIVER, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, {}),
        (RIVER, {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, {}),
        (RIVER, {"response_format": {"type": "choice", "choice": ["wet", "dry"]}, "add_special_tokens": False}, {}),
    ],
)
def test_python_and_http_give_the_same_chat(llm, http, messages, options, sampling):
    sampling = sampling | {"seed": 5, "max_tokens": 48}
    ours = llm.chat(messages, SamplingParams(**sampling, logprobs=2), **options)
    body = {"messages": messages, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    answer = http.post("/v1/chat/completions", json=body | options | sampling).raise_for_status().json()
    assert ours.prompt_tokens == answer["usage"]["prompt_tokens"]
    for completion, choice in zip(ours.choices, answer["choices"], strict=True):
        message, scores = choice["message"], choice["logprobs"]["content"]
        assert (completion.token_ids, completion.finish_reason) == (choice["token_ids"], choice["finish_reason"])
        assert (completion.text, completion.reasoning) == (
            message["content"] or "",
            message.get("reasoning_content", ""),
        )
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        assert [(call.name, call.arguments) for call in completion.tool_calls] == calls
        assert bool(calls) == ("tools" in options) and bool(completion.reasoning) == ("thinking_budget" in options)
        for token, entry in zip(completion.logprobs, scores, strict=True):
            wanted = [entry["logprob"], *(rival["logprob"] for rival in entry["top_logprobs"])]
            assert [token.logprob, *token.top.values()] == pytest.approx(wanted, abs=1e-4)
    prompt = http.post("/tokenize", json={"messages": messages} | options).json()
    assert llm.tokenize_chat(messages, **options) == prompt["tokens"]
    assert llm.render_chat(messages, **options) == prompt["text"]


def test_python_and_http_give_the_same_text_tokens_and_scores(llm, http):
    sampling = {"seed": 1, "max_tokens": 8, "n": 2}
    answer = http.post("/v1/completions", json={"prompt": ["A river", "A city"]} | sampling).json()
    ours = llm.generate(["A river", "A city"], SamplingParams(**sampling))
    assert [choice.text for each in ours for choice in each.choices] == [each["text"] for each in answer["choices"]]

    tokens = http.post("/tokenize", json={"prompt": "A river 🦜"}).json()["tokens"]
    assert llm.tokenize("A river 🦜") == tokens == [0, *llm.tokenize("A river 🦜", add_special_tokens=False)]
    assert llm.detokenize(np.array(tokens)) == "A river 🦜"

    labels = [" a large natural stream", " a", [5, 6]]
    answer = http.post("/v1/score", json={"context": "A river is", "continuations": labels}).json()
    assert [each["score"] for each in answer["data"]] == pytest.approx(llm.score("A river is", labels), abs=1e-4)
    counts = [each["tokens"] for each in answer["data"]]
    assert counts[1:] == [1, 2] and answer["usage"]["prompt_tokens"] == len(llm.tokenize("A river is")) + sum(counts)


def test_scoring_keeps_to_the_servers_limits_and_counts_its_context_once(http):
    def status(context, continuations):
        return http.post("/v1/score", json={"context": context, "continuations": continuations}).status_code

    assert status([1] * 190, [[2, 3]] * 50) == 200
    assert status([1] * 190, [[2, 3]] * 60) == status([1] * 190, [[2] * 20]) == status("a", ["b"] * 16385) == 400


def test_the_server_says_what_it_runs(http):
    assert http.get("/version").json() == {"version": rwkv7.__version__}
    (model,) = http.get("/v1/models").json()["data"]
    assert (model["precision"], model["device"]) == ("float32", "cpu") and "demo" in model["checkpoint"]


def test_a_batch_equals_its_conversations_alone(llm):
    chats = [RIVER, PARIS, ask("Hi"), ask("What is a king?"), RIVER]
    params = [SamplingParams(max_tokens=6 + n, seed=n, temperature=1.5) for n in range(5)]
    alone = [llm.chat(chat, each) for chat, each in zip(chats, params, strict=True)]
    assert llm.chat((chat for chat in chats), iter(params)) == alone
    prompts = np.array([llm.render_chat(chat) for chat in chats])
    assert llm.generate(prompts, params) == [llm.generate(*each) for each in zip(prompts, params, strict=True)]
    assert llm.chat([]) == [] and llm.chat([RIVER], params[0]) == alone[:1]


def test_a_tool_call_and_its_result(llm):
    call, other = llm.chat([PARIS, ask("What is the weather in Rome?")], GREEDY, tools=TOOLS)
    assert call.finish_reason == "tool_calls" and "Rome" in other.tool_calls[0].arguments
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": '{"temperature": 17}'}
    assert '"city"' in llm.render_chat([*PARIS, call.message, result]).partition("Paris?")[2]


class Place(pydantic.BaseModel):
    kind: Literal["river", "city"]


class Answer(pydantic.BaseModel):
    place: Place
    wet: bool


class Never(Place):
    @pydantic.field_validator("kind")
    def refuse(cls, kind):
        raise ValueError("never")


def test_a_json_reply_is_parsed(llm, caplog):
    whole, cut_off = llm.chat([RIVER, RIVER], [GREEDY, SamplingParams(max_tokens=3)], response_format=Answer)
    assert whole.parsed == Answer.model_validate_json(whole.text) and cut_off.parsed is None
    as_dict = {"type": "json_object", "schema": Place.model_json_schema() | {"additionalProperties": False}}
    assert llm.generate("A", GREEDY, response_format=as_dict).parsed["kind"] in ("river", "city")
    assert llm.chat(RIVER, GREEDY, response_format=Never).parsed is None and "never" in caplog.text


def test_bad_input_names_its_field(llm):
    for call, param in [
        (lambda: llm.chat([RIVER, RIVER], [GREEDY]), "params"),
        (lambda: llm.chat([RIVER, []]), "messages"),
        (lambda: llm.chat([RIVER, RIVER], session_id="two"), "prompt"),
        (lambda: llm.chat(RIVER, SamplingParams(n=2), session_id="two"), "n"),
        (lambda: llm.chat(RIVER, response_format=dict), "response_format"),
        (lambda: llm.chat(RIVER, reasoning_effort="much"), "reasoning_effort"),
        (lambda: next(llm.stream("a", SamplingParams(n=2))), "n"),
        (lambda: SamplingParams(logprobs=21), "logprobs"),
        (lambda: llm.tokenize(b"a"), "text"),
        (lambda: llm.detokenize([4096]), "tokens"),
    ]:
        with pytest.raises(RequestError) as caught:
            call()
        assert caught.value.param == param
    with pytest.raises(TypeError, match="owner"):
        llm.chat(RIVER, owner="ada")


def test_a_long_batch_shows_a_bar_only_on_a_terminal(llm, monkeypatch):
    def shown(is_terminal, **options):
        monkeypatch.setattr(sys, "stderr", io.StringIO())
        sys.stderr.isatty = lambda: is_terminal
        llm.generate(["a"] * 7, SamplingParams(max_tokens=6, ignore_eos=True), **options)
        return sys.stderr.getvalue()

    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    assert "/7" in shown(True)
    assert shown(False) == shown(True, use_tqdm=False) == ""


def test_async_llm_has_the_same_methods_and_results(llm, async_llm):
    for name in ("", "sessions", "states"):
        blocking, awaited = getattr(llm, name, llm), getattr(async_llm, name, async_llm)
        assert {each for each in dir(blocking) if each[0] != "_"} == {each for each in dir(awaited) if each[0] != "_"}

    async def main():
        chats, text, scores, (logits, _) = await asyncio.gather(
            async_llm.chat(iter([RIVER, PARIS]), GREEDY),
            async_llm.generate(iter(["A"] * 130), SamplingParams(max_tokens=0)),  # prepared on a thread
            async_llm.score("A river is", [" wet.", " dry."]),
            async_llm.forward(await async_llm.tokenize("A river"), all_tokens=True),
        )
        streamed = "".join([text async for text in async_llm.stream_chat(RIVER, GREEDY)])
        await async_llm.sessions.append("async", messages=RIVER)
        return chats, len(text), scores, logits, streamed, await async_llm.sessions.get("async")

    chats, count, scores, logits, streamed, session = asyncio.run(main())
    assert chats == llm.chat([RIVER, PARIS], GREEDY) and streamed == chats[0].text and count == 130
    assert scores == pytest.approx(llm.score("A river is", [" wet.", " dry."]), abs=1e-4)
    assert logits.allclose(llm.forward(llm.tokenize("A river"), all_tokens=True).output, atol=1e-4)
    assert session["messages"] == RIVER


def test_cancelling_a_task_or_leaving_a_stream_frees_its_slots(async_llm):
    async def until_free(slots):
        deadline = time.monotonic() + 30
        while (await asyncio.to_thread(async_llm._service.engine.stats)).free_slots != slots:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.02)

    async def main():
        task = asyncio.create_task(async_llm.generate(["a"] * 6, ENDLESS))
        await until_free(0)
        task.cancel()
        await until_free(4)
        async for _ in async_llm.stream_chat(RIVER, ENDLESS, session_id="left"):
            break
        await until_free(4)
        return (await async_llm.chat(RIVER, GREEDY, session_id="left")).text

    assert "water" in asyncio.run(main())
