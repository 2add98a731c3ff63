"""One request and its response, as the log and the metrics see them."""

import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Message, Scope, Send

from rwkv7.chat.reply import Reply

_IN_SCOPE = "rwkv7.exchange"
CLIENT_LEFT = 499  # nginx's status for a request that was given up before its response began


class Exchange:
    """Whatever handles the request notes here what became of it."""

    owner: str | None = None  # None on an open route, and until a key is accepted
    status = CLIENT_LEFT
    error: str | None = None  # a code, and never a message, which may quote the request
    replies: Sequence[Reply] = ()
    n = 1  # replies for each prompt
    first_token_seconds: float | None = None  # of a stream

    # For giving back what a large body holds. Each is called once.
    on_prepared: Callable[[], None] | None = None  # when its generation is ready to start, or its response is
    on_end: Callable[[], None] | None = None

    # Known after `end`.
    seconds = 0.0
    prompt_tokens = cached_tokens = completion_tokens = 0

    def __init__(self, scope: Scope, request_id: bytes, send: Send) -> None:
        scope[_IN_SCOPE] = self
        self.scope = scope
        self.id = request_id
        # Every layer between a route and the server wraps `send` to look at a response's head. Events go past them.
        self.send_body = send
        self._started = time.perf_counter()

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope[_IN_SCOPE]
        return exchange

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.note_prepared()
            self.status = message["status"]
            message["headers"] = headers = [*message["headers"], (b"x-request-id", self.id)]
            if self.scope["path"].startswith("/v1/messages"):
                headers.append((b"request-id", self.id))  # where Anthropic's clients look
        return self.send_body(message)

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
