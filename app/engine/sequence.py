"""A request inside the engine: how far it has come, and the updates that its tokens make."""

import random
from array import array
from collections import abc
from functools import lru_cache, partial

from rwkv7.engine.detokenizer import Detokenizer
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.messages import EngineRequest, FinishReason, Logprobs, Update
from rwkv7.states.state_ref import StateRef
from rwkv7.weights.tokenizer import END_OF_TEXT

NOT_FINITE = "the model's output is not finite: its weights may be damaged, or need dtype float32"
NO_SLOT = -1

_seeds = random.Random()  # not the module's own, which a program may seed
_new_update = partial(tuple.__new__, Update)  # skips the Python code of a named tuple's constructor


class Sequence:
    """`position` and `scheduled` count what has been sent to the device, which may be a step ahead of `generated`."""

    def __init__(self, request_id: int, request: EngineRequest, now: float = 0) -> None:
        self.id = request_id
        self.request = request
        self.owner = request.owner
        self.call = object() if request.call is None else request.call
        self.sampling = sampling = request.sampling
        self.seed = _seeds.getrandbits(64) if sampling.seed is None else int(sampling.seed)
        self.prompt_end = end = request.offset + len(request.prompt) + len(request.continuation[1:])
        self.scored_from = _first_scoring_position(request)
        # Logits come from reading a token, so a sequence that needs them cannot resume from its last one.
        resumable = end - bool(sampling.max_tokens or request.readout)
        if self.scored_from is not None:
            resumable = min(resumable, self.scored_from)
        origin = _origin(request)
        self.resumes = origin + _between(request.resume, request.offset, resumable)
        self.saves = origin + _between(request.save, request.offset, end)  # those that are still to come
        self.requested_saves = tuple(self.saves)
        self.used_states: list[StateRef] = []  # restored or saved

        self.slot = NO_SLOT
        self.since = now  # when it last got a slot, or began to wait for one
        self.position = request.offset
        self.cached_tokens = 0
        self.scheduled = 0  # tokens to generate
        self.generated = array("I")
        self.finished = False
        self.blocked = sampling.grammar is not None  # it sits out steps, as while its next mask is being made
        self.mask: bytes | None = None  # a bit for each token that its grammar allows next
        self.masked_guesses: abc.Sequence[tuple[int, bytes]] = ()  # what may come next, each with the mask after it
        self.prompt_logprobs: list[Logprobs] | None = None if self.scored_from is None else []
        stops_at_end = not sampling.ignore_eos or sampling.grammar is not None
        self.stop_tokens = _stop_tokens(tuple(sampling.stop_token_ids), stops_at_end)

        self._detokenizer = Detokenizer()
        self._can_merge = request.merge_updates and sampling.logprobs is None and sampling.grammar is None
        self._unsent_tokens: list[int] = []
        self._unsent_text = ""
        self._owes_text = True  # its last update had none, so the client's pause goes on

    @property
    def prefill_left(self) -> int:
        return self.prompt_end - self.position

    def prompt_tokens(self, start: int, end: int) -> abc.Sequence[int]:
        prompt, continuation = self.request.prompt, self.request.continuation
        start, end = start - self.request.offset, end - self.request.offset
        if not continuation or end <= len(prompt):
            return prompt[start:end]
        return [*prompt[start:], *continuation[max(start - len(prompt), 0) : end - len(prompt)]]

    def append_token(
        self, token: int, pieces: abc.Sequence[bytes], logprobs: Logprobs | None, merge: bool
    ) -> Update | None:
        """Take a sampled token and return its update. With `merge`, it may be kept for a later one."""
        sampling, detokenizer = self.sampling, self._detokenizer
        count = len(self.generated)
        self.generated.append(token)
        if count == sampling.min_tokens:
            detokenizer.stops = sampling.stop
        reason: FinishReason | None = "length" if count + 1 == sampling.max_tokens else None
        if token in self.stop_tokens:
            reason = "stop"
            text = self._unsent_text + detokenizer.add(b"", True)
        else:
            text = self._unsent_text + detokenizer.add(pieces[token], reason is not None)
        if detokenizer.stopped:
            reason = "stop"
        if merge and self._can_merge and not (reason or self._owes_text):
            self._unsent_tokens.append(token)
            self._unsent_text = text
            return None
        earlier, self._unsent_tokens, self._unsent_text = self._unsent_tokens, [], ""
        self._owes_text = not text
        prompt_logprobs = None if count else self.prompt_logprobs
        cached = self.cached_tokens
        return _new_update((self.id, token, text, reason, cached, None, logprobs, prompt_logprobs, earlier, None, None))


def _first_scoring_position(request: EngineRequest) -> int | None:
    """Return the position of the first token whose logits score the one after it, if there is any."""
    end = request.offset + len(request.prompt)
    if request.score_prompt:
        return 0
    if request.score_last:
        return max(end - request.score_last - 1, 0)
    return end if request.continuation else None


def _origin(request: EngineRequest) -> list[StateRef]:
    """Name an initial state that is worth caching, so that it crosses to the device only once."""
    initial = request.initial
    return [initial.state_ref] if isinstance(initial, InitialState) and initial.digest and not request.offset else []


@lru_cache(1)
def _stop_tokens(given: tuple[int, ...], stops_at_end: bool) -> frozenset[int]:
    """The choices of a call arrive together and share the set. One for each could take half a gigabyte."""
    return frozenset((*given, END_OF_TEXT) if stops_at_end else given)


def _between(state_refs: tuple[StateRef, ...], first: int, last: int) -> list[StateRef]:
    return sorted([s for s in state_refs if first <= s.position <= last and s.position > 0]) if state_refs else []
