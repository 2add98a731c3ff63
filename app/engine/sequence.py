"""One request's way through the engine."""

import secrets
from array import array
from collections import deque
from collections.abc import Hashable, Sequence

from rwkv7.engine.detokenizer import Detokenizer
from rwkv7.engine.messages import END_OF_TEXT, EngineRequest, FinishReason, Logprobs, Update
from rwkv7.states.snapshot import Snapshot

NOT_FINITE = "the model's output is not finite: its weights may be damaged, or need dtype float32"


class Job:
    """`position` and `launched` count what has been sent to the device, which may be a step ahead of `generated`."""

    def __init__(self, request_id: int, request: EngineRequest) -> None:
        self.id = request_id
        self.owner = request.owner
        self.call: Hashable = ("alone", request_id) if request.call is None else request.call
        self.sampling = sampling = request.sampling
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        self.initial = request.initial
        self.prompt = request.prompt  # not copied: the choices of a call share it
        self.offset, self.end = request.offset, request.offset + len(request.prompt)
        # Logits come from reading a token, so a job that generates must read at least its last one.
        resumable = 0 if request.score_prompt else self.end - request.score_last - bool(sampling.max_tokens)
        self.resumes = sorted(s for s in request.resume if max(self.offset, 1) <= s.position <= resumable)
        self.saves = deque(sorted(s for s in request.save if max(self.offset, 1) <= s.position <= self.end))
        self.promised = {snapshot.key for snapshot in self.saves}
        self.touched: list[Snapshot] = []  # cached states that it read or wrote
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt or request.score_last else None

        self.slot = -1
        self.since = 0.0  # when it last got a slot, or began to wait for one
        self.cached = 0
        self.position = self.offset
        self.launched = 0
        self.generated = array("I")
        self.ended = False
        self.held = sampling.grammar is not None  # it sits out steps while a side thread works for it
        self.mask: bytes | None = None  # a bit for each token that its grammar allows next
        self.stop_tokens = set(sampling.stop_token_ids)
        if not sampling.ignore_eos or sampling.grammar is not None:
            self.stop_tokens.add(END_OF_TEXT)
        self._text = Detokenizer()
        self._merges = request.merge and sampling.logprobs is None and sampling.grammar is None
        self._untold_tokens: list[int] = []
        self._untold_text = ""
        self._owes_text = True  # its last update had none, so the client's pause goes on

    @property
    def unread(self) -> int:
        return self.end - self.position

    @property
    def readable(self) -> int:
        """The most that one step can read: a state is saved only between steps."""
        return next((s.position for s in self.saves if s.position > self.position), self.end) - self.position

    @property
    def can_be_parked(self) -> bool:
        """False for one that is about to end anyway, or that only waits for room to save its state."""
        return self.unread > 0 or 0 < self.launched < self.sampling.max_tokens

    def tokens(self, start: int, end: int) -> Sequence[int]:
        return self.prompt[start - self.offset : end - self.offset]

    def forget(self, group: str) -> None:
        self.resumes = [snapshot for snapshot in self.resumes if snapshot.group != group]
        self.saves = deque(snapshot for snapshot in self.saves if snapshot.group != group)

    def give_way(self, group: str) -> None:
        """A later job saves the group's durable state. It may finish first, and this one must not replace it."""
        if any(snapshot.group == group for snapshot in self.saves):
            self.saves = deque(s._replace(durable=False) if s.group == group else s for s in self.saves)

    def receive(self, token: int, pieces: Sequence[bytes], logprobs: Logprobs | None, merge: bool) -> Update | None:
        """With `merge` the token may be left for a later update, unless it is the last or text is owed."""
        count = len(self.generated)
        self.generated.append(token)
        if count == self.sampling.min_tokens:
            self._text.stops = self.sampling.stop
        stop_token, last = token in self.stop_tokens, count + 1 == self.sampling.max_tokens
        text = self._untold_text + self._text.add(b"" if stop_token else pieces[token], last or stop_token)
        reason: FinishReason | None = "stop" if stop_token or self._text.stopped else "length" if last else None
        if merge and self._merges and not (reason or self._owes_text):
            self._untold_tokens.append(token)
            self._untold_text = text
            return None
        earlier, self._untold_tokens, self._untold_text = self._untold_tokens, [], ""
        self._owes_text = not text
        scored = None if count else self.prompt_logprobs
        return Update(self.id, token, text, reason, self.cached, None, logprobs, scored, earlier)

    def finish_reading(self) -> Update:
        return Update(self.id, None, "", "length", self.cached, prompt_logprobs=self.prompt_logprobs)

    def fail(self, error: Exception) -> Update:
        return Update(self.id, None, "", error=error)
