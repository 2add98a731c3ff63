"""What became of one request, for the log and the metrics."""

import time
from collections.abc import Callable, Sequence

from starlette.types import Scope, Send

from rwkv7.chat.reply import Reply
from rwkv7.server.errors import CLIENT_LEFT

_IN_SCOPE = "rwkv7.record"


class RequestRecord:
    """The middleware makes one for each request, and whatever handles the request fills it in."""

    owner: str | None = None  # None on an open route, and until a key is accepted
    status = CLIENT_LEFT
    error: str | None = None  # a code, and never a message, which may quote the request
    replies: Sequence[Reply] = ()
    n = 1  # replies for each prompt
    first_token_seconds: float | None = None  # of a stream

    # These give back what a large body holds. Each is called once.
    on_prepared: Callable[[], None] | None = None  # when its generation is ready to start, or its response is
    on_end: Callable[[], None] | None = None

    # Known after `end`.
    seconds = 0.0
    prompt_tokens = cached_tokens = completion_tokens = 0

    def __init__(self, scope: Scope, request_id: bytes, send: Send) -> None:
        scope[_IN_SCOPE] = self
        self.scope = scope
        self.id = request_id
        self.send_directly = send  # past the layers that wrap `send` to look at a response's head
        self._started = time.perf_counter()

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope[_IN_SCOPE]
        return record

    def note_prepared(self) -> None:
        if self.on_prepared:
            self.on_prepared()
            self.on_prepared = None

    def note_first_token(self) -> None:
        self.first_token_seconds = time.perf_counter() - self._started

    def end(self) -> None:
        self.note_prepared()
        if self.on_end:
            self.on_end()
        self.seconds = time.perf_counter() - self._started
        del self.scope[_IN_SCOPE]  # or the replies would stay in a cycle until the next collection
        for reply in self.replies:
            self.completion_tokens += len(reply.token_ids)
            if reply.index % self.n == 0 and (reply.token_ids or reply.finish_reason):  # its prompt has been read
                self.prompt_tokens += reply.prompt_tokens
                self.cached_tokens += reply.cached_tokens
