"""Markup, the keyboard, phones, themes and the list of sessions."""

import re

import pytest
from chat_page import ChatPage, transcript, write_turn

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &amp; <a href=x>"


def test_text_stays_text(new_page, expect, engine, http):
    engine.script = f">\n{MARKUP}\n```{MARKUP}\n{MARKUP}\n```"
    chat = ChatPage(new_page(http, permissions=["clipboard-read", "clipboard-write"]), expect)
    chat.set(system=MARKUP)
    chat.attach({MARKUP: MARKUP.encode()})
    expect(chat.attached).to_have_text(MARKUP)
    chat.say(f"{MARKUP} **x**")
    chat.page.reload()
    chat.page.locator(".chip button").click()
    expect(chat.dialog.locator("h2, pre")).to_have_text([MARKUP, MARKUP])
    chat.button("Close").click()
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
    expect(chat.figures).to_contain_text("Wrote")
    for key in ("ArrowUp", "x", "Escape", "ArrowUp", "c", "Enter"):
        keys.press(key)
    expect(chat.positions).to_have_text("2/2")
    chat.wait()
    assert transcript(http, chat.session_id) == ["a\nbc", "Hello"]
    expect(chat.box).to_be_focused()

    activate(chat.button("Previous alternative"))
    expect(chat.listed).to_contain_text("a b1 turn")
    for name in ("Settings", "This chat", "API key", "Rename a b"):
        activate(chat.button(name))
        expect(chat.dialog).to_be_visible()
        keys.press("Escape")
    for name in ("Attach text files", "Import"):
        with chat.page.expect_file_chooser():
            activate(chat.button(name))
    for control in chat.page.locator("button, input, select, textarea").filter(visible=True).all():
        assert re.match(r'- \w+ "\w', control.aria_snapshot()), "a control has no name"
    activate(chat.button("Delete a b"))
    activate(chat.button("Delete"))
    expect(chat.listed).to_have_count(0)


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
    chat.attach({f"{wide}.txt": b"Text"})
    expect(chat.button(f"Remove {wide}.txt")).to_be_in_viewport(ratio=1)
    chat.button("Send").tap()
    expect(chat.figures.nth(1)).to_be_in_viewport()
    for frame in ("html", "#scroller"):
        assert chat.page.locator(frame).evaluate("(frame) => frame.scrollWidth") <= 320
    for name in ("Settings", "This chat"):
        chat.button(name).tap()
        expect(chat.button("Save")).to_be_in_viewport(ratio=1)
        chat.button("Cancel").tap()

    chat.button("Conversations").tap()
    with chat.page.context.expect_page() as opened:
        chat.page.get_by_role("link", name="API docs").tap()
    expect(opened.value.get_by_role("heading", level=1)).to_have_text("rwkv7 API")
    opened.value.wait_for_load_state()
    opened.value.locator("details").evaluate_all("(all) => all.forEach((each) => (each.open = true))")
    assert opened.value.evaluate("document.documentElement.scrollWidth") <= 320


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
