"""Resuming requests that name no session, from states that earlier prompts left along the way.

A state is named by the exact tokens that it has read, so a wrong guess at what is worth keeping costs only time.
"""

import dataclasses
from collections.abc import Sequence

from rwkv7.engine.messages import EngineRequest
from rwkv7.sampling_params import Sampling
from rwkv7.states.names import names_along, prefix_group
from rwkv7.states.snapshot import Snapshot

# Each save ends a step of the prefill early and copies a state, so it has to spare at least this many tokens.
_WORTH = 16
# Prompts that share a document differ near their ends, but nobody says how near. So two multiples of each stride are
# saved: the last that is a margin from the end, and the last that is a whole stride from it.
_STRIDES = (256, 1024, 4096, 16384)
_MARGIN = 64
_LOOKBACK = 32  # boundaries, and multiples of each stride, to look for


class Prefixes:
    """The states along one prompt. `boundaries` run from the end of its system text to the start of its cue."""

    def __init__(self, owner: str, starting_name: str, prompt: Sequence[int], boundaries: Sequence[int]) -> None:
        self._owner = owner
        self._starting_name = starting_name
        self._prompt = prompt
        self._boundaries = boundaries

    def requests(
        self, samplings: Sequence[Sampling], initial: str | None, *, cached: bool, has_follow_ups: bool
    ) -> list[EngineRequest]:
        """One for each sampling. The others, and follow-ups, start from the first's state even with no cache."""
        sought, saved = self._positions() if cached else (set(), set())
        read_again = len(samplings) > 1 or (has_follow_ups and not cached)
        # Each has to read a token to predict the next.
        shared = {len(self._prompt) - 1} if read_again and len(self._prompt) > _WORTH else set()
        snapshots = self._snapshots(sought | shared)

        def at(positions: set[int]) -> tuple[Snapshot, ...]:
            return tuple(snapshots[position] for position in sorted(positions))

        first = EngineRequest(self._prompt, samplings[0], resume=at(sought), save=at(saved | shared), initial=initial)
        return [first] + [
            dataclasses.replace(first, sampling=each, resume=at(shared), save=()) for each in samplings[1:]
        ]

    def _positions(self) -> tuple[set[int], set[int]]:
        """Where to look for a state, and where to leave one."""
        boundaries, length = self._boundaries, len(self._prompt)
        sought = {*boundaries[:1], *boundaries[-_LOOKBACK:]}
        # For other chats with this system text; for an edit, or a next turn that lacks this message's thinking
        # suffix; and for a regenerate or any other next turn.
        saved: set[int] = set()
        for position in (*boundaries[:1], *boundaries[-2:]):
            if position - max(saved, default=0) >= _WORTH:
                saved.add(position)
        for stride in _STRIDES:
            sought.update(range(stride, length, stride)[-_LOOKBACK:])
            for distance in (_MARGIN, stride):
                saved.update(range(stride, length - distance + 1, stride)[-1:])
        return {position for position in sought if position >= _WORTH} | saved, saved

    def _snapshots(self, positions: set[int]) -> dict[int, Snapshot]:
        if not positions:
            return {}
        ends, group = sorted(positions), prefix_group(self._owner)
        names = names_along(self._starting_name, self._prompt, ends)
        return {end: Snapshot(end, group, name) for end, name in zip(ends, names, strict=True)}
