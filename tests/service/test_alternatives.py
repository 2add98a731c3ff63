"""Kept alternatives, partial replies, titles and search."""

import random
from contextlib import closing
from itertools import pairwise

import pytest
from generations import append, chat
from scripted_engine import ScriptedEngine
from stored import on_disk

from rwkv7 import EngineError, RequestError, SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.sessions.alternatives import MAX_ALTERNATIVES, MAX_DEPTH
from rwkv7.sessions.errors import SessionConflict
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.records import LOCAL, Key
from rwkv7.sessions.search import search

KEY, COPY = Key(LOCAL, "s"), Key(LOCAL, "copy")
KEEP = {"session_id": "s", "keep_alternatives": True, "keep_partial": True}


@pytest.fixture
def engine():
    return ScriptedEngine(">\nFine.")


@pytest.fixture
def service(engine):
    with closing(Service(engine, TEMPLATES["g1"])) as service:
        yield service


def user(text):
    return {"role": "user", "content": text}


def say(service, *texts, **fields):
    return chat(service, list(map(user, texts)), **KEEP | fields).wait()[0]


def shown(service, key=KEY):
    """Each turn's question, its place among the alternatives, and their number."""
    session = service.sessions.read(key).describe()
    return [
        (session["messages"][start]["content"], details["alternative"], details["alternatives"])
        for start, details in zip(session["turn_starts"], session["turn_details"], strict=True)
    ]


def begun(service, engine, text, **fields):
    """Prepare a turn whose reply gets as far as `text`, and then stays open."""
    script, engine.script = engine.script, None
    submit = engine.submit

    def submit_and_begin(request, deliver):
        request_id = submit(request, deliver)
        engine.submit, engine.script = submit, script
        engine.send(request_id, 1, text)
        return request_id

    engine.submit = submit_and_begin
    return chat(service, [user("Hi")], **KEEP | fields)


def interrupt(service, engine, text, **fields):
    with closing(iter(begun(service, engine, text, **fields))) as rounds:
        next(rounds)


@pytest.mark.parametrize("store", ["file", pytest.param("valkey", marks=pytest.mark.replicas)])
def test_random_edits_and_selections_agree_with_a_tree(request, engine, tmp_path, store):
    url = request.getfixturevalue("valkey").url if store == "valkey" else None
    choose, root = random.Random(1), {"children": []}

    def selected_path():
        path = [root]
        while path[-1]["children"]:
            path.append(path[-1]["children"][path[-1]["selected"]])
        return path

    with closing(Service(engine, TEMPLATES["g1"], SessionOptions(data_dir=tmp_path, session_store=url))) as service:
        key = KEY
        for step in range(80):
            path = selected_path()
            turn = choose.choice([len(path) - 1, choose.randrange(len(path))])
            parent = path[turn]
            if parent["children"] and choose.random() < 0.5:
                parent["selected"] = choose.randrange(len(parent["children"]))
                service.sessions.select(key, turn, parent["selected"])
            else:
                say(service, f"secret{step}", session_id=key.id, session_turn=turn)
                parent["selected"] = len(parent["children"])
                parent["children"].append({"text": f"secret{step}", "children": []})
                earlier = "".join(f"User: {node['text']}\n\nAssistant: Fine.\n\n" for node in path[1 : turn + 1])
                assert engine.last_prompt.startswith(f"{earlier}User: secret{step}\n")
            if step == 40:
                service.sessions.restore(COPY, service.sessions.export(key))
                service.sessions.delete(key)
                key = COPY
            pairs = pairwise(selected_path())
            assert shown(service, key) == [(node["text"], up["selected"], len(up["children"])) for up, node in pairs]
        service.sessions.delete(key)
        assert not engine.cache and not on_disk(tmp_path, "secret")


def test_a_turn_at_the_end_reads_no_alternative(service, monkeypatch):
    say(service, "One")
    say(service, "Uno", session_turn=0)
    monkeypatch.delattr(type(service.sessions.store), "read")
    assert say(service, "Two").text == "Fine."


def test_without_the_field_a_replaced_turn_goes_with_its_alternatives(service):
    say(service, "One")
    say(service, "Uno", session_turn=0)
    say(service, "Eins", session_turn=0, keep_alternatives=False)
    assert shown(service) == [("Eins", 0, 1)]


def test_too_many_or_too_deep_is_refused_and_the_most_can_be_exported(service, engine):
    for number in range(MAX_DEPTH + 1):
        say(service, str(number))
    for turn in range(MAX_DEPTH, 0, -1):
        say(service, "Edit", session_turn=turn)
    with pytest.raises(RequestError, match="deep"):
        say(service, "Edit", session_turn=0)
    service.sessions.restore(COPY, service.sessions.export(KEY))
    assert shown(service, COPY) == [("0", 0, 1), ("Edit", 1, 2)]

    for _ in range(MAX_ALTERNATIVES):
        say(service, "Again", session_turn=2)
    with pytest.raises(RequestError, match="at most 100"):
        say(service, "Again", session_turn=2)


