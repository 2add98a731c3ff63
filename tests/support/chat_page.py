"""The chat page as a user sees it."""

import queue


class ChatPage:
    def __init__(self, page, expect, address="/"):
        self.page = page
        self.expect = expect
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.get_by_role("article", name="You").locator(".plain")
        self.replies = page.get_by_role("article", name="Assistant").locator(".markdown")
        self.thoughts = page.get_by_role("article", name="Assistant").locator("details .plain")
        self.figures = page.locator(".figures")
        self.notice = page.locator(".notice span")
        self.positions = page.locator(".pager:not([hidden])")
        self.attached = page.locator("#composer .chip .name")
        self.listed = page.get_by_role("navigation").get_by_role("listitem").get_by_role("link")
        self.problem = page.get_by_role("alert")
        self.dialog = page.get_by_role("dialog")
        page.goto(address)

    @property
    def session_id(self):
        return self.page.evaluate("location.hash.slice(1)")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def row_button(self, action, title):
        """A row shows its buttons under the pointer."""
        self.listed.filter(has_text=title).first.hover()
        return self.button(f"{action} {title}")

    def another_tab(self, address="/"):
        return ChatPage(self.page.context.new_page(), self.expect, address)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def say(self, text):
        """Send a message and wait for its reply."""
        self.send(text)
        self.wait()

    def edit(self, index, text):
        self.button("Edit").nth(index).click()
        self.page.get_by_label("Edited message").fill(text)
        self.button("Send the edit").click()

    def attach(self, files):
        """`files` has the bytes for each name."""
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach text files").click()
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])

    def delete(self, title):
        self.row_button("Delete", title).click()
        self.button("Delete").click()

    def enter_key(self, key):
        field = self.dialog.get_by_label("Key", exact=True)
        field.fill(key)
        field.press("Enter")

    def wait(self):
        self.expect(self.button("Send")).to_be_visible()
        self.expect(self.page.locator("#transcript.busy")).to_have_count(0)

    def set(self, opener="Settings", **fields):
        self.button(opener).click()
        for name, value in fields.items():
            self.dialog.locator(f"[name={name}]").fill(str(value))
        self.button("Save").click()

    def held(self, engine, text="", opening=">\n"):
        """Return the next request to reach a scripted engine, which then begins its reply."""
        for _ in range(1500):
            try:
                request_id = engine.held.get_nowait()
            except queue.Empty:
                self.page.wait_for_timeout(20)
                continue
            if text:
                engine.send(request_id, 1, opening + text)
                self.expect(self.page.locator(".turn").last).to_contain_text(text.split()[0])
            return request_id
        raise TimeoutError("the page sent nothing")

    def stored_in_browser(self):
        """Return all that the site has in the browser's storage, as text."""
        state = self.page.context.storage_state(indexed_db=True)
        return f"{state} {self.page.evaluate('JSON.stringify(sessionStorage)')}"


def transcript(http, session_id):
    return [message["content"] for message in http.get(f"/v1/sessions/{session_id}").json()["messages"]]


def session_ids(http, **options):
    return [session["id"] for session in http.get("/v1/sessions", **options).json()["data"]]


def write_turn(http, session_id, question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    http.post(f"/v1/sessions/{session_id}/append", json={"messages": messages}).raise_for_status()
