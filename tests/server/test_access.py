"""Keys, owners, and what pages of other sites may do."""

import re

import pytest
from scripted_engine import ScriptedEngine
from server import serve_scripted
from typer.testing import CliRunner

from rwkv7.cli import app
from rwkv7.options.server import ServerOptions
from rwkv7.server import run
from rwkv7.server.keys import Keys, own_owner, read_owners

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
LONG, RANDOM = "a-secret-of-some-length", "secret9f3b2c7d1e8a4f60"
SITE = "https://chat.example"
KEYS = Keys([("ada", "old-secret"), ("ada", "new-secret"), ("bob", "bob-secret")])


def bearer(key):
    return {"authorization": f"Bearer {key}"}


ADA, BOB = bearer("old-secret"), bearer("bob-secret")


def running(engine, **settings):
    with serve_scripted(engine, **settings) as http:
        yield http


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine("Hello")


@pytest.fixture(scope="module")
def http(engine):
    yield from running(engine, keys=KEYS, origins=(SITE,))


@pytest.fixture(scope="module")
def keyless():
    yield from running(ScriptedEngine("Hello"))


@pytest.fixture(scope="module")
def named():
    yield from running(ScriptedEngine("Hello"), hosts=("chat.example",))


def test_only_routes_without_anyones_data_are_open(http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [f"{method} {path}" for path, operations in paths.items() for method in operations]
    routes += ["GET /", "GET /web/main.js", "GET /docs", "GET /openapi.json", "GET /nowhere", "GET /health/"]
    opened = set()
    for route in routes:
        method, path = re.sub(r"\{\w+\}", "x", route).split()
        if http.request(method, path).status_code != 401:
            opened.add(path)
    assert opened == {"/", "/web/main.js", "/docs", "/openapi.json", "/health", "/metrics", "/version"}
    assert http.get("/web/%2e%2e/v1/sessions").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (ADA, 200),
        ({"authorization": "bearer  new-secret"}, 200),
        ({"x-api-key": "bob-secret"}, 200),
        ({"x-api-key": "bob-secret"} | bearer("a-proxy's-token"), 200),
        ({}, 401),
        (bearer("old-secre"), 401),
        (bearer("old-secrets"), 401),
        (bearer("ada"), 401),
        ({"authorization": "Basic old-secret"}, 401),
        ({"authorization": "Bearer", "x-api-key": ""}, 401),
        ({"authorization": b"Bearer \xff"}, 401),
    ],
)
def test_a_key_comes_in_either_header(http, headers, status):
    response = http.post(CHAT, json=HI, headers=headers)
    assert response.status_code == status and "secre" not in response.text
    if status == 401:
        assert (response.json()["error"]["code"], response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")


@pytest.mark.slow
@pytest.mark.clients
def test_anthropics_client_sends_its_key_and_reads_the_refusal(http):
    anthropic = pytest.importorskip("anthropic", reason="needs the `clients` extra")

    def ask(key):
        return anthropic.Anthropic(base_url=str(http.base_url), api_key=key).messages.create(
            model="m", max_tokens=9, **HI
        )

    assert ask("bob-secret").content[0].text == "Hello"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error") as caught:
        ask("wrong")
    assert caught.value.request_id


def test_sessions_belong_to_their_owner_whichever_key_it_uses(http, engine):
    http.post(CHAT, json={"messages": [{"role": "user", "content": "Mine"}], "session_id": "s"}, headers=ADA)
    assert http.get("/v1/sessions", headers=BOB).json()["data"] == []
    for method, path, body in [
        ("GET", "", None),
        ("GET", "/export", None),
        ("POST", "/fork", {"id": "t"}),
        ("POST", "/rewind", {"turn": 0}),
        ("DELETE", "", None),
    ]:
        assert http.request(method, f"/v1/sessions/s{path}", json=body, headers=BOB).status_code == 404
    http.post(CHAT, json=HI | {"session_id": "s"}, headers=BOB).raise_for_status()
    assert "Mine" not in engine.last_prompt
    mine = http.get("/v1/sessions/s", headers=bearer("new-secret")).json()
    assert [message["content"] for message in mine["messages"]] == ["Mine", "Hello"]


def test_stored_responses_belong_to_their_owner(http):
    stored = http.post("/v1/responses", json={"input": "Mine"}, headers=ADA).json()["id"]
    sequel = {"input": "And?", "previous_response_id": stored}
    for headers, status in ((BOB, 404), (ADA, 200)):
        assert http.get(f"/v1/responses/{stored}", headers=headers).status_code == status
        assert http.post("/v1/responses", json=sequel, headers=headers).status_code == status
        assert http.delete(f"/v1/responses/{stored}", headers=headers).status_code == status


def test_a_cached_prefix_tells_no_other_owner_what_was_asked(http, engine):
    for headers in (ADA, BOB, bearer("new-secret")):
        http.post("/v1/completions", json={"prompt": "private " * 100}, headers=headers)
    assert engine.resumed[-3:] == [0, 0, 512]


def test_only_listed_origins_may_read_responses(http, keyless):
    def allowed(server, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = server.options(CHAT, headers={"origin": origin} | asking)
        served = server.post(CHAT, json=HI | {"stream": True}, headers={"origin": origin} | ADA)
        refused = server.get("/v1/models/unknown", headers={"origin": origin})
        return [each.headers.get("access-control-allow-origin") for each in (preflight, served, refused)]

    assert allowed(http, SITE) == [SITE] * 3
    assert allowed(http, f"{SITE}.other.example") == allowed(keyless, SITE) == [None] * 3


PRIVATE_HOSTS = ["localhost:8000", "LOCALHOST.", "10.0.0.1", "[::1]:8000", "[::ffff:10.0.0.1]", "gpu0:8000", "a_b", ""]
PRIVATE_HOSTS += ["chat.localhost", "mac.local", "host.docker.internal:8000", "rwkv7.ai.svc", "a.ai.svc.cluster.local"]
PUBLIC_HOSTS = ["site.example:8000", "site.example.", "127.0.0.1.site.example", "localhost.example", "a.notlocal"]
PUBLIC_HOSTS += ["a.local.example", "a.svc.example", "sub.chat.example", "a:b:c"]


@pytest.mark.parametrize("host", PRIVATE_HOSTS)
def test_names_that_no_site_can_have_are_answered(keyless, named, host):
    for server in (keyless, named):
        assert server.get("/v1/sessions", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("host", PUBLIC_HOSTS)
def test_without_keys_a_public_name_gets_nothing_but_health(http, keyless, named, host):
    for server in (keyless, named):
        for path in ("/v1/sessions", "/metrics", "/"):
            refusal = server.get(path, headers={"host": host})
            assert refusal.status_code == 403 and "--allow-host" in refusal.text
        assert server.get("/health", headers={"host": host}).status_code == 200
    assert http.get("/v1/sessions", headers={"host": host} | ADA).status_code == 200


@pytest.mark.parametrize("host", ["Chat.example", "chat.example:8443", "chat.example."])
def test_a_listed_name_is_answered(keyless, named, host):
    assert [server.get("/v1/sessions", headers={"host": host}).status_code for server in (keyless, named)] == [403, 200]


@pytest.mark.parametrize(
    ("address", "settings", "warns"),
    [
        ("0.0.0.0", {}, True),
        ("::", {}, True),
        ("127.0.0.1", {"origins": ("*",)}, True),
        ("0.0.0.0", {"keys": KEYS, "origins": ("*",)}, False),
        ("127.0.0.1", {"origins": (SITE,)}, False),
        ("::1", {}, False),
    ],
)
def test_an_exposed_server_without_keys_warns(caplog, address, settings, warns):
    run.warn_if_open(address, ServerOptions(**settings))
    assert ("--api-key" in caplog.text) == warns


def test_the_owner_of_a_lone_key_never_changes():
    """Sessions are stored under it. The digits are from `openssl kdf`."""
    assert own_owner("secret") == ("key-4aab311c342d09d5dd5a9dd6", "secret")


def test_a_file_of_keys_may_have_comments_and_any_line_ends(tmp_path):
    (file := tmp_path / "keys").write_bytes(f"\ufeff# Who\r\n\r\nada@lab \t {LONG}#1\r\n  local {LONG}\n".encode())
    assert list(read_owners(file)) == [("ada@lab", f"{LONG}#1"), ("local", LONG)]


@pytest.mark.parametrize(
    "line",
    [
        "ada sixteen-letters!",
        "ada.lovelace2@example.com correct-horse-battery",
        "key-4aab311c342d09d5dd5a9dd6 correct-horse-battery",
        f"6f1c2a9e-77b3-4d0a-9c55-0e8d3b7a1f42 {RANDOM}",
        f"research-team-in-europe {LONG}",
    ],
)
def test_long_owners_and_passphrases_are_taken(tmp_path, line):
    (tmp_path / "keys").write_text(line)
    assert list(read_owners(tmp_path / "keys")) == [tuple(line.split())]


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        (["--api-key", ""], None, "visible ASCII"),
        (["--api-key", "a secret"], None, "visible ASCII"),
        (["--api-keys", "secret"], None, "cannot be read"),
        ([], b"# none yet\n", "has no keys"),
        ([], f"ada {LONG}\nsecret\n".encode(), "line 2"),
        ([], b"a/b secret\n", "line 1"),
        ([], f"owner key\nada {LONG}\n".encode(), "line 1"),
        ([], b"\n\nada secret-fifteen!\n", "line 3"),
        ([], f"{RANDOM} ada\n".encode(), "under 16 characters"),
        ([], f"{RANDOM} research-team-2026-eu\n".encode(), "swapped"),
        ([], f"{LONG} ada.lovelace@example.com\n".encode(), "swapped"),
        ([], f"ada {LONG}\n{LONG} research-team-in-europe\n".encode(), "line 2"),
        ([], f"{LONG}-a research-team-in-europe\n{LONG}-b research-team-in-europe\n".encode(), "same key as line 1"),
        (["--api-key", LONG], f"ada {LONG}\n".encode(), "the same key"),
        ([], "ada secret".encode("utf-16"), "not UTF-8"),
        (["--allow-origin", "chat.example"], None, "is not like"),
        (["--allow-host", "chat.example:80"], None, "is not a name"),
        (["--port", "tcp://10.0.0.1:80"], None, "--port"),
    ],
)
def test_bad_options_stop_the_server_and_show_no_key(tmp_path_factory, options, content, cause):
    if content:
        (file := tmp_path_factory.mktemp("keys") / "file").write_bytes(content)
        options = [*options, "--api-keys", str(file)]
    result = CliRunner().invoke(app, ["serve", "--model", "no-such-model.pth", "--port", "0", *options])
    assert result.exit_code == 2 and cause in result.output and "secret" not in result.output
