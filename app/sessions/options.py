"""See `rwkv7.options.sessions`."""

from rwkv7.options.sessions import STATES_FOLDER, SessionOptions

__all__ = ["STATES_FOLDER", "SessionOptions"]
