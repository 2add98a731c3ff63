"""Tuned states that owners upload while the model runs.

The store is the truth. Each request looks its state's name up there, and all caches go by the file's hash. So every
replica follows a change at once, and nothing that was computed from a replaced state is found again.
"""

import hashlib
import sys
import threading
import time

from rwkv7 import thread_offload
from rwkv7.engine.client import Engine
from rwkv7.engine.initial_state import InitialState, RecentStates
from rwkv7.errors import RequestError
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.errors import StoreError, UnknownState
from rwkv7.sessions.records import Key, make_key
from rwkv7.sessions.stores.tuned import TunedRecord, open_tuned_store
from rwkv7.weights.errors import LoadError
from rwkv7.weights.tuned_upload import largest_file, read_upload


class StateIsFixed(RequestError):
    code = "state_is_fixed"


class TooManyStates(RequestError):
    code = "too_many_states"


class DamagedState(StoreError):
    code = "record_damaged"


class TunedStates:
    """Any method may block. A state that was loaded with the model hides an upload of the same name."""

    def __init__(self, engine: Engine, options: SessionOptions) -> None:
        self._engine = engine
        self._store = open_tuned_store(options)
        self._limit = min(options.max_states or sys.maxsize, sys.maxsize)
        self._loaded = RecentStates()
        self._loading = threading.Lock()  # a crowd that names one state reads it once

    @property
    def largest_file(self) -> int:
        return largest_file(self._engine.shape)

    def close(self) -> None:
        self._store.close()

    def records(self, owner: str) -> list[TunedRecord]:
        return self._store.records(owner)

    def find(self, owner: str, name: str) -> TunedRecord | None:
        try:
            key = make_key(owner, name)
        except RequestError:
            return None
        return self._store.find(key)

    def load(self, owner: str, name: str) -> InitialState | None:
        """Return the state that has this name at present, if any."""
        record = self.find(owner, name)
        if record is None:
            return None
        state = self._loaded.find(record.sha256)
        if state:
            return self._loaded.use(state)
        thread_offload.leave_event_loop()
        with self._loading:
            return self._loaded.use(self._loaded.find(record.sha256) or self._load_file(Key(owner, name)))

    def file(self, owner: str, name: str) -> bytes:
        """Return the file as it was uploaded."""
        return self._read(self._key(owner, name))[1]

    def put(self, owner: str, name: str, file: bytes) -> TunedRecord:
        """Check a .pth or safetensors file, and add or replace a state. Running requests keep the one they have."""
        key = self._key(owner, name, may_be_hidden=False)
        record = TunedRecord(key.id, hashlib.sha256(file).hexdigest(), len(file), int(time.time()))
        try:
            state = self._parse(record, file, "the file")
        except LoadError as error:
            raise RequestError(str(error), "file") from None
        if not self._store.put(owner, record, file, self._limit):
            raise TooManyStates(f"an owner may have {self._limit} tuned states (--max-states): delete one", "name")
        self._loaded.use(state)
        return record

    def delete(self, owner: str, name: str) -> None:
        if not self._store.delete(self._key(owner, name)):
            raise _unknown(name)

    def _key(self, owner: str, name: str, *, may_be_hidden: bool = True) -> Key:
        """Check an upload's name. One that a state of the model's hides can still be fetched and deleted."""
        key = make_key(owner, name, "name")
        if name in self._engine.states and not (may_be_hidden and self._store.find(key)):
            raise StateIsFixed(f"state {name!r} was loaded with the model, and is no upload", "name")
        return key

    def _read(self, key: Key) -> tuple[TunedRecord, bytes]:
        found = self._store.read(key)
        if found is None:
            raise _unknown(key.id)
        record, file = found
        if hashlib.sha256(file).hexdigest() != record.sha256:
            raise DamagedState(f"The stored file of state {key.id!r} is damaged. Upload it again.")
        return found

    def _load_file(self, key: Key) -> InitialState:
        """Check a stored file again, since the model may not be the one that it was uploaded to."""
        try:
            return self._parse(*self._read(key), f"state {key.id!r}")
        except LoadError as error:
            raise UnknownState(str(error), "state") from None

    def _parse(self, record: TunedRecord, file: bytes, origin: str) -> InitialState:
        engine = self._engine
        wkv = read_upload(file, engine.shape, engine.info.base_model, origin, engine.options.allow_state_mismatch)
        return InitialState({"wkv": wkv}, record.sha256)


def _unknown(name: str) -> UnknownState:
    return UnknownState(f"there is no uploaded state {name!r}", "name")
