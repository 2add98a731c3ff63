"""What goes into the engine and what comes out. All of it is plain data that can cross a process boundary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rwkv7.engine.params import Sampling
from rwkv7.weights.tokenizer import Tokenizer

END_OF_TEXT = 0

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Read `prompt` from a fresh state, then generate.

    The state after a prefix of the prompt can be cached. Such a prefix is named here by its length and in the cache
    by its tokens, so a miss costs time and never changes the answer.

    Attributes:
        resume_at: Prefixes to look for. The longest that is cached, or that an earlier request is about to save, is
            not read again.
        save_at: Prefixes to cache on the way. With `max_tokens` 0 that is all the request does.
    """

    prompt: Sequence[int]
    sampling: Sampling
    resume_at: tuple[int, ...] = ()
    save_at: tuple[int, ...] = ()


class Update(NamedTuple):
    """What one step added to one request. Its last update has a `finish_reason` or an `error`."""

    request_id: int
    token: int | None  # None if the request ends without generating one
    text: str  # whole characters, held back while they could still become a stop string
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # the part of the prompt that was not read
    error: str | None = None


class Submit(NamedTuple):
    requests: dict[int, Request]  # by id


class Cancel(NamedTuple):
    request_id: int


Command = Submit | Cancel | None  # None stops the engine


class ModelInfo(NamedTuple):
    name: str
    origin: str  # the full name of its file or repository
    tokenizer: Tokenizer
    vocab_size: int
