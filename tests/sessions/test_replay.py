"""Whatever happens to a session, it answers as a cold reading of its history does. In float32, so exactly."""

import dataclasses
import random
import shutil

import pytest
from random_model import write_random_model

from rwkv7 import LLM, SamplingParams

EXACT = {"device": "cpu", "dtype": "float32"}
LETTERS = dict.fromkeys(b"ab \n>", 6)  # so that replies need cleaning and meet their stops
STATE_BYTES = 2 * (2 * 64 * 64 + 2 * 128) * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("replay") / "random.pth")


@pytest.fixture(scope="module")
def cold(model):
    with LLM(model, prefix_cache=False, **EXACT) as llm:
        yield llm


@dataclasses.dataclass(frozen=True)
class Expected:
    """A session as plain lists: each turn is its messages, or in a raw session its token ids."""

    raw: bool
    system: tuple = ()
    turns: tuple = ()

    @property
    def history(self):
        return [*self.system, *(item for turn in self.turns for item in turn)]

    def plus(self, turn):
        return dataclasses.replace(self, turns=(*self.turns, turn))


class Walk:
    def __init__(self, rng, load, cold, folder):
        self.rng, self.load, self.cold, self.folder = rng, load, cold, folder
        self.llm = load()
        self.sessions = {}
        self.hits = 0

    def text(self):
        return "".join(self.rng.choices("ab \n.é", k=self.rng.choice([0, 1, 5, 40])))

    def params(self):
        rng = self.rng
        ending = rng.choice([{}, {"stop": "ab"}, {"stop": "b\n"}, {"stop_token_ids": [32]}, {"ignore_eos": True}])
        return SamplingParams(
            max_tokens=rng.randrange(10), seed=rng.randrange(99), top_p=1, logit_bias=LETTERS, **ending
        )

    def turn(self, name, session):
        params, text = self.params(), self.text()
        if session.raw:
            result = self.llm.generate(text, params, session_id=name)
            whole = self.cold.generate([0, *session.history, *text.encode()], params)
            kept = whole.token_ids
            if whole.finish_reason == "stop":
                kept = kept[: -(2 if params.stop and kept[-1] else 1)]
            session = session.plus([*text.encode(), *kept])
        else:
            new, system = [{"role": "user", "content": text}], []
            if self.rng.random() < 0.15:
                system = [{"role": "system", "content": self.rng.choice(["", "Be brief.", "Rhyme."])}]
                session = dataclasses.replace(session, system=tuple(system))
            result = self.llm.chat(system + new, params, session_id=name)
            whole = self.cold.chat(session.history + new, params)
            assert self.llm.chat(session.history + new, params).token_ids == whole.token_ids  # the prefix cache
            session = session.plus([*new, {"role": "assistant", "content": whole.text}])
        assert dataclasses.replace(result, cached_tokens=0) == whole
        self.hits += bool(result.cached_tokens)
        self.sessions[name] = session

    def append(self, name, session):
        text = self.text()
        messages = [{"role": self.rng.choice(["user", "assistant"]), "content": text}]
        self.llm.sessions.append(name, **({"text": text} if session.raw else {"messages": messages}))
        self.sessions[name] = session.plus(list(text.encode()) if session.raw else messages)

    def cancel(self, name, session):
        endless = SamplingParams(max_tokens=10**9, ignore_eos=True)
        lost = [{"role": "system", "content": "Lost"}, {"role": "user", "content": "Lost"}][self.rng.randrange(2) :]
        stream = self.llm.stream if session.raw else self.llm.stream_chat
        next(stream("Lost" if session.raw else lost, endless, session_id=name))

    def fork(self, name, session):
        turn, new = self.rng.randint(0, len(session.turns)), f"fork{self.rng.random()}"
        self.llm.sessions.fork(name, new, turn=turn)
        self.sessions[new] = dataclasses.replace(session, turns=session.turns[:turn])

    def rewind(self, name, session):
        turn = max(len(session.turns) - self.rng.randrange(3), 0)
        self.llm.sessions.rewind(name, turn)
        self.sessions[name] = dataclasses.replace(session, turns=session.turns[:turn])

    def move(self, name, session):
        data = self.llm.sessions.export(name)
        self.llm.sessions.delete(name)
        self.llm.sessions.import_(name, data)

    def delete(self, name, session):
        self.llm.sessions.delete(name)
        del self.sessions[name]

    def restart(self, name, session):
        self.llm.close()
        if self.rng.random() < 0.3:
            shutil.rmtree(self.folder / "states")
        for file in sorted(self.folder.rglob("*.safetensors"))[:1]:
            file.write_bytes(file.read_bytes()[:-9] + b"\x7f" * self.rng.choice([0, 9]))
        self.llm = self.load()

    def step(self):
        if len(self.sessions) < 3:
            action = self.rng.choice([self.turn, self.append])
            return action(f"new{self.rng.random()}", Expected(raw=self.rng.random() < 0.4))
        rare = [self.append, self.cancel, self.fork, self.rewind, self.move, self.delete, self.restart]
        self.rng.choice([self.turn] * 9 + rare)(*self.rng.choice(list(self.sessions.items())))


@pytest.mark.parametrize(("seed", "room"), [(0, 1), (1, 2), (2, 50)])
def test_any_mix_of_events_answers_as_a_cold_replay(model, cold, tmp_path, seed, room):
    budgets = dict.fromkeys(["device_cache", "host_cache", "disk_cache"], room * STATE_BYTES + 1000)
    walk = Walk(
        random.Random(seed), lambda: LLM(model, data_dir=tmp_path, max_batch=2, **budgets, **EXACT), cold, tmp_path
    )
    try:
        for _ in range(90):
            walk.step()
        listed = {session["id"]: session["turns"] for session in walk.llm.sessions.list()}
    finally:
        walk.llm.close()
    assert listed == {name: len(session.turns) for name, session in walk.sessions.items()}
    assert walk.hits > 5