def test_a_document_is_read_once_while_other_sessions_fill_the_cache():
    options = EngineOptions(model="demo", device="cpu", max_batch=1)
    brief, document = SamplingParams(max_tokens=2, temperature=0), "A river is a stream of water. " * 20
    with closing(Service.load(options)) as service:
        for number in range(10):
            say(service, "Hi", params=brief, session_id=f"other{number}", keep_alternatives=False)
        first = say(service, document, "What is it?", params=brief)
        again = say(service, document, "What is it?", params=brief, session_turn=0)
        edited = say(service, document, "Why?", params=brief, session_turn=0)
        service.sessions.select(KEY, 0, 0)
        following = say(service, "And?", params=brief)
    assert again.token_ids == first.token_ids and not first.cached_tokens
    for reply in (again, edited, following):
        assert reply.prompt_tokens - reply.cached_tokens < 25 < reply.cached_tokens


def test_an_interrupted_reply_is_kept_with_its_thought_and_can_be_continued(service, engine):
    say(service, "Hi")
    interrupt(service, engine, ">Hm.</think>\nIt is", session_turn=0, reasoning_effort="medium")
    session = service.sessions.read(KEY).describe()
    assert session["messages"][-1] == {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}
    assert session["turn_details"] == [{"alternative": 1, "alternatives": 2, "cut_off": "interrupted"}]

    engine.script = " so."
    chat(service, session["messages"], **KEEP, session_turn=0).wait()
    session = service.sessions.read(KEY).describe()
    assert session["messages"][-1] == {"role": "assistant", "content": "It is so.", "reasoning_content": "Hm."}
    assert session["turn_details"] == [{"alternative": 1, "alternatives": 2, "cut_off": None}]
    assert engine.resumed[-1] == len("\0User: Hi\n\n")


def test_a_reply_that_had_not_begun_leaves_nothing(service, engine):
    interrupt(service, engine, ">\n")
    assert not service.sessions.find(KEY) and not service.sessions.is_busy(KEY)


def test_a_retry_gets_the_partial_reply_and_adds_no_turn(service, engine):
    interrupt(service, engine, ">\nHalf", attempt=Attempt("request", "key"))
    reply = say(service, "Hi", attempt=Attempt("request", "key"))
    assert (reply.text, reply.finish_reason, len(shown(service))) == ("Half", "length", 1)


def test_a_reply_that_fails_is_kept_but_brings_back_no_deleted_session(service, engine):
    for deleted in (False, True):
        generation = begun(service, engine, ">\nHalf")
        with pytest.raises(EngineError, match="broke"):
            for _ in generation:
                with pytest.raises(SessionConflict):
                    service.sessions.update(KEY, "Title", None, None)
                if deleted:
                    service.sessions.delete(KEY)
                generation.interrupt(EngineError("broke"))
        assert bool(service.sessions.find(KEY)) != deleted and not service.sessions.is_busy(KEY)


def test_a_title_outlasts_edits_and_exports_and_a_resent_history_is_still_known(service, engine):
    service.sessions.create(KEY, " My\ntitle ", "Be brief.")
    say(service, "One")
    say(service, "Uno", session_turn=0)
    service.sessions.select(KEY, 0, 0)
    chat(service, [user("One"), {"role": "assistant", "content": "Fine."}, user("Two")], session_id="s").wait()
    assert engine.last_prompt.count("One") == 1 and "Be brief." in engine.last_prompt
    assert service.sessions.restore(COPY, service.sessions.export(KEY)).describe()["title"] == "My title"

    assert service.sessions.update(KEY, "", "Be kind.", None).describe()["title"] == "One"
    say(service, "Three")
    assert engine.last_prompt.startswith("System: Be kind.\n\nUser: One")


def test_search_finds_words_in_any_case_and_pages(service):
    append(service, [user("ß " * 300 + "Die Straße zum CAFE\u0301.")], session_id="a").wait()
    append(service, text="A raw café", session_id="b").wait()
    append(service, [user("Tea")], session_id="c").wait()
    service.sessions.update(Key(LOCAL, "c"), "Café notes", None, None)
    append(service, [user("café")], session_id="d", owner="bob").wait()

    def ids(query):
        return [each["id"] for each in search(service.sessions, LOCAL, query)[0]]

    assert (ids("Café"), ids("notes TEA"), ids("café strasse"), ids("%")) == (["a", "b", "c"], ["c"], ["a"], [])
    (first,), after, _ = search(service.sessions, LOCAL, "café", limit=1)
    assert first["excerpt"].endswith("Die Straße zum CAFÉ.")
    rest, _, has_more = search(service.sessions, LOCAL, "café", after)
    assert ([each["id"] for each in rest], has_more) == (["b", "c"], False)
