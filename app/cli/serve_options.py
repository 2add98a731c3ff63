"""See `rwkv7.options.server`."""

from rwkv7.options.server import _parse_port

__all__ = ["_parse_port"]
