"""How replies go out, whole or as server-sent events.

Events are pasted together from strings, because a busy server writes tens of thousands a second. All text is escaped
to ASCII: some clients split lines at U+2028 and U+0085.
"""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from rwkv7.chat.reply import Reply

compact = json.JSONEncoder(separators=(",", ":")).encode


def compact_in_steps(body: object) -> str:
    """Encode as `compact` does, on a worker thread. It is slower, but lets go of the interpreter's lock as it goes."""
    text = io.StringIO()  # joining would first list every small piece
    text.writelines(json.JSONEncoder(separators=(",", ":")).iterencode(body))
    return text.getvalue()


class ResponseWriter(ABC):
    """Writes the response to one request."""

    has_scores = False  # it has log-probabilities or prompts to write, which can take too long for the event loop
    reports_progress = False  # the client wants to hear how far its prompt has been read
    n = 1  # replies for each prompt
    echo_size = 0  # characters of the prompts that it repeats, in all its choices

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> dict[str, object]: ...

    @abstractmethod
    def opening(self, replies: Sequence[Reply]) -> str:
        """Write the events that begin a stream, which need no token and can go out at once."""

    @abstractmethod
    def keep_alive(self) -> str:
        """Write an event that adds nothing to the reply, for a stream that has been silent."""

    def progress(self, processed: int, total: int) -> str:
        """Write an event that says how many tokens of the prompt have been read, if the protocol has one."""
        return ""

    @abstractmethod
    def chunk(self, reply: Reply) -> str:
        """Write events with all that is new in a reply, or nothing if there is nothing to tell."""

    @abstractmethod
    def ending(self, replies: Sequence[Reply]) -> str:
        """Write the events after every reply has ended."""

    @abstractmethod
    def failure(self, error: Exception) -> str:
        """Write the events that end a stream in place of `ending`."""
