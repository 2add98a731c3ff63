"""Who may ask what."""

import re
from collections.abc import Mapping

from starlette.types import Scope

from rwkv7.errors import RequestError
from rwkv7.server.settings import Settings
from rwkv7.sessions.records import LOCAL

Headers = Mapping[bytes, bytes]

# These hold nothing of any owner's, and probes, scrapers and a browser's address bar send no key.
_OPEN = frozenset(["/", "/health", "/metrics", "/docs", "/openapi.json"])
_OPEN_FOLDER = "/web/"
_HOST = re.compile(rb"(?P<name>\[[\da-f:.]+\]|[^:]*)(?::\d*)?")
# What no web site can have for its name: an address, a name without a dot, or one in a domain that is not public.
_PRIVATE_NAME = re.compile(rb"[\d.]+|\[.*\]|[^.]*|.+\.(?:localhost|local|internal|svc)")


class Unauthorized(RequestError):
    """A request lacks a key, or has one that is not known."""


class Forbidden(RequestError):
    """A request calls this server by a public name that the operator has not listed."""


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = settings.keys if settings.keys else None
        self._hosts = frozenset(name.encode() for name in settings.hosts)

    def owner(self, scope: Scope, headers: Headers) -> str | None:
        """Whose request this is, or None on an open route. Raises if it may not be served."""
        path = scope["path"]
        is_open = path in _OPEN or path.startswith(_OPEN_FOLDER)
        if self._needs_known_host(path, is_open):
            self._check_host(headers.get(b"host", b""))
        if is_open:
            return None
        if self._keys is None:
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
        if self._keys is None:
            return path != "/health"  # which load balancers probe under names of their own
        return bool(self._hosts) and not is_open

    def _check_host(self, host: bytes) -> None:
        """Refuse DNS rebinding: a site points its own name at 127.0.0.1, and the browser takes this server for it.

        A tunnel or a proxy with a name of its own looks just the same, so only the operator can tell them apart.
        """
        found = _HOST.fullmatch(host.lower())
        if not found:
            raise Forbidden("the Host header is not a name or an address, so --allow-host cannot list it")
        name = found["name"].removesuffix(b".")
        if name not in self._hosts and not _PRIVATE_NAME.fullmatch(name):
            shown = f"{name.decode('latin-1')!r:.100}"
            raise Forbidden(f"this server does not answer as {shown}; if that is its name, give it with --allow-host")
