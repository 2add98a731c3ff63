"""Kinds of tool, part and item that the model does not know, with an engine that makes the calls a test asks for."""

import base64
import json

import openai
import pytest

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
PATCH = '*** Begin\n\n  "é" \\ \n'
FIND = {"type": "function", "name": "find", "parameters": {"type": "object"}}
NOTE = {"type": "custom", "name": "note", "description": "Rewrite a note."}
TOOLS = [
    {"type": "web_search"},
    FIND,
    {"type": "namespace", "name": "shelf", "description": "Books.", "tools": [FIND, NOTE]},
]
ENCODED = base64.b64encode("\ufeffCafé".encode()).decode()
BILLING = "x-anthropic-billing-header: cc_version=1; cch=2;"


def calls(*pairs):
    """What the model writes when it must call tools."""
    lines = (json.dumps({"name": name, "arguments": value}, separators=(",", ":")) for name, value in pairs)
    return "\n<tool_call".join(f">\n{line}\n</tool_call>" for line in lines)


@pytest.fixture
def engine(scripted):
    return scripted[0]


@pytest.fixture
def api(scripted, quiet):
    settings = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=str(scripted[1].base_url.join("/v1")), **settings) as client:
        yield client


@pytest.fixture
def prompt(scripted):
    def prompt(route, messages, **fields):
        engine, http = scripted
        engine.script = ">Hello"
        response = http.post(route, json={"input" if route == RESPONSES else "messages": messages, **fields})
        assert response.status_code == 200, response.text
        return engine.last_prompt

    return prompt


def test_responses_give_namespaced_and_custom_calls_and_take_them_back(api, engine, prompt):
    engine.script = calls(("find", {}), ("shelf.find", {}), ("note", {"input": PATCH}))
    asked = {"model": "m", "input": HI, "tools": TOOLS, "tool_choice": "required"}
    whole = api.responses.create(**asked)
    assert "web_search" not in engine.last_prompt and "Books." in engine.last_prompt
    with api.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    for output in (whole.output, streamed.output):
        assert [(item.type, item.namespace, item.name) for item in output] == [
            ("function_call", None, "find"),
            ("function_call", "shelf", "find"),
            ("custom_tool_call", "shelf", "note"),
        ]
        assert output[2].input == "".join(deltas) == PATCH

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in whole.output]
    stored = prompt(RESPONSES, results, tools=TOOLS, previous_response_id=whole.id)
    assert prompt(RESPONSES, [*HI, *(item.to_dict() for item in whole.output), *results], tools=TOOLS) == stored
    assert prompt(RESPONSES, [*HI, *({"id": item.id} for item in whole.output), *results], tools=TOOLS) == stored


