"""Who makes a request, and what it continues."""

from dataclasses import dataclass

from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.records import LOCAL


@dataclass(frozen=True, kw_only=True)
class Context:
    """The defaults are those of a local request without a session.

    Attributes:
        session_turn: Continue from this many of the session's first turns, and replace the later ones.
        state: The name of a tuned state to start from, or "" for zeros. None keeps a session's.
        add_special_tokens: Read a token 0 first. In a session the first turn decides.
        max_prompt_tokens: Refuse a longer prompt, with its history, as soon as that is known.
        max_request_tokens: Likewise for all the new tokens of the request, in however many prompts.
        attempt: For a client that may send the request again.
        at_once: The caller is an event loop. Raise `TakesTime` if the turn needs more than its session's record.
    """

    owner: str = LOCAL
    session_id: str | None = None
    session_turn: int | None = None
    state: str | None = None
    add_special_tokens: bool = True
    max_prompt_tokens: int | None = None
    max_request_tokens: int | None = None
    attempt: Attempt | None = None
    at_once: bool = False


class TakesTime(Exception):
    """Nothing has been done: make the same call again on a thread, without `at_once`."""
