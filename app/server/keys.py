"""API keys, and the owners that they stand for. No key is kept, and no message repeats one."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

_KEY = re.compile(r"[!-~]+")
OWNER_NAME = re.compile(r"[A-Za-z0-9._:@-]{1,128}")
_SHORTEST_KEY = 16  # in a file
_E_MAIL = re.compile(r"[\w.+-]+@[\w-]+(\.[\w-]+)*\.[A-Za-z]+")
_OWN_OWNER = re.compile(r"key-[0-9a-f]{24}")
# A place where digits meet letters, or a capital follows a small letter. Random keys have many, and names few.
_CHANGE = re.compile(r"\d(?=[A-Za-z])|[A-Za-z](?=\d)|[a-z](?=[A-Z])")
_RANDOM_CHANGES = 4


class BadKeys(ValueError):
    """The message is one line with the cause and the remedy."""


class Keys:
    """Finds a key's owner. It is false if it has no keys."""

    def __init__(self, owned: Iterable[tuple[str, str]] = ()) -> None:
        self._secret = secrets.token_bytes(32)
        self._owners: dict[bytes, str] = {}
        for owner, key in owned:
            if self._owners.setdefault(self._tag(key.encode()), owner) != owner:
                raise BadKeys("two owners have the same key: give each its own")

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner(self, key: bytes) -> str | None:
        return self._owners.get(self._tag(key))

    def _tag(self, key: bytes) -> bytes:
        # Only tags are compared, and a client cannot know its own. So no timing tells it how close a guess was.
        return hashlib.blake2s(key, key=self._secret).digest()


def own_owner(key: str) -> tuple[str, str]:
    """Name an owner for a key that has none, and return both. The name is stored, and the same on every replica."""
    if not _KEY.fullmatch(key):
        raise BadKeys("a key is one or more visible ASCII characters, without spaces")
    # A slow hash, because the name is stored and logged, and the key may be short enough to guess from a quick one.
    return "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"rwkv7 owner", 200_000, 12).hex(), key


def read_owners(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the owner and the key of each line of a file."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:  # without its name, which may be a key that was meant for --api-key
        raise BadKeys(f"the file cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise BadKeys(f"{path} is not UTF-8: convert it first") from None
    entries = {number: line.split() for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    if not entries:
        raise BadKeys(f"{path} has no keys: write an owner and a key on each line")
    first_lines: dict[str, int] = {}
    for number, words in entries.items():
        if fault := _fault(words):
            raise BadKeys(f"line {number} of {path} {fault}")
        owner, key = words
        first = first_lines.setdefault(key, number)
        if entries[first][0] != owner:
            raise BadKeys(f"line {number} of {path} has the same key as line {first}: give each owner its own")
    for number, (owner, key) in entries.items():
        if owner in first_lines:
            raise BadKeys(f"line {number} of {path} has a key for its owner: write the owner first, and then the key")
        yield owner, key


def _fault(words: list[str]) -> str | None:
    """Say what is wrong with a line. An owner is logged and stored, so a key must never pass for one."""
    if not (len(words) == 2 and OWNER_NAME.fullmatch(words[0]) and _KEY.fullmatch(words[1])):
        return "must be an owner of up to 128 letters, digits and ._:@-, a space, and a key in ASCII"
    owner, key = words
    remedy = "write an owner and then a random key, such as `openssl rand -hex 24` gives"
    if len(key) < _SHORTEST_KEY:
        return f"has a key of under {_SHORTEST_KEY} characters: {remedy}, and start a header row with #"
    if _E_MAIL.fullmatch(key) or _looks_more_random(owner, key):
        return f"seems to have its columns swapped: {remedy}"
    return None


def _looks_more_random(owner: str, key: str) -> bool:
    if len(owner) < _SHORTEST_KEY or _E_MAIL.fullmatch(owner) or _OWN_OWNER.fullmatch(owner):
        return False
    return len(_CHANGE.findall(key)) < min(len(_CHANGE.findall(owner)), _RANDOM_CHANGES)
