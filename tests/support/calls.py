"""Requests to a real engine, one update at a time."""

import hashlib
import queue

from rwkv7.engine.messages import EngineRequest
from rwkv7.options.engine import EngineOptions
from rwkv7.sampling_params import Sampling
from rwkv7.states.state_ref import StateRef


def exact(model, **options):
    return EngineOptions(model=str(model), device="cpu", dtype="float32", **options)


def named(tokens, group="00", durable=False):
    return StateRef(len(tokens), group, hashlib.sha256(repr(tokens).encode()).hexdigest(), durable)


class Call:
    """`cache` has the lengths of prefixes to resume from and to save, and `fields` the rest of the `EngineRequest`."""

    def __init__(self, engine, prompt, cache=(), fields=None, **sampling):
        self.queue = queue.SimpleQueue()
        sampling = Sampling(**{"max_tokens": 20, "ignore_eos": True} | sampling)
        state_refs = tuple(named(prompt[:length]) for length in cache)
        request = EngineRequest(prompt, sampling, **{"resume": state_refs, "save": state_refs} | (fields or {}))
        self.id = engine.submit(request, self.queue.put)
        self.updates = []

    def next(self):
        self.updates.append(self.queue.get(timeout=120))
        return self.updates[-1]

    def end(self):
        while not (self.updates and (self.updates[-1].finish_reason or self.updates[-1].error)):
            self.next()
        return self.updates[-1]

    def tokens(self):
        assert self.end().error is None
        return [update.token for update in self.updates]
