"""The chat page as a user sees it."""


class ChatPage:
    def __init__(self, page, expect, address="/"):
        self.page = page
        self.expect = expect
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.get_by_role("article", name="You").locator(".plain")
        self.replies = page.get_by_role("article", name="Assistant").locator(".markdown")
        self.figures = page.locator(".figures")
        self.listed = page.get_by_role("navigation").get_by_role("link")
        self.problem = page.get_by_role("alert")
        self.dialog = page.get_by_role("dialog")
        page.goto(address)

    @property
    def session_id(self):
        return self.page.evaluate("location.hash.slice(1)")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def say(self, text):
        """Send a message and wait for its reply."""
        self.send(text)
        self.wait()

    def wait(self):
        self.expect(self.button("Send")).to_be_visible()
        self.expect(self.page.locator("#transcript.busy")).to_have_count(0)

    def set(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            self.dialog.locator(f"[name={name}]").fill(str(value))
        self.button("Save").click()


def transcript(http, session_id):
    return [message["content"] for message in http.get(f"/v1/sessions/{session_id}").json()["messages"]]


def write_turn(http, session_id, question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    http.post(f"/v1/sessions/{session_id}/append", json={"messages": messages}).raise_for_status()
