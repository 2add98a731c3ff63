"""The mix of documents, and its packing into training batches."""

from random import Random

import numpy as np
from dialogue import Dialogue
from lexicon import Lexicon
from phrases import STORY, expand
from spans import PROSE, Span, plain_text
from tokenizers import Tokenizer

STEPS_PER_GROUP = 8


def document(lexicon: Lexicon, random: Random) -> list[Span]:
    roll = random.random()
    if roll < 0.85:
        return Dialogue(lexicon, random).write()
    if roll < 0.86:
        values = {kind: lexicon.value(kind, random) for kind in ("name", "city", "animal", "food")}
        entry = random.choice(lexicon.entries)
        return [Span(expand(STORY, random).format(**values, **entry._asdict()), PROSE)]
    paragraphs = [_paragraph(lexicon, random) for _ in range(random.choice([1, 1, 2, 3]))]
    return [Span("\n\n".join(paragraphs), PROSE)]


def _paragraph(lexicon: Lexicon, random: Random) -> str:
    count, roll = random.randint(2, 7), random.random()
    if roll < 0.3 and not lexicon.held_out:
        return " ".join(entry.definition for entry in random.choices(lexicon.entries, k=count))
    return " ".join(random.choices(lexicon.passages if roll < 0.7 else lexicon.sentences, k=count))


class Batches:
    """An endless data set whose item is a group of consecutive batches: tokens and their importance in the loss.

    The first half of a batch's rows go on where the last batch stopped. The others start at a document.
    """

    def __init__(self, lexicon: Lexicon, tokenizer: Tokenizer, rows: int, length: int) -> None:
        self._lexicon, self._tokenizer, self._half, self._length = lexicon, tokenizer, rows // 2, length

    def __len__(self) -> int:
        return 2**31

    def __getitem__(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        random, length = Random(seed), self._length
        running = [self._row(STEPS_PER_GROUP * length + 1, random) for _ in range(self._half)]
        batches = []
        for start in range(0, STEPS_PER_GROUP * length, length):
            rows = [row[:, start : start + length + 1] for row in running]
            rows += [self._row(length + 1, random) for _ in range(self._half)]
            tokens, importance = np.stack(rows, axis=1)
            batches.append((tokens.astype(np.int64), importance))
        return batches

    def _row(self, length: int, random: Random) -> np.ndarray:
        """Token ids above their importance, for documents that each follow token 0."""
        tokens, importance = [0], [0.0]
        while len(tokens) < length:
            spans = document(self._lexicon, random)
            encoding = self._tokenizer.encode(plain_text(spans))
            by_character = np.repeat([span.importance for span in spans], [len(span.text) for span in spans])
            tokens += [*encoding.ids, 0]
            importance += [*by_character[[end - 1 for _, end in encoding.offsets]].tolist(), spans[-1].importance]
        return np.array([tokens[:length], importance[:length]], dtype=np.float32)
