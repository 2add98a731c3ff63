"""What sessions cost over HTTP. Starts three servers on one temporary data folder. Needs the `test` extra, and Linux.

python scripts/bench_sessions.py [MODEL [HISTORY_TOKENS [CHATS]]]
"""

import asyncio
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from uuid import uuid4

import httpx
from server_process import start_server, wait_for_url

from rwkv7.bench.client import TimedResponse, stream
from rwkv7.bench.generate import sampled
from rwkv7.states.cache import WRITE_DELAY

WORDS = re.findall(r"\w+", "the of and to in is was for on with as by at from that it his an are were")  # a token each
TOKENS_IN, TOKENS_OUT, TURNS, SAMPLES = 64, 256, 10, 15
SERVERS = {"default": [], "uncached": ["--no-prefix-cache"], "parking": ["--device-cache", "0", "--max-batch", "8"]}


def message(tokens: int = TOKENS_IN) -> dict[str, str]:
    return {"role": "user", "content": " ".join(random.choices(WORDS, k=tokens))}


async def say(url: str, messages: list[dict[str, str]], tokens: int = TOKENS_OUT, **fields: Any) -> TimedResponse:
    return await stream(url, "chat/completions", {"messages": messages, **sampled(tokens), **fields})


def sessions_with(url: str, history: int) -> list[str]:
    first, *forks = ids = [uuid4().hex for _ in range(SAMPLES)]
    with httpx.Client(base_url=f"{url}/sessions/{first}", timeout=None, trust_env=False) as http:
        http.post("append", json={"messages": [message(history)]}).raise_for_status()
        for fork in forks:
            http.post("fork", json={"id": fork}).raise_for_status()
    return ids


def first_token_ms(url: str, sessions: list[str], history: int) -> float:
    seconds = []
    for session in sessions:
        time.sleep(0.05)  # the last reply is read into its state meanwhile
        reply = asyncio.run(say(url, [message()], 8, session_id=session))
        if reply.events()[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] < history:
            sys.exit("A history was read again.")
        seconds.append(reply.first_token_seconds)
    return 1000 * median(seconds)


def empty_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_first_tokens(urls: dict[str, str], folder: Path, history: int) -> None:
    for place, server, tokens in (
        ("device", "default", 100),
        ("device", "default", history),
        ("host", "parking", history),
    ):
        milliseconds = first_token_ms(urls[server], sessions_with(urls[server], tokens), tokens)
        print(f"First token after {tokens:,} tokens, state on the {place}: {milliseconds:.1f} ms", flush=True)
    sessions = sessions_with(urls["default"], history)
    time.sleep(2 * WRITE_DELAY)
    empty_page_cache(folder)
    milliseconds = first_token_ms(urls["uncached"], sessions, history)  # a server that has never seen them
    print(f"First token after {history:,} tokens, state on the disk: {milliseconds:.1f} ms", flush=True)


async def single_turns(url: str) -> None:
    for _ in range(TURNS):
        await say(url, [message()])


async def in_a_session(url: str) -> None:
    session = uuid4().hex
    for _ in range(TURNS):
        await say(url, [message()], session_id=session)


async def resent_whole(url: str) -> None:
    messages = []
    for _ in range(TURNS):
        messages.append(message())
        events = (await say(url, messages)).events()
        text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        messages.append({"role": "assistant", "content": text})


async def time_chats(chat: Callable[[str], Awaitable[None]], url: str, chats: int) -> None:
    start = time.perf_counter()
    await asyncio.gather(*(chat(url) for _ in range(chats)))
    rate = chats * TURNS * TOKENS_OUT / (time.perf_counter() - start)
    print(f"{chats} chats, {chat.__name__.replace('_', ' ')}: {rate:,.0f} tokens/s", flush=True)


@contextmanager
def servers(model: str, folder: str) -> Iterator[dict[str, str]]:
    logs = {name: Path(folder, f"{name}.log") for name in SERVERS}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(start_server(model, ["--data-dir", folder, *options], logs[name]))
            for name, options in SERVERS.items()
        }
        yield {name: wait_for_url(process, logs[name]) for name, process in processes.items()}


def main(model: str = "synthetic:1.5B", history: str = "100000", chats: str = "256") -> None:
    with tempfile.TemporaryDirectory() as folder, servers(model, folder) as urls:
        time_first_tokens(urls, Path(folder), int(history))
        for chat, server in ((single_turns, "uncached"), (resent_whole, "uncached"), (in_a_session, "default")):
            asyncio.run(time_chats(chat, urls[server], int(chats)))


if __name__ == "__main__":
    main(*sys.argv[1:])
