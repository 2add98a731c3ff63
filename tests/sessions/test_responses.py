"""How stored responses are chained, branched and erased."""

from contextlib import closing
from dataclasses import replace

import pytest
from generations import append, chat
from scripted_engine import ScriptedEngine
from stored import on_disk, said, say, serving

from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.sessions.errors import TooManySessions
from rwkv7.sessions.records import LOCAL
from rwkv7.sessions.response_list import page_responses
from rwkv7.sessions.responses import UnknownResponse, delete_response, read_note


def open_service(options):
    return Service(ScriptedEngine(">\nFine."), TEMPLATES["g1"], options)


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.replicas)])
def options(request, tmp_path):
    url = request.getfixturevalue("valkey").url if request.param == "valkey" else None
    return SessionOptions(data_dir=tmp_path, session_store=url)


@pytest.fixture
def service(options):
    yield (service := open_service(options))
    service.close()


def prepare(service, text, previous=None, owner=LOCAL, stored=True):
    response = service.responses.new(owner, previous, stored=stored)
    if stored:
        response = replace(response, note=lambda reply: {"asked": text})
    return response.id, chat(service, [{"role": "user", "content": text}], owner=owner, response=response)


def respond(service, *arguments, **named):
    response_id, generation = prepare(service, *arguments, **named)
    generation.wait()
    return response_id


def asked(service):
    return [turn.removeprefix("User: ") for turn in service.engine.last_prompt.split("\n\n")[:-1:2]]


def test_a_chain_grows_by_one_turn_and_reads_only_the_last(service, monkeypatch):
    store, sizes, last = service.sessions.store, [], None
    read, commit = store.read, store.commit
    monkeypatch.setattr(store, "read", lambda *args: sizes.append(len((log := read(*args)).turns)) or log)
    monkeypatch.setattr(store, "commit", lambda batch: sizes.append(len(batch[0].turns)) or commit(batch))
    for text in "abcd":
        last = respond(service, text, last)
        respond(service, "unstored", last, stored=False)
    assert asked(service) == [*"abcd", "unstored"] and set(sizes) == {1}
    assert all(request.offset for request in service.engine.generating[1:])


def test_siblings_that_overlap_both_commit_and_outlast_a_restart(service, options):
    root = respond(service, "b", respond(service, "a"))
    children = [prepare(service, text, root) for text in "xyz"]
    service.engine.cache.clear()  # so that the later ones load a history that has grown
    for _, generation in children:
        generation.wait()
    restarted = open_service(options)
    for text, (child, _) in zip("xyz", children, strict=True):
        assert read_note(restarted.sessions, LOCAL, child)["asked"] == text
        respond(restarted, "next", child)
        assert asked(restarted) == ["a", "b", text, "next"]
    restarted.close()


def test_siblings_in_two_processes_both_commit(service, options):
    with closing(open_service(options)) as other:
        root = respond(service, "a")
        children = [prepare(service, "x", root), prepare(other, "y", root)]
        for _, generation in children:
            generation.wait()
    for text, (child, _) in zip("xy", children, strict=True):
        respond(service, "last", grandchild := respond(service, "next", child))
        assert asked(service) == ["a", text, "next", "last"]
        delete_response(service.sessions, LOCAL, child)
        with pytest.raises(UnknownResponse):
            read_note(service.sessions, LOCAL, child)
        assert read_note(service.sessions, LOCAL, grandchild)["asked"] == "next"


def test_chains_have_a_limit_of_their_own(options):
    with closing(open_service(replace(options, max_sessions=1))) as service:
        append(service, text="A session", session_id="s").wait()
        last = respond(service, "b", first := respond(service, "a"))
        for previous in (None, first):
            with pytest.raises(TooManySessions, match="1 chains of stored responses"):
                respond(service, "c", previous)
        respond(service, "c", first, stored=False)
        respond(service, "c", owner="bob")
        for response_id in (first, last):
            delete_response(service.sessions, LOCAL, response_id)
        respond(service, "c")


