"""What a session asks of the engine, and what it records."""

import pytest
from scripted_engine import ScriptedEngine

from rwkv7 import EngineError, RequestError, SamplingParams
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.template import TEMPLATES
from rwkv7.service.generation import INLINE_TOKENS
from rwkv7.service.request import Context, TakesTime
from rwkv7.service.service import Service
from rwkv7.sessions.errors import SessionConflict, TooManySessions, UnknownSession
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.options import SessionOptions
from rwkv7.sessions.records import LOCAL, Key
from rwkv7.weights.tokenizer import ByteTokenizer

DEFAULTS = SamplingParams()
S, KEY = Context(session_id="s"), Key(LOCAL, "s")
CUE = "Assistant: <think></think"
TOOLS = [{"function": {"name": "f"}}]
CALL = '>\n{"name":"f","arguments":{}}\n</tool_call>'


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


def say(service, *messages, session_id="s", n=1, **context):
    return service.chat(messages, DEFAULTS, Context(session_id=session_id, **context), n=n).wait()[0]


def test_a_session_feeds_the_ids_of_the_whole_history(service, engine):
    fine = {"role": "assistant", "content": "Fine."}
    say(service, system("Be brief."), user("One"))
    say(service, user("Two"), {"role": "assistant", "content": "It is "})
    say(service, user("Three"))
    continued = {"role": "assistant", "content": "It is >\nFine."}
    say(service, system("Be brief."), user("One"), fine, user("Two"), continued, user("Three"), session_id=None)

    assert engine.prompts[-2] == engine.prompts[-1]


def test_a_turn_sends_only_what_is_new_and_loads_no_history(service, engine, monkeypatch):
    monkeypatch.setattr(service.sessions.store, "read", None)
    for text in ("One", "Two", "Three"):
        say(service, system("Be brief."), user(text))
    assert [request.sampling.max_tokens for request in engine.requests] == [4096, 0] * 3
    assert [[snapshot.durable for snapshot in request.save] for request in engine.requests] == [[False], [True]] * 3
    assert engine.tokenizer.decode(engine.generating[-1].prompt) == f"User: Three\n\n{CUE}"
    assert engine.last_prompt.startswith("System: Be brief.\n\nUser: One\n\nAssistant: Fine.\n\nUser: Two")


def test_a_lost_state_is_rebuilt_once(service, engine):
    say(service, user("One"))
    engine.cache.clear()
    reply = say(service, user("Two"))
    assert engine.last_prompt == f"User: One\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"
    assert reply.prompt_tokens == len(engine.prompts[-1])
    say(service, user("Three"))
    assert [bool(request.offset) for request in engine.generating] == [False, True, False, True]


def test_an_earlier_turn_is_replaced_only_by_one_that_commits(service, engine):
    for text in ("One", "Two", "Three"):
        say(service, user(text))
    script, engine.script = engine.script, None
    job = service.chat([user("Lost")], DEFAULTS, Context(session_id="s", session_turn=1))
    job.start(lambda: None, streaming=True)
    job.close()
    assert service.sessions.load(KEY).turns == 3

    engine.script = script
    say(service, user("Other"), session_turn=1)
    assert engine.last_prompt == f"User: One\n\nAssistant: Fine.\n\nUser: Other\n\n{CUE}"
    assert all(request.offset for request in engine.generating[1:])
    assert [turn.messages[0]["content"] for turn in service.sessions.read(KEY).turns] == ["One", "Other"]


def test_owners_share_neither_sessions_nor_prefixes(service, engine):
    say(service, user("Secret"), owner="ada")
    say(service, user("Hi"), owner="bob")
    assert "Secret" not in engine.last_prompt
    with pytest.raises(UnknownSession):
        service.sessions.read(KEY)
    for owner in ("ada", "bob"):
        say(service, user("The same long message from both"), session_id=None, owner=owner)
    ada, bob = ({snapshot.key for snapshot in request.save + request.resume} for request in engine.generating[-2:])
    assert ada and bob and not ada & bob


@pytest.mark.parametrize("made_again", [False, True])
def test_a_turn_cannot_bring_back_a_session_that_was_erased_under_it(service, engine, made_again):
    say(service, user("Secret"))
    job = service.chat([user("Late")], DEFAULTS, S)
    group = service.sessions.load(KEY).group
    service.sessions.delete(KEY)
    if made_again:  # and so has the same version as before
        say(service, user("New"))
    with pytest.raises(SessionConflict, match="was deleted"):
        job.wait()
    assert group not in {key[1] for key in engine.cache}
    say(service, user("Hi"))
    assert "Secret" not in engine.last_prompt and "Late" not in engine.last_prompt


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
    service.complete(["x"], SamplingParams(**params), S).wait()
    service.complete([[7]], DEFAULTS, S).wait()
    assert engine.prompts[-1] == [0, ord("x"), *kept, 7]
    assert len(engine.generating[-1].prompt) == 2


