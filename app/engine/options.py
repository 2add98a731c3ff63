"""See `rwkv7.options.engine`."""

from rwkv7.options.engine import EngineOptions

__all__ = ["EngineOptions"]
