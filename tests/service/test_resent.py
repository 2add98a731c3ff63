"""Clients that send a session's whole history with every turn."""

import pytest
from generations import chat, complete
from scripted_engine import ScriptedEngine

from rwkv7 import RequestError, SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service
from rwkv7.sessions.records import LOCAL, Key


@pytest.fixture
def service():
    return Service(ScriptedEngine(">\nFine."), TEMPLATES["g1"])


def said(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def stored(service):
    return service.sessions.read(Key(LOCAL, "s")).describe()


def test_only_the_new_messages_are_stored_and_read(service):
    history = [{"role": "system", "content": "Be brief."}]
    for number in range(5):
        history.append({"role": "user", "content": f"Question {number // 2}"})
        chat(service, history, session_id="s").wait()
        in_session, sent = service.engine.last_prompt, service.engine.generating[-1]
        chat(service, history).wait()
        assert in_session == service.engine.last_prompt
        assert number == 0 or len(sent.prompt) < 50
        history.append({"role": "assistant", "content": [{"type": "text", "text": "<think>Hm.</think> Fine.\n"}]})
    assert (len(stored(service)["messages"]), stored(service)["turns"]) == (11, 5)


def test_a_call_is_recognised_under_another_id_and_spacing(service):
    service.engine.script = ['\n{"name":"f","arguments":{"x":1}}\n</tool_call>', ">\nFine."]
    tools = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}
    chat(service, said("Go"), session_id="s", **tools).wait()
    call = {"id": "other", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    result = {"role": "tool", "tool_call_id": "other", "content": "2"}
    chat(service, [*said("Go"), {"role": "assistant", "tool_calls": [call]}, result], session_id="s").wait()
    assert [message["role"] for message in stored(service)["messages"]] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("texts", "same_turns"),
    [(("A", "Fine.", "B"), 1), (("A", "Fine.", "Edited"), 1), (("A", "Edited", "B", "Fine.", "C"), 0)],
)
def test_a_history_that_departs_changes_nothing_until_the_client_says_which_turns_to_replace(
    service, texts, same_turns
):
    for text in "AB":
        chat(service, said(text), session_id="s").wait()
    with pytest.raises(RequestError, match=f"session_turn {same_turns} "):
        chat(service, said(*texts), session_id="s")
    assert stored(service)["messages"] == said("A", "Fine.", "B", "Fine.")
    chat(service, said(*texts), session_id="s", session_turn=same_turns).wait()
    assert stored(service)["messages"] == said(*texts, "Fine.")


@pytest.mark.parametrize("messages", [said("A"), said("A") + said("B"), said("A again", "Yes.", "B")])
def test_messages_that_only_look_like_the_start_are_all_new(service, messages):
    chat(service, said("A"), session_id="s").wait()
    chat(service, messages, session_id="s").wait()
    assert stored(service)["messages"][2:-1] == messages


@pytest.mark.parametrize("form", [str, lambda text: list(text.encode())], ids=["text", "ids"])
def test_a_raw_prompt_that_begins_with_the_transcript_adds_only_the_rest(service, form):
    service.engine.script, text = " and on", "It went on"
    for more in ("", ", still", ""):
        complete(service, [form(text + more)], session_id="s").wait()
        text += more + " and on"
        assert stored(service)["text"] == text


def test_the_repetition_penalty_is_given_the_whole_history_although_its_state_is_cached(service):
    chat(service, said("A"), session_id="s").wait()
    chat(service, said("B"), SamplingParams(repetition_penalty=1.2), session_id="s").wait()
    assert list(service.engine.generating[-1].prompt) == service.engine.prompts[-1]
    assert service.engine.resumed[-1] > 0
