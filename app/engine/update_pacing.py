"""How many steps share an update.

An update costs a web server tens of microseconds, so with hundreds of streams it has no time for new requests.
"""

_SECONDS_PER_STREAM = 320e-6  # so a few streams get each token at once
_USUAL_SECONDS = 0.03  # the longest interval, unless the streams are too many for it
_MOST_UPDATES_PER_SECOND = 20_000  # which take over half of a web server's core


class UpdatePacer:
    def __init__(self) -> None:
        self._last_update = self._last_step = 0.0

    def is_due(self, streams: int, now: float, growth: float = 1) -> bool:
        """Whether the step that ends now sends updates: the next, with `growth` times the tokens, would be too late."""
        next_step = now + (now - self._last_step) * growth
        self._last_step = now
        interval = max(min(streams * _SECONDS_PER_STREAM, _USUAL_SECONDS), streams / _MOST_UPDATES_PER_SECOND)
        if next_step < self._last_update + interval:
            return False
        self._last_update = now
        return True
