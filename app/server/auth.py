"""Which requests may be served, and whose they are."""

import re
from collections.abc import Collection, Mapping

from rwkv7.server.errors import HostNotAllowed, Unauthorized
from rwkv7.server.keys import Keys
from rwkv7.sessions.records import LOCAL

_HOST = re.compile(rb"(?P<name>\[[\da-f:.]+\]|[^:]*)(?::\d*)?")
# What no web site can have for its name: an address, a name without a dot, or one in a domain that is not public.
_PRIVATE_NAME = re.compile(rb"[\d.]+|\[.*\]|[^.]*|.+\.(?:localhost|local|internal|svc)")


class Authenticator:
    """Checks a request's host name and its key. Paths that match one of `open_paths` need no key."""

    def __init__(self, keys: Keys, hosts: Collection[str], open_paths: Collection[re.Pattern[str]]) -> None:
        self._keys = keys
        self._hosts = frozenset(name.encode() for name in hosts)
        self._open_paths = re.compile("|".join(path.pattern for path in open_paths))

    def is_open(self, path: str) -> bool:
        return self._open_paths.match(path) is not None

    def owner(self, path: str, headers: Mapping[bytes, bytes]) -> str | None:
        """Return whose request this is, or None on an open route. Raise if it may not be served."""
        is_open = self.is_open(path)
        if self._needs_known_host(path, is_open):
            self._check_host(headers.get(b"host", b""))
        if is_open:
            return None
        if not self._keys:
            return LOCAL
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        for key in filter(None, offered):
            if owner := self._keys.owner(key):
                return owner
        if any(offered):
            raise Unauthorized("the API key is not one of this server's")
        raise Unauthorized("this server needs an API key, in Authorization: Bearer or in x-api-key")

    def _needs_known_host(self, path: str, is_open: bool) -> bool:
        if not self._keys:
            return path != "/health"  # which load balancers probe under names of their own
        return bool(self._hosts) and not is_open

    def _check_host(self, host: bytes) -> None:
        """Refuse DNS rebinding: a site points its own name at 127.0.0.1, and the browser takes this server for it.

        A tunnel or a proxy with a name of its own looks just the same, so only the operator can tell them apart.
        """
        found = _HOST.fullmatch(host.lower())
        if not found:
            raise HostNotAllowed("the Host header is not a name or an address, so --allow-host cannot list it")
        name = found["name"].removesuffix(b".")
        if name not in self._hosts and not _PRIVATE_NAME.fullmatch(name):
            shown = f"{name.decode('latin-1')!r:.100}"
            raise HostNotAllowed(
                f"this server does not answer as {shown}; if that is its name, give it with --allow-host"
            )
