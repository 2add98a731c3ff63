"""The page in Chromium, on `rwkv7 serve --model demo`."""

import re
from contextlib import closing

import pytest
from chat_page import ChatPage, transcript
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service

pytestmark = pytest.mark.browser


def test_a_conversation_is_answered_measured_saved_and_erased(new_page, expect, demo):
    chat = ChatPage(new_page(demo), expect)
    chat.set(temperature=0)
    chat.say("My name is Ada.")
    chat.say("What is my name?")
    expect(chat.replies.last).to_have_text("Your name is Ada.")
    expect(chat.page.get_by_role("status")).to_have_text("Your name is Ada.")

    said = zip(["user", "assistant", "user"], transcript(demo, chat.session_id), strict=False)
    body = {"messages": [{"role": role, "content": text} for role, text in said], "temperature": 0}
    usage = demo.post("/v1/chat/completions", json=body).json()["usage"]
    figures = re.match(r"Read (\d+) tokens at [\d,.]+/s, reused (\d+)\sWrote (\d+)", chat.figures.last.inner_text())
    read, reused, written = map(int, figures.groups())
    assert (written, read + reused) == (usage["completion_tokens"], usage["prompt_tokens"])

    chat.button("New chat").click()
    expect(chat.replies).to_have_count(0)
    chat.page.reload()
    expect(chat.listed).to_have_text([re.compile(r"My name is Ada\.2 turns")])
    chat.listed.click()
    expect(chat.questions).to_have_text(["My name is Ada.", "What is my name?"])

    chat.row_button("Delete", "My name is Ada.").click()
    chat.button("Cancel").click()
    assert demo.get("/v1/sessions").json()["data"]
    chat.delete("My name is Ada.")
    expect(chat.listed).to_have_count(0)
    expect(chat.questions).to_have_count(0)
    assert not demo.get("/v1/sessions").json()["data"]


def test_thoughts_are_folded(new_page, expect, demo):
    body = {"messages": [{"role": "user", "content": "What is a river?"}], "temperature": 0, "reasoning_effort": "low"}
    message = demo.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    chat = ChatPage(new_page(demo), expect)
    chat.set(temperature=0)
    chat.page.get_by_label("Thinking").select_option("Low")
    chat.say("What is a river?")
    expect(chat.replies).to_have_text(message["content"])
    thought = chat.page.locator("details .plain")
    expect(thought).to_be_hidden()
    chat.page.get_by_text("Thoughts").click()
    expect(thought).to_be_visible()
    expect(thought).to_have_text(message["reasoning_content"])
    chat.page.reload()
    expect(thought).to_have_text(message["reasoning_content"])


def test_a_first_message_outlasts_a_killed_server(new_page, expect, demo, demo_server):
    """This kills the file's server, so it comes last. A quicker one then takes its port and its data folder."""
    server, folder = demo_server
    chat = ChatPage(new_page(demo), expect)
    endless = {"ignore_eos": True, "max_tokens": 100_000, "logit_bias": {"0": -100}, "min_tokens": 100_000}
    chat.page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    chat.send("Tell me all about rivers.")
    expect(chat.replies).not_to_be_empty()
    address = chat.session_id
    chat.button("New chat").click()
    expect(chat.listed).to_have_text([re.compile("Tell me all about rivers.Answering")])
    expect(chat.listed).to_have_attribute("href", f"#{address}")

    server.process.kill()
    expect(chat.problem).to_contain_text("connection was lost")
    server.process.wait()
    chat.page.close()
    service = Service(ScriptedEngine(">\nHello"), TEMPLATES["g1"], SessionOptions(data_dir=folder))
    with closing(service), serve_in_thread(service, port=demo.base_url.port):
        later = chat.another_tab()
        later.listed.filter(has_text="Tell me all about rivers.").click()
        expect(later.box).to_have_value("Tell me all about rivers.")
        later.button("Send").click()
        later.wait()
        assert transcript(demo, address) == ["Tell me all about rivers.", "Hello"]
