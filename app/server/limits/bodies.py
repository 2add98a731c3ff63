"""Receiving request bodies, with a bound on the memory that all of them take together."""

import asyncio
import io
from collections import Counter

from starlette.types import Receive

from rwkv7.errors import RequestError
from rwkv7.server.errors import Overloaded, TooLarge
from rwkv7.server.limits.quota import Quota
from rwkv7.server.request_record import RequestRecord

_UNCOUNTED = 4096  # bytes. A body this short takes less than its connection does.
# About the bytes that Python's objects take for each of these characters of JSON.
_PARSED_BYTES = {b",": 40, b":": 40, b'"': 25, b"[": 80, b"{": 200}
_PARSED_ALLOWANCE = 2**28  # bytes of such objects in one body, besides twice the limit on its length
# Bodies that weigh more than these are parsed and tokenised four at a time, and one at a time. That takes several times
# their weight in memory.
_HEAVY, _VERY_HEAVY = 2**18, 2**22


class _Upload:
    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.buffer = io.BytesIO()  # closed if the upload is dropped
        self.parsed_bytes = 0


class BodyReader:
    """Receives the bodies of one event loop's requests.

    Those that are still arriving may take `limit` bytes in all. Past that the oldest is dropped, and not the newest, or
    a client could lock others out with bodies that it never finishes. A whole body counts against a quota of the same
    size until its request ends. It counts by its weight: its length, and what it takes once it is parsed.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._arriving: dict[_Upload, int] = {}  # the bytes of each, oldest first
        self._arriving_bytes = 0
        self._quota = Quota(limit)
        self._heavy = asyncio.Semaphore(4)
        self._very_heavy = asyncio.Semaphore(1)

    async def read(self, receive: Receive, record: RequestRecord, most: int) -> bytes:
        """Receive a body of up to `most` bytes. A heavy one is returned when it is its turn to be parsed."""
        chunk, more = await _next_chunk(receive)
        if not more and len(chunk) <= min(most, _UNCOUNTED):
            return chunk
        upload = _Upload(record.owner or "")
        try:
            self._append(upload, chunk, most)
            while more:
                chunk, more = await _next_chunk(receive)
                self._append(upload, chunk, most)
            data = upload.buffer.getvalue()
        finally:
            self._drop(upload)
        if len(data) > _UNCOUNTED:
            await self._admit(record, upload.owner, len(data) + upload.parsed_bytes)
        return data

    def _append(self, upload: _Upload, chunk: bytes, most: int) -> None:
        if upload.buffer.closed:
            raise Overloaded(
                "The server has too many unfinished request bodies, and this is the oldest; retry shortly."
            )
        size = upload.buffer.tell() + len(chunk)
        check_length(size, most)
        upload.parsed_bytes += sum(chunk.count(mark) * cost for mark, cost in _PARSED_BYTES.items())
        if upload.parsed_bytes > _PARSED_ALLOWANCE + 2 * most:
            raise TooLarge("the request body has too many JSON values: send its contents in several requests")
        self._make_room(len(chunk), upload)
        upload.buffer.write(chunk)
        self._arriving[upload] = size
        self._arriving_bytes += len(chunk)

    def _make_room(self, size: int, upload: _Upload) -> None:
        """Drop the oldest uploads of whichever owner has the most, until `size` more bytes of `upload` fit."""
        while self._arriving_bytes + size > self._limit and self._arriving.keys() - {upload}:
            by_owner: Counter[str] = Counter()
            for each, held in self._arriving.items():
                by_owner[each.owner] += held
            owner = max(by_owner, key=by_owner.__getitem__)
            oldest = next(each for each in self._arriving if each.owner == owner)
            if oldest is upload:
                raise Overloaded("The server is receiving too many large request bodies; retry shortly.")
            self._drop(oldest)

    def _drop(self, upload: _Upload) -> None:
        self._arriving_bytes -= self._arriving.pop(upload, 0)
        upload.buffer.close()

    async def _admit(self, record: RequestRecord, owner: str, weight: int) -> None:
        if not self._quota.has_room(owner, weight):
            raise Overloaded("The server is busy with other large requests; retry shortly.")
        self._quota.add(owner, weight)
        record.on_end = lambda: self._quota.remove(owner, weight)
        if weight > _HEAVY:
            turn = self._very_heavy if weight > _VERY_HEAVY else self._heavy
            await turn.acquire()
            record.on_prepared = turn.release


def check_length(size: int, most: int) -> None:
    if size > most:
        raise TooLarge(f"the request body is larger than the limit of {most} bytes")


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    """Receive more of the body, and say whether yet more follows."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise RequestError("the request body was cut off")
    return message.get("body", b""), message.get("more_body", False)
