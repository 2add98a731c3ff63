"""The OpenAPI document and its page, and what every documented field does with bad values."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from fastapi.openapi.models import OpenAPI
from scripted_engine import ScriptedEngine
from server import serve_scripted

from rwkv7.sampling_params import SAMPLING_FIELDS
from rwkv7.server.keys import Keys

HI = [{"role": "user", "content": "Hi"}]
SMALLEST = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 0},
    "/v1/completions": {"prompt": "", "max_tokens": 0},
    "/v1/responses": {"input": "Hi", "max_tokens": 0, "store": False},
    "/v1/messages": {"messages": HI, "max_tokens": 0},
    "/v1/score": {"context": "", "continuations": ["a"]},
    "/tokenize": {"prompt": ""},
    "/detokenize": {"tokens": []},
}
NESTED = {"type": [], "role": [], "content": [{}], "function": 1, "format": 1, "effort": 1}
ODD = ["\ud800", -1, 1e400, [], [10**30], [NESTED], NESTED, [{"role": "user", "content": [NESTED]}]]


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def operations(document):
    return {each["operationId"]: each for by_method in document["paths"].values() for each in by_method.values()}


def commands(page):
    """Yield each operation's id with each of its curl commands."""
    for name, section in re.findall(r'<h2 id="(\w+)">(.*?)(?=<h2|</html>)', page, re.DOTALL):
        for command in re.findall(r"<pre><code>(curl .*?)</code>", section, re.DOTALL):
            yield name, html.unescape(command)


def run(command, folder):
    """Run a command as a user's shell would, and return the body of its answer."""
    if not shutil.which("curl") or "--json" not in subprocess.getoutput("curl --help all"):
        pytest.skip("needs curl 7.82 or later")
    variables = {"PATH": os.environ["PATH"], "RWKV7_API_KEY": "secret"}
    command += " --silent --fail-with-body"
    done = subprocess.run(command, shell=True, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and '"error":{' not in done.stdout, (command, done.stdout)
    return done.stdout


def assert_is_like(sample, real):
    """A sample is abridged, but each of its fields is in the real answer, with that type."""
    assert type(sample) is type(real), (sample, real)
    if isinstance(sample, list):
        assert_is_like(sample[0], real[0])
    elif isinstance(sample, dict):
        for name, value in sample.items():
            assert_is_like(value, real[name])
            assert name not in ("object", "type") or value == real[name]


def test_the_document_is_valid_and_describes_every_field(document):
    OpenAPI.model_validate(document)
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == set(schemas)
    assert all(each["summary"] and "security" not in each for each in operations(document).values())
    assert SAMPLING_FIELDS.keys() <= schemas["ChatBody"]["properties"].keys()
    for name in (name for name in schemas if name.endswith("Body")):
        assert all(
            field["description"] and field.keys() & {"type", "anyOf"} for field in schemas[name]["properties"].values()
        )


@pytest.mark.slow
def test_the_page_loads_nothing_and_its_commands_give_answers_like_its_samples(http, server, document, tmp_path):
    page, answers = http.get("/docs").text, {}
    assert not re.search(r"<script|<link|src=|url\(|@import", page)
    torch.save({f"blocks.{n}.att.time_state": torch.zeros(4, 64, 64) for n in range(6)}, tmp_path / "pirate.pth")
    http.put("/v1/states/listed", content=(tmp_path / "pirate.pth").read_bytes())
    for name, command in commands(page):
        assert f" {server.url}/" in command or f" '{server.url}/" in command
        if "resp_ID" in command:
            command = command.replace("resp_ID", http.post("/v1/responses", json={"input": "Hi"}).json()["id"])
        answers.setdefault(name, run(command, tmp_path))
    http.delete("/v1/states/listed")
    for name, operation in operations(document).items():
        sample = operation["responses"]["200"]["content"].get("application/json")
        assert name in answers
        if sample:
            assert_is_like(sample["example"], json.loads(answers[name]))


def test_with_keys_the_commands_send_one_where_it_is_needed(tmp_path):
    with serve_scripted(ScriptedEngine("Hello"), keys=Keys([("ada", "secret")])) as http:
        found = [command for _, command in commands(http.get("/docs").text)]
        assert "Hello" in run(found[0], tmp_path)
    assert [command.rpartition("/")[2] for command in found if "Authorization" not in command] == [
        "health",
        "version",
        "metrics",
    ]


@pytest.mark.parametrize(("prefix", "shown"), [("/llm/", "/llm"), ("/a/b", "/a/b"), ("/'><script>$(x)", "")])
def test_behind_a_proxy_the_addresses_are_those_that_the_client_uses(http, prefix, shown):
    headers = {"x-forwarded-prefix": prefix, "x-forwarded-host": "ai.example", "x-forwarded-proto": "https"}
    page, url = http.get("/docs", headers=headers).text, f"https://ai.example{shown}"
    assert http.get("/openapi.json", headers=headers).json()["servers"] == [{"url": url}]
    assert next(commands(page))[1].startswith(f"curl {url}/v1/chat/completions ")
    assert not re.search(r"href=.(/|http)|<script", page)


@pytest.mark.slow
@pytest.mark.parametrize("path", SMALLEST)
def test_an_odd_value_in_any_field_is_served_or_refused_by_name(http, document, path):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    for name in document["components"]["schemas"][schema.rpartition("/")[2]]["properties"]:
        refused = 0
        for value in ODD:
            response = http.post(path, content=json.dumps(SMALLEST[path] | {name: value}))
            body = json.loads(response.text, parse_constant=pytest.fail)
            if response.status_code != 200:
                assert response.status_code in (400, 404), (name, value, body)
                assert body["error"].keys() == {"message", "type", "param", "code"}
                assert body["error"]["param"].startswith(name[:4]), (name, value, body)
                refused += 1
        assert refused, name
