"""Streamed, sampled completions from a running server.

The client is a bare socket and a parser, because an HTTP library costs more for each event than the server does.
"""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from statistics import median
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpResponseParser

from rwkv7.bench.cases import Case, Result
from rwkv7.bench.generate import ROUNDS, random_prompt, sampled
from rwkv7.engine.errors import RequestError


class _Response:
    """Takes the parser's callbacks."""

    def __init__(self) -> None:
        self.sent = time.perf_counter()
        self.arrivals: list[float] = []
        self.body = bytearray()
        self.complete = False

    def on_body(self, data: bytes) -> None:
        self.arrivals.append(time.perf_counter())
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


def time_server(url: str, cases: Sequence[Case], prompt_tokens: int, long_prompt: int | None) -> list[Result]:
    try:
        return [asyncio.run(_time(url, case, prompt_tokens, long_prompt)) for case in cases]
    except (OSError, HttpParserError) as error:
        raise RequestError(f"Cannot get a completion from {url} ({error}): is a server running there?", "url") from None


async def _time(url: str, case: Case, prompt_tokens: int, long_prompt: int | None) -> Result:
    """Each stream sends its next request when the last has ended."""

    async def stream() -> list[_Response]:
        return [await _complete(url, _body(prompt_tokens, case.tokens), case.tokens) for _ in range(ROUNDS)]

    await _complete(url, _body(prompt_tokens, 1), 1)  # fails early if the server is not there
    long_body = _body(long_prompt, 1) if long_prompt else None
    start = time.perf_counter()
    streams = asyncio.gather(*(stream() for _ in range(case.sequences)))
    beside = asyncio.create_task(_complete(url, long_body, 1)) if long_body else None
    responses = [response for rounds in await streams for response in rounds]
    seconds = (time.perf_counter() - start) / ROUNDS
    if beside:
        await beside
    pauses = [later - earlier for response in responses for earlier, later in pairwise(response.arrivals)]
    first = median(response.arrivals[0] - response.sent for response in responses)
    return Result(case, seconds, first_token_ms=1000 * first, longest_pause_ms=1000 * max(pauses, default=0))


def _body(prompt_tokens: int, tokens: int) -> bytes:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"prompt": random_prompt(prompt_tokens)} | sampled(tokens) | streamed).encode()


async def _complete(url: str, body: bytes, tokens: int) -> _Response:
    host, port, secure, head = _target(url)
    response = _Response()
    parser = HttpResponseParser(response)
    reader, writer = await asyncio.open_connection(host, port, ssl=secure)
    with closing(writer):
        writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        while not response.complete and (data := await reader.read(2**16)):
            parser.feed_data(data)
    counted = re.search(rb'"completion_tokens": ?([0-9]+)', response.body[-1000:])
    if not counted or int(counted[1]) != tokens:
        ending = response.body[-200:].decode(errors="replace")
        raise RequestError(f"{url} did not send {tokens} tokens: status {parser.get_status_code()}, {ending!r}", "url")
    return response


def _target(url: str) -> tuple[str, int, bool, str]:
    """The host, the port, whether to use TLS, and the start of the request."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            path, secure = parts.path.rstrip("/").removesuffix("/v1"), parts.scheme == "https"
            head = f"POST {path}/v1/completions HTTP/1.1\r\nHost: {parts.netloc}\r\n"
            return parts.hostname, parts.port or (443 if secure else 80), secure, head
    except ValueError:
        pass
    raise RequestError(f"{url!r} is not a server's address: write it as http://127.0.0.1:8000.", "url")
