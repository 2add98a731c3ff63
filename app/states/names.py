"""The hashes that name states. They are stored in logs and as the names of files."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence

_LENGTH = 32  # hexadecimal digits


def digest(value: object) -> str:
    """Return a hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:_LENGTH]


def name_after(name: str, token_ids: Sequence[int]) -> str:
    """Return the name of the state `name` once it has read `token_ids`."""
    return next(names_along(name, token_ids, [len(token_ids)])) if token_ids else name


def names_along(name: str, token_ids: Sequence[int], ends: Iterable[int]) -> Iterator[str]:
    """Yield `name_after` for each of several prefixes, shortest first, in one pass."""
    running, start = hashlib.sha256(name.encode()), 0
    for end in ends:
        running.update(array("I", token_ids[start:end]))
        start = end
        yield running.hexdigest()[:_LENGTH]


def prefix_group(owner: str) -> str:
    """Return the group of the states that an owner's requests without a session leave."""
    return digest(["prefixes", owner])
