"""How many steps share an update.

An update costs a web server tens of microseconds, so with hundreds of streams it has no time for new requests.
"""

_SECONDS_PER_STREAM = 320e-6  # so a few streams get each token at once
_LONGEST_SECONDS = 0.03  # a crowd's coming and going can add over 20 ms to a pause


class UpdatePacer:
    def __init__(self) -> None:
        self._last_update = self._last_step = 0.0

    def is_due(self, streams: int, now: float, growth: float = 1) -> bool:
        """Whether the step that ends now sends updates: the next, with `growth` times the tokens, would be too late."""
        next_step = now + (now - self._last_step) * growth
        self._last_step = now
        if next_step < self._last_update + min(streams * _SECONDS_PER_STREAM, _LONGEST_SECONDS):
            return False
        self._last_update = now
        return True
