"""The connections to Valkey, and what their failures mean.

A server's clients read these errors, so only the log names the host, and nothing repeats the URL.
"""

import contextlib
import hashlib
import math
import re
import time
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import valkey
from valkey import exceptions

from rwkv7 import thread_offload
from rwkv7.circuit_breaker import CircuitBreaker
from rwkv7.sessions.errors import StoreDown, StoreError, StoreFull
from rwkv7.sessions.stores.valkey_scripts import FORMAT, NEWER

_TIMEOUT = 2.0  # seconds, unless the URL has a `socket_timeout`
_PROBE_PAUSE = 0.2
_DOWN = "The session store cannot be reached, so nothing was changed. Try again shortly."
# Without these, Valkey may acknowledge a turn and then lose it.
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


class ValkeyPool:
    """A pool of connections to one server, which fails at once while that is known to be down."""

    def __init__(self, url: str) -> None:
        self._client = _client(url)
        self._pool = self._client.connection_pool
        self._breaker = CircuitBreaker("session store", self._probe, _PROBE_PAUSE)
        self.timeout: float = self._pool.connection_kwargs["socket_timeout"]
        self._found_durable = -math.inf  # when

    def run(self, script: str, *arguments: str | float, insist: bool = False) -> Any:
        """Send a script once. `insist` tries even though Valkey is known to be down."""
        with self._as_store_errors(insist):
            try:
                return self._client.evalsha(_sha(script), 0, *arguments)
            except exceptions.NoScriptError:
                return self._client.eval(script, 0, *arguments)

    def time(self) -> float:
        """By Valkey's clock."""
        with self._as_store_errors():
            seconds, microseconds = self._client.time()
        return float(seconds + microseconds / 1e6)

    def require_durable(self, max_age: float) -> None:
        """Raise unless Valkey's settings keep every acknowledged write, or did so less than `max_age` seconds ago."""
        now = time.monotonic()
        if now - self._found_durable < max_age:
            return
        self._found_durable = -math.inf
        with self._as_store_errors():
            try:
                settings = self._client.config_get(*_DURABLE, "maxmemory-policy")
            except exceptions.ResponseError:  # managed services have no CONFIG
                settings = {}
        wanted = [f"{name} {value}" for name, value in _DURABLE.items() if settings.get(name) != value]
        if not settings.get("maxmemory-policy", "").startswith(("noeviction", "volatile-")):  # our keys never expire
            wanted.append("maxmemory-policy noeviction")
        if not settings:
            raise StoreError(
                f"The session store does not show its settings, and loses acknowledged turns unless it has: "
                f"{', '.join(wanted)}. Let its user run CONFIG GET, or pass --allow-lossy-store to use it unchecked."
            )
        if wanted:
            raise StoreError(
                f"The session store can lose acknowledged turns. It needs: {', '.join(wanted)}. "
                "If that loss is acceptable, pass --allow-lossy-store."
            )
        self._found_durable = now

    def close(self) -> None:
        self._breaker.close()
        self._pool.disconnect()

    def _probe(self) -> None:
        self._pool.disconnect(inuse_connections=False)  # they may lead to a machine that is gone
        with contextlib.suppress(exceptions.AuthenticationError, exceptions.ResponseError):  # these are answers
            self._client.exists("rwkv7:format")

    @contextlib.contextmanager
    def _as_store_errors(self, insist: bool = False) -> Iterator[None]:
        thread_offload.leave_event_loop()
        if self._breaker.down and not insist:
            raise StoreDown(_DOWN)
        try:
            yield
        except exceptions.AuthenticationError:
            raise StoreError("The session store refuses the user and password of --session-store.") from None
        except exceptions.OutOfMemoryError:
            raise StoreFull("The session store is full, so nothing was recorded. Earlier turns are safe.") from None
        except exceptions.ResponseError as error:
            if found := re.search(rf"{NEWER} (\S{{1,20}})", str(error)):
                message = f"has format {found[1]}, and this release reads up to {FORMAT}: upgrade rwkv7"
                raise StoreError(f"The session store {message}.") from None
            if isinstance(error, exceptions.ReadOnlyError):  # after a failover, its name leads elsewhere
                self._pool.disconnect(inuse_connections=False)
            raise StoreError(f"The session store cannot be used: {self._without_password(error):.200}") from None
        except (exceptions.ValkeyError, OSError) as error:
            self._breaker.trip(self._without_password(error))
            raise StoreDown(_DOWN) from None

    def _without_password(self, error: Exception) -> str:
        """A server quotes the arguments of a command that it does not know."""
        password = self._pool.connection_kwargs.get("password")
        return str(error).replace(password, "***") if password else str(error)


def _client(url: str) -> Any:
    with contextlib.suppress(ValueError, TypeError, exceptions.ValkeyError):
        parts = urlsplit(url)
        # An unescaped / ? or # would make part of a password the host's name, which is logged.
        is_whole = url.count("@") == parts.netloc.count("@")
        if is_whole and (parts.scheme == "unix" or (parts.hostname and re.fullmatch(r"(/\d*)?", parts.path))):
            decoding = {"decode_responses": True, "encoding_errors": "replace"}  # a damaged record fails no list
            client: Any = valkey.Valkey.from_url(url, socket_timeout=_TIMEOUT, **decoding)
            pool = client.connection_pool
            # Only the store knows what may be sent twice.
            if not pool.connection_kwargs.keys() & {"retry", "retry_on_timeout", "retry_on_error"}:
                pool.make_connection()  # to refuse unknown options; it does not connect
                return client
    raise StoreError(
        "--session-store must be like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS, with any "
        "special characters of the password percent-encoded, and no unknown or retry options."
    )


@cache
def _sha(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
