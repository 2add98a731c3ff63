"""What a session asks of the engine, and what it records."""

import pytest
from scripted_engine import ScriptedEngine

from rwkv7 import EngineError, RequestError, SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.sessions.service import Service
from rwkv7.sessions.store import MemoryStore, Session, SessionConflict
from rwkv7.weights.tokenizer import ByteTokenizer

DEFAULTS = SamplingParams()
CUE = "Assistant: <think></think"


class PairTokenizer(ByteTokenizer):
    """Bytes, and one longer token."""

    def __init__(self):
        super().__init__()
        self.pieces.append(b".\n")

    def _encode(self, text):
        return [256 if byte == 255 else byte for byte in text.encode().replace(b".\n", b"\xff")]


@pytest.fixture
def engine():
    return ScriptedEngine(">\nFine.\n\nUser: made up", PairTokenizer())


@pytest.fixture
def service(engine):
    return Service(engine, TEMPLATES["g1"])


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def say(service, *messages, session_id="s", **options):
    return service.chat(messages, DEFAULTS, session_id=session_id, **options).wait()[0]


def test_a_session_feeds_the_ids_of_the_whole_history(service, engine):
    fine = {"role": "assistant", "content": "Fine."}
    say(service, system("Be brief."), user("One"))
    say(service, user("Two"), {"role": "assistant", "content": "It is "})
    say(service, user("Three"))
    continued = {"role": "assistant", "content": "It is >\nFine."}
    say(service, system("Be brief."), user("One"), fine, user("Two"), continued, user("Three"), session_id=None)

    in_session, whole = engine.generating[-2:]
    assert in_session.prompt == whole.prompt
    assert whole.resume_at == whole.save_at == ()


def test_each_request_resumes_from_the_state_that_the_one_before_saved(service, engine):
    for text in ("One", "Two", "Three"):
        say(service, user(text))
    assert [request.sampling.max_tokens for request in engine.requests] == [4096, 0] * 3
    for earlier, later in zip(engine.requests, engine.requests[1:], strict=False):
        assert earlier.prompt[: earlier.save_at[0]] == later.prompt[: later.resume_at[0]]
    last = engine.generating[-1]
    assert engine.tokenizer.decode(last.prompt[last.resume_at[0] :]) == f"User: Three\n\n{CUE}"


def test_system_text_persists_until_replaced(service, engine):
    history = ""
    for sent, heading in [("A", "System: A\n\n"), (None, "System: A\n\n"), ("B", "System: B\n\n"), ("", "")]:
        say(service, *([] if sent is None else [system(sent)]), user("Hi"))
        assert engine.last_prompt == f"{heading}{history}User: Hi\n\n{CUE}"
        history += "User: Hi\n\nAssistant: Fine.\n\n"


def test_sessions_do_not_mix(service, engine):
    say(service, user("Secret"), session_id="a")
    say(service, user("Hi"), session_id="b")
    assert engine.last_prompt == f"User: Hi\n\n{CUE}"


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({}, [*b"ab", 256, *"cé".encode()]),  # without the closing token 0
        ({"stop": "\nc"}, list(b"ab.")),  # the stop begins inside a token
        ({"stop": "é"}, [*b"ab", 256, *b"c"]),
        ({"stop": "a"}, []),
        ({"max_tokens": 5}, [*b"ab", 256, *b"c\xc3"]),  # half a character, which the next turn may finish
        ({"max_tokens": 0}, []),
    ],
)
def test_a_raw_session_joins_token_ids_without_stops(service, engine, params, kept):
    engine.script = "ab.\ncé"
    service.complete(["x"], SamplingParams(**params), session_id="s").wait()
    service.complete([[7]], DEFAULTS, session_id="s").wait()
    assert engine.generating[-1].prompt == [0, ord("x"), *kept, 7]
    assert engine.generating[-1].resume_at == (2 + len(kept),)


def test_the_first_turn_decides_the_leading_token(service, engine):
    engine.script = "b"
    service.complete(["a"], DEFAULTS, session_id="s", add_special_tokens=False).wait()
    service.complete(["c"], DEFAULTS, session_id="s").wait()
    assert engine.generating[-1].prompt == list(b"abc")


@pytest.mark.parametrize("ending", ["abandoned", "failed"])
def test_an_unfinished_turn_leaves_no_trace(service, engine, ending):
    say(service, system("A"), user("One"))
    script, engine.script = engine.script, None
    job = service.chat([system("B"), user("Lost")], DEFAULTS, session_id="s")
    job.start(lambda: None, streaming=True)
    request_id = engine.held.get_nowait()
    engine.send(request_id, 1, "half")
    with pytest.raises(SessionConflict):
        say(service, user("Second writer"))
    if ending == "failed":
        engine.send(request_id, None, "", error="broken")
        with pytest.raises(EngineError, match="broken"):
            job.collect()
    job.close()
    assert engine.cancelled.get_nowait() == request_id

    engine.script = script
    say(service, user("Two"))
    assert engine.last_prompt == f"System: A\n\nUser: One\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"


def test_a_turn_is_committed_before_its_last_text(service, engine):
    stream = service.chat([user("One")], DEFAULTS, session_id="s").stream()
    assert next(stream) == "Fine."
    say(service, user("Two"))
    assert "User: One\n\nAssistant: Fine." in engine.last_prompt


def test_a_turn_drafted_on_an_older_history_is_refused(service, engine):
    stale = service.chat([user("Stale")], DEFAULTS, session_id="s")
    say(service, user("One"))
    with pytest.raises(SessionConflict):
        stale.wait()
    say(service, user("Two"))
    assert "Stale" not in engine.last_prompt


def test_the_store_commits_each_version_once():
    store = MemoryStore()
    store.commit("s", Session("raw", (), version=1))
    for version in (1, 3):
        with pytest.raises(SessionConflict):
            store.commit("s", Session("chat", (), version=version))
    assert store.load("s").kind == "raw"


@pytest.mark.parametrize("session_id", ["", ".a", "a/b", "a b", "a\n", "é", "a" * 129, 5])
def test_bad_ids_are_refused(service, session_id):
    with pytest.raises(RequestError, match="session_id must be"):
        say(service, user("Hi"), session_id=session_id)


def test_what_a_session_cannot_take(service):
    session_id = "aZ9._:-".ljust(128, "x")
    say(service, user("Hi"), session_id=session_id)
    with pytest.raises(RequestError, match="is a chat session"):
        service.complete(["a"], DEFAULTS, session_id=session_id)
    with pytest.raises(RequestError, match="n must be 1"):
        say(service, user("Hi"), n=2)
    with pytest.raises(RequestError, match="exactly one prompt"):
        service.complete(["a", "b"], DEFAULTS, session_id="raw")
    with pytest.raises(RequestError, match="needs a user or assistant message"):
        say(service, system("A"))
