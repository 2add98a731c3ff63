"""Build the lexicon from WordNet and Faker, train the tokenizer and write the held-out text."""

import argparse
import importlib
import re
from dataclasses import replace
from pathlib import Path
from random import Random

import corpus
import paths
import wordnet
from lexicon import Lexicon
from spans import plain_text
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

END_OF_TEXT = "<|rwkv_end_of_text|>"
VOCABULARY = 4096
HELD_OUT_BYTES = 150_000
# No token joins a newline or ">" to other text, so role labels and the open tags that end prompts are token boundaries.
PIECES = r" ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}>]+|>|\n\n?|\s"
LOCALES = ["en_US", "en_GB", "en_IE", "en_IN", "de_DE", "es_ES", "fr_FR", "it_IT", "nl_NL", "pt_BR", "sv_SE", "tr_TR"]
COLOURS = (
    "red orange yellow green blue purple pink brown black white grey gray gold silver violet teal turquoise indigo"
)
JOBS = "teacher doctor nurse programmer farmer pilot baker lawyer student writer painter cook driver scientist musician"


def build_lexicon(folder: Path) -> Lexicon:
    net = wordnet.WordNet(folder)
    entries, capitals = net.entries(), net.capitals()
    people = [importlib.import_module(f"faker.providers.person.{locale}").Provider for locale in LOCALES]
    cities = [city for kind in ("city", "national_capital", "state_capital", "port") for city in net.instances(kind)]
    known = {entry.word for entry in entries}
    values = {
        "name": sorted({name for person in people for name in person.first_names}) + sorted(people[0].first_names) * 5,
        "surname": sorted({name for person in people for name in person.last_names}),
        # A city that WordNet's own text often names is listed more often.
        "city": [city.words[0] for city in cities for _ in range(1 + min(len(city.pointers), 20) // 2)],
        "word": sorted(known),
        "rare word": sorted({word for word, _ in net.senses if word.isalpha() and not net.uses[word]} - known),
        "animal": wordnet.ANIMALS,
        "food": net.common_nouns(wordnet.FOOD) + ["pizza", "sushi", "pasta", "ice cream", "chocolate"] * 5,
        "colour": COLOURS.split(),
        "job": JOBS.split(),
    }
    return Lexicon(entries, capitals, net.passages({entry.definition for entry in entries}), net.sentences(), values)


def train_tokenizer(lexicon: Lexicon) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    random = Random("tokenizer")
    tokenizer.train_from_iterator((plain_text(corpus.document(lexicon, random)) for _ in range(20_000)), trainer)
    return tokenizer


def held_out_text(training: Lexicon, lexicon: Lexicon) -> str:
    # Passages quote example sentences, and the two are split separately: leave out what reached training that way.
    seen = "\n".join(training.passages)
    lexicon = replace(
        lexicon,
        passages=[passage for passage in lexicon.passages if not re.search(r"[.!?] ", passage)],
        sentences=[sentence for sentence in lexicon.sentences if sentence not in seen],
    )
    random = Random("held out")
    documents: list[str] = []
    while sum(map(len, documents)) < HELD_OUT_BYTES:
        text = plain_text(corpus.document(lexicon, random))
        if len(text) > 150:  # a shorter one could well have come up in training too
            documents.append(text)
    return f"\n{END_OF_TEXT}\n".join(documents) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="WordNet 3.0's database")
    build_lexicon(parser.parse_args().wordnet).save(paths.LEXICON)
    training, held_out = Lexicon.load(paths.LEXICON), Lexicon.load(paths.LEXICON, held_out=True)
    train_tokenizer(training).save(str(paths.TOKENIZER), pretty=False)
    paths.HELD_OUT.write_text(held_out_text(training, held_out), encoding="utf-8")


if __name__ == "__main__":
    main()
