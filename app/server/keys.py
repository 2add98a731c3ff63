"""API keys, and the owners that they stand for. No key is kept, and no message repeats one."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

_KEY = re.compile(r"[!-~]+")
_OWNER = re.compile(r"[A-Za-z0-9._:@-]{1,128}")


class BadKeys(ValueError):
    """The message is one line with the cause and the remedy."""


class Keys:
    """Is false if it has no keys."""

    def __init__(self, owned: Iterable[tuple[str, str]] = ()) -> None:
        self._secret = secrets.token_bytes(32)
        self._owners: dict[bytes, str] = {}
        for owner, key in owned:
            if (other := self._owners.setdefault(self._tag(key.encode()), owner)) != owner:
                raise BadKeys(f"{other} and {owner} have the same key: give each its own")

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner(self, key: bytes) -> str | None:
        return self._owners.get(self._tag(key))

    def _tag(self, key: bytes) -> bytes:
        # Only tags are compared, and a client cannot know its own. So no timing tells it how close a guess was.
        return hashlib.blake2s(key, key=self._secret).digest()


def own_owner(key: str) -> tuple[str, str]:
    """An owner for a key that has none, and the key. The name is a stored format, and the same on every replica."""
    if not _KEY.fullmatch(key):
        raise BadKeys("a key is one or more visible ASCII characters, without spaces")
    # A slow hash, because the name is stored and logged, and the key may be short enough to guess from a quick one.
    return "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"rwkv7 owner", 200_000, 12).hex(), key


def read_owners(path: Path) -> Iterator[tuple[str, str]]:
    """The owner and the key of each line."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:  # without its name, which may be a key that was meant for --api-key
        raise BadKeys(f"the file cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise BadKeys(f"{path} is not UTF-8: convert it first") from None
    entries = {number: line.split() for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    if not entries:
        raise BadKeys(f"{path} has no keys: write an owner and a key on each line")
    for number, words in entries.items():
        if not (len(words) == 2 and _OWNER.fullmatch(words[0]) and _KEY.fullmatch(words[1])):
            form = "an owner of up to 128 letters, digits and ._:@-, a space, and a key in ASCII"
            raise BadKeys(f"line {number} of {path} must be {form}")
        yield words[0], words[1]
