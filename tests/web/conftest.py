"""Chromium, and the two servers that it talks to: one with the demo model, one whose engine the test controls."""

import shutil

import httpx
import pytest
from chat_page import ChatPage, write_turn
from scripted_engine import ScriptedEngine
from server import serve, serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service

OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP site.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the whole session: Playwright keeps an event loop running on this thread, which `asyncio.run` refuses.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the `clients` extra")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        pytest.skip("needs Chromium on the PATH")
    api.expect.set_options(timeout=6_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFF_THE_NETWORK)


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def new_page(browser):
    """Opens pages, and fails the test if one throws, breaks its security policy or turns to another host."""
    contexts, faults = [], []

    def new_page(server, **options):
        origin = str(server.base_url).rstrip("/")
        contexts.append(context := browser.new_context(base_url=origin, reduced_motion="reduce", **options))
        context.on("weberror", lambda error: faults.append(error.error))
        own = (f"{origin}/", f"blob:{origin}/")
        context.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return context.new_page()

    yield new_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="module")
def demo_server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    with serve("demo", "--device", "cpu", "--max-batch", "2", "--data-dir", str(folder)) as server:
        yield server, folder


@pytest.fixture(scope="module")
def scripted():
    engine = ScriptedEngine()
    with (
        serve_in_thread(Service(engine, TEMPLATES["g1"]), "scripted") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        yield engine, http


@pytest.fixture
def demo(demo_server):
    with httpx.Client(base_url=demo_server[0].url, trust_env=False, timeout=60) as http:
        yield emptied(http)


@pytest.fixture
def engine(scripted):
    scripted[0].__init__(">\nHello")
    return scripted[0]


@pytest.fixture
def http(scripted, engine):
    return emptied(scripted[1])


@pytest.fixture
def chat(new_page, expect, http):
    """The page on the scripted server, with a conversation of one turn open."""
    write_turn(http, "old", "One", "First")
    chat = ChatPage(new_page(http), expect, "/#old")
    expect(chat.replies).to_have_text(["First"])
    return chat


def emptied(http):
    for session in http.get("/v1/sessions", params={"limit": 1000}).json()["data"]:
        http.delete(f"/v1/sessions/{session['id']}").raise_for_status()
    return http