def test_the_first_turn_decides_the_leading_token(service, engine):
    engine.script = "b"
    service.complete(["a"], DEFAULTS, Context(session_id="s", add_special_tokens=False)).wait()
    service.complete(["c"], DEFAULTS, S).wait()
    assert engine.prompts[-1] == list(b"abc")


@pytest.mark.parametrize("ending", ["abandoned", "failed"])
def test_an_unfinished_turn_leaves_no_trace(service, engine, ending):
    say(service, system("A"), user("One"))
    script, engine.script = engine.script, None
    job = service.chat([system("B"), user("Lost")], DEFAULTS, S)
    job.start(lambda: None, streaming=True)
    request_id = engine.held.get_nowait()
    engine.send(request_id, 1, "half")
    with pytest.raises(SessionConflict):
        say(service, user("Second writer"))
    if ending == "failed":
        engine.send(request_id, None, "", error=EngineError("broken"))
        with pytest.raises(EngineError, match="broken"):
            job.collect()
    job.close()
    assert engine.cancelled.get_nowait() == request_id

    engine.script = script
    say(service, user("Two"))
    assert engine.last_prompt == f"System: A\n\nUser: One\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"


def test_a_turn_is_committed_before_its_last_text(service, engine):
    stream = service.chat([user("One")], DEFAULTS, S).stream()
    assert next(stream) == "Fine."
    say(service, user("Two"))
    assert "User: One\n\nAssistant: Fine." in engine.last_prompt


def test_a_turn_drafted_on_an_older_history_is_refused(service, engine):
    stale = service.chat([user("Stale")], DEFAULTS, S)
    say(service, user("One"))
    with pytest.raises(SessionConflict):
        stale.wait()
    say(service, user("Two"))
    assert "Stale" not in engine.last_prompt


@pytest.mark.parametrize("session_id", ["", ".a", "..", "a/b", "a\\b", "a b", "a\n", "é", "a" * 129, 5])
def test_bad_ids_are_refused(service, session_id):
    with pytest.raises(RequestError, match="session_id must be"):
        say(service, user("Hi"), session_id=session_id)


def test_the_log_keeps_a_thought_that_the_model_never_reads_again(service, engine):
    engine.script = [">\nHm.\n</think>\nFine.", ">\nFine."]
    question = "A long question " * 9 + "?"
    service.chat([user(question)], DEFAULTS, S, ReplyOptions(reasoning_effort="high")).wait()
    assert engine.last_prompt == f"User: {question} (think a lot)\n\nAssistant: <think"
    (checkpoint,) = engine.requests[0].save
    assert checkpoint.position == len(f"\0User: {question}") and checkpoint in engine.requests[1].resume

    say(service, user("Two"))
    assert engine.last_prompt == f"User: {question}\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"
    assert engine.generating[-1].offset
    assert service.sessions.read(KEY).turns[0].messages[1]["reasoning_content"] == "Hm."


def test_a_state_that_is_lost_between_a_thought_and_its_call_is_rebuilt(service, engine):
    service.chat([user("One")], DEFAULTS, S, ReplyOptions(tools=TOOLS)).wait()
    engine.script = [">\nHm.\n</think>\nSo:\n<tool_call>", CALL]
    job = service.chat([user("Two")], DEFAULTS, S, ReplyOptions(reasoning_effort="low"))
    job.start(lambda: None, streaming=True)
    engine.cache.clear()
    while not job.done:
        job.collect()
        if job.blocked:
            job.proceed()
    assert engine.prompts[-1] == [*engine.prompts[-2], *engine.tokenizer.encode(">\nHm.\n</think>\nSo:\n<tool_call")]
    assert (job.replies[0].outcome, job.replies[0].prompt_tokens) == ("tool_calls", len(engine.prompts[-2]))
    assert service.sessions.read(KEY).turns[1].messages[1]["tool_calls"][0]["function"]["name"] == "f"


def test_tools_persist_until_replaced_and_can_be_hidden_for_a_turn(service, engine):
    shown = []
    for options in ({"tools": TOOLS}, {}, {"tool_choice": "none"}, {}, {"tools": []}, {}):
        service.chat([user("Hi")], DEFAULTS, S, ReplyOptions(**options)).wait()
        shown.append(engine.last_prompt.startswith("System: Tools:"))
    assert shown == [True, True, False, True, False, False]


@pytest.mark.parametrize("length", [100, INLINE_TOKENS])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_each_choices_call_resumes_from_the_prompt_and_keeps_its_seed(engine, prefix_cache, length):
    service = Service(engine, TEMPLATES["g1"], SessionOptions(prefix_cache=prefix_cache))
    for n in (1, 2):
        engine.__init__([">\n<tool_call>"] * n + [CALL] * n, engine.tokenizer)
        job = service.chat([user("a" * length)], SamplingParams(seed=5), options=ReplyOptions(tools=TOOLS), n=n)
        assert [reply.outcome for reply in job.wait()] == ["tool_calls"] * n
        assert [request.sampling.seed for request in engine.requests] == [5, 6][:n] * 2
        assert all(resumed >= len(engine.prompts[0]) - len(CUE) for resumed in engine.resumed[1:])


