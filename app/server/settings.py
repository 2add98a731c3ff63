"""See `rwkv7.options.server`."""

from rwkv7.options.server import MAX_CHOICES, Limits, Settings

__all__ = ["MAX_CHOICES", "Limits", "Settings"]
