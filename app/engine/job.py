"""One request's way through the engine."""

from array import array
from collections import deque
from collections.abc import Sequence

from rwkv7.engine.messages import END_OF_TEXT, FinishReason, Request, Update
from rwkv7.engine.state_cache import Prefix, name_prefixes
from rwkv7.engine.text import TextStream

NOT_FINITE = "the model's output is not finite: its weights may be damaged, or need dtype float32"


class Job:
    """`position` and `launched` count what has been sent to the device, which may be a step ahead of `received`."""

    def __init__(self, request_id: int, request: Request) -> None:
        self.id = request_id
        self.prompt = array("i", request.prompt)
        self.sampling = sampling = request.sampling
        # Logits come from reading a token, so a job that generates must read at least its last one.
        readable = len(self.prompt) - bool(sampling.max_tokens)
        prefixes = name_prefixes(self.prompt, request.resume_at + request.save_at)
        self.resumes = [p for p in prefixes if p.length in request.resume_at and 0 < p.length <= readable]
        self.saves = deque(p for p in prefixes if p.length in request.save_at and 0 < p.length <= len(self.prompt))
        self.touched: list[Prefix] = []  # cached states that it read or wrote

        self.slot = -1
        self.cached = 0
        self.position = 0
        self.launched = 0
        self.received = 0
        self.ended = False
        self._stop_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else (END_OF_TEXT,))}
        self._text = TextStream(sampling.stop)

    @property
    def unread(self) -> int:
        return len(self.prompt) - self.position

    def receive(self, token: int, pieces: Sequence[bytes]) -> Update:
        self.received += 1
        stop_token, last = token in self._stop_tokens, self.received == self.sampling.max_tokens
        text = self._text.add(b"" if stop_token else pieces[token], last or stop_token)
        if stop_token or self._text.stopped:
            return self.finish("stop", token, text)
        return self.finish("length", token, text) if last else Update(self.id, token, text, None, self.cached)

    def finish(self, reason: FinishReason, token: int | None = None, text: str = "") -> Update:
        return Update(self.id, token, text, reason, self.cached)

    def fail(self) -> Update:
        return Update(self.id, None, "", error=NOT_FINITE)
