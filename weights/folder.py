"""Which files of a folder or a hub repository make up a model."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.text_files import read_json

INDEX_SUFFIX = ".index.json"
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".st", ".gguf")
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
    """Pick the checkpoint, or the index of its shards, from the relative paths of the files in `place`."""
    folders: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, names):
        if not any(part.startswith(".") for part in path.parts):
            folders.setdefault(path.parent, []).append(path.name)
    found = [str(folder / name) for folder, files in folders.items() for name in _checkpoints_among(files)]
    for name in STANDARD_NAMES:
        if name in found:
            return name
    if not found:
        raise LoadError(f"{place} holds no checkpoint; name a .pth, .safetensors or .st file, or a folder with one.")
    if len(found) > 1:
        choices = [_shortest_name(name) for name in found]
        raise LoadError(f"{place} holds several checkpoints ({some(choices)}); name one, as in {place}/{max(choices)}.")
    return found[0]


def _checkpoints_among(files: list[str]) -> list[str]:
    """The checkpoints of one folder. A standard name or an index hides the other files, which may be its shards."""
    standard = [name for name in STANDARD_NAMES if name in files]
    indexes = [name for name in files if name.endswith(INDEX_SUFFIX)]
    return standard[:1] or indexes or [name for name in files if name.lower().endswith(CHECKPOINT_SUFFIXES)]


def _shortest_name(checkpoint: str) -> str:
    path = PurePosixPath(checkpoint)
    return str(path.parent) if path.name in STANDARD_NAMES else checkpoint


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
        raise LoadError(f"{file} has no weight_map from tensors to files; name a checkpoint or its index.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise LoadError(f"{file} lists {name!r}, which is not a file beside it; keep shards beside their index.")
    return sorted(set(weight_map.values()))
