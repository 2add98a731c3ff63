"""The OpenAPI document and its page, and what every documented field does with bad values."""

import html
import json
import re
import shlex

import pytest
from fastapi.openapi.models import OpenAPI
from scripted_engine import ScriptedEngine

from rwkv7.chat.template import TEMPLATES
from rwkv7.server.app import create_app
from rwkv7.service.service import Service

HI = [{"role": "user", "content": "Hi"}]
SMALLEST = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 0},
    "/v1/completions": {"prompt": "", "max_tokens": 0},
    "/v1/responses": {"input": "Hi", "max_tokens": 0, "store": False},
    "/v1/messages": {"messages": HI, "max_tokens": 0},
    "/tokenize": {"prompt": ""},
    "/detokenize": {"tokens": []},
}
NESTED = {"type": [], "role": [], "content": [{}], "function": 1, "format": 1, "effort": 1}
ODD = ["\ud800", -1, 1e400, [], [10**30], [NESTED], NESTED, [{"role": "user", "content": [NESTED]}]]


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def test_the_document_is_valid_and_has_every_route(document):
    OpenAPI.model_validate(document)
    routes = create_app(Service(ScriptedEngine(), TEMPLATES["g1"]), "m").routes
    served = {(m, route.path_format) for route in routes if route.include_in_schema for m in route.methods - {"HEAD"}}
    assert {(method.upper(), path) for path, item in document["paths"].items() for method in item} == served
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == set(
        document["components"]["schemas"]
    )


def test_the_page_loads_nothing_and_each_of_its_commands_works(http, server):
    page = http.get("/docs").text
    assert not re.search(r"<script|<link|src=|url\(|@import", page)
    commands = [shlex.split(html.unescape(found)) for found in re.findall(r"<pre><code>(.*?)</code>", page, re.DOTALL)]
    assert len(commands) > 10
    for _, url, *_, body in commands:
        assert url.startswith(f"{server.url}/")
        response = http.post(url, content=body)
        assert response.status_code == 200 and '"error":{' not in response.text, (url, response.text)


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
