"""The scheduler on a pretend device and disk, where a state is simply the list of tokens that it has read."""

from collections import Counter, defaultdict

from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.step import SchedulerConfig, StepOutput
from rwkv7.kernels.sequence_feed import DISCARDED, DRAFTED, SAMPLED
from rwkv7.states.cache import Direction
from rwkv7.states.state_ref import StateRef

PIECES = [bytes([97 + token]) for token in range(8)]
CONFIG = SchedulerConfig(
    max_sequences=4, device_cache_slots=3, host_cache_slots=2, max_step_tokens=16, max_prefills=2, mixed_step_tokens=6
)


def next_token(history):
    return hash(tuple(history)) % len(PIECES)


def state_ref(tokens, group="00", durable=False):
    return StateRef(len(tokens), group, "0a" + "".join(map(str, tokens)), durable)


class PretendDevice:
    def __init__(self, config=CONFIG, lead=1, files=None, model=next_token):
        self.config, self.lead, self.files, self.model = config, lead, files, model
        self.scheduler = Scheduler(config, PIECES, has_files=files is not None, clock=lambda: self.now)
        self.now = 0.0
        self.states, self.host, self.sampled, self.under_way = {}, {}, {}, []
        self.writes, self.loads = [], []  # that the disk has yet to get to
        self.updates = defaultdict(list)
        self.failing = set()
        self.merge = False
        self.discarded = {}  # rows of the last round, by slot
        self.drafts, self.drafter_read = {}, []  # by slot; and each position with the token after it

    def step(self):
        if step := self.scheduler.schedule():
            self.under_way.append((step, self.carry_out(step)))
        while len(self.under_way) > (self.lead if step else 0):
            for update in self.scheduler.update(*self.under_way.pop(0), self.merge):
                self.updates[update.request_id].append(update)
        return step

    def serve_disk(self):
        if self.writes:
            written, slot = self.writes.pop(0)
            self.files[written.group] = (written.key, list(self.host[slot]))
            self.scheduler.cache.finish_write(slot)
        if self.loads:
            load = self.loads.pop(0)
            found = next((s for s in load.state_refs if self.files.get(s.group, [None])[0] == s.key), None)
            if found:
                self.host[load.slot] = list(self.files[found.group][1])
            self.scheduler.admission.finish_load(load, found)

    def finish(self):
        # An empty step may only have waited for the one before.
        while self.step() or self.step() or self.writes or self.loads:
            self.serve_disk()
        assert not self.scheduler.sequences
        assert len(self.scheduler.admission.free_slots) == self.config.max_sequences
        for tier in (self.scheduler.cache.device, self.scheduler.cache.host):
            assert len({*tier.free, *tier.slots.values()}) == len(tier.free) + len(tier.slots) == tier.size

    def carry_out(self, step):
        assert sum(len(feed.tokens) for feed in step.feeds) <= self.config.max_step_tokens
        assert step.is_round or sum(len(feed.tokens) > 1 for feed in step.feeds) <= self.config.max_prefills
        assert not step.is_round or step.token_count <= self.config.speculation.most_rows
        assert len({feed.slot for feed in step.feeds}) == len(step.feeds)
        self.copy(step.copies_before)
        self.states |= {slot: [] for slot in step.cleared}
        self.sampled |= {
            sequence.slot: sequence.generated[-1] for sequence in step.admitted.values() if sequence.generated
        }
        tokens = []
        for slot, position, fed, predict in step.feeds:
            assert len(fed) > 0
            unseen = self.discarded.get(slot, 0) if step.follows_round else 0
            assert position - unseen == len(self.states[slot])
            if step.is_round:
                tokens += self.verify(slot, fed[1:])
                continue
            self.states[slot] += [self.sampled[slot] if token == SAMPLED else token for token in fed]
            if predict:
                tokens.append(self.model(self.states[slot]))
                self.sampled[slot] = tokens[-1]
        if step.is_round:
            slots = [feed.slot for feed in step.feeds for _ in feed.tokens]
            self.discarded = Counter(slot for slot, token in zip(slots, tokens, strict=True) if token == DISCARDED)
        self.draft(step)
        self.copy(step.copies_after)
        self.writes += step.writes
        self.loads += step.loads
        return StepOutput(
            [-1 if sequence.id in self.failing else t for sequence, t in zip(step.sampled, tokens, strict=True)]
        )

    def verify(self, slot, guesses):
        guesses = [self.drafts[slot][depth] if guess == DRAFTED else guess for depth, guess in enumerate(guesses)]
        tokens = []
        while len(tokens) <= len(guesses) and tokens == guesses[: len(tokens)]:
            self.states[slot].append(self.sampled[slot])
            self.sampled[slot] = self.model(self.states[slot])
            self.drafter_read.append((len(self.states[slot]) - 1, self.sampled[slot]))
            tokens.append(self.sampled[slot])
        return tokens + [DISCARDED] * (len(guesses) + 1 - len(tokens))

    def draft(self, step):
        """The drafter guesses that each token is the one that came six before."""
        for feed, position, next_tokens in step.drafter_chunks:
            sampled = self.sampled.get(step.feeds[feed].slot)
            self.drafter_read += enumerate([sampled if token == SAMPLED else token for token in next_tokens], position)
        for slot in (feed.slot for feed in step.feeds if feed.predict):
            self.drafts[slot] = ([0] * 6 + self.states[slot] + [self.sampled[slot]])[-6:][: step.drafts]

    def copy(self, copies):
        for direction, source, target in copies:
            state = list((self.host if direction is Direction.FROM_HOST else self.states)[source])
            (self.host if direction is Direction.TO_HOST else self.states)[target] = state

    def tokens(self, request_id):
        return [
            t for update in self.updates[request_id] for t in (*update.earlier_tokens, update.token) if t is not None
        ]