def test_a_resent_history_resumes_though_it_lacks_the_thought_and_its_suffix(service, engine):
    history, options = [], ReplyOptions(tools=TOOLS, reasoning_effort="high")
    engine.script = ">\nHm.\n</think>\nFine."
    for text in ("The first long question", "The second long question", "The third long question"):
        (reply,) = service.chat([*history, user(text)], DEFAULTS, options=options).wait()
        history += [user(text), reply.message().to_json()]
    unread = engine.tokenizer.decode(engine.prompts[-1][engine.resumed[-1] :])
    assert unread.startswith("User: The second long question\n\nAssistant: Fine.\n\n")


def test_an_owner_at_the_limit_can_only_continue(engine):
    service = Service(engine, TEMPLATES["g1"], SessionOptions(max_sessions=2))
    manager, new = service.sessions, Key(LOCAL, "new")
    say(service, user("One"))
    manager.fork(KEY, Key(LOCAL, "fork"))
    exported, asked = manager.export(KEY), len(engine.requests)
    for create in (
        lambda: say(service, user("One"), session_id="new"),
        lambda: service.append(Context(session_id="new"), text="One"),
        lambda: manager.fork(KEY, new),
        lambda: manager.restore(new, exported),
    ):
        with pytest.raises(TooManySessions, match="limit of 2 sessions"):
            create()
    assert len(engine.requests) == asked
    say(service, user("Two"))
    say(service, user("One"), owner="bob")
    manager.delete(KEY)
    assert manager.restore(new, exported).turns == 1


def test_a_state_folder_that_fails_costs_no_turn(engine, tmp_path, caplog):
    (tmp_path / "file").touch()
    service = Service(engine, TEMPLATES["g1"], SessionOptions(state_store=str(tmp_path / "file/states")))
    for text in ("One", "Two"):
        say(service, user(text))
    assert service.sessions.load(KEY).turns == 2 and caplog.text.count("Cannot write state files") == 1


def test_what_a_session_cannot_take(service):
    session_id = "aZ9._:-".ljust(128, "x")
    say(service, user("Hi"), session_id=session_id)
    with pytest.raises(RequestError, match="is a chat session"):
        service.complete(["a"], DEFAULTS, Context(session_id=session_id))
    with pytest.raises(RequestError, match="n must be 1"):
        say(service, user("Hi"), n=2)
    with pytest.raises(RequestError, match="exactly one prompt"):
        service.complete(["a", "b"], DEFAULTS, S)
    with pytest.raises(RequestError, match="needs a user or assistant message"):
        say(service, system("A"))


@pytest.mark.parametrize(("begun", "script"), [("Hi.\n\n", "User: made up"), ("Hi.\n", "\nUser: made up")])
def test_a_continuation_after_a_newline_still_ends_with_its_turn(service, engine, begun, script):
    engine.script = script
    assert service.chat([user("Go"), {"role": "assistant", "content": begun}], DEFAULTS).wait()[0].text == ""


def test_a_stop_string_cannot_begin_in_the_hidden_lead(service):
    assert service.chat([user("Go")], SamplingParams(stop="\nF")).wait()[0].text == "Fine."


def test_a_turn_that_is_wanted_at_once_reads_no_turns_and_writes_nothing(engine, tmp_path, monkeypatch):
    service = Service(engine, TEMPLATES["g1"], SessionOptions(data_dir=tmp_path))

    def chat(messages, request, key=None, options=None, **context):
        context = Context(**{"session_id": "s", "attempt": Attempt(request, key), "at_once": True} | context)
        return service.chat(messages, DEFAULTS, context, options or ReplyOptions())

    with pytest.raises(TakesTime):  # to open the file may mean waiting for another process
        chat([user("One")], "1")
    chat([user("One")], "1", at_once=False).wait()
    chat([user("One")], "1", options=ReplyOptions(tools=TOOLS), session_id="tools", at_once=False).wait()
    chat([user("Two")], "2").wait()
    chat([user("One")], "1", session_id="new").wait()
    for name in ("read", "receipt", "drop_receipt"):
        monkeypatch.setattr(service.sessions.store, name, None)
    for slow in (
        lambda: chat([user("Two")], "2"),
        lambda: chat([user("Three")], "3", key="k"),
        lambda: chat([user("Three")], "3", session_turn=1),
        lambda: chat([system("Be brief."), user("Three")], "3"),
        lambda: chat([user("Two")], "2", session_id="tools"),
    ):
        with pytest.raises(TakesTime):
            slow()
    assert service.sessions.load(KEY).turns == 2
