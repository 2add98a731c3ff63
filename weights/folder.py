"""Which files of a folder or a hub repository make up a model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.sidecar_files import read_json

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
# As in llama.cpp: the quantisations that are chosen when none is named, and the GGUF files that are not models.
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_A_MODEL = re.compile(r"(imatrix|mmproj).*\.gguf$", re.IGNORECASE)
_GGUF_NAME = re.compile(r"(?P<model>.*?)(?:[-.](?P<tag>\w+))?(?P<part>-\d{5}-of-\d{5})?\.gguf", re.IGNORECASE)


def choose_checkpoint(names: Iterable[str], place: str, tag: str | None = None) -> str:
    """Pick the checkpoint, or the index of its shards, from the relative paths of the files in `place`.

    `tag` is a GGUF file's quantisation, such as Q4_K_M.
    """
    paths = [path for path in map(PurePosixPath, names) if not _is_ignored(path)]
    if tag:
        found = _with_tag(list(map(str, paths)), tag, place)
    else:
        folders: dict[PurePosixPath, list[str]] = {}
        for path in paths:
            folders.setdefault(path.parent, []).append(path.name)
        found = _preferred([str(folder / name) for folder in folders for name in _checkpoints_among(folders[folder])])
    if not found:
        raise LoadError(f"{place} holds no checkpoint; name a .pth, .safetensors, .st or .gguf file, or its folder.")
    if len(found) > 1:
        if all(map(is_part_of_split, found)):
            raise split_model(f"{place}/{min(found)}")
        choices = [_shortest_name(name) for name in found]
        raise LoadError(f"{place} holds several checkpoints ({some(choices)}); name one, as in {place}/{max(choices)}.")
    return found[0]


def split_model(file: str) -> LoadError:
    return LoadError(f"{file} is one part of a split GGUF file; join the parts with `llama-gguf-split --merge`.")


def _is_ignored(path: PurePosixPath) -> bool:
    return any(part.startswith(".") for part in path.parts) or bool(_NOT_A_MODEL.search(path.name))


def _preferred(checkpoints: list[str]) -> list[str]:
    """Narrow the choice to a standard name, or among quantisations of one model to the usual one."""
    for name in STANDARD_NAMES:
        if name in checkpoints:
            return [name]
    matches = list(filter(None, map(_GGUF_NAME.fullmatch, checkpoints)))
    if len(matches) == len(checkpoints) and len({match["model"].lower() for match in matches}) == 1:
        for tag in DEFAULT_TAGS:
            if tagged := [name for name in checkpoints if _has_tag(name, tag)]:
                return tagged
    return checkpoints


def _with_tag(names: list[str], tag: str, place: str) -> list[str]:
    if tagged := [name for name in names if _has_tag(name, tag)]:
        return tagged
    tags = {match["tag"] or match.string for match in map(_GGUF_NAME.fullmatch, names) if match}
    remedy = f"choose from {some(tags, limit=12)}" if tags else f"it has no GGUF files at all, so leave out :{tag}"
    raise LoadError(f"{place} has no GGUF file of {tag}; {remedy}.")


def _has_tag(name: str, tag: str) -> bool:
    """Whether the path has `tag` as a whole word, in any case. So F16 does not match BF16, nor Q4_K match Q4_K_M."""
    return bool(re.search(rf"(^|[-./_]){re.escape(tag)}([-.].*)?\.gguf$", name, re.IGNORECASE))


def is_part_of_split(name: str) -> bool:
    match = _GGUF_NAME.fullmatch(name)
    return bool(match and match["part"])


def _checkpoints_among(files: list[str]) -> list[str]:
    """The checkpoints of one folder. A standard name or an index hides the other files, which may be its shards."""
    standard = [name for name in STANDARD_NAMES if name in files]
    indexes = [name for name in files if name.endswith(INDEX_SUFFIX)]
    return standard[:1] or indexes or [name for name in files if name.lower().endswith(CHECKPOINT_SUFFIXES)]


def _shortest_name(checkpoint: str) -> str:
    path = PurePosixPath(checkpoint)
    return str(path.parent) if path.name in STANDARD_NAMES else checkpoint


def checkpoint_file(path: Path, tag: str | None = None) -> Path:
    """The checkpoint that a path to a file or a folder stands for."""
    if not path.is_dir():
        return path
    return path / choose_checkpoint((file.name for file in path.iterdir()), str(path), tag)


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
