"""Continuous batching: what each step computes, and what its output means for the sequences. It touches no tensor."""

import math
import time
from collections import abc
from functools import partial
from weakref import WeakValueDictionary

from rwkv7.engine.admission import Admission
from rwkv7.engine.messages import EngineRequest, Update
from rwkv7.engine.prefill import ChunkedPrefill
from rwkv7.engine.sequence import NOT_FINITE, Sequence
from rwkv7.engine.speculation.rounds import Rounds
from rwkv7.engine.step import SchedulerConfig, Step, StepOutput
from rwkv7.errors import EngineError, StateMissing
from rwkv7.kernels.sequence_feed import SAMPLED, Feed
from rwkv7.states.cache import StateCache
from rwkv7.states.state_ref import StateKey

_LAST_SAMPLED = (SAMPLED,)
_new_feed = partial(tuple.__new__, Feed)  # skips the Python code of a named tuple's constructor, once for each token


class Scheduler:
    """Schedules a step without knowing the tokens of the one before, so the device never has to wait for the host.

    Steps run in order. So a slot can be handed on, and a saved state looked up, as soon as that is scheduled.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pieces: abc.Sequence[bytes],
        has_files: bool = False,
        clock: abc.Callable[[], float] = time.monotonic,
    ) -> None:
        self._pieces, self._clock = pieces, clock
        cache_slots = range(config.max_sequences, config.max_sequences + config.device_cache_slots)
        self.cache = StateCache(cache_slots, config.host_cache_slots, has_files)
        self.sequences: dict[int, Sequence] = {}  # by id. Each passes from admission to prefill to decoding.
        self.admission = Admission(config, self.cache)
        self.prefill = ChunkedPrefill(config, self.cache)
        self._decoding: dict[int, Sequence] = {}
        self._rounds = Rounds(config.speculation, pieces) if config.speculation else None
        self._file_savers: WeakValueDictionary[str, Sequence] = WeakValueDictionary()  # the latest of each group

    def add(self, request_id: int, request: EngineRequest) -> Sequence:
        sequence = self.sequences[request_id] = Sequence(request_id, request, self._clock())
        for state_ref in sequence.saves:
            if state_ref.durable:
                self._claim_file(state_ref.group, sequence)
        self.admission.add(sequence)
        return sequence

    def remove(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.finished = True
            self._unschedule(sequence)
            self.admission.remove(sequence)

    def schedule(self) -> Step:
        """Return the next step. An empty one means that nothing can be done until something happens."""
        step, rounds = Step(), self._rounds
        if rounds and rounds.under_way and self.admission.waiting:
            return step  # nothing but another round can follow one whose output has not been seen
        self.admission.admit(step, self._clock())
        for sequence in step.parked:
            self._unschedule(sequence)
        for sequence in step.admitted.values():
            (self._decoding if sequence.scheduled else self.prefill.sequences)[sequence.id] = sequence
        decodes = [s for s in self._decoding.values() if s.scheduled < s.sampling.max_tokens and not s.blocked]
        if rounds and not self.prefill.sequences:
            decodes = rounds.schedule(step, decodes, len(self._decoding))
        for sequence in decodes:
            step.feeds.append(_new_feed((sequence.slot, sequence.position, _LAST_SAMPLED, True)))
            sequence.position += 1
        step.sample(decodes)
        for sequence in self.prefill.schedule(step):
            self._decoding[sequence.id] = sequence
        if rounds:
            rounds.schedule_drafter(step, self.prefill.sequences.values(), len(self._decoding))
        step.writes = self.cache.start_writes(step.copies_after)
        return step

    def update(self, step: Step, output: StepOutput, merge: bool = False) -> list[Update]:
        """Give a step's output to its sequences, remove those that end, and return what their callers are told."""
        updates = [self.fail(s, StateMissing("the state to resume from is not cached")) for s in step.missing]
        for (sequence, *_), scores in zip(step.scored, output.prompt_logprobs, strict=True):
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += scores
            if not (sequence.finished or all(math.isfinite(score.logprob) for score in scores)):
                updates.append(self._fail_not_finite(sequence))
        for (sequence, *_), tensors in zip(step.readouts, output.tensors, strict=True):
            if not sequence.finished:
                updates.append(Update(sequence.id, None, "", tensors=tensors))
        for sequence in step.prefill_only:
            if not sequence.finished:
                cached, scored = sequence.cached_tokens, sequence.prompt_logprobs
                updates.append(Update(sequence.id, None, "", "length", cached, prompt_logprobs=scored))
        if self._rounds and step.is_round:
            updates += self._rounds.update(step, output, self._fail_not_finite)
        else:
            updates += self._append_tokens(step, output, merge)
        for update in updates:
            if update.finish_reason:
                self.remove(update.request_id)
        return updates

    def guesses_to_mask(self, sequence: Sequence) -> list[int]:
        """Return the guesses that a sequence with a grammar may bring to a round, once they have their masks."""
        if not self._rounds or sequence.id not in self._decoding:
            return []
        return self._rounds.guesses_to_mask(sequence, len(self._decoding))

    def fail(self, sequence: Sequence, error: Exception) -> Update:
        self.remove(sequence.id)
        return Update(sequence.id, None, "", error=error)

    def forget(self, group: str) -> None:
        """Drop a group's cached states, and keep every sequence from restoring or saving one."""
        self.cache.forget(group)
        for sequence in self.sequences.values():
            sequence.resumes = [state_ref for state_ref in sequence.resumes if state_ref.group != group]
            sequence.saves = [state_ref for state_ref in sequence.saves if state_ref.group != group]

    def keep_only_saves(self) -> None:
        """Remove all but the prefills that lead to a file, by their own state or by one that resumes from it."""
        needed: set[StateKey] = set()
        for _, sequence in sorted(self.sequences.items(), reverse=True):  # each waits only for earlier ones
            leads_to_file = self.cache.has_files and any(s.durable or s.key in needed for s in sequence.saves)
            if leads_to_file and not sequence.sampling.max_tokens:
                needed.update(state_ref.key for state_ref in sequence.resumes)
            else:
                self.remove(sequence.id)

    def _append_tokens(self, step: Step, output: StepOutput, merge: bool) -> list[Update]:
        logprobs, updates = dict(zip(step.logprob_rows, output.logprobs, strict=True)), []
        for row, (sequence, token) in enumerate(zip(step.sampled, output.tokens, strict=True)):
            if sequence.finished:
                continue
            if token < 0:
                updates.append(self._fail_not_finite(sequence))
            elif update := sequence.append_token(token, self._pieces, logprobs.get(row), merge):
                updates.append(update)
        return updates

    def _claim_file(self, group: str, sequence: Sequence) -> None:
        """Keep an earlier sequence from writing the group's file. It may finish later, and replace a newer state."""
        earlier = self._file_savers.get(group, sequence)
        if earlier is not sequence:
            earlier.saves = [s._replace(durable=False) if s.group == group else s for s in earlier.saves]
        self._file_savers[group] = sequence

    def _unschedule(self, sequence: Sequence) -> None:
        self.prefill.sequences.pop(sequence.id, None)
        self._decoding.pop(sequence.id, None)
        if self._rounds:
            self._rounds.forget(sequence)

    def _fail_not_finite(self, sequence: Sequence) -> Update:
        for state_ref in sequence.used_states:
            self.cache.discard(state_ref.key)
        return self.fail(sequence, EngineError(NOT_FINITE))
