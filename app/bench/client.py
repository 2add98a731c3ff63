"""Streaming from a server with a bare socket and a parser: an HTTP library costs more for each event than we do."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpResponseParser

from rwkv7.errors import RequestError


class IncompleteResponse(RequestError):
    """The server refused a request, or its stream ended early."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, "url")
        self.cause = f"status {status}" if status > 200 else "ended early"


class TimedResponse:
    """A streamed response, with the time at which each piece arrived. The HTTP parser calls its `on_` methods."""

    def __init__(self) -> None:
        self.sent = time.perf_counter()
        self.arrivals: list[float] = []
        self.body = bytearray()
        self.complete = False

    def on_body(self, data: bytes) -> None:
        if not data.startswith(b":"):  # a comment, such as a keep-alive, holds no token
            self.arrivals.append(time.perf_counter())
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    def events(self) -> list[Any]:
        return [json.loads(event) for event in re.findall(rb"^data: (\{.*)$", self.body, re.MULTILINE)]


class _Receiver(asyncio.BufferedProtocol):
    """Parses what arrives without waking a task, so that the client's own delays count for less."""

    def __init__(self, reply: TimedResponse) -> None:
        self._reply = reply
        self._buffer = memoryview(bytearray(2**14))
        self.parser = HttpResponseParser(reply)
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self.parser.feed_data(self._buffer[:nbytes])
        except HttpParserError as error:
            self.connection_lost(error)
        if self._reply.complete:
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.ended.done():
            return
        if exc:
            self.ended.set_exception(exc)
        else:
            self.ended.set_result(None)


async def stream(url: str, route: str, fields: Mapping[str, Any], key: str | None = None) -> TimedResponse:
    """Post to a route under /v1, and check that the reply runs to its `max_tokens`."""
    host, port, secure, head = _target(url, route)
    if key is not None:
        if not re.fullmatch(r"[!-~]+", key):
            raise RequestError("An API key is one or more visible ASCII characters, without spaces.", "api_key")
        head += f"Authorization: Bearer {key}\r\n"
    body = json.dumps({**fields, "stream": True, "stream_options": {"include_usage": True}}).encode()
    reply = TimedResponse()
    receiver = _Receiver(reply)
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: receiver, host, port, ssl=secure)
    with closing(transport):
        transport.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        await receiver.ended
    status = receiver.parser.get_status_code()
    if status == 401:
        raise RequestError(f"{url} needs {'another' if key else 'a'} key: give it with --api-key.", "api_key")
    tokens, counted = fields["max_tokens"], re.search(rb'"completion_tokens": ?([0-9]+)', reply.body[-1000:])
    if not counted or int(counted[1]) != tokens:
        ending = reply.body[-200:].decode(errors="replace")
        raise IncompleteResponse(f"{url} did not send {tokens} tokens: status {status}, {ending!r}", status)
    return reply


def _target(url: str, route: str) -> tuple[str, int, bool, str]:
    """The host, the port, whether to use TLS, and the start of the request."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            path, secure = parts.path.rstrip("/").removesuffix("/v1"), parts.scheme == "https"
            head = f"POST {path}/v1/{route} HTTP/1.1\r\nHost: {parts.netloc}\r\n"
            return parts.hostname, parts.port or (443 if secure else 80), secure, head
    except ValueError:
        pass
    raise RequestError(f"{url!r} is not a server's address: write it as http://127.0.0.1:8000.", "url")
