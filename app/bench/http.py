"""Streamed, sampled completions from a running server."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from httptools import HttpParserError

from rwkv7.bench.cases import Case, LongPrompt, Result
from rwkv7.bench.client import TimedResponse, stream
from rwkv7.bench.generate import ROUNDS, random_prompt, sampled
from rwkv7.errors import RequestError
from rwkv7.server.process_limits import many_streams


def time_server(
    url: str, cases: Sequence[Case], prompt_tokens: int, long_prompt: int | None, key: str | None = None
) -> list[Result]:
    with timing_server(url):
        return [asyncio.run(_time(url, case, prompt_tokens, long_prompt, key)) for case in cases]


@contextmanager
def timing_server(url: str) -> Iterator[None]:
    """Set this process up for thousands of streams, and explain a connection that fails."""
    try:
        with many_streams():  # or the client's own collections would count as the server's pauses
            yield
    except (OSError, HttpParserError) as error:
        raise RequestError(f"Cannot get a completion from {url} ({error}): is a server running there?", "url") from None


async def complete(url: str, prompt: list[int], tokens: int, key: str | None) -> TimedResponse:
    return await stream(url, "completions", {"prompt": prompt} | sampled(tokens), key)


async def _time(url: str, case: Case, prompt_tokens: int, long_prompt: int | None, key: str | None) -> Result:
    """Time one case. Each client sends its next request when the last has ended."""

    async def client() -> list[TimedResponse]:
        return [await complete(url, random_prompt(prompt_tokens), case.tokens, key) for _ in range(ROUNDS)]

    await complete(url, random_prompt(prompt_tokens), 1, key)  # fails early if the server is not there
    document = random_prompt(long_prompt) if long_prompt else None
    start = time.perf_counter()
    clients = asyncio.gather(*(client() for _ in range(case.sequences)))
    beside = asyncio.create_task(complete(url, document, 1, key)) if document else None
    replies = [reply for rounds in await clients for reply in rounds]
    seconds = (time.perf_counter() - start) / ROUNDS
    first = median(reply.first_token_seconds for reply in replies)
    result = Result(case, seconds, first_token_ms=1000 * first)
    if beside and long_prompt:
        read = await beside
        result.long_prompt = LongPrompt(long_prompt, ROUNDS, time.perf_counter() - start)
        result.long_prompt_pause_ms = _longest_pause_ms(replies, read.sent, read.arrivals[-1])
    result.longest_pause_ms = _longest_pause_ms(replies)
    return result


def _longest_pause_ms(replies: Sequence[TimedResponse], start: float = -math.inf, end: float = math.inf) -> float:
    """Return the longest gap within a stream. One counts whole if any of it lies between `start` and `end`."""
    pauses = (pause for reply in replies for pause in pairwise(reply.arrivals))
    return 1000 * max((later - earlier for earlier, later in pauses if later > start and earlier < end), default=0)
