"""Which files of a folder or a hub repository make up a model."""

from collections.abc import Iterable
from pathlib import Path

from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.text_files import read_json

INDEX_SUFFIX = ".index.json"
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors", ".st", ".gguf")
# The names that Transformers saves under, best first.
STANDARD_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
CONFIG = "config.json"
WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"
TOKENIZER_NAMES = (WORLD_VOCABULARY, "tokenizer.json", "20B_tokenizer.json")


def choose_checkpoint(names: Iterable[str], place: str) -> str:
    """Pick the checkpoint, or the index of its shards, from the names of the files in `place`."""
    visible = {name for name in names if not name.startswith(".")}
    for name in STANDARD_NAMES:
        if name in visible:
            return name
    found = [name for name in visible if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in visible if name.lower().endswith(CHECKPOINT_SUFFIXES)]
    if not found:
        raise LoadError(f"{place} holds no checkpoint; name a .pth, .safetensors or .st file, or a folder with one.")
    if len(found) > 1:
        raise LoadError(f"{place} holds several checkpoints ({some(found)}); name one, as in {place}/{max(found)}.")
    return found[0]


def checkpoint_file(path: Path) -> Path:
    """The checkpoint that a path to a file or a folder stands for."""
    if not path.is_dir():
        return path
    return path / choose_checkpoint((file.name for file in path.iterdir()), str(path))


def shard_names(file: Path) -> list[str]:
    """The files beside `file` that hold the tensors: those that an index lists, or else the file itself."""
    if not file.name.endswith(INDEX_SUFFIX):
        return [file.name]
    weight_map = read_json(file).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LoadError(f"{file} has no weight_map from tensors to files; download it again.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise LoadError(f"{file} lists {name!r}, which is not a file beside it; download it again.")
    return sorted(set(weight_map.values()))
