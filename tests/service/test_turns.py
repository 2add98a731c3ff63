"""What a session asks of the engine, and what it records."""

import threading

import pytest
from generations import append, chat, complete
from scripted_engine import ScriptedEngine

from rwkv7 import EngineError, RequestError, SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.sessions.errors import SessionConflict, TooManySessions, UnknownSession
from rwkv7.sessions.records import LOCAL, Key
from rwkv7.weights.tokenizer import ByteTokenizer

KEY = Key(LOCAL, "s")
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


def say(service, *messages, session_id="s", **fields):
    return chat(service, messages, session_id=session_id, **fields).wait()[0]


def started(generation):
    """Its rounds, after a first in which the engine has not answered."""
    rounds, waker = iter(generation), threading.Event()

    def wake():
        while not waker.wait(0.001):
            generation.wake()

    threading.Thread(target=wake, daemon=True).start()
    assert next(rounds) == []
    waker.set()
    return rounds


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
    assert [[state_ref.durable for state_ref in request.save] for request in engine.requests] == [[False], [True]] * 3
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
    started(chat(service, [user("Lost")], session_id="s", session_turn=1)).close()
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
    ada, bob = ({state_ref.key for state_ref in request.save + request.resume} for request in engine.generating[-2:])
    assert ada and bob and not ada & bob


@pytest.mark.parametrize("made_again", [False, True])
def test_a_turn_cannot_bring_back_a_session_that_was_erased_under_it(service, engine, made_again):
    say(service, user("Secret"))
    generation = chat(service, [user("Late")], session_id="s")
    group = service.sessions.load(KEY).group
    service.sessions.delete(KEY)
    if made_again:  # and so has the same version as before
        say(service, user("New"))
    with pytest.raises(SessionConflict, match="was deleted"):
        generation.wait()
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
    complete(service, ["x"], SamplingParams(**params), session_id="s").wait()
    complete(service, [[7]], session_id="s").wait()
    assert engine.prompts[-1] == [0, ord("x"), *kept, 7]
    assert len(engine.generating[-1].prompt) == 2


def test_the_first_turn_decides_the_leading_token(service, engine):
    engine.script = "b"
    complete(service, ["a"], session_id="s", add_special_tokens=False).wait()
    complete(service, ["c"], session_id="s").wait()
    assert engine.prompts[-1] == list(b"abc")


@pytest.mark.parametrize("ending", ["abandoned", "failed"])
def test_an_unfinished_turn_leaves_no_trace(service, engine, ending):
    say(service, system("A"), user("One"))
    script, engine.script = engine.script, None
    rounds = started(chat(service, [system("B"), user("Lost")], session_id="s"))
    request_id = engine.held.get_nowait()
    engine.send(request_id, 1, "half")
    with pytest.raises(SessionConflict):
        say(service, user("Second writer"))
    if ending == "failed":
        engine.send(request_id, None, "", error=EngineError("broken"))
        with pytest.raises(EngineError, match="broken"):
            next(rounds)
    rounds.close()
    assert engine.cancelled.get_nowait() == request_id

    engine.script = script
    say(service, user("Two"))
    assert engine.last_prompt == f"System: A\n\nUser: One\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"


def test_a_turn_is_committed_before_its_last_text(service, engine):
    stream = chat(service, [user("One")], session_id="s").stream_text()
    assert next(stream) == "Fine."
    say(service, user("Two"))
    assert "User: One\n\nAssistant: Fine." in engine.last_prompt


def test_a_turn_drafted_on_an_older_history_is_refused(service, engine):
    stale = chat(service, [user("Stale")], session_id="s")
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
    chat(service, [user(question)], session_id="s", reasoning_effort="high").wait()
    assert engine.last_prompt == f"User: {question} (think a lot)\n\nAssistant: <think"
    (checkpoint,) = engine.requests[0].save
    assert checkpoint.position == len(f"\0User: {question}") and checkpoint in engine.requests[1].resume

    say(service, user("Two"))
    assert engine.last_prompt == f"User: {question}\n\nAssistant: Fine.\n\nUser: Two\n\n{CUE}"
    assert engine.generating[-1].offset
    assert service.sessions.read(KEY).turns[0].messages[1]["reasoning_content"] == "Hm."


