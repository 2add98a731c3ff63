"""The page in Chromium, on `rwkv7 serve --model demo`."""

import re

import pytest
from chat_page import ChatPage, transcript, write_turn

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
    figures = re.fullmatch(r"(\d+) tokens · ([\d,.]+) tokens/s · (\d+) of (\d+) reused", chat.figures.last.inner_text())
    assert (int(figures[1]), int(figures[4])) == (usage["completion_tokens"], usage["prompt_tokens"])
    assert 0 < int(figures[3]) < int(figures[4]) and float(figures[2].replace(",", "")) > 0

    chat.button("New chat").click()
    expect(chat.replies).to_have_count(0)
    chat.page.reload()
    expect(chat.listed).to_have_text([re.compile(r"My name is Ada\.2 turns")])
    chat.listed.click()
    expect(chat.questions).to_have_text(["My name is Ada.", "What is my name?"])

    chat.button("Delete My name is Ada.").click()
    chat.button("Cancel").click()
    assert demo.get("/v1/sessions").json()["data"]
    chat.button("Delete My name is Ada.").click()
    chat.button("Delete").click()
    expect(chat.listed).to_have_count(0)
    expect(chat.questions).to_have_count(0)
    assert not demo.get("/v1/sessions").json()["data"]


def test_an_edit_branches_and_keeps_the_original(new_page, expect, demo):
    write_turn(demo, "first", "My name is Ada.", "Nice to meet you, Ada!")
    write_turn(demo, "first", "What is a river?", "A stream.")
    original = transcript(demo, "first")
    chat = ChatPage(new_page(demo), expect, "/#first")
    chat.set(temperature=0)

    def edit(index, text):
        chat.button("Edit").nth(index).click()
        chat.page.get_by_label("Edited message").fill(text)
        chat.button("Send the edit").click()

    edit(1, "What is my name?")
    expect(chat.replies).to_have_text(["Nice to meet you, Ada!", "Your name is Ada."])
    chat.wait()
    edit(0, "My name is Grace.")
    expect(chat.replies).to_have_text([re.compile("Grace")])
    chat.wait()
    assert len(transcript(demo, chat.session_id)) == 2

    chat.listed.last.click()
    expect(chat.replies.last).to_have_text("A stream.")
    chat.button("Branch from here").first.click()
    expect(chat.listed).to_have_count(4)
    assert transcript(demo, chat.session_id) == original[:2]
    assert transcript(demo, "first") == original
    chat.page.go_back()
    expect(chat.replies).to_have_count(2)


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
