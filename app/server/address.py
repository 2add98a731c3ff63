"""The server's socket. It is taken before the model loads, so that a busy port costs no wait."""

import errno
import os
import socket


class AddressError(Exception):
    """The server cannot have its address. The message is one line with the cause and the remedy."""


def bind(host: str, port: int) -> socket.socket:
    """Reserve the address. Connections are refused until `listen`, which is how a probe learns to try again."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise _address_error(host, port, error) from None
    try:
        if os.name == "posix":  # restart at once on the same port; on Windows the option would share a busy one
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _address_error(host, port, error) from None
    return listener


def listen(listener: socket.socket, backlog: int) -> str:
    """Start taking connections, and return the server's URL."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(backlog)
    except OSError as error:  # two servers can bind one port while both are loading
        raise _address_error(host, port, error) from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _address_error(host: str, port: int, error: Exception) -> AddressError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return AddressError(f"Port {port} on {host} is in use: stop what is using it, or choose another with --port.")
    return AddressError(f"Cannot listen on {host} port {port} ({error}): check --host and --port.")
