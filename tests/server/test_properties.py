"""Seeded damage to request bodies and to exported sessions, against a real engine. Nothing may give a 5xx."""

import copy
import json
import random
from collections import Counter

import httpx
import pytest
from calls import exact
from random_model import write_random_model
from server import read_metrics, serve_in_thread, wait_until

from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.states import file as state_file

ROUNDS = [150, pytest.param(600, marks=pytest.mark.slow)]
CHAT = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALLED = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]
USED = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
]
BODIES = [
    (CHAT, {"messages": CALLED, "tools": [TOOL], "tool_choice": TOOL, "stop": ["a"], "logit_bias": {"1": 1}}),
    ("/v1/messages", {"messages": USED, "system": "Hi", "thinking": {"type": "enabled", "budget_tokens": 1}}),
    ("/v1/responses", {"input": ITEMS, "text": {"format": {"type": "json_object"}}, "stream": True}),
]
ODD = [None, True, False, 0, 1, 2, -1, 2**31, 2**64, 10**30, 0.5, 1e300, float("nan"), float("inf")]
ODD += [
    "",
    " ",
    "a",
    "\0",
    "\ud800",
    "🦜\r\n\n",
    "../x",
    "#",
    "tool",
    [],
    {},
    [[]],
    [None],
    [0],
    {"": {}},
    {"$ref": "#"},
]


def examples(document):
    for path, operations in document["paths"].items():
        if "post" in operations:
            for example in operations["post"]["requestBody"]["content"]["application/json"]["examples"].values():
                yield path.replace("{id}", "ada"), example["value"]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(rng, document, names=()):
    """One to three values, at any depth, are replaced, moved, removed or added."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice((1, 1, 2, 3))):
        if not (spots := list(places(document))):
            break
        (holder, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
        alike = [odd for odd in ODD if type(odd) is type(holder[key])]  # these get past the checks of types
        value = copy.deepcopy(rng.choice(rng.choice((ODD, alike))) if rng.random() < 0.8 else other[other_key])
        if (chance := rng.random()) < 0.15:
            del holder[key]
        elif chance < 0.45 and names:
            document[rng.choice(names)] = value
        else:
            holder[key] = value
    return document


def damaged(rng, data, within=None):
    at = rng.randrange(within or len(data))
    return data[:at] + rng.randbytes(rng.randrange(3)) + (data[at + 1 :] if rng.random() < 0.8 else b"")


def parsed(response):
    """Strictly, and with errors in their shape."""
    if response.headers["content-type"].startswith("text/event-stream"):
        events = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
        assert events and '"server_error"' not in events[-1]
        return [json.loads(event, parse_constant=pytest.fail) for event in events]
    body = json.loads(response.text, parse_constant=pytest.fail)
    assert response.status_code == 200 or body["error"].keys() == {"message", "type", "param", "code"}
    return body


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")
    options = exact(write_random_model(folder / "m.pth", layers=1), max_batch=4)
    service = Service.load(options, SessionOptions(data_dir=folder / "data"))
    with serve_in_thread(service) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        yield http
        wait_until(lambda: read_metrics(url)["rwkv7_requests_running"] == 0)
    service.close()


@pytest.mark.parametrize("rounds", ROUNDS)
def test_any_body_is_served_or_refused(http, rounds):
    rng, statuses = random.Random(rounds), Counter()
    document = http.get("/openapi.json").json()
    fields = {name for schema in document["components"]["schemas"].values() for name in schema["properties"]}
    names = sorted(fields - {"max_tokens", "max_completion_tokens", "max_output_tokens"})
    bodies = [*examples(document), *BODIES]
    for _ in range(rounds):
        path, body = rng.choice(bodies)
        data = json.dumps(mutated(rng, body, names)).encode()
        data = damaged(rng, data) if rng.random() < 0.1 else data
        data = data[:-1] + b', "max_tokens": 3' + data[-1:]  # the last of a name counts
        response = http.post(path, content=data)
        assert response.status_code in (200, 400, 404, 409), (path, data, response.text)
        parsed(response)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > rounds / 10


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("path", "turn"), [(CHAT, {"messages": CALLED, "tools": [TOOL]}), ("/v1/completions", {"prompt": "Hi"})]
)
def test_an_import_makes_a_session_that_works_or_none(http, path, turn, rounds):
    rng, statuses, source = random.Random(rounds), Counter(), f"source{len(path)}-{rounds}"
    turn = turn | {"max_tokens": 3, "temperature": 0}
    later = turn | ({"messages": [{"role": "user", "content": "And?"}]} if path == CHAT else {})
    for body in (turn, later):
        http.post(path, json=body | {"session_id": source}).raise_for_status()
    exported = http.get(f"/v1/sessions/{source}/export").content
    (state, log), head = state_file.parse(exported), 8 + int.from_bytes(exported[:8], "little")

    for _ in range(rounds // 4):
        if (chance := rng.random()) < 0.15:
            data = damaged(rng, exported, rng.choice((head, None)))
        elif chance < 0.3:
            header = json.dumps(mutated(rng, json.loads(exported[8:head]))).encode()
            data = len(header).to_bytes(8, "little") + header + exported[head:]
        else:  # with a checksum that fits
            data = state_file.dump(rng.choice((state, None)), json.dumps(mutated(rng, json.loads(log))).encode())
        response, context = http.put("/v1/sessions/copy", content=data), data[:head] + data[-2 * len(log) :]
        statuses[response.status_code] += 1
        parsed(response)
        if response.status_code != 200:
            assert (response.status_code, http.get("/v1/sessions/copy").status_code) == (400, 404), context
            continue
        for read in ("", "/copy", "/copy/export"):
            assert http.get(f"/v1/sessions{read}").status_code == 200, context
        sequel = http.post(path, json=later | {"session_id": "copy"})
        assert sequel.status_code in (200, 400, 404), context  # its kind or its starting state may have changed
        assert http.delete("/v1/sessions/copy").status_code == 200
    assert min(statuses[200], statuses[400]) > rounds / 40
