"""Streaming, stopping and failing, on a real server whose engine says what the test tells it to."""

import queue

import pytest
from chat_page import ChatPage, transcript, write_turn

pytestmark = pytest.mark.browser


@pytest.fixture
def chat(new_page, expect, http):
    write_turn(http, "old", "One", "First")
    chat = ChatPage(new_page(http), expect, "/#old")
    expect(chat.replies).to_have_text(["First"])
    return chat


def held(chat, engine, text=""):
    """The next request to reach the engine, which then begins its reply."""
    for _ in range(1500):
        try:
            request_id = engine.held.get_nowait()
        except queue.Empty:
            chat.page.wait_for_timeout(20)
            continue
        if text:
            engine.send(request_id, 1, f">\n{text}")
            chat.expect(chat.replies.last).to_contain_text(text.split()[0])
        return request_id
    raise TimeoutError("the page sent nothing")


def test_a_reply_streams_and_a_stopped_one_is_kept(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    request_id = held(chat, engine, "Some **bo")
    engine.send(request_id, 1, "ld** text")
    expect(chat.replies.last.locator("strong")).to_have_text("bold")
    chat.box.fill("Not yet")
    chat.box.press("Enter")
    chat.page.keyboard.press("Escape")
    expect(chat.figures.last).to_have_text("Stopped")
    assert engine.cancelled.get(timeout=30) == request_id
    assert transcript(http, "old") == ["One", "First", "Two", "Some **bold** text"]
    expect(chat.box).to_have_value("Not yet")


def test_a_message_without_a_reply_returns_to_the_box(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    held(chat, engine)
    chat.button("Stop").click()
    expect(chat.box).to_have_value("Two")
    engine.cancelled.get(timeout=30)

    chat.button("Send").click()
    engine.send(held(chat, engine, "Half"), None, "", error="the engine <b>broke</b>")
    expect(chat.problem).to_have_text("the engine <b>broke</b>")
    expect(chat.box).to_have_value("Two")

    chat.page.context.set_offline(True)
    chat.button("Send").click()
    expect(chat.problem).to_have_text("The server cannot be reached.")
    expect(chat.box).to_have_value("Two")
    expect(chat.replies).to_have_text(["First"])
    assert transcript(http, "old") == ["One", "First"]


def test_a_turn_whose_answer_was_lost_on_the_way_is_not_asked_again(chat, expect, http):
    def lose(route):
        route.fetch()
        route.abort()

    chat.page.route("**/v1/chat/completions", lose)
    chat.say("Two")
    expect(chat.replies).to_have_text(["First", "Hello"])
    expect(chat.box).to_have_value("")
    assert transcript(http, "old") == ["One", "First", "Two", "Hello"]


def test_regenerate_replaces_the_reply_only_once_it_is_whole(chat, expect, engine, http):
    engine.script = None
    chat.button("Regenerate").click()
    held(chat, engine, "Worse")
    expect(chat.replies).to_have_text(["Worse"])
    chat.button("Stop").click()
    expect(chat.replies).to_have_text(["First"])
    engine.cancelled.get(timeout=30)

    engine.script = ">\nBetter"
    chat.button("Regenerate").click()
    expect(chat.figures).to_contain_text("tokens/s")
    assert transcript(http, "old") == ["One", "Better"]


def test_turns_written_elsewhere_are_never_replaced(chat, expect, engine, http):
    write_turn(http, "old", "Two", "Second")
    chat.button("Regenerate").click()
    expect(chat.problem).to_contain_text("gone on elsewhere")
    expect(chat.replies).to_have_text(["First", "Second"])

    write_turn(http, "old", "Three", "Third")
    engine.script = None
    chat.send("Four")
    held(chat, engine, "Fourth")
    chat.button("Stop").click()
    chat.wait()
    assert transcript(http, "old")[1::2] == ["First", "Second", "Third", "Fourth"]


def test_a_reply_goes_on_while_another_chat_is_open(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    request_id = held(chat, engine, "Begun")
    chat.button("New chat").click()
    chat.box.fill("A draft")
    engine.send(request_id, 0, " and ended", "stop")
    expect(chat.listed).to_contain_text("2 turns")
    expect(chat.replies).to_have_count(0)
    chat.listed.click()
    expect(chat.replies).to_have_text(["First", "Begun and ended"])
    chat.button("New chat").click()
    expect(chat.box).to_have_value("A draft")


def test_deleting_a_chat_in_mid_reply_leaves_nothing(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    held(chat, engine, "Begun")
    chat.button("Delete One").click()
    chat.button("Delete").click()
    expect(chat.listed).to_have_count(0)
    assert not http.get("/v1/sessions").json()["data"]


def test_the_view_follows_a_reply_until_the_user_scrolls_up(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    request_id = held(chat, engine, "Top\n\n" + "line\n\n" * 60 + "Bottom")
    expect(chat.page.get_by_text("Bottom")).to_be_in_viewport()
    chat.page.get_by_role("region", name="Conversation").press("Home")
    expect(chat.replies.first).to_be_in_viewport()
    chat.page.get_by_text("Top", exact=True).select_text()
    engine.send(request_id, 0, "\n\nEnd", "stop")
    expect(chat.figures.last).to_contain_text("tokens/s")
    expect(chat.page.get_by_text("End", exact=True)).not_to_be_in_viewport()
    assert chat.page.evaluate("getSelection().toString()") == "Top"


def test_settings_reach_the_engine_and_outlast_the_page(chat, expect, engine, http):
    chosen = {"temperature": 0.7, "top_p": 0, "top_k": 9, "max_tokens": 4, "seed": 3}
    chosen |= {"presence_penalty": 1.5, "frequency_penalty": 0.25, "penalty_decay": 0.5}
    chat.set(system="Be brief.", **chosen)
    chat.page.reload()
    chat.say("Two")
    assert {name: getattr(engine.generating[-1].sampling, name) for name in chosen} == chosen
    expect(chat.figures.last).to_contain_text("4 tokens (the limit)")
    assert transcript(http, "old")[0] == "One"

    chat.button("New chat").click()
    chat.say("Hi")
    assert transcript(http, chat.session_id) == ["Be brief.", "Hi", "He"]
    expect(chat.figures).to_contain_text("tokens/s")

    chat.button("Settings").click()
    chat.button("Defaults").click()
    shown = {name: chat.dialog.locator(f"[name={name}]").get_attribute("placeholder") for name in chosen}
    chat.button("Save").click()
    chat.say("Again")
    sampling = engine.generating[-1].sampling
    assert shown == {name: str(getattr(sampling, name)).removesuffix(".0") for name in chosen} | {
        "top_k": "all",
        "seed": "random",
    }
