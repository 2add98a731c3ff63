"""Streaming, stopping and failing, on a real server whose engine says what the test tells it to."""

import pytest
from chat_page import session_ids, transcript, write_turn

from rwkv7 import EngineError

pytestmark = pytest.mark.browser


def test_a_reply_streams_and_a_stopped_one_is_kept(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    request_id = chat.held(engine, "Some **bo")
    engine.send(request_id, 1, "ld** text")
    expect(chat.replies.last.locator("strong")).to_have_text("bold")
    chat.box.fill("Not yet")
    chat.box.press("Enter")
    chat.page.keyboard.press("Escape")
    expect(chat.notice).to_have_text("Stopped.")
    assert engine.cancelled.get(timeout=30) == request_id
    assert transcript(http, "old") == ["One", "First", "Two", "Some **bold** text"]
    expect(chat.box).to_have_value("Not yet")

    engine.script = " and more."
    chat.button("Continue").click()
    expect(chat.replies.last).to_have_text("Some bold text and more.")
    chat.wait()
    expect(chat.notice.or_(chat.positions)).to_have_count(0)
    assert transcript(http, "old")[2:] == ["Two", "Some **bold** text and more."]


def test_a_message_without_a_reply_returns_to_the_box(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    chat.held(engine)
    chat.button("Stop").click()
    expect(chat.box).to_have_value("Two")
    engine.cancelled.get(timeout=30)

    chat.button("Send").click()
    engine.send(chat.held(engine), None, "", error=EngineError("the engine <b>broke</b>"))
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


def test_a_failed_edit_leaves_no_branch_and_a_reply_that_fails_half_way_is_kept(chat, expect, engine, http):
    engine.script = None
    chat.edit(0, "Uno")
    engine.send(chat.held(engine), None, "", error=EngineError("broke"))
    expect(chat.box).to_have_value("Uno")
    expect(chat.questions).to_have_text(["One"])
    expect(chat.positions).to_have_count(0)
    assert session_ids(http) == ["old"]

    chat.button("Send").click()
    engine.send(chat.held(engine, "Half"), None, "", error=EngineError("broke again"))
    expect(chat.problem).to_have_text("broke again")
    expect(chat.button("Continue")).to_be_visible()
    expect(chat.box).to_have_value("")
    assert transcript(http, "old") == ["One", "First", "Uno", "Half"]


def test_a_limit_reached_in_mid_thought_is_explained(chat, expect, engine):
    engine.script = ">Let me think about that"
    chat.set(max_tokens=7)
    chat.page.get_by_label("Thinking").select_option("Medium")
    chat.say("Two")
    chat.page.reload()
    expect(chat.notice).to_contain_text("The thoughts used up the token limit")
    expect(chat.thoughts).to_have_text("Let me")
    expect(chat.button("Continue")).to_have_count(0)


def test_turns_written_elsewhere_are_never_replaced(chat, expect, engine, http):
    chat.page.route("**/v1/sessions?*", lambda route: route.abort())  # or the page might notice them in time
    write_turn(http, "old", "Two", "Second")
    chat.button("Regenerate").click()
    expect(chat.problem).to_contain_text("gone on elsewhere")
    expect(chat.replies).to_have_text(["First", "Second"])

    write_turn(http, "old", "Three", "Third")
    engine.script = None
    chat.send("Four")
    chat.held(engine, "Fourth")
    chat.button("Stop").click()
    chat.wait()
    assert transcript(http, "old")[1::2] == ["First", "Second", "Third", "Fourth"]


def test_a_reply_goes_on_while_another_chat_is_open(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    request_id = chat.held(engine, "Begun")
    chat.button("New chat").click()
    chat.box.fill("A draft")
    engine.send(request_id, 0, " and ended", "stop")
    expect(chat.listed.last).to_contain_text("2 turns")
    expect(chat.replies).to_have_count(0)
    chat.listed.last.click()
    expect(chat.replies).to_have_text(["First", "Begun and ended"])
    chat.listed.first.click()
    expect(chat.box).to_have_value("A draft")


def test_deleting_a_chat_in_mid_reply_leaves_nothing(chat, expect, engine, http):
    engine.script = None
    chat.send("Two")
    chat.held(engine, "Begun")
    chat.delete("One")
    expect(chat.listed).to_have_count(0)
    assert not session_ids(http) and "Two" not in chat.stored_in_browser()


def test_the_view_follows_a_reply_until_the_user_scrolls_up(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    request_id = chat.held(engine, "Top\n\n" + "line\n\n" * 60 + "Bottom")
    expect(chat.page.get_by_text("Bottom")).to_be_in_viewport()
    chat.page.get_by_role("region", name="Conversation").press("Home")
    expect(chat.replies.first).to_be_in_viewport()
    chat.page.get_by_text("Top", exact=True).select_text()
    engine.send(request_id, 0, "\n\nEnd", "stop")
    expect(chat.figures.last).to_contain_text("Wrote")
    expect(chat.page.get_by_text("End", exact=True)).not_to_be_in_viewport()
    assert chat.page.evaluate("getSelection().toString()") == "Top"


def test_settings_reach_the_engine_and_outlast_the_page(chat, expect, engine, http):
    chosen = {"temperature": 0.7, "top_p": 0, "top_k": 9, "max_tokens": 4, "seed": 3}
    chosen |= {"presence_penalty": 1.5, "frequency_penalty": 0.25, "penalty_decay": 0.5}
    chat.set(system="Be brief.", **chosen)
    chat.page.reload()
    chat.say("Two")
    assert {name: getattr(engine.generating[-1].sampling, name) for name in chosen} == chosen
    expect(chat.notice).to_have_text("Cut off at the token limit.")
    assert transcript(http, "old")[0] == "One"

    chat.button("New chat").click()
    chat.say("Hi")
    assert transcript(http, chat.session_id) == ["Be brief.", "Hi", "He"]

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