def test_a_state_that_is_lost_between_a_thought_and_its_call_is_rebuilt(service, engine):
    chat(service, [user("One")], session_id="s", tools=TOOLS).wait()
    engine.script = [">\nHm.\n</think>\nSo:\n<tool_call>", CALL]
    generation = chat(service, [user("Two")], session_id="s", reasoning_effort="low")
    submit = engine.submit

    def submit_and_evict(*arguments):
        del engine.submit
        request_id = submit(*arguments)
        engine.cache.clear()
        return request_id

    engine.submit = submit_and_evict
    generation.wait()
    assert engine.prompts[-1] == [*engine.prompts[-2], *engine.tokenizer.encode(">\nHm.\n</think>\nSo:\n<tool_call")]
    assert (generation.replies[0].outcome, generation.replies[0].prompt_tokens) == (
        "tool_calls",
        len(engine.prompts[-2]),
    )
    assert service.sessions.read(KEY).turns[1].messages[1]["tool_calls"][0]["function"]["name"] == "f"


def test_tools_persist_until_replaced_and_can_be_hidden_for_a_turn(service, engine):
    shown = []
    for options in ({"tools": TOOLS}, {}, {"tool_choice": "none"}, {}, {"tools": []}, {}):
        chat(service, [user("Hi")], session_id="s", **options).wait()
        shown.append(engine.last_prompt.startswith("System: Tools:"))
    assert shown == [True, True, False, True, False, False]


@pytest.mark.parametrize("length", [100, 10_000])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_each_choices_call_resumes_from_the_prompt_and_keeps_its_seed(engine, prefix_cache, length):
    service = Service(engine, TEMPLATES["g1"], SessionOptions(prefix_cache=prefix_cache))
    for n in (1, 2):
        engine.__init__([">\n<tool_call>"] * n + [CALL] * n, engine.tokenizer)
        generation = chat(service, [user("a" * length)], SamplingParams(seed=5), tools=TOOLS, n=n)
        assert [reply.outcome for reply in generation.wait()] == ["tool_calls"] * n
        assert [request.sampling.seed for request in engine.requests] == [5, 6][:n] * 2
        assert all(resumed >= len(engine.prompts[0]) - len(CUE) for resumed in engine.resumed[1:])


def test_a_resent_history_resumes_though_it_lacks_the_thought_and_its_suffix(service, engine):
    history = []
    engine.script = ">\nHm.\n</think>\nFine."
    for text in ("The first long question", "The second long question", "The third long question"):
        (reply,) = chat(service, [*history, user(text)], tools=TOOLS, reasoning_effort="high").wait()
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
        lambda: append(service, text="One", session_id="new"),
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
        complete(service, ["a"], session_id=session_id)
    with pytest.raises(RequestError, match="n must be 1"):
        say(service, user("Hi"), n=2)
    with pytest.raises(RequestError, match="exactly one prompt"):
        complete(service, ["a", "b"], session_id="s")
    with pytest.raises(RequestError, match="needs a user or assistant message"):
        say(service, system("A"))


@pytest.mark.parametrize(("begun", "script"), [("Hi.\n\n", "User: made up"), ("Hi.\n", "\nUser: made up")])
def test_a_continuation_after_a_newline_still_ends_with_its_turn(service, engine, begun, script):
    engine.script = script
    assert chat(service, [user("Go"), {"role": "assistant", "content": begun}]).wait()[0].text == ""


def test_a_stop_string_cannot_begin_in_the_hidden_lead(service):
    assert chat(service, [user("Go")], SamplingParams(stop="\nF")).wait()[0].text == "Fine."
