"""State files in an S3 bucket.

A bucket has no folders, and takes any write. So a folder is open while it holds an empty marker. An eraser removes the
marker and then lists the files; a writer puts its file and then looks for the marker. Since S3's listings are
consistent, at least one of the two sees the other, and removes the file.
"""

import contextlib
import errno
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from botocore.exceptions import NoCredentialsError, PartialCredentialsError
from s3fs import S3FileSystem

from rwkv7.circuit_breaker import CircuitBreaker
from rwkv7.states.state_ref import TierUsage

_MARKER = "open"
_NO_SESSION = "00/00"  # a folder to try the bucket with
_OPEN_SECONDS = 300  # a marker is put again after this long, in case it has expired or been erased
_CALL_SECONDS, _TRANSFER_SECONDS = 5, 30
_PROBE_PAUSE = 1
_CLIENT = {"max_pool_connections": 64, "retries": {"mode": "standard", "total_max_attempts": 2}}


class BucketFiles:
    """`Files` without a budget: to list a large bucket takes minutes, and a lifecycle rule does the job for free."""

    def __init__(self, root: str) -> None:
        self._root = root
        # With more concurrency, it would ask for a file's size before each read.
        self._s3 = S3FileSystem(use_listings_cache=False, max_concurrency=1, config_kwargs=_CLIENT)
        self._s3.retries = 1
        self._breaker = CircuitBreaker("state store", self._probe, _PROBE_PAUSE)
        self._opened: OrderedDict[str, float] = OrderedDict()  # oldest first
        self._lock = threading.Lock()

    def check(self) -> None:
        self.names(_NO_SESSION)
        self._call(self._s3.pipe_file, f"{self._root}/{_NO_SESSION}/{_MARKER}", b"")
        self._remove(_NO_SESSION, _MARKER)

    def open(self, folder: str) -> None:
        """Put the folder's marker, unless that was done lately: most turns then cost no request."""
        now = time.monotonic()
        with self._lock:
            while self._opened and next(iter(self._opened.values())) < now - _OPEN_SECONDS:
                self._opened.popitem(last=False)
            if folder in self._opened:
                return
        self._call(self._s3.pipe_file, f"{self._root}/{folder}/{_MARKER}", b"")
        with self._lock:
            self._opened[folder] = now

    def names(self, folder: str) -> set[str]:
        # Without a prefix, an empty listing is followed by requests to see whether the path is a file.
        return {path.rpartition("/")[2] for path in self._call(self._s3.find, self._root, prefix=f"{folder}/")} - {""}

    def read(self, folder: str, name: str) -> bytes:
        data: bytes = self._call(self._s3.cat_file, f"{self._root}/{folder}/{name}", seconds=_TRANSFER_SECONDS)
        return data

    def replace(self, folder: str, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        if _MARKER in self.names(folder):
            self._call(self._s3.pipe_file, f"{self._root}/{folder}/{name}", b"".join(pieces), seconds=_TRANSFER_SECONDS)
            names = self.names(folder)
            if _MARKER in names:
                self._remove(folder, *names - {_MARKER, name})
                return
            self._remove(folder, name)
        raise FileNotFoundError(errno.ENOENT, "the folder is not open")

    def erase(self, folder: str) -> None:
        with self._lock:
            self._opened.pop(folder, None)
        names = self.names(folder)
        if _MARKER in names:
            self._remove(folder, _MARKER)
            names = self.names(folder)
        self._remove(folder, *names - {_MARKER})

    def room(self) -> TierUsage:
        return TierUsage(0, 0)

    def close(self) -> None:
        self._breaker.close()

    def _remove(self, folder: str, *names: str) -> None:
        for name in names:  # one by one, because s3fs ignores the errors of a bulk delete
            self._call(self._s3.rm_file, f"{self._root}/{folder}/{name}")

    def _probe(self) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # these are answers
            self._s3.find(self._root, prefix=f"{_NO_SESSION}/", timeout=_CALL_SECONDS)

    def _call(self, method: Callable[..., Any], *arguments: object, seconds: int = _CALL_SECONDS, **named: str) -> Any:
        if not self._breaker.down:
            try:
                return method(*arguments, timeout=seconds, **named)
            except FileNotFoundError as error:
                raise FileNotFoundError(errno.ENOENT, str(error)) from None  # s3fs gives it no `strerror`
            except (PermissionError, NoCredentialsError, PartialCredentialsError) as error:
                raise PermissionError(errno.EACCES, str(error)) from None
            except Exception as error:  # noqa: BLE001  (s3fs, botocore and aiohttp each have their own)
                self._breaker.trip(str(error) or f"no answer in {seconds} s")
        raise ConnectionError(errno.EHOSTUNREACH, "it cannot be reached")
