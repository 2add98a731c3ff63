"""Turns WordNet's database files into definitions, passages and lists of words."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lexicon import Entry

PARTS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}  # by the digit in a sense key
# Numbers of WordNet's lexicographer files, which sort synsets by topic.
ANIMAL, FOOD = 5, 13
COUNTABLE_FILES = {5, 6, 8, 14, 15, 17, 18, 20, 25}
KNOWN_WORDS = 7000
OFFENSIVE = re.compile(r"offensive|obscen|vulgar|derogatory|disparag|slur\b|slang|sexual|negro", re.IGNORECASE)
DETERMINED = re.compile(r"(an?|the|any\w*|some\w*|one|either|each|all|every\w*|that|what|your|how|two|[a-z]+ing)\b")
# WordNet's counts come from a small corpus, which seldom names the things that people try a toy model on.
ANIMALS = """
ant bat bear bee bird butterfly camel cat chicken cow crab deer dog dolphin duck eagle elephant fish fox frog
giraffe goat hamster horse kangaroo lion lizard monkey mouse octopus owl parrot penguin pig rabbit shark sheep snake
spider tiger turtle whale wolf zebra
""".split()  # noqa: SIM905
EVERYDAY = """
airplane algorithm apple atom banana beach bicycle boat book bread bridge cake camera car carrot castle chair cheese
chocolate city clock cloud coffee computer cookie desert dinosaur doctor dragon flower forest friend galaxy garden
glacier gravity guitar hammer house internet island keyboard lake lemon library moon mountain music ocean piano
pizza planet potato rain rainbow river robot rocket sandwich school sea snow software star sun tea teacher telephone
tomato train tree umbrella valley violin volcano water
""".split()  # noqa: SIM905
USUAL_SENSES = {"banana": 1, "cake": 2, "dolphin": 1, "galaxy": 2, "hammer": 1}  # where it is not the first


@dataclass(frozen=True)
class Synset:
    part: str
    file: int
    words: list[str]
    pointers: list[tuple[str, str]]  # symbol, offset
    gloss: str
    examples: list[str]


class WordNet:
    def __init__(self, folder: Path) -> None:
        self.synsets: dict[tuple[str, str], Synset] = {}
        self.senses: dict[tuple[str, str], list[Synset]] = {}
        for part in ("noun", "verb", "adj", "adv"):
            for line in _lines(folder / f"data.{part}"):
                if not OFFENSIVE.search(line):
                    self.synsets[part, line[:8]] = _parse_synset(part, line)
            for fields in map(str.split, _lines(folder / f"index.{part}")):
                keys = [(part, offset) for offset in fields[-int(fields[2]) :]]
                self.senses[fields[0], part] = [self.synsets[key] for key in keys if key in self.synsets]
        self.tags: Counter[tuple[str, str]] = Counter()
        for key, _, count in map(str.split, _lines(folder / "cntlist.rev")):
            word, sense = key.split("%")
            self.tags[word, PARTS[sense[0]]] += int(count)
        text = " ".join(" ".join([synset.gloss, *synset.examples]) for synset in self.synsets.values())
        self.uses = Counter(re.findall(r"[a-z]+", text))
        self.uses_after_article = Counter(re.findall(r"\ban? ([a-z]+)", text))

    def entries(self) -> list[Entry]:
        """The first sense of the commonest words, each repeated by how common it is."""
        scored = []
        for (word, part), senses in self.senses.items():
            senses = [synset for synset in senses if word in synset.words]
            if not senses or not re.fullmatch("[a-z]{3,}", word):
                continue
            score = self.tags[word, part]
            if part == max(PARTS.values(), key=lambda p: (self.tags[word, p], bool(self.senses.get((word, p))))):
                score += min(self.uses[word], 20 + 5 * score) * (0.5 if part == "noun" else 0.15)
            elif part != "noun":
                continue  # "What does line mean?" should not pick a rare verb
            if part == "noun" and word in ANIMALS:
                senses = [synset for synset in senses if synset.file == ANIMAL]
            if part == "noun" and word in ANIMALS + EVERYDAY:
                score = 1000
            sense = USUAL_SENSES.get(word, 0) if part == "noun" else 0
            scored.append((score, self._entry(word, senses[sense])))
        scored.sort(reverse=True)
        return [entry for score, entry in scored[:KNOWN_WORDS] for _ in range(round(min(score, 1000) ** 0.4))]

    def passages(self, known: set[str]) -> list[str]:
        """A definition and its examples for each synset whose definition is not among the known ones."""
        return [
            " ".join([self._entry(synset.words[0], synset).definition, *map(sentence, synset.examples)])
            for synset in self.synsets.values()
            if not any(self._entry(word, synset).definition in known for word in synset.words)
        ]

    def sentences(self) -> list[str]:
        examples = (example for synset in self.synsets.values() for example in synset.examples)
        return sorted({sentence(example) for example in examples if example.count(" ") >= 3})

    def instances(self, kind: str) -> list[Synset]:
        """The named examples of a noun's first sense, such as every `city`."""
        pointers = self.senses[kind, "noun"][0].pointers
        keys = [("noun", offset) for symbol, offset in pointers if symbol == "~i"]
        return [self.synsets[key] for key in keys if key in self.synsets]

    def capitals(self) -> list[tuple[str, str]]:
        return [
            (word.removeprefix("capital of "), city.words[0])
            for city in self.instances("national_capital")
            for word in city.words
            if word.startswith("capital of ")
        ]

    def common_nouns(self, file: int) -> list[str]:
        words = {synset.words[0] for synset in self.synsets.values() if synset.file == file}
        return sorted(word for word in words if self.uses[word] >= 5)

    def _entry(self, word: str, synset: Synset) -> Entry:
        gloss = synset.gloss
        if synset.part == "verb":
            return Entry(word, f"to {word}", sentence(f"to {word} is to {gloss.removeprefix('to ')}"))
        if synset.part != "noun":
            return Entry(word, f"the word {word}", sentence(f"the word {word} means {gloss}"))
        if self.uses[word] >= 10 and word not in ANIMALS:
            uses = self.uses[word]
            countable = self.uses_after_article[word] > 0.09 * uses or self.uses[f"{word}s"] > 0.3 * uses
        else:
            countable = synset.file in COUNTABLE_FILES and word.islower()
        subject = with_article(word) if countable else word
        if countable and not DETERMINED.match(gloss):
            gloss = with_article(gloss)
        return Entry(word, subject, sentence(f"{subject} is {gloss}"))


def with_article(text: str) -> str:
    return f"an {text}" if re.match(r"(?!uni|us[eu]|eu|one)[aeiou]|hour|honor", text) else f"a {text}"


def sentence(text: str) -> str:
    text = text.strip(" ,:;")
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def _lines(path: Path) -> list[str]:
    """The lines after the licence, which is indented."""
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def _parse_synset(part: str, line: str) -> Synset:
    head, _, text = line.partition(" | ")
    fields = head.split()
    end = 4 + 2 * int(fields[3], 16)
    words = [re.sub(r"\(.*", "", word).replace("_", " ") for word in fields[4:end:2]]
    pointers = [(fields[i], fields[i + 1]) for i in range(end + 1, end + 1 + 4 * int(fields[end]), 4)]
    text = text.replace("`", "'")
    gloss = re.split(r'[;:"]', re.sub(r"\s*\([^)]*\)", "", text))[0].strip()
    return Synset(part, int(fields[1]), words, pointers, gloss, re.findall(r'"([^"]+)"', text))
