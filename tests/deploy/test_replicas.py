"""Three real replicas behind HAProxy, on Valkey and S3. The tests share them, and the last one kills one."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from backends import PASSWORD, HAProxy, Valkey, eventually, free_ports, program
from random_model import write_random_model
from server import serve
from talker import SAMPLING, Talker, user

from rwkv7 import LLM, SamplingParams

pytestmark = pytest.mark.replicas
ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
# Room for two states in each tier, so that files are being written and read all the time.
OPTIONS = ["--device", "cpu", "--dtype", "float32", "--device-cache", "140kB", "--host-cache", "140kB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("replicas") / "random.pth")


@pytest.fixture(scope="module")
def cold(model):
    with LLM(model, device="cpu", dtype="float32", prefix_cache=False) as llm:
        yield lambda messages: llm.chat(messages, SamplingParams(**SAMPLING)).text


@pytest.fixture(scope="module")
def fleet(model, s3_server, tmp_path_factory):
    program("haproxy")
    with contextlib.ExitStack() as stack:

        def client(url):
            return stack.enter_context(httpx.Client(base_url=f"{url}/v1", timeout=120, trust_env=False))

        def start(address):
            options = ["--host", address, "--port", str(port), "--session-store", valkey.url, "--state-store", states]
            return stack.enter_context(serve(model, *options, *OPTIONS, env=s3_server.environment))

        valkey = stack.enter_context(contextlib.closing(Valkey(tmp_path_factory.mktemp("valkey"))))
        (port,), states = free_ports(1), s3_server.new_url()
        with ThreadPoolExecutor(len(ADDRESSES)) as pool:
            servers = list(pool.map(start, ADDRESSES))
        proxy = stack.enter_context(contextlib.closing(HAProxy(tmp_path_factory.mktemp("haproxy"), ADDRESSES, port)))
        yield SimpleNamespace(
            valkey=valkey,
            proxy=proxy,
            servers=servers,
            http=client(proxy.url),
            replicas=[client(server.url) for server in servers],
            files=lambda session_id: s3_server.names(f"{states}/{folder_of(valkey, session_id)}"),
            states=states,
        )
    for server in servers:
        assert "Traceback" not in server.log_text and PASSWORD not in server.log_text
        assert "can lose" not in server.log_text


def record_of(valkey, session_id):
    return json.loads(valkey.client.hget(f"rwkv7:session:local/{session_id}", "record"))


def folder_of(valkey, session_id):
    return "{0:.2}/{0}".format(record_of(valkey, session_id)["group"])


def wait_for_file(fleet, session_id):
    eventually(lambda: record_of(fleet.valkey, session_id)["mark"]["name"] + ".safetensors" in fleet.files(session_id))


def say(http, text, session_id=None):
    headers = {"X-Session-Id": session_id} if session_id else {}
    return http.post("/chat/completions", json=SAMPLING | {"messages": [user(text)]}, headers=headers)


def reused(http, session_id, cold):
    """Take a turn, hold it against the whole history, and return the share of that which was not read again."""
    before = http.get(f"/sessions/{session_id}").raise_for_status().json()
    answer = say(http, "Next", session_id).raise_for_status().json()
    assert answer["choices"][0]["message"]["content"] == cold([*before["messages"], user("Next")])
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"] / before["tokens"]


def test_any_replica_resumes_any_session_and_erases_it_for_all(fleet, cold, s3_server):
    first, second, third = fleet.replicas
    say(first, "One", "moving").raise_for_status()
    for replica in (second, third):
        wait_for_file(fleet, "moving")
        assert reused(replica, "moving", cold) == 1
    folder = f"{fleet.states}/{folder_of(fleet.valkey, 'moving')}"
    first.delete("/sessions/moving").raise_for_status()  # while the third has yet to write the last turn's state
    say(third, "One", "later").raise_for_status()
    wait_for_file(fleet, "later")
    assert not s3_server.names(folder)
    assert [replica.get("/sessions/moving").status_code for replica in fleet.replicas] == [404] * 3


def test_responses_branch_on_every_replica_at_once(fleet):
    def respond(http, text, previous=None):
        body = {"input": text, "previous_response_id": previous, "max_output_tokens": 32, "temperature": 0}
        return http.post("/responses", json=body).raise_for_status().json()

    root = respond(fleet.http, "Root")["id"]
    with ThreadPoolExecutor(3) as pool:
        children = list(pool.map(respond, fleet.replicas, "xyz", [root] * 3))
    for child in children:
        assert fleet.http.get(f"/responses/{child['id']}").json() == child
        assert respond(fleet.http, "Next", child["id"])["usage"]["input_tokens"] > child["usage"]["input_tokens"]


@pytest.mark.parametrize(("fail", "recover"), [("close", "start"), ("hang", "resume")])
def test_without_valkey_only_sessions_fail_and_they_recover_unaided(fleet, cold, fail, recover):
    say(fleet.http, "One", fail).raise_for_status()
    getattr(fleet.valkey, fail)()
    try:
        with ThreadPoolExecutor(24) as pool:
            refusals = list(pool.map(lambda replica: say(replica, "Lost", fail), fleet.replicas * 8))
        refusals += [fleet.http.get("/sessions"), fleet.http.delete(f"/sessions/{fail}")]
        assert {(r.status_code, r.json()["error"]["code"]) for r in refusals} == {(503, "storage_error")}
        assert not any(secret in r.text for r in refusals for secret in (PASSWORD, str(fleet.valkey.port)))
        assert say(fleet.http, "Hi").json()["choices"][0]["message"]["content"] == cold([user("Hi")])
        assert fleet.proxy.healthy() == set(ADDRESSES)
    finally:
        getattr(fleet.valkey, recover)()
    for replica in fleet.replicas:
        assert eventually(lambda replica=replica: replica.get(f"/sessions/{fail}").json().get("turns")) == 1
    assert reused(fleet.http, fail, cold) == 1


def test_without_s3_histories_are_read_again_and_nothing_is_half_erased(fleet, cold, s3_server):
    first, second, _ = fleet.replicas
    say(first, "One", "unfiled").raise_for_status()
    wait_for_file(fleet, "unfiled")
    s3_server.hang()
    try:
        with ThreadPoolExecutor(2) as pool:  # so that the two wait out their timeouts together
            refusal = pool.submit(second.delete, "/sessions/unfiled")
            assert reused(second, "unfiled", cold) == 0
            assert refusal.result().status_code == 503
    finally:
        s3_server.resume()
    assert second.get("/sessions/unfiled").json()["turns"] == 2
    eventually(lambda: second.delete("/sessions/unfiled").is_success)


def test_killing_a_replica_loses_and_doubles_no_acknowledged_turn(fleet, cold):
    talkers, victim = [Talker(name) for name in "abcdefghijkl"], psutil.Process(fleet.servers[0].process.pid)
    goal, interruptions, family = 10**9, [], victim.children(recursive=True)

    def talk(talker):
        while len(talker.replies) < goal and time.monotonic() < deadline:
            before = len(talker.replies)
            talker.talk(fleet.http, turns=1)
            if len(talker.replies) == before:
                interruptions.append(talker.session_id(before))

    def is_mid_turn():
        victim.suspend()
        # HAProxy holds a connection for each request, and at times one for each backend's health check.
        if sum(c.status == "ESTABLISHED" and c.laddr.ip == ADDRESSES[0] for c in victim.net_connections()) > 2:
            return True
        victim.resume()

    deadline = time.monotonic() + 240
    with ThreadPoolExecutor(len(talkers)) as pool:
        talking = [pool.submit(talk, talker) for talker in talkers]
        try:
            eventually(lambda: min(len(talker.replies) for talker in talkers) >= 3 and is_mid_turn())
            victim.kill()
        finally:
            goal = max(len(talker.replies) for talker in talkers) + 6
        for each in talking:
            each.result()

    assert interruptions
    eventually(
        lambda: not any(each.is_running() and each.status() != "zombie" for each in family), errors=[psutil.Error]
    )
    eventually(lambda: fleet.proxy.healthy() == set(ADDRESSES[1:]))
    for talker in talkers:
        talker.check(fleet.http)
        assert len(talker.replies) == goal
        for transcript in talker.transcripts(fleet.http):
            for at in range(1, len(transcript), 2):
                assert transcript[at]["content"] == cold(transcript[:at])
    print(f"{goal * len(talkers)} turns, of which {len(interruptions)} were cut off and repeated")