def test_the_id_of_an_abandoned_response_names_no_later_one(service):
    root = respond(service, "a")
    abandoned = prepare(service, "b", root)[0]
    respond(service, "c", root)
    with pytest.raises(UnknownResponse):
        read_note(service.sessions, LOCAL, abandoned)


def test_another_owner_finds_nothing(service):
    first = respond(service, "a", owner="ada")
    for attempt in (read_note, delete_response, lambda *_: respond(service, "b", first)):
        with pytest.raises(UnknownResponse):
            attempt(service.sessions, LOCAL, first)
    assert service.sessions.page("ada") == ([], False)


def test_text_is_erased_once_no_response_builds_on_it(service, options, tmp_path, request):
    def kept():
        data = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
        if options.session_store:
            client = request.getfixturevalue("valkey").client
            data += str([client.hgetall(key) for key in client.keys("rwkv7:session:*")]).encode()
        data += b"".join(map(bytes, service.engine.cache.values()))
        return [word for word in ("heron", "otter", "badger", "marten") if word.encode() in data]

    first = respond(service, "The first secret word is heron")
    second = respond(service, "otter", first)
    third, branch = respond(service, "badger", second), respond(service, "marten", first)
    for response_id, left in [
        (second, ["heron", "otter", "badger", "marten"]),
        (third, ["heron", "marten"]),
        (first, ["heron", "marten"]),
        (branch, []),
    ]:
        delete_response(service.sessions, LOCAL, response_id)
        assert kept() == left


def test_a_stored_response_without_a_parent_uses_the_prefix_cache(service):
    for _ in range(2):
        respond(service, "A question that is long enough to be cached")
    assert service.engine.resumed[0] == 0 < service.engine.resumed[1]


def test_pages_list_each_response_once_even_as_they_are_deleted(service, options, monkeypatch):
    monkeypatch.setattr("rwkv7.sessions.response_list.PAGE", 2)
    made = {"a": respond(service, "a"), "alone": respond(service, "alone")}
    for text, previous in ["ba", "cb", "xa"]:
        made[text] = respond(service, text, made[previous])
    respond(service, "theirs", owner="bob")
    with closing(open_service(options)) as other:  # the later of two processes has to start a spare chain
        racing = {text: prepare(each, text, made["c"]) for text, each in [("won", service), ("lost", other)]}
        for text, (response_id, generation) in racing.items():
            made[text] = response_id
            generation.wait()
    seen, after, more = [], None, True
    while more:
        (listed,), more = page_responses(service.sessions, LOCAL, after, 1)
        seen.append((listed.summary["title"], listed.summary["id"]))
        delete_response(service.sessions, LOCAL, listed.summary["id"])
        after = listed.cursor
    assert sorted(seen) == sorted(made.items())


def test_all_of_one_owners_responses_are_erased_and_nothing_else(options):
    with closing(open_service(options)) as service:
        theirs = respond(service, "theirs", owner="bob")
        root = respond(service, "SECRET")
        ours = [root, respond(service, "b", root), respond(service, "c", root)]
    with serving(options) as http:
        say(http, "Hello")
        assert [http.delete(path).status_code for path in ("/v1/responses", "/v1/responses?all=false")] == [400, 400]
        assert [http.get(f"/v1/responses?{query}").status_code for query in ("limit=0", "after=x")] == [400, 400]
        page = http.get("/v1/responses?limit=2").json()
        rest = http.get(f"/v1/responses?after={page['last_id']}").json()
        assert (page["has_more"], rest["has_more"]) == (True, False)
        assert sorted(each["id"] for each in page["data"] + rest["data"]) == sorted(ours)
        assert http.delete("/v1/responses?all=true").json() == {"object": "list", "count": 3, "deleted": True}
        assert http.get("/v1/responses").json()["data"] == [] and said(http) == ["Hello"]
    with closing(open_service(options)) as service:
        assert read_note(service.sessions, "bob", theirs) and not on_disk(options.data_dir, "SECRET")
