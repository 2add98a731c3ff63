"""Who may ask what."""

import ipaddress
from collections.abc import Mapping

from starlette.types import Scope

from rwkv7.engine.errors import RequestError
from rwkv7.server.settings import Settings
from rwkv7.sessions.log import LOCAL

Headers = Mapping[bytes, bytes]

# These hold nothing of any owner's, and probes, scrapers and a browser's address bar send no key.
_OPEN = frozenset(["/", "/health", "/metrics", "/docs", "/openapi.json"])
_OPEN_FOLDER = "/web/"
_UNREGISTRABLE = (".localhost", ".local", ".internal")


class Unauthorized(RequestError):
    """A request lacks a key, or has one that is not known."""


class Forbidden(RequestError):
    """A request comes from a web page that may not call this server."""


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = settings.keys if settings.keys else None
        self._origins = settings.origins

    def owner(self, scope: Scope, headers: Headers) -> str | None:
        """Whose request this is, or None on an open route. Raises if it may not be served."""
        if (path := scope["path"]) in _OPEN or path.startswith(_OPEN_FOLDER):
            return None
        if self._keys is None:
            self._check_page(scope, headers)
            return LOCAL
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        for key in filter(None, offered):
            if owner := self._keys.owner(key):
                return owner
        if any(offered):
            raise Unauthorized("the API key is not one of this server's")
        raise Unauthorized("this server needs an API key, in Authorization: Bearer or in x-api-key")

    def _check_page(self, scope: Scope, headers: Headers) -> None:
        """Refuse DNS rebinding: a site points its own name at 127.0.0.1, and the browser takes this server for it.

        Such a request differs from those of programs and proxies only in all of these together.
        """
        if not _is_from_insecure_page(headers):
            return
        (address, port), host = scope["server"], headers.get(b"host", b"").decode("latin-1").lower()
        name, _, asked_port = host.partition(":")
        if (asked_port or "80") != str(port) or not is_loopback(address) or not _is_registrable(name):
            return
        if not {"*", f"http://{host}"}.intersection(self._origins):
            remedy = f"open it as localhost, or start it with --api-key or --allow-origin http://{host:.100}"
            raise Forbidden(f"a server without keys does not answer a browser under the name {name:.100}: {remedy}")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _is_from_insecure_page(headers: Headers) -> bool:
    # A page cannot set Sec-Fetch-Mode, and a browser sends that only over HTTPS and to localhost.
    from_browser = b"accept-language" in headers or b"origin" in headers
    return from_browser and b"sec-fetch-mode" not in headers


def _is_registrable(name: str) -> bool:
    is_address = name.startswith("[") or name.replace(".", "").isdigit()
    return "." in name and not is_address and not name.endswith(_UNREGISTRABLE)
