"""Uploaded tuned states in Valkey, for the replicas of many machines.

This is a stored format. Each owner has two hashes, whose fields are the states' names:

    rwkv7:tuned:OWNER        The state's record, as a JSON array.
    rwkv7:tuned-files:OWNER  Its file, in Base64.
"""

import base64
import json
from typing import Any

from rwkv7.sessions.errors import StoreDown
from rwkv7.sessions.records import Key
from rwkv7.sessions.stores.tuned import TunedRecord
from rwkv7.sessions.stores.valkey_connection import ValkeyPool

_UNKNOWN = "The session store does not answer, so the state may or may not have been changed. Repeat the request."


def _script(flags: str, body: str) -> str:
    return f"""#!lua flags={flags}
local call, name = redis.call, ARGV[2]
local records, files = 'rwkv7:tuned:' .. ARGV[1], 'rwkv7:tuned-files:' .. ARGV[1]
{body}"""


# Each takes an owner and a name.
_FIND = _script("no-writes,no-cluster", "return call('HGET', records, name)")
_RECORDS = _script("no-writes,no-cluster", "return call('HVALS', records)")
_READ = _script("no-writes,no-cluster", "return {call('HGET', records, name), call('HGET', files, name) or ''}")
_DELETE = _script("allow-oom,no-cluster", "call('HDEL', files, name) return call('HDEL', records, name)")
# And then the record, the file and the limit.
_PUT = _script(
    "no-cluster",
    """
if call('HEXISTS', records, name) == 0 and call('HLEN', records) >= tonumber(ARGV[5]) then return 0 end
call('HSET', files, name, ARGV[4])
call('HSET', records, name, ARGV[3])
return 1""",
)


class ValkeyTunedStore:
    """A `TunedStore` on the server that has the turn logs."""

    def __init__(self, url: str, *, allow_lossy: bool = False) -> None:
        self._connection = ValkeyPool(url)
        self._allow_lossy = allow_lossy

    def find(self, key: Key) -> TunedRecord | None:
        record = self._connection.run(_FIND, *key)
        return _decode(record) if record else None

    def records(self, owner: str) -> list[TunedRecord]:
        return sorted(map(_decode, self._connection.run(_RECORDS, owner, "")))

    def read(self, key: Key) -> tuple[TunedRecord, bytes] | None:
        record, file = self._connection.run(_READ, *key)
        return (_decode(record), base64.b64decode(file)) if record else None

    def put(self, owner: str, record: TunedRecord, file: bytes, limit: int) -> bool:
        if not self._allow_lossy:
            self._connection.require_durable(max_age=0)
        return self._change(_PUT, owner, record.name, json.dumps(record), base64.b64encode(file), limit)

    def delete(self, key: Key) -> bool:
        return self._change(_DELETE, *key)

    def close(self) -> None:
        self._connection.close()

    def _change(self, script: str, *arguments: Any) -> bool:
        try:
            return bool(self._connection.run(script, *arguments))
        except StoreDown:
            raise StoreDown(_UNKNOWN) from None


def _decode(record: str) -> TunedRecord:
    return TunedRecord(*json.loads(record))
