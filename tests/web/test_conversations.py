"""Alternatives, titles, search, export and import, each chat's setup, and other devices."""

import re
from types import SimpleNamespace

import pytest
from chat_page import ChatPage, session_ids, transcript, write_turn
from server import serve_scripted

pytestmark = pytest.mark.browser


def test_edits_and_regenerations_are_alternatives_in_one_conversation(chat, expect, engine, http):
    chat.say("Two")
    engine.script = ">\nBetter"
    chat.button("Regenerate").last.click()
    expect(chat.positions).to_have_text("2/2")
    chat.edit(0, "Uno")
    expect(chat.questions).to_have_text(["Uno"])
    chat.wait()
    chat.page.reload()
    expect(chat.positions).to_have_text("2/2")

    chat.button("Previous alternative").press("Enter")
    expect(chat.replies).to_have_text(["First", "Better"])
    expect(chat.positions).to_have_text(["1/2", "2/2"])
    expect(chat.button("Previous alternative").first).to_be_focused()
    chat.button("Previous alternative").last.click()
    expect(chat.replies).to_have_text(["First", "Hello"])
    chat.say("Three")
    assert transcript(http, "old") == ["One", "First", "Two", "Hello", "Three", "Better"]
    assert session_ids(http) == ["old"]

    chat.button("Branch into a new chat").first.click()
    expect(chat.listed.first).to_contain_text("One (branch)")
    assert transcript(http, chat.session_id) == ["One", "First"]
    chat.page.go_back()
    expect(chat.replies).to_have_count(3)


def test_a_chat_can_be_renamed_even_in_mid_reply_and_found(chat, expect, engine, http):
    write_turn(http, "birds", "Which bird?", "A grey <b>Heron</b>, by the river.")
    engine.script = None
    chat.send("Two")
    request_id = chat.held(engine, "Second")
    chat.row_button("Rename", "One").click()
    expect(chat.dialog.get_by_label("Title")).to_be_focused()
    chat.page.keyboard.type("Counting\n")
    expect(chat.page.get_by_role("heading", level=1)).to_have_text("Counting")
    engine.send(request_id, 0, "", "stop")
    expect(chat.listed.first).to_contain_text("Counting2 turns")

    field = chat.page.get_by_role("searchbox")
    for words, found in (("heron RIVER", ["<b>Heron</b>"]), ("counting", ["Counting"]), ("stork", [])):
        field.fill(words)
        expect(chat.listed).to_have_text(list(map(re.compile, found)))
    expect(chat.page.get_by_text("Nothing was found")).to_be_visible()
    field.press("Escape")
    expect(chat.listed).to_have_count(2)


def test_an_export_comes_back_with_its_title_and_alternatives(chat, expect, http, tmp_path):
    chat.button("Regenerate").click()
    expect(chat.positions).to_have_text("2/2")
    chat.set("This chat", title="../Q3: report")
    expect(chat.listed).to_contain_text("../Q3: report")
    chat.button("This chat").click()
    for name in ("Session file", "Markdown"):
        with chat.page.expect_download() as download:
            chat.button(name).click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    chat.button("Cancel").click()
    assert (tmp_path / "Q3 report.md").read_text() == "# ../Q3: report\n\n## User\n\nOne\n\n## Assistant\n\nHello\n"
    chat.delete("../Q3: report")
    expect(chat.listed).to_have_count(0)

    with chat.page.expect_file_chooser() as chooser:
        chat.button("Import").click()
    chooser.value.set_files([tmp_path / "Q3 report.md", tmp_path / "Q3 report.safetensors"])
    expect(chat.problem).to_contain_text("“Q3 report.md” was not imported")
    expect(chat.listed).to_contain_text("../Q3: report")
    chat.button("Previous alternative").click()
    expect(chat.replies).to_have_text(["First"])


def test_each_chat_has_its_own_system_message_and_state(chat, expect, engine):
    engine.states["poet"] = "ab" * 16
    chat.button("New chat").click()
    chat.button("This chat").click()
    chat.dialog.get_by_label("System message").fill("Rhyme.")
    chat.dialog.get_by_label("Tuned state").select_option("poet")
    chat.button("Save").click()
    chat.say("Hi")
    assert engine.last_prompt.startswith("System: Rhyme.\n\nUser: Hi") and engine.generating[-1].initial == "poet"

    chat.listed.last.click()
    expect(chat.replies).to_have_text(["First"])
    chat.say("Two")
    assert "System" not in engine.last_prompt and engine.generating[-1].initial is None
    chat.set("This chat", system="Count.")
    chat.say("Three")
    assert engine.last_prompt.startswith("System: Count.\n\nUser: One")


def test_what_another_device_does_appears_without_a_reload(new_page, expect, http):
    write_turn(http, "old", "One", "First")
    page = new_page(http)
    page.clock.install()
    chat = ChatPage(page, expect, "/#old")
    expect(chat.replies).to_have_text(["First"])
    write_turn(http, "old", "Two", "Second")
    write_turn(http, "phone", "From the phone", "Yes")
    page.clock.fast_forward(5000)
    expect(chat.listed).to_have_text([re.compile("From the phone"), re.compile("One2 turns")])
    expect(chat.replies).to_have_text(["First", "Second"])

    http.delete("/v1/sessions/old")
    page.clock.fast_forward(5000)
    expect(chat.problem).to_contain_text("has been deleted")
    expect(chat.listed).to_have_count(1)


def test_an_idle_page_adds_nothing_to_the_request_log(new_page, expect, engine):
    logged = []
    log = SimpleNamespace(add=lambda record: logged.append((record.scope["path"], record.status)))
    with serve_scripted(engine, log=log) as http:
        write_turn(http, "old", "One", "First")
        page = new_page(http)
        page.clock.install()
        chat = ChatPage(page, expect, "/#old")
        expect(chat.replies).to_have_text(["First"])
        for _ in range(3):
            with page.expect_response("**/v1/sessions?*"):
                page.clock.fast_forward(5000)
        assert [status for path, status in logged if path == "/v1/sessions"] == [200]
        write_turn(http, "old", "Two", "Second")
        page.clock.fast_forward(5000)
        expect(chat.replies).to_have_text(["First", "Second"])
