"""The scheduler on a pretend device and disk, where a state is simply the list of tokens that it has read."""

from collections import defaultdict

from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.step import Limits, Outcome
from rwkv7.kernels.feed import SAMPLED
from rwkv7.states.cache import Route
from rwkv7.states.snapshot import Snapshot

PIECES = [bytes([97 + token]) for token in range(8)]
LIMITS = Limits(sequences=4, cached=3, host=2, rows=16, prompts=2, slice=6)


def next_token(history):
    return hash(tuple(history)) % len(PIECES)


def snapshot(tokens, group="00", durable=False):
    return Snapshot(len(tokens), group, "0a" + "".join(map(str, tokens)), durable)


class Rig:
    def __init__(self, limits=LIMITS, lead=1, files=None):
        self.limits, self.lead, self.files = limits, lead, files
        self.scheduler = Scheduler(limits, PIECES, has_files=files is not None, clock=lambda: self.now)
        self.now = 0.0
        self.states, self.host, self.sampled, self.under_way = {}, {}, {}, []
        self.writes, self.searches = [], []  # that the disk has yet to get to
        self.updates = defaultdict(list)
        self.failing = set()
        self.merge = False

    def step(self):
        if step := self.scheduler.plan():
            self.under_way.append((step, self.carry_out(step)))
        while len(self.under_way) > (self.lead if step else 0):
            for update in self.scheduler.complete(*self.under_way.pop(0), self.merge):
                self.updates[update.request_id].append(update)
        return step

    def serve_disk(self):
        if self.writes:
            written, slot = self.writes.pop(0)
            self.files[written.group] = (written.key, list(self.host[slot]))
            self.scheduler.cache.finish_write(slot)
        if self.searches:
            search = self.searches.pop(0)
            found = next((s for s in search.snapshots if self.files.get(s.group, [None])[0] == s.key), None)
            if found:
                self.host[search.slot] = list(self.files[found.group][1])
            self.scheduler.finish_search(search, found)

    def finish(self):
        while self.step() or self.writes or self.searches:
            self.serve_disk()
        assert not self.scheduler.jobs
        assert self.scheduler.free_slots == self.limits.sequences
        for tier in (self.scheduler.cache.device, self.scheduler.cache.host):
            assert len({*tier.free, *tier.slots.values()}) == len(tier.free) + len(tier.slots) == tier.size

    def carry_out(self, step):
        assert sum(len(feed.tokens) for feed in step.feeds) <= self.limits.rows
        assert sum(len(feed.tokens) > 1 for feed in step.feeds) <= self.limits.prompts
        assert len({feed.slot for feed in step.feeds}) == len(step.feeds)
        self.move(step.restored)
        self.states |= {slot: [] for slot in step.cleared}
        self.sampled |= {job.slot: job.generated[-1] for job in step.started if job.generated}
        tokens = []
        for slot, position, fed, predict in step.feeds:
            assert len(fed) > 0
            assert position == len(self.states[slot])
            self.states[slot] += [self.sampled[slot] if token == SAMPLED else token for token in fed]
            if predict:
                tokens.append(next_token(self.states[slot]))
                self.sampled[slot] = tokens[-1]
        self.move(step.saved)
        self.writes += step.writes
        self.searches += step.searches
        return Outcome([-1 if job.id in self.failing else t for job, t in zip(step.predicting, tokens, strict=True)])

    def move(self, moves):
        for route, source, target in moves:
            state = list((self.host if route is Route.FROM_HOST else self.states)[source])
            (self.host if route is Route.TO_HOST else self.states)[target] = state

    def tokens(self, request_id):
        return [t for update in self.updates[request_id] for t in (*update.earlier, update.token) if t is not None]
