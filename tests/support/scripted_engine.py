"""A stand-in for the engine that says what a test tells it to, and records what it was asked."""

import contextlib
import itertools
import queue
from types import SimpleNamespace

from rwkv7.engine.messages import Update
from rwkv7.errors import EngineError, StateMissing
from rwkv7.weights.releases import SIZES
from rwkv7.weights.tokenizer import ByteTokenizer


class ScriptedEngine:
    """Answers each request with the tokens of `script` and then token 0. A list has a script for each in turn.

    While `script` is None, requests stay open: they appear in `held`, and the test answers them with `send`.
    In place of a state it caches the tokens that the state would have read.
    """

    name = origin = fingerprint = "scripted"
    shape = SIZES["0.1B"]
    info = SimpleNamespace(origin=origin, shape=shape, precision="float32", device="cpu")
    failure = None

    def __init__(self, script=None, tokenizer=None):
        self.script = script
        self.tokenizer = tokenizer or ByteTokenizer()
        self.healthy = True
        self.states = {}
        self.cache = {}
        self.requests = []
        self.prompts = []  # all that the model would have read before each reply, resumed or not
        self.resumed = []  # how much of each of those was cached
        self.held = queue.Queue()
        self.cancelled = queue.Queue()
        self._ids = itertools.count()
        self._receivers = {}

    @property
    def vocab_size(self):
        return len(self.tokenizer.pieces)

    @property
    def generating(self):
        """The requests that asked for tokens, as against those that only fill the state cache."""
        return [request for request in self.requests if request.sampling.max_tokens]

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.prompts[-1])

    def submit(self, request, deliver):
        if not self.healthy:
            raise EngineError("The engine is closed.")
        request_id = next(self._ids)
        self.requests.append(request)
        self._receivers[request_id] = deliver
        resumed = max((s.position for s in request.resume if s.key in self.cache), default=0)
        if (tokens := self._read(request)) is None:
            self.send(request_id, None, "", error=StateMissing())
            return request_id
        if request.sampling.max_tokens == 0:
            self.send(request_id, None, "", "length")
            return request_id
        self.prompts.append(tokens)
        self.resumed.append(resumed)
        if (script := self.script.pop(0) if isinstance(self.script, list) else self.script) is None:
            self.held.put(request_id)
        else:
            self._play(request_id, script, request.sampling)
        return request_id

    def submit_all(self, requests, deliver):
        return [self.submit(request, deliver) for request in requests]

    def send(self, request_id, *fields, **named):
        self._receivers[request_id](Update(request_id, *fields, **named))

    def cancel(self, request_id):
        self.cancelled.put(request_id)

    def progress(self, request_id):
        return 0

    def deliver_in_event_loop(self):
        return contextlib.nullcontext()

    def recent_stats(self, timeout):
        return None

    def read_state(self, state_ref):
        return None

    def forget(self, group, wait=True):
        self.cache = {key: tokens for key, tokens in self.cache.items() if key[1] != group}

    def close(self):
        self.healthy = False

    def _read(self, request):
        found = [self.cache[s.key] for s in request.resume if s.key in self.cache and s.position >= request.offset]
        if request.offset and not found:
            return None
        tokens = [*(found[0][: request.offset] if found else ()), *request.prompt]
        assert all(state == tokens[: len(state)] for state in found), "a name stands for other tokens"
        self.cache |= {state_ref.key: tokens[: state_ref.position] for state_ref in request.save}
        return tokens

    def _play(self, request_id, script, sampling):
        tokens = [*self.tokenizer.encode(script), 0]
        shown = 0
        for count, token in enumerate(tokens, start=1):
            text, finish = self.tokenizer.decode(tokens[:count]).rstrip("\ufffd"), None
            if cuts := [text.index(stop) for stop in sampling.stop if stop in text]:
                text, finish = text[: min(cuts)], "stop"
            elif token == 0:
                finish = "stop"
            elif count == sampling.max_tokens:
                finish = "length"
            else:  # hold back what may become a stop string
                starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in sampling.stop))
                text = text[: next(starts, len(text))]
            self.send(request_id, token, text[shown:], finish)
            shown = len(text)
            if finish:
                return
