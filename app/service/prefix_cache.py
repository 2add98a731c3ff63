"""Resuming requests that name no session, from states that earlier prompts left along the way.

A state is named by the exact tokens that it has read, so a wrong guess at what is worth keeping costs only time.
"""

from collections.abc import Sequence

from rwkv7.copying import replace
from rwkv7.engine.messages import EngineRequest
from rwkv7.states.names import names_along, prefix_group
from rwkv7.states.state_ref import StateRef

# Each save ends a step of the prefill early and copies a state, so it has to spare at least this many tokens.
MIN_SAVING = 16
# Prompts that share a document differ near their ends, but nobody says how near. So two multiples of each stride are
# saved: the last that is a margin from the end, and the last that is a whole stride from it.
_STRIDES = (256, 1024, 4096, 16384)
_MARGIN = 64
_LOOKBACK = 32  # boundaries, and multiples of each stride, to look for


class PrefixStates:
    """The states along one prompt. `boundaries` run from the end of its system text to the end of its last message."""

    def __init__(self, owner: str, starting_name: str, token_ids: Sequence[int], boundaries: Sequence[int]) -> None:
        self._owner = owner
        self._starting_name = starting_name
        self._token_ids = token_ids
        self._boundaries = boundaries

    def attach(
        self, request: EngineRequest, *, cache: bool, share_end: bool = False, save_turn: bool = True
    ) -> tuple[EngineRequest, EngineRequest]:
        """Return the request with states to look for and to save, and a copy for the prompt's other choices.

        With `share_end`, the first saves the state before its last token for those, and for its own follow-ups.
        `save_turn` is about the state at the end of the last message.
        """
        saved = self._positions_to_save(save_turn) if cache else set()
        sought = self._positions_to_seek() | saved if cache else set()
        length = len(self._token_ids)
        shared = {length - 1} if share_end and length > MIN_SAVING else set()
        state_refs = self._state_refs(sought | shared)

        def at(positions: set[int]) -> tuple[StateRef, ...]:
            return tuple(state_refs[position] for position in sorted(positions))

        first = replace(request, resume=at(sought), save=at(saved | shared))
        return first, replace(request, resume=at(shared)) if shared else request

    def at(self, positions: set[int]) -> tuple[StateRef, ...]:
        return tuple(self._state_refs(positions).values())

    def _positions_to_seek(self) -> set[int]:
        positions = {*self._boundaries[:1], *self._boundaries[-_LOOKBACK:]}
        for stride in _STRIDES:
            positions.update(range(stride, len(self._token_ids), stride)[-_LOOKBACK:])
        return {position for position in positions if position >= MIN_SAVING}

    def _positions_to_save(self, save_turn: bool) -> set[int]:
        # The first boundary serves other chats with this system text. The last but one serves an edit, or a next turn
        # that lacks this message's thinking suffix. The last serves a regenerate, and any other next turn.
        positions: set[int] = set()
        latest = self._boundaries[-2:] if save_turn else self._boundaries[-2:-1]
        for boundary in (*self._boundaries[:1], *latest):
            if boundary - max(positions, default=0) >= MIN_SAVING:
                positions.add(boundary)
        for stride in _STRIDES:
            for distance in (_MARGIN, stride):
                positions.update(range(stride, len(self._token_ids) - distance + 1, stride)[-1:])
        return positions

    def _state_refs(self, positions: set[int]) -> dict[int, StateRef]:
        if not positions:
            return {}
        ends, group = sorted(positions), prefix_group(self._owner)
        names = names_along(self._starting_name, self._token_ids, ends)
        return {end: StateRef(end, group, name) for end, name in zip(ends, names, strict=True)}
