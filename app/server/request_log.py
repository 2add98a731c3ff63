"""A line for each request, in logfmt. It has no text of a prompt or a reply, no query and no key."""

import contextlib
import io
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as quote

from rwkv7.server.request_record import RequestRecord

_INTERVAL_SECONDS = 0.2
_MOST_WAITING = 50_000
_CLOSING_SECONDS = 2
_STANDARD_ERROR = 2


class RequestLog:
    """Writes lines in batches on a thread, so a request pays for no system call, and never waits for a full pipe.

    It does without `logging`, whose lock it would hold while it waits. If nobody reads, the oldest lines are lost.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: deque[str] = deque(maxlen=_MOST_WAITING)
        self._second, self._stamp = 0, ""
        self._closing = False
        self._hurry = threading.Event()
        self._writer = threading.Thread(target=self._write, name="rwkv7-log", daemon=True)
        self._writer.start()

    def add(self, record: RequestRecord) -> None:
        scope = record.scope
        line = (
            f"time={self._now()} id={record.id.decode()} owner={record.owner or '-'} method={scope['method']} "
            f"path={quote(scope['path'][:200])} status={record.status} ms={record.seconds * 1000:.1f}"
        )
        if record.replies:
            line += (
                f" prompt_tokens={record.prompt_tokens} cached_tokens={record.cached_tokens}"
                f" completion_tokens={record.completion_tokens}"
            )
        if record.first_token_seconds is not None:
            line += f" first_token_ms={record.first_token_seconds * 1000:.1f}"
        self._lines.append(f"{line} error={record.error}\n" if record.error else f"{line}\n")

    def add_text(self, text: str) -> None:
        self._lines.append(text)
        self._hurry.set()

    def close(self) -> None:
        self._closing = True
        self._hurry.set()
        self._writer.join(_CLOSING_SECONDS)

    def _now(self) -> str:
        second = int(time.time())
        if second != self._second:
            self._second, self._stamp = second, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
        return self._stamp

    def _write(self) -> None:
        last = False
        while not last:
            self._hurry.wait(_INTERVAL_SECONDS)
            self._hurry.clear()
            last = self._closing
            data = "".join([self._lines.popleft() for _ in range(len(self._lines))]).encode(errors="replace")
            with contextlib.suppress(OSError):  # a full disk or a closed pipe is no reason to stop serving
                while data:
                    data = data[os.write(self._descriptor, data) :]


class _LogStream(io.StringIO):
    def __init__(self, log: RequestLog) -> None:
        super().__init__()
        self._log = log

    def write(self, text: str) -> int:
        self._log.add_text(text)
        return len(text)


@contextlib.contextmanager
def on_standard_error() -> Iterator[RequestLog]:
    """Log requests to standard error, and send all other messages the same way, or a full pipe would hang them."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(RequestLog(_STANDARD_ERROR)))
        notices = stack.enter_context(contextlib.redirect_stderr(_LogStream(log)))  # for other packages' messages
        for handler in logging.getLogger("rwkv7").handlers:
            if type(handler) is logging.StreamHandler:
                stack.callback(handler.setStream, handler.setStream(notices))
        yield log
