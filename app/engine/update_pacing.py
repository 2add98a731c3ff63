"""How often streams hear of their tokens.

Telling a stream costs a web server tens of microseconds, so with hundreds it would have no time for new requests.
"""

_SECONDS_PER_STREAM = 320e-6  # so a few streams get each token at once
_LONGEST_SECONDS = 0.03  # a crowd's coming and going can add over 20 ms to a pause


class Pace:
    def __init__(self) -> None:
        self._told = self._stepped = 0.0

    def is_due(self, streams: int, now: float, growth: float = 1) -> bool:
        """Ask at the end of each step. It is due if the next, with `growth` times the tokens, would end too late."""
        next_end, self._stepped = now + (now - self._stepped) * growth, now
        if due := next_end >= self._told + min(streams * _SECONDS_PER_STREAM, _LONGEST_SECONDS):
            self._told = now
        return due
