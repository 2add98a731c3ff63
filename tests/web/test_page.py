"""Keys, the keyboard, phones, themes and the list of sessions."""

import re

import httpx
import pytest
from chat_page import ChatPage, transcript, write_turn
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.server.keys import Keys
from rwkv7.service.service import Service

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &amp; <a href=x>"


def test_text_stays_text(new_page, expect, engine, http):
    engine.script = f">\n{MARKUP}\n```{MARKUP}\n{MARKUP}\n```"
    chat = ChatPage(new_page(http, permissions=["clipboard-read", "clipboard-write"]), expect)
    chat.set(system=MARKUP)
    chat.say(f"{MARKUP} **x**")
    chat.page.reload()
    expect(chat.questions).to_have_text(f"{MARKUP} **x**")
    expect(chat.replies.locator("p")).to_have_text(MARKUP)
    expect(chat.page.locator("details")).to_contain_text(MARKUP)
    expect(chat.listed).to_contain_text(MARKUP[:60])
    expect(chat.page.locator("body script, img[src=x], a[href=x]")).to_have_count(0)
    assert chat.page.title() == "rwkv7"
    chat.button("Copy the code").click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == MARKUP

    # Over plain HTTP to another machine there is no clipboard API.
    chat.page.evaluate("() => { navigator.clipboard.writeText = undefined; }")
    chat.button("Copy").first.click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == f"{MARKUP} **x**"


def test_the_browser_would_refuse_markup_too(browser, http):
    page = browser.new_page()
    policy = page.goto(str(http.base_url)).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")
    page.close()


@pytest.fixture
def locked():
    """A server with keys, and a client that has Ada's."""
    keys = Keys([("ada", "right"), ("bob", "bobs")])
    with (
        serve_in_thread(Service(ScriptedEngine(">\nHello"), TEMPLATES["g1"]), "scripted", keys=keys) as url,
        httpx.Client(base_url=url, headers={"x-api-key": "right"}, trust_env=False) as http,
    ):
        yield http


def test_a_key_is_asked_for_until_it_is_right_and_another_shows_other_conversations(new_page, expect, locked):
    write_turn(locked, "old", "One", "First")
    page = new_page(locked)
    chat = ChatPage(page, expect, "/#old")
    field = chat.dialog.get_by_label("Key", exact=True)
    expect(chat.dialog).to_contain_text("needs a key")
    page.keyboard.press("Escape")
    expect(chat.problem).to_contain_text("needs a key")

    chat.send("Two")
    field.fill("wrong")
    field.press("Enter")
    expect(chat.dialog).to_contain_text("did not accept")
    field.fill(" right ")
    field.press("Enter")
    expect(chat.replies).to_have_text(["First", "Hello"])
    expect(page.get_by_title("The model")).to_have_text("scripted")
    chat.wait()
    page.reload()
    expect(chat.listed).to_have_count(1)
    assert "right" not in page.evaluate("JSON.stringify(localStorage)")

    chat.button("API key").click()
    field.fill("bobs")
    chat.dialog.get_by_label("Remember on this device").check()
    field.press("Enter")
    expect(chat.listed).to_have_count(0)
    expect(chat.replies).to_have_count(0)
    chat.say("Three")
    assert transcript(locked, "old") == ["One", "First", "Two", "Hello"]
    expect(ChatPage(page.context.new_page(), expect).listed).to_contain_text(["Three"])


