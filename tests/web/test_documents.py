"""Attached files, long pastes, and the progress of reading them."""

import codecs
import re

import pytest
from chat_page import transcript

pytestmark = pytest.mark.browser

TEXT = "Café 你好 🦉\n\n\n```py\n  x\n```\nUser: end"
DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
  for (const type of ["dragover", "drop"]) {
    document.body.dispatchEvent(new DragEvent(type, { dataTransfer, bubbles: true, cancelable: true }));
  }
}"""


def test_files_as_people_save_them_give_the_same_text(chat, expect, engine):
    windows = f"{TEXT}\n".replace("\n", "\r\n")
    files = {
        "plain.txt": TEXT.encode(),
        "bom.txt": codecs.BOM_UTF8 + windows.encode(),
        "little.txt": codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        "big.txt": codecs.BOM_UTF16_BE + windows.encode("utf-16-be"),
        "old mac": TEXT.replace("\n", "\r").encode(),
    }
    chat.attach(files)
    expect(chat.attached).to_have_text(list(files))
    chat.say("Compare them.")
    read = "".join(f"User: Document: {name}\n````\n{TEXT}\n````\n\n" for name in files)
    assert f"{read}User: Compare them.\n\n" in engine.last_prompt

    chat.page.reload()
    chat.page.get_by_role("button", name="little.txt").click()
    assert chat.dialog.locator("pre").text_content() == TEXT


def test_other_files_are_refused_by_their_cause_and_the_good_ones_stay(chat, expect):
    refused = {
        "photo.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        "unmarked.txt": ("Hello".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        "ansi.txt": ("Café".encode("cp1252"), "not UTF-8"),
        "paper.pdf": (b"%PDF-1.7\n", "PDF"),
        "blank.txt": (codecs.BOM_UTF8 + b"\r\n", "empty"),
    }
    chat.attach({name: data for name, (data, _) in refused.items()} | {"good.txt": "Lost: \ufffd".encode()})
    for name, (_, cause) in refused.items():
        expect(chat.problem).to_contain_text(re.compile(f"“{name}”[^“]*{cause}"))
    expect(chat.attached).to_have_text(["good.txt"])

    chat.page.evaluate(f"() => ({DROP})([['huge.log', new Uint8Array(16 * 2 ** 20 + 1)], ['dropped.md', 'Hi']])")
    expect(chat.problem).to_contain_text("“huge.log” is larger than the limit of 16 MiB")
    chat.button("Remove good.txt").click()
    expect(chat.attached).to_have_text(["dropped.md"])
    expect(chat.page.get_by_text("Drop text files")).to_be_hidden()


def test_a_long_paste_folds_into_a_chip_and_so_does_a_long_message(chat, expect, http):
    long = "A line of a long report.\n" * 8000
    chat.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for text in (long, "Sum it up."):
        chat.page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
        chat.box.press("ControlOrMeta+v")
    expect(chat.attached).to_have_text(["Pasted text"])
    expect(chat.box).to_have_value("Sum it up.")
    chat.button("Send").click()
    chat.wait()
    assert long in transcript(http, "old")[2]

    http.post("/v1/sessions/old/append", json={"messages": [{"role": "user", "content": f"{long}Why?"}]})
    chat.page.reload()
    expect(chat.questions.last).to_contain_text("Why?")
    assert chat.page.locator("#transcript").bounding_box()["height"] < 1000


def test_reading_shows_its_progress_and_the_time_left(chat, expect, engine, monkeypatch):
    positions = iter(range(0, 10**6, 1000))
    monkeypatch.setattr(engine, "progress", lambda request_id: next(positions))
    engine.script = None
    chat.attach({"book.txt": b"word " * 20_000})
    chat.send("Who did it?")
    request_id = chat.held(engine)
    status = chat.page.locator(".status")
    expect(status).to_have_text(re.compile(r"Reading [\d,]+ of 100,\d+ tokens · [\d,]+/s · about \d+ (s|min) left"))
    assert 0 < chat.page.get_by_role("progressbar").evaluate("(bar) => bar.value") < 0.5
    engine.send(request_id, 1, ">\nThe")
    expect(chat.page.get_by_role("progressbar")).to_be_hidden()
    chat.page.wait_for_timeout(50)
    engine.send(request_id, 1, " butler", "stop", cached_tokens=30)
    figures = [r"Read 100,\d+ tokens at [\d,]+/s, reused 30", r"Wrote 2 tokens at [\d.]+/s"]
    expect(chat.figures.last.locator("span")).to_have_text(list(map(re.compile, figures)))


def test_stop_regenerate_and_edit_do_not_read_a_document_again(chat, expect, engine, monkeypatch):
    submit, read = engine.submit, []

    def count_and_submit(request, deliver):
        resumed = max((state.position for state in request.resume if state.key in engine.cache), default=0)
        read.append(request.offset + len(request.prompt) - resumed)
        return submit(request, deliver)

    monkeypatch.setattr(engine, "submit", count_and_submit)
    engine.script = None
    chat.page.get_by_label("Thinking").select_option("High")
    chat.attach({"book.txt": b"word " * 2000})
    chat.send("Who did it?")
    chat.held(engine, "Perhaps so</think>\nThe", opening=">")
    expect(chat.replies.last).to_have_text("The")
    chat.button("Stop").click()
    expect(chat.notice).to_have_text("Stopped.")
    chat.page.reload()
    expect(chat.thoughts).to_have_text("Perhaps so")
    expect(chat.replies.last).to_have_text("The")

    engine.script = ">So</think>\nNobody"
    chat.button("Regenerate").last.click()
    expect(chat.positions).to_have_text("2/2")
    chat.edit(1, "And why?")
    expect(chat.positions).to_have_text("3/3")
    expect(chat.page.get_by_role("button", name="book.txt")).to_have_count(1)
    first, _, regenerated = read[:3]
    assert first > 10_000 and regenerated == len(" (think a lot)\n\nAssistant: <think") and max(read[1:]) < 60
