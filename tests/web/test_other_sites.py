"""What Chromium lets a page of another site do to a server without keys. It takes site.test for 127.0.0.1."""

import contextlib

import httpx
import pytest
from chat_page import transcript, write_turn
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service

pytestmark = pytest.mark.browser

FETCH = "([url, options]) => fetch(url, options).then((response) => response.text(), () => 'blocked')"
TURN = '{"messages": [{"role": "user", "content": "Hi"}], "session_id": "s", "stream": true}'
AS_JSON = {"method": "POST", "body": TURN, "headers": {"content-type": "application/json"}}


@pytest.fixture
def site(browser, http):
    """A page under another name than the server's. /health serves as one, since it has no policy of its own."""
    with contextlib.closing(browser.new_page()) as page:
        page.goto(f"http://site.test:{http.base_url.port}/health")
        yield page


def test_it_can_neither_read_nor_change_anything(site, http, engine):
    write_turn(http, "s", "Mine", "Yes")
    direct = str(http.base_url).rstrip("/")
    for path, options in [
        ("/v1/sessions/s", {}),
        ("/v1/sessions/s", {"method": "DELETE"}),
        ("/v1/chat/completions", AS_JSON),
        ("/v1/chat/completions", {"method": "POST", "body": TURN}),  # which the browser sends without asking first
    ]:
        assert site.evaluate(FETCH, [direct + path, options]) == "blocked"
    assert transcript(http, "s") == ["Mine", "Yes"] and not engine.generating


@pytest.mark.parametrize(("hosts", "answer"), [((), "host_not_allowed"), (("site.test",), "Hello")])
def test_a_page_under_the_servers_other_name_is_served_only_if_that_is_listed(site, hosts, answer):
    with serve_in_thread(Service(ScriptedEngine("Hello"), TEMPLATES["g1"]), hosts=hosts) as url:
        site.goto(f"{url.replace('127.0.0.1', 'site.test')}/health")
        assert answer in site.evaluate(FETCH, ["/v1/chat/completions", AS_JSON])


def test_an_allowed_origin_can(site, http):
    origins = (f"http://site.test:{http.base_url.port}",)
    with serve_in_thread(Service(ScriptedEngine("Hello"), TEMPLATES["g1"]), origins=origins) as url:
        assert "Hello" in site.evaluate(FETCH, [f"{url}/v1/chat/completions", AS_JSON])
        assert httpx.get(f"{url}/v1/sessions/s", trust_env=False).json()["turns"] == 1
