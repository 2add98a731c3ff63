"""Fair sharing, through a real server whose slots are all taken."""

import contextlib
import json
from collections import defaultdict

import httpx
import pytest
from server import load, open_request, serve, wait_until

PATH = "/v1/completions"
SLOTS = 4
ENDLESS = {"prompt": "User: Tell me a story.", "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with serve("demo", "--device", "cpu", "--dtype", "float32", "--max-batch", str(SLOTS)) as server:
        yield server


@pytest.fixture
def http(server):
    wait_until(lambda: load(server) == (0, 0))
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        yield http


def complete(http, **body):
    return http.post(PATH, json=body).raise_for_status().json()


@pytest.mark.parametrize(("prompts", "n"), [(1, 32), (128, 128)])
def test_a_newcomer_is_answered_while_an_endless_request_fills_every_slot(server, http, prompts, n):
    crowd = ENDLESS | {"prompt": [f"Story {number}:" for number in range(prompts)], "n": n, "stream": True}
    with contextlib.closing(open_request(server.url, PATH, crowd)):
        full = (SLOTS, prompts * n - SLOTS)
        wait_until(lambda: load(server) == full)
        assert complete(http, prompt="Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        wait_until(lambda: load(server) == full)


def test_a_parked_choice_has_the_text_of_its_solo_run(server, http):
    body = ENDLESS | {"n": SLOTS, "max_tokens": 150, "seed": 7, "frequency_penalty": 0.3}
    alone = {choice["index"]: choice["text"] for choice in complete(http, **body)["choices"]}
    texts = defaultdict(str)
    with http.stream("POST", PATH, json=body | {"max_tokens": 10**6, "stream": True}) as stream:
        wait_until(lambda: load(server) == (SLOTS, 0))
        complete(http, prompt="Hello", n=2, max_tokens=3)  # no slot ever comes free, so this parks two choices
        for line in filter(None, stream.iter_lines()):
            for choice in json.loads(line.removeprefix("data: "))["choices"]:
                texts[choice["index"]] += choice["text"]
            if all(len(texts[index]) >= len(text) for index, text in alone.items()):
                break
    assert {index: texts[index][: len(text)] for index, text in alone.items()} == alone
