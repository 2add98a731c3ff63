"""Giving slots to waiting sequences, and putting the state that each starts from there."""

from rwkv7.engine.fair_queue import FairQueue
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.preemption import Parking
from rwkv7.engine.sequence import NO_SLOT, Sequence
from rwkv7.engine.step import SchedulerConfig, StateLoad, Step
from rwkv7.states.cache import Direction, StateCache, StateCopy
from rwkv7.states.state_ref import StateKey, StateRef

_MAX_PREEMPTIONS = 8  # in a step, which waits for their copies


class Admission:
    """Fills free slots in the fair order. When none is free, it preempts sequences that have more than their share."""

    def __init__(self, config: SchedulerConfig, cache: StateCache) -> None:
        self._cache, self._tuned_slots = cache, config.tuned_slots
        self.free_slots = list(range(config.max_sequences))[::-1]
        self.waiting: dict[int, Sequence] = {}  # by id, the parked included
        self._queue = FairQueue()
        self._parking = Parking(cache, self._queue, config.parking_slots)
        self._loading: set[Sequence] = set()  # a free slot is kept for each
        self._savers: dict[StateKey, dict[int, Sequence]] = {}  # that were asked to save each state, by id

    def add(self, sequence: Sequence) -> None:
        for state_ref in sequence.saves:
            self._savers.setdefault(state_ref.key, {})[sequence.id] = sequence
        self.waiting[sequence.id] = sequence
        self._queue.enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            self._dequeue(sequence)
            self._parking.discard(sequence)
        else:
            self._release_slot(sequence)
        for state_ref in sequence.requested_saves:
            savers = self._savers.get(state_ref.key, {})
            if savers.pop(sequence.id, None) and not savers:
                del self._savers[state_ref.key]

    def admit(self, step: Step, now: float) -> None:
        if self.waiting and len(self.free_slots) > len(self._loading):
            self._fill_free_slots(step, now)
        for _ in range(_MAX_PREEMPTIONS):
            if not self.waiting or self.free_slots or not self._preempt(step, now):
                break

    def finish_load(self, load: StateLoad, found: StateRef | None) -> None:
        """Cache the state that a load has found, and note which states have no file."""
        sequence = load.sequence
        self._loading.remove(sequence)
        self._cache.return_host_slot(load.slot, found if found in sequence.resumes else None)  # it may be forgotten
        absent = {state_ref for state_ref in load.state_refs if not found or state_ref.position > found.position}
        sequence.resumes = [s._replace(durable=False) if s in absent else s for s in sequence.resumes]

    def _fill_free_slots(self, step: Step, now: float) -> None:
        all_fit = len(self.waiting) + len(self._loading) <= len(self.free_slots)
        for sequence in self.waiting.values() if all_fit else self._queue.in_fair_order():
            if self._is_ready(sequence):
                self._start(sequence, step, now)
                if len(self.free_slots) == len(self._loading):
                    break
        for sequence in step.admitted.values():
            self._dequeue(sequence)

    def _preempt(self, step: Step, now: float) -> bool:
        """Park one sequence and give its slot to one that has a claim to it. False if there is no such pair."""
        for claimant in self._parking.claimants(self._is_ready):
            if victim := self._parking.park_for(claimant, step, now):
                self._release_slot(victim)
                victim.since = now
                self.waiting[victim.id] = victim
                self._queue.enqueue(victim, first=True)
                self._start(claimant, step, now)
                if claimant.slot != NO_SLOT:
                    self._dequeue(claimant)
                return True
        return False

    def _is_ready(self, sequence: Sequence) -> bool:
        """Whether it waits for nothing but a slot. Waiting for a state that is about to be saved beats a prefill."""
        if sequence.blocked or sequence in self._loading:
            return False
        if sequence in self._parking.host_slots:
            return sequence.scheduled == len(sequence.generated)  # the sampler is set up again from its tokens
        for state_ref in reversed(sequence.resumes):
            if state_ref in self._cache:
                break
            if self._will_be_saved(state_ref.key, sequence):
                return False
        return True

    def _will_be_saved(self, key: StateKey, waiter: Sequence) -> bool:
        """Whether an earlier sequence is about to save a state. One in another call's queue may never get to it."""
        for saver in self._savers.get(key, {}).values():
            if saver.id >= waiter.id:
                break
            is_near = saver.slot != NO_SLOT or saver.call == waiter.call or not saver.sampling.max_tokens
            if is_near or waiter.request.offset:  # without its history, it has no choice
                for state_ref in saver.saves:
                    if state_ref.key == key:
                        return True
        return False

    def _start(self, sequence: Sequence, step: Step, now: float) -> None:
        """Put a sequence's state into a free slot, unless it has to be loaded from a file first, or is nowhere."""
        if sequence in self._parking.host_slots:
            self._take_slot(sequence, step, now)
            self._parking.resume(sequence, step)
            return
        cached, on_file = self._best_states(sequence)
        if on_file:
            host_slot = self._cache.take_host_slot()
            if host_slot is not None:
                self._loading.add(sequence)
                step.loads.append(StateLoad(sequence, on_file, host_slot))
        elif cached:
            self._take_slot(sequence, step, now)
            self._cache.restore(cached, sequence.slot, step.copies_before)
            sequence.used_states.append(cached)
            sequence.position = sequence.cached_tokens = cached.position
            sequence.saves = [state_ref for state_ref in sequence.saves if state_ref.position >= cached.position]
        elif sequence.request.offset > _initial_position(sequence):
            sequence.blocked = True  # until this step's update fails it
            step.missing.append(sequence)
        else:
            self._take_slot(sequence, step, now)
            self._set_initial_state(sequence.request.initial or "", sequence.slot, step)

    def _set_initial_state(self, initial: InitialState | str, slot: int, step: Step) -> None:
        if isinstance(initial, InitialState):
            step.uploads[slot] = initial
        elif initial in self._tuned_slots:  # "" is the checkpoint's own state
            step.copies_before.append(StateCopy(Direction.ON_DEVICE, self._tuned_slots[initial], slot))
        else:
            step.cleared.append(slot)

    def _best_states(self, sequence: Sequence) -> tuple[StateRef | None, list[StateRef]]:
        """Return the longest cached state to resume from, and the longer ones that may have a file, shortest first."""
        on_file: list[StateRef] = []
        for state_ref in reversed(sequence.resumes):
            if state_ref in self._cache:
                return state_ref, [longer for longer in on_file if longer.position > state_ref.position]
            if state_ref.durable and self._cache.has_files:
                on_file.insert(0, state_ref)
        return None, on_file

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[sequence.id]
        self._queue.dequeue(sequence)

    def _take_slot(self, sequence: Sequence, step: Step, now: float) -> None:
        sequence.slot, sequence.since = self.free_slots.pop(), now
        self._queue.add_running(sequence)
        step.admitted[sequence.id] = sequence

    def _release_slot(self, sequence: Sequence) -> None:
        self._queue.remove_running(sequence)
        self.free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT


def _initial_position(sequence: Sequence) -> int:
    initial = sequence.request.initial
    return initial.position if isinstance(initial, InitialState) else 0
