"""What sessions cost in Valkey, and state files in a folder or S3.

    python -P scripts/bench_stores.py --session-store redis://127.0.0.1:6379 --state-store s3://BUCKET/PREFIX

Give it an empty Valkey that nothing else uses. It erases what it writes. The records are those of a server's turns,
with random text in place of the model's, and the states have the shape of the 1.5B model in float16.
"""

import argparse
import random
import secrets
import statistics
import string
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import valkey

from rwkv7.chat.messages import Message
from rwkv7.chat.reply import Reply
from rwkv7.engine.messages import Update
from rwkv7.sessions.recorded_reply import record
from rwkv7.sessions.records import Bookmark, Key, Receipt, Session, SessionSetup, Turn, title_of
from rwkv7.sessions.stores.base import Commit
from rwkv7.sessions.stores.valkey import ValkeyStore
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.s3_process import S3Process
from rwkv7.states.state_ref import StateRef

QUESTION, ANSWER, CHARACTERS = 64, 256, 4  # tokens, and characters in a token
TURNS, THREADS, FILES = 10, 16, 64


def timed(name: str, work: Callable[[Any], object], items: Sequence[Any], threads: int) -> None:
    def once(item: object) -> float:
        started = time.perf_counter()
        work(item)
        return time.perf_counter() - started

    started, processor = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        median = statistics.median(pool.map(once, items))
    rate, cost = len(items) / (time.perf_counter() - started), (time.process_time() - processor) / len(items)
    print(f"{name}, {threads} at once: median {median * 1e3:.2f} ms, {rate:,.0f}/s, processor {cost * 1e3:.2f} ms each")


def new_turn(keyed: bool) -> tuple[Turn, Receipt | None]:
    """A turn, and the receipt that goes in its session."""
    question, answer = ("".join(random.choices(string.ascii_letters, k=n * CHARACTERS)) for n in (QUESTION, ANSWER))
    reply = Reply(0, 10_000)
    reply.add(Update(0, 1000, answer, "length", earlier_tokens=random.choices(range(65_530), k=ANSWER - 1)))
    receipt = Receipt(secrets.token_hex(16), record(reply), secrets.token_hex(16) if keyed else None)
    messages = [Message("user", question).to_json(), reply.message().to_json()]
    mark = Bookmark(secrets.token_hex(16), secrets.token_hex(16), 10_000)
    return Turn(messages, mark=mark, receipt=receipt if keyed else None), None if keyed else receipt


def bench_log(url: str, sessions: int, keyed: bool) -> None:
    store, client = ValkeyStore(url), valkey.Valkey.from_url(url)
    keys = [Key("bench", secrets.token_hex(18)) for _ in range(sessions)]
    turn, receipt = new_turn(keyed)

    def take_turn(key: Key) -> None:
        session = store.load(key) or Session(key, SessionSetup("chat"))
        if keyed:
            store.receipt(session, secrets.token_hex(16))
        own = Turn(turn.messages, mark=turn.mark, receipt=turn.receipt and with_new_key(turn.receipt))
        session = session.next(turns=session.turns + 1, title=title_of(own), mark=own.mark, receipt=receipt)
        assert store.commit([Commit(session, [own])]) == [True]

    def with_new_key(receipt: Receipt) -> Receipt:
        return Receipt(receipt.request, receipt.reply, secrets.token_hex(16))

    def used() -> Any:
        return client.info("memory")["used_memory"]

    def busy() -> Any:
        return sum(client.info("cpu")[f"used_cpu_{kind}"] for kind in ("user", "sys"))

    print("With an Idempotency-Key:" if keyed else "Without an Idempotency-Key:")
    empty = used()
    timed("  first turns", take_turn, keys, 1)
    first, before = used(), busy()
    timed("  later turns", take_turn, keys * (TURNS - 1), THREADS)
    later = sessions * (TURNS - 1)
    each, seconds = (used() - first) / later, (busy() - before) / later
    print(
        f"  {(first - empty) / sessions - each:,.0f} bytes a session, {each:,.0f} a turn; Valkey {seconds * 1e6:.0f} µs"
    )
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(store.delete, filter(None, map(store.load, keys))))
    while client.info("memory")["lazyfree_pending_objects"]:
        time.sleep(0.1)


def bench_files(location: str) -> None:
    folder, rng = StateStore(location), np.random.default_rng(0)
    shapes = {"shifts": (24, 2, 2048), "wkv": (24, 32, 64, 64)}
    tensors = {name: rng.random(shape, np.float32).astype(np.float16) for name, shape in shapes.items()}
    state, groups = StoredState("bench", 1, tensors), [secrets.token_hex(16) for _ in range(FILES)]
    timed("Opening", folder.open_group, groups, 1)
    files = S3Process(folder.url, THREADS) if folder.url else folder  # as an engine does, so the processor time is its
    files.present([])
    for threads in (1, THREADS):
        state_refs = [StateRef(1, group, secrets.token_hex(16)) for group in groups]
        timed("Writing", lambda state_ref: files.write(state_ref, state), state_refs, threads)
        timed("Reading", lambda state_ref: files.read(*files.present([state_ref])) and None, state_refs, threads)
    timed("Erasing", folder.erase, groups, 1)
    files.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--session-store", metavar="URL")
    parser.add_argument("--state-store", metavar="URL")
    parser.add_argument("--sessions", type=int, default=5000)
    arguments = parser.parse_args()
    for keyed in (False, True) if arguments.session_store else ():
        bench_log(arguments.session_store, arguments.sessions, keyed)
    if arguments.state_store:
        bench_files(arguments.state_store)


if __name__ == "__main__":
    main()
