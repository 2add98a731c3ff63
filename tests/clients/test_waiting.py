"""The official clients' stream helpers, on streams that keep-alive events interrupt."""

import threading
import time

import openai
import pytest
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service

HI = [{"role": "user", "content": "Hi"}]
SETTINGS = {"api_key": "unused", "max_retries": 0, "timeout": 20, "_strict_response_validation": True}


@pytest.fixture
def url(quiet):
    """A server whose one reply pauses before each of its two tokens."""
    engine = ScriptedEngine()

    def answer():
        request_id = engine.held.get(timeout=20)
        for update in [(1, "Hello"), (0, " again", "stop")]:
            time.sleep(0.15)
            engine.send(request_id, *update)

    with serve_in_thread(Service(engine, TEMPLATES["world"]), keep_alive=0.02) as url:
        threading.Thread(target=answer, daemon=True).start()
        yield url


def test_openais_chat(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", **SETTINGS) as client,
        client.chat.completions.stream(model="m", messages=HI) as stream,
    ):
        assert stream.get_final_completion().choices[0].message.content == "Hello again"


def test_openais_responses(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", **SETTINGS) as client,
        client.responses.stream(model="m", input=HI) as stream,
    ):
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event for event in events if event.type == "response.output_text.delta"][-1].snapshot == "Hello again"


@pytest.mark.clients
def test_anthropics_messages_with_a_model_that_cannot_think(url):
    anthropic = pytest.importorskip("anthropic", reason="needs anthropic, from the `clients` extra")
    with (
        anthropic.Anthropic(base_url=url, **SETTINGS) as client,
        client.messages.stream(model="m", messages=HI, max_tokens=9, thinking={"type": "adaptive"}) as stream,
    ):
        assert stream.get_final_text() == "Hello again"
