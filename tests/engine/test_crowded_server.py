"""Fair sharing, through a real server whose slots are all taken."""

import contextlib
import json
from collections import defaultdict
from itertools import chain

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
    body = ENDLESS | {"n": SLOTS, "seed": 7, "frequency_penalty": 0.3, "logprobs": 0, "max_tokens": 5000}
    tokens, left = defaultdict(list), 20 * SLOTS
    with http.stream("POST", PATH, json=body | {"stream": True}) as stream:
        lines = filter(None, stream.raise_for_status().iter_lines())
        first = next(lines)
        complete(http, prompt="Hello", n=2, max_tokens=10, ignore_eos=True)  # this parks two choices
        for line in chain([first], lines):
            for choice in json.loads(line.removeprefix("data: "))["choices"]:
                tokens[choice["index"]] += choice["logprobs"]["tokens"]
            counts = [len(tokens[index]) for index in range(SLOTS)]
            left -= max(counts) - min(counts) >= 8  # which shows that some were parked
            if not left:
                break
    alone = complete(http, **body | {"max_tokens": max(counts)})["choices"]
    assert tokens == {choice["index"]: choice["logprobs"]["tokens"][: counts[choice["index"]]] for choice in alone}
