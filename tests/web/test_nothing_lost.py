"""Crashes, reloads, second tabs and changes of key."""

import re
from contextlib import closing

import httpx
import pytest
from chat_page import ChatPage, session_ids, transcript, write_turn
from scripted_engine import ScriptedEngine
from server import serve_in_thread, wait_until

from rwkv7 import EngineError
from rwkv7.chat.template import TEMPLATES
from rwkv7.server.keys import Keys
from rwkv7.service.service import Service

pytestmark = pytest.mark.browser

BOB = {"headers": {"x-api-key": "bobs"}}


def test_drafts_and_returned_messages_outlast_a_reload(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    engine.send(chat.held(engine), None, "", error=EngineError("broke"))
    expect(chat.box).to_have_value("Two")
    chat.button("New chat").click()
    chat.attach({"notes.txt": b"Some notes"})
    chat.box.fill("Unsent")
    expect(chat.attached).to_have_count(1)

    chat.page.reload()
    expect(chat.box).to_have_value("Unsent")
    expect(chat.attached).to_have_text(["notes.txt"])
    expect(chat.problem).to_be_hidden()
    chat.page.close()
    later = chat.another_tab()
    expect(later.listed).to_have_text([re.compile("notes.txt: UnsentDraft"), re.compile("OneDraft · 1 turn")])
    later.listed.last.click()
    expect(later.box).to_have_value("Two")


@pytest.mark.parametrize(("begun", "replies", "box"), [("Half", ["First", "Half"], ""), ("", ["First"], "Two")])
def test_a_reload_in_mid_turn_keeps_the_message_exactly_once(chat, expect, engine, begun, replies, box):
    engine.script = None
    chat.send("Two")
    chat.held(engine, begun)
    chat.page.on("dialog", lambda dialog: dialog.accept())
    chat.page.reload()
    expect(chat.replies).to_have_text(replies)
    expect(chat.box).to_have_value(box)
    wait_until(lambda: chat.stored_in_browser().count("Two") == box.count("Two"))


def test_a_second_tab_does_not_take_a_running_turn_for_a_failed_one(chat, expect, engine):
    engine.script = None
    chat.send("Two")
    request_id = chat.held(engine, "Second")
    other = chat.another_tab("/#old")
    expect(other.replies).to_have_text(["First"])
    engine.send(request_id, 0, "", "stop")
    chat.wait()
    other.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(other.replies).to_have_text(["First", "Second"])
    expect(other.box).to_have_value("")


def test_two_tabs_share_a_chats_draft_so_neither_overwrites_the_others(chat, expect):
    other = chat.another_tab("/#old")
    expect(other.replies).to_have_text(["First"])
    chat.box.fill("Begun here")
    expect(other.box).to_have_value("Begun here")
    other.say("Begun here, and sent there")
    expect(chat.box).to_have_value("")

    other.button("New chat").click()
    other.box.fill("Regretted")
    expect(chat.listed).to_have_count(2)
    other.delete("Regretted")
    expect(chat.listed).to_have_count(1)


def test_a_system_message_that_could_not_be_saved_is_offered_again(chat, expect, http):
    chat.page.route("**/v1/sessions/old", lambda route: route.abort(), times=1)
    chat.set("This chat", system="Long in the writing")
    expect(chat.problem).to_contain_text("cannot be reached")
    chat.set("This chat")
    expect(chat.page.locator("#transcript")).to_contain_text("Long in the writing")
    assert transcript(http, "old")[0] == "Long in the writing"


def test_two_tabs_keep_each_others_settings(chat, expect, engine, http):
    other = chat.another_tab()
    other.button("Settings").click()  # before the first tab saves, so its fields are out of date
    chat.set(system="Be brief.", temperature=0.25)
    other.dialog.locator("[name=top_k]").fill("7")
    other.button("Save").click()
    other.page.get_by_label("Thinking").select_option("Low")
    expect(chat.page.get_by_label("Thinking")).to_have_value("low")
    chat.page.goto("/")
    chat.say("Hi")
    sampling = engine.generating[0].sampling
    assert (sampling.temperature, sampling.top_k) == (0.25, 7)
    assert transcript(http, chat.session_id)[0] == "Be brief."


@pytest.mark.parametrize("title", ["One", "Two"], ids=["later turn", "first turn"])
def test_stop_does_not_bring_back_a_chat_that_another_tab_deleted(chat, expect, engine, http, title):
    engine.script = None
    if title == "Two":
        http.delete("/v1/sessions/old")
        chat.button("New chat").click()
    chat.send("Two")
    chat.held(engine, "Begun")
    chat.box.fill("Typed meanwhile")
    chat.page.route("**/v1/sessions?*", lambda route: route.abort())  # so that Stop comes before the tab notices
    other = chat.another_tab()
    expect(other.listed).to_have_count(1)
    other.listed.hover()
    other.page.get_by_role("button", name="Delete ").click()
    other.button("Delete").click()
    expect(other.listed).to_have_count(0)

    chat.button("Stop").click()
    expect(chat.problem).to_contain_text("has been deleted")
    expect(chat.replies).to_have_count(0)
    expect(chat.box).to_have_value("Typed meanwhile")
    wait_until(lambda: engine.cancelled.qsize())
    assert not session_ids(http) and not engine.cache


@pytest.fixture(scope="module")
def locked_server():
    engine, keys = ScriptedEngine(), Keys([("ada", "right"), ("ada", "spare"), ("bob", "bobs")])
    with (
        closing(Service(engine, TEMPLATES["g1"])) as service,
        serve_in_thread(service, "scripted", keys=keys) as url,
        httpx.Client(base_url=url, headers={"x-api-key": "right"}, trust_env=False) as http,
    ):
        yield engine, http


@pytest.fixture
def locked(locked_server):
    """A server with keys, a client that has Ada's, and a conversation of hers."""
    engine, http = locked_server
    engine.__init__(">\nHello")
    for session_id in session_ids(http):
        http.delete(f"/v1/sessions/{session_id}")
    write_turn(http, "old", "Secret title", "First")
    return locked_server


def test_a_key_is_asked_for_until_it_is_right_and_a_typing_error_costs_nothing(new_page, expect, locked):
    chat = ChatPage(new_page(locked[1]), expect, "/#old")
    expect(chat.dialog).to_contain_text("needs a key")
    chat.page.keyboard.press("Escape")
    expect(chat.problem).to_contain_text("needs a key")
    chat.send("Two")
    chat.enter_key("wrong")
    expect(chat.dialog).to_contain_text("did not accept")
    chat.enter_key(" right ")
    expect(chat.replies).to_have_text(["First", "Hello"])
    expect(chat.page.get_by_title("The model")).to_have_text("scripted")
    chat.wait()

    chat.box.fill("A draft")
    chat.button("API key").click()
    chat.enter_key("wrong")
    expect(chat.dialog).to_contain_text("did not accept")
    chat.enter_key("spare")
    chat.page.wait_for_function("() => sessionStorage['rwkv7.key'].includes('spare')")
    chat.page.reload()
    expect(chat.box).to_have_value("A draft")
    assert "spare" not in chat.page.evaluate("JSON.stringify(localStorage)")


def test_the_next_owner_finds_nothing_that_a_closed_tab_left(new_page, expect, locked):
    chat = ChatPage(new_page(locked[1]), expect)
    chat.enter_key("right")
    expect(chat.listed).to_have_count(1)
    chat.set(system="Secret system")
    chat.box.fill("Secret draft")
    wait_until(lambda: "Secret draft" in chat.stored_in_browser())
    chat.page.close()
    later = chat.another_tab()
    later.enter_key("bobs")
    expect(later.page.get_by_text("will be listed here")).to_be_visible()
    assert "Secret" not in later.stored_in_browser()


def test_a_default_system_message_reaches_no_other_owner(new_page, expect, locked):
    http = locked[1]
    ada = ChatPage(new_page(http), expect)
    ada.enter_key("right")
    expect(ada.listed).to_have_count(1)
    ada.set(system="Ada's own")
    bob = ada.another_tab()
    expect(bob.dialog).to_contain_text("needs a key")
    bob.page.keyboard.press("Escape")
    bob.button("Settings").click()
    expect(bob.dialog.locator("[name=system]")).to_have_value("")
    bob.button("Cancel").click()
    bob.send("Sent before the key")
    bob.enter_key("bobs")
    expect(bob.replies).to_have_text(["Hello"])
    bob.wait()
    bobs = http.get(f"/v1/sessions/{bob.session_id}", **BOB).json()
    http.delete(f"/v1/sessions/{bob.session_id}", **BOB)
    assert bobs["messages"][0]["content"] == "Sent before the key"

    bob.set(system="Bob's own")
    ada.say("Hi")
    assert transcript(http, ada.session_id) == ["Hi", "Hello"]


def test_a_refused_key_is_not_tried_every_five_seconds(new_page, expect, locked):
    page = new_page(locked[1])
    page.clock.install()
    chat = ChatPage(page, expect)
    expect(chat.dialog).to_contain_text("needs a key")
    asked = []
    page.on("request", lambda request: asked.append(request.headers.get("authorization")))
    page.clock.fast_forward(5000)
    chat.enter_key("right")
    expect(chat.listed).to_have_count(1)
    assert set(asked) == {"Bearer right"}


@pytest.mark.parametrize("key", ["bobs", ""], ids=["another owner's", "none"])
def test_a_change_of_key_ends_everything_of_the_old_one(new_page, expect, locked, key):
    engine, http = locked
    chat = ChatPage(new_page(http), expect, "/#old")
    chat.dialog.get_by_label("Remember on this device").check()
    chat.enter_key("right")
    expect(chat.replies).to_have_text(["First"])
    other = chat.another_tab("/#old")
    expect(other.replies).to_have_text(["First"])
    chat.set(system="Secret system")
    engine.script = None
    chat.send("Secret question")
    request_id = chat.held(engine, "Secret reply")
    chat.attach({"Secret.txt": b"Secret file"})
    chat.box.fill("Secret draft")
    wait_until(lambda: "Secret draft" in chat.stored_in_browser())

    chat.button("API key").click()
    with chat.page.expect_event("load"), other.page.expect_event("load"):
        chat.enter_key(key)
    for tab in (chat, other):
        expect(tab.page.locator("#list-note" if key else "dialog[open]")).to_contain_text("listed" if key else "a key")
        assert "Secret" not in tab.page.content() + tab.page.locator("#message").input_value()
    assert "Secret" not in chat.stored_in_browser() and not chat.session_id
    assert engine.cancelled.get(timeout=30) == request_id
    wait_until(lambda: transcript(http, "old")[2:] == ["Secret question", "Secret reply"])
    assert not session_ids(http, **BOB)
