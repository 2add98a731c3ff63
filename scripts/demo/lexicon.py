"""The words, names and sentences that documents are made from, split into a training and a held-out part."""

import gzip
import json
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

ONSETS = "b c d f g h j k l m n p qu r s t v w x y z br ch cl dr fl gr kh pl sh sk st th tr zh"
VOWELS = "a e i o u a e i o u y ai ea ee ia oo ou"
CODAS = "- - - - - b ck d f g k l ll m n n nd p r rt s sh t th x z"  # a dash is no sound


class Entry(NamedTuple):
    word: str
    subject: str  # "a river", "water", "to run" or "the word happy"
    definition: str  # a whole sentence


def is_held_out(text: str) -> bool:
    return zlib.crc32(text.lower().encode()) % 25 == 0


@dataclass(frozen=True)
class Lexicon:
    entries: list[Entry]  # the words that the model learns to define; commoner ones are listed more often
    capitals: list[tuple[str, str]]  # country, city
    passages: list[str]  # one for each WordNet synset
    sentences: list[str]
    values: dict[str, list[str]]  # by kind: name, city, word …
    held_out: bool = False

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps(asdict(self)).encode()))

    @classmethod
    def load(cls, path: Path, held_out: bool = False) -> Self:
        """One part of the split. Entries and capitals are knowledge to be memorised, so both parts have them all."""
        whole = cls(**json.loads(gzip.decompress(path.read_bytes())))

        def part(texts: list[str]) -> list[str]:
            return [text for text in texts if is_held_out(text) == held_out]

        return replace(
            whole,
            entries=[Entry(*entry) for entry in whole.entries],
            passages=part(whole.passages),
            sentences=part(whole.sentences),
            values={kind: part(texts) for kind, texts in whole.values.items()},
            held_out=held_out,
        )

    def value(self, kind: str, random: Random) -> str:
        """A value of this kind. Some are made up or of another kind, so that they can only be copied, not guessed."""
        while True:
            value = self._any_value(kind, random)
            if is_held_out(value) == self.held_out:
                return value

    def _any_value(self, kind: str, random: Random) -> str:
        if kind == "number":
            return str(random.randrange(10 ** random.choice([1, 2, 2, 2, 3, 4, 4, 5, 6])))
        if kind == "age":
            return str(random.randrange(5, 100))
        roll = random.random()
        if roll < 0.7:
            value = random.choice(self.values[kind] or self.values["word"])
            return f"{value} {random.choice(self.values['surname'])}" if kind == "name" and roll < 0.06 else value
        value = made_up_word(random) if roll < 0.87 else random.choice(self.entries).word
        return value.capitalize() if kind in ("name", "city") or random.random() < 0.15 else value


def made_up_word(random: Random) -> str:
    syllables = range(random.choice([1, 2, 2, 2, 3]))
    word = "".join(random.choice(sounds.split()).strip("-") for _ in syllables for sounds in (ONSETS, VOWELS, CODAS))
    return random.choice("aeiou") + word if random.random() < 0.15 else word