def test_chat_gives_custom_calls_and_takes_them_back(scripted, prompt):
    engine, http = scripted
    engine.script = calls(("note", {"input": PATCH}))
    tools = [{"type": "web_search"}, {"type": "custom", "custom": {"name": "note"}}]
    asked = {"messages": HI, "tools": tools, "tool_choice": "required"}
    message = openai.types.chat.ChatCompletion.model_validate(http.post(CHAT, json=asked).json()).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "note", "input": PATCH}

    events = http.post(CHAT, json=asked | {"stream": True}).text.split("data: ")[1:-1]
    deltas = [call for event in events for call in json.loads(event)["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["type"], deltas[0]["custom"]["name"]) == ("custom", "note")
    assert "".join(delta["custom"]["input"] for delta in deltas) == PATCH
    assert json.dumps({"input": PATCH}, ensure_ascii=False, separators=(",", ":")) in prompt(
        CHAT, [*HI, message.to_dict(), {"role": "tool", "content": "ok"}], tools=tools
    )


def test_a_custom_call_that_is_cut_off_has_its_input_so_far(api, engine):
    engine.script = calls(("note", {"input": "a" * 100}))
    (call,) = api.responses.create(
        model="m", input=HI, tools=[NOTE], tool_choice="required", max_output_tokens=60
    ).output
    assert call.status == "incomplete" and set(call.input) == {"a"}


@pytest.mark.parametrize(
    ("route", "hosted", "choice"),
    [
        (CHAT, {"type": "web_search"}, "required"),
        (RESPONSES, {"type": "file_search", "vector_store_ids": ["a"]}, {"type": "file_search"}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_forced(scripted, prompt, route, hosted, choice):
    assert prompt(route, HI, tools=[hosted]) == prompt(route, HI)
    asked = {"input" if route == RESPONSES else "messages": HI, "tools": [hosted], "tool_choice": choice}
    assert scripted[1].post(route, json=asked).json()["error"]["param"] == "tool_choice"


def test_an_error_about_a_tool_names_its_place_in_the_request(scripted):
    strict = FIND | {"strict": True, "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "shelf", "tools": [NOTE, strict]}]
    error = scripted[1].post(RESPONSES, json={"input": "Hi", "tools": tools}).json()["error"]
    assert error["param"] == "tools[1].tools[1]" and "tools[1].tools[1]" in error["message"]


def test_tools_that_the_input_declares_can_be_called(prompt):
    declared = {"type": "additional_tools", "role": "developer", "tools": [FIND]}
    assert prompt(RESPONSES, [declared, *HI]) == prompt(RESPONSES, HI, tools=[FIND])


def test_an_item_that_is_not_stored_is_not_found(api, engine):
    engine.script = ">Hello"
    forgotten = api.responses.create(model="m", input="Hi", store=False).output[0].id
    stored = api.responses.create(model="m", input="Hi").output[0].id
    for item_id in (forgotten, f"{stored}1", stored.replace("msg", "fc"), "nonsense"):
        with pytest.raises(openai.NotFoundError) as caught:
            api.responses.create(model="m", input=[{"type": "item_reference", "id": item_id}, *HI])
        assert caught.value.param == "input[0].id"


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("role", "part", "text"),
    [
        (
            "user",
            {"type": "file", "file": {"filename": "a", "file_data": f"data:text/plain;base64,{ENCODED}"}},
            "a\nCafé",
        ),
        ("user", {"type": "input_file", "file_data": ENCODED}, "Café"),
        ("user", {"type": "input_file", "file_data": "data:,Caf%C3%A9"}, "Café"),
        ("user", {"type": "document", "title": "a", "source": {"type": "text", "data": "Café"}}, "a\nCafé"),
        ("user", {"type": "document", "source": {"type": "content", "content": "Café"}}, "Café"),
        ("assistant", {"type": "refusal", "refusal": "No."}, "No."),
        ("assistant", {"type": "thinking", "thinking": "Hm.", "signature": ""}, ""),
        ("system", {"type": "text", "text": BILLING}, ""),
    ],
)
def test_a_part_is_read_as_its_text(prompt, route, role, part, text):
    parts = [part, {"type": "text", "text": "Go on."}]
    expected = prompt(route, [{"role": role, "content": f"{text}\nGo on.".lstrip()}, *HI])
    assert prompt(route, [{"role": role, "content": parts}, *HI]) == expected


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_file", "file_data": base64.b64encode(b"%PDF-1.4 text").decode()},
        {"type": "input_file", "file_data": base64.b64encode("Café".encode("utf-16")).decode()},
        {"type": "input_file", "file_data": "not Base64!"},
        {"type": "input_file", "file_id": "file-1"},
        {"type": "input_image", "image_url": "data:,"},
    ],
)
def test_a_part_that_is_not_text_is_refused(scripted, part):
    response = scripted[1].post(RESPONSES, json={"input": [{"role": "user", "content": [part]}]})
    assert response.status_code == 400 and response.json()["error"]["param"].startswith("input[0].content[0]")


def test_the_model_is_told_of_an_image_that_a_tool_returned(prompt):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]}
    assert "An image" in prompt(MESSAGES, [{"role": "user", "content": [result]}])


def test_the_records_of_hosted_tools_and_thoughts_are_not_read(prompt):
    answer = {"role": "assistant", "content": "Sunny."}
    expected = prompt(CHAT, [*HI, answer, *HI])
    items = [{"type": "reasoning", "id": "rs_1", "summary": []}, {"type": "web_search_call", "id": "ws_1"}]
    assert prompt(RESPONSES, [*HI, *items, answer, *HI]) == expected
    blocks = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}, {"type": "text", "text": "Sunny."}]
    assert prompt(MESSAGES, [*HI, answer | {"content": blocks}, *HI]) == expected
