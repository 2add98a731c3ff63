"""Choosing the tokenizer that goes with a checkpoint."""

import os
from pathlib import Path

from rwkv7.weights.bpe import bpe_tokenizer, is_bpe
from rwkv7.weights.errors import LoadError
from rwkv7.weights.folder import TOKENIZER_NAMES
from rwkv7.weights.sidecar_files import read_json
from rwkv7.weights.tokenizer import ByteTokenizer, Tokenizer
from rwkv7.weights.world import world_tokenizer

WORLD_ROWS = range(65530, 65537)
PILE_ROWS = range(50277, 50433)
# Models round their vocabulary up to a convenient size. More spare rows than this mean another vocabulary.
MAX_SPARE_ROWS = 1023


def open_tokenizer(choice: str) -> Tokenizer:
    """The tokenizer that a `--tokenizer` value names: `world`, `bytes` or a file."""
    if choice == "world":
        return world_tokenizer()
    if choice == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(choice))
    if not os.path.isfile(path):
        raise LoadError(f"There is no tokenizer file {choice!r}; give `world`, `bytes` or the path of a file.")
    return _from_file(path)


def find_tokenizer(rows: int, folder: Path | None) -> Tokenizer:
    """The tokenizer for a model with `rows` embeddings whose checkpoint lies in `folder`."""
    if rows == 256:
        return ByteTokenizer()
    beside = [folder / name for name in TOKENIZER_NAMES if (folder / name).is_file()] if folder else []
    misfits = ""
    for path in beside:
        if rows in WORLD_ROWS and path.suffix == ".json" and not is_bpe(read_json(path)):
            continue  # a Transformers release's rendering of the World vocabulary
        tokenizer = _from_file(path)
        if _fits(tokenizer, rows):
            return tokenizer
        misfits += f" ({path} has {len(tokenizer.pieces):,})"
    if rows in WORLD_ROWS:
        return world_tokenizer()
    wanted = "GPT-NeoX's 20B_tokenizer.json, which Pile models use" if rows in PILE_ROWS else "its tokenizer.json"
    raise LoadError(f"Found no tokenizer for the model's {rows:,} tokens{misfits}; give --tokenizer {wanted}.")


def check_fit(tokenizer: Tokenizer, rows: int) -> None:
    if not _fits(tokenizer, rows):
        raise LoadError(
            f"The tokenizer has {len(tokenizer.pieces):,} tokens but the model has {rows:,}; "
            "leave --tokenizer out, or give the one that the model was trained with."
        )


def _fits(tokenizer: Tokenizer, rows: int) -> bool:
    return 0 <= rows - len(tokenizer.pieces) <= MAX_SPARE_ROWS


def _from_file(path: Path) -> Tokenizer:
    return bpe_tokenizer(path) if path.suffix.lower() == ".json" else world_tokenizer(path)