def test_the_keyboard_is_enough(new_page, expect, http):
    chat = ChatPage(new_page(http), expect)
    keys = chat.page.keyboard

    def activate(control):
        for _ in range(30):
            keys.press("Shift+Tab")
            if control.evaluate("(control) => control === document.activeElement"):
                return keys.press("Enter")
        raise AssertionError(f"{control} is out of the keyboard's reach")

    expect(chat.box).to_be_focused()
    for key in ("a", "Shift+Enter", "b"):
        keys.press(key)
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(chat.box).to_have_value("a\nb")
    keys.press("Enter")
    expect(chat.figures).to_have_count(1)
    for key in ("ArrowUp", "x", "Escape", "ArrowUp", "c", "Enter"):
        keys.press(key)
    expect(chat.listed).to_have_text([re.compile("a bcBranch · 1 turn"), re.compile("a b1 turn")])
    chat.wait()
    assert transcript(http, chat.session_id) == ["a\nbc", "Hello"]
    expect(chat.box).to_be_focused()

    activate(chat.button("Settings"))
    expect(chat.dialog).to_be_visible()
    keys.press("Escape")
    activate(chat.button("Delete a bc"))
    activate(chat.button("Delete"))
    expect(chat.listed).to_have_count(1)
    activate(chat.listed)
    expect(chat.questions).to_have_text("a b")
    for control in chat.page.locator("button, input, select, textarea").filter(visible=True).all():
        assert re.match(r'- \w+ "\w', control.aria_snapshot()), "a control has no name"


def test_a_phone(new_page, expect, http):
    wide = "word" * 60
    write_turn(http, "wide", wide, f"{wide}\n```\n{wide}\n```\n| a | b |\n|-|-|\n| {wide} | c |")
    chat = ChatPage(new_page(http, viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True), expect)
    expect(chat.page.get_by_role("navigation")).to_be_hidden()
    chat.button("Conversations").tap()
    chat.listed.tap()
    expect(chat.page.get_by_role("navigation")).to_be_hidden()
    chat.box.fill("a")
    chat.box.press("Enter")
    expect(chat.box).to_have_value("a\n")
    chat.button("Send").tap()
    expect(chat.figures.nth(1)).to_be_in_viewport()
    for frame in ("html", "#scroller"):
        assert chat.page.locator(frame).evaluate("(frame) => frame.scrollWidth") <= 320
    chat.button("Settings").tap()
    expect(chat.button("Save")).to_be_in_viewport(ratio=1)


def test_the_theme_follows_the_system_unless_one_is_chosen(new_page, expect, http):
    chat = ChatPage(new_page(http, color_scheme="dark"), expect)

    def is_dark():
        colours = chat.page.evaluate(
            "['color', 'backgroundColor'].map((name) => getComputedStyle(document.body)[name])"
        )
        text, background = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert abs(text - background) > 500
        return background < text

    assert is_dark()
    chat.page.emulate_media(color_scheme="light")
    assert not is_dark()
    chat.button("Settings").click()
    chat.dialog.get_by_label("Theme").select_option("Dark")
    chat.button("Save").click()
    expect(chat.page.locator("html")).to_have_attribute("data-theme", "dark")
    chat.page.reload()
    assert is_dark()


def test_the_list_pages_and_shows_sessions_of_other_programs(new_page, expect, http):
    http.post("/v1/sessions/raw/append", json={"text": "A <b>document"}).raise_for_status()
    for number in range(100):
        write_turn(http, f"s{number}", f"Question {number}", "Answer")
    chat = ChatPage(new_page(http), expect, "/#missing")
    expect(chat.problem).to_contain_text("no conversation “missing”")
    expect(chat.listed).to_have_count(100)
    expect(chat.listed.first).to_contain_text("Question 99")
    chat.button("Show more").click()
    expect(chat.listed).to_have_count(101)
    expect(chat.button("Show more")).to_be_hidden()
    chat.listed.last.click()
    expect(chat.page.locator("#transcript")).to_have_text("A <b>document")
    expect(chat.box).to_be_disabled()


def test_it_works_under_a_path_prefix(new_page, expect, http):
    def proxy(route):
        assert "/prefix/" in route.request.url
        route.fulfill(response=route.fetch(url=route.request.url.replace("/prefix/", "/")))

    page = new_page(http)
    page.route("**/*", proxy)
    chat = ChatPage(page, expect, "/prefix/")
    chat.say("Hi")
    expect(chat.replies).to_have_text("Hello")
