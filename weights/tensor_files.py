"""Mapping the tensors of a PyTorch or safetensors file into memory, without reading them."""

import pickle
import re
import zipfile
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import safetensors.torch
import torch

from rwkv7.weights.errors import LoadError, brief, damaged, some
from rwkv7.weights.folder import shard_names

ZIP_MAGIC = b"PK\x03\x04"
GGUF_MAGIC = b"GGUF"
# Files that get mistaken for a checkpoint, by their first bytes.
LOOKALIKES = {
    GGUF_MAGIC: "is a GGUF file, which holds a whole model; give it to --model by itself",
    b"fmgg": "is an rwkv.cpp file, which is not supported; use the model's .pth, safetensors or GGUF release",
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
    b"<!doctype": "is a web page, not the weights; download the file itself, or name it as owner/repo/file",
    b"<html": "is a web page, not the weights; download the file itself, or name it as owner/repo/file",
    b"\x80\x02\x8a\x0a": "is in the format of PyTorch before 1.6; load it and save it again with torch.save",
}
# Where trainers put the weights, beside the optimiser's state and their settings. The first that is there counts.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")
# The plain containers that trainers keep their settings in. Unpickling them runs no code of the file's.
SETTINGS_TYPES: list[Any] = [
    Namespace,
    SimpleNamespace,
    (dict, "lightning.fabric.utilities.data.AttributeDict"),
    (dict, "lightning_fabric.utilities.data.AttributeDict"),
    (dict, "pytorch_lightning.utilities.parsing.AttributeDict"),
]


def map_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint file, or of the shards that an index lists, under its stored name."""
    tensors: dict[str, torch.Tensor] = {}
    for name in shard_names(file):
        shard = _map_file(file.with_name(name))
        if repeated := tensors.keys() & shard.keys():
            raise LoadError(f"The shards of {file} hold {some(repeated)} twice; use the shards of one model.")
        tensors |= shard
    return tensors


def is_pickle(file: Path) -> bool:
    return _first_bytes(file).startswith(ZIP_MAGIC)


def is_gguf(file: Path) -> bool:
    return _first_bytes(file).startswith(GGUF_MAGIC)


def _first_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(32)
    except FileNotFoundError as error:
        raise LoadError(f"{file} is missing; check the path, and that the whole model was copied.") from error


def _map_file(file: Path) -> dict[str, torch.Tensor]:
    # Converters disagree about extensions, so the content decides.
    start = _first_bytes(file)
    if start.startswith(ZIP_MAGIC):
        return _map_pickle(file)
    for magic, complaint in LOOKALIKES.items():
        if start.lower().startswith(magic.lower()):
            raise LoadError(f"{file} {complaint}.")
    if not start:
        raise LoadError(f"{file} is empty, so not a checkpoint; download or save it again.")
    if start[4:9] != b"\0\0\0\0{":  # safetensors: the header's length in eight bytes, then the header in JSON
        raise LoadError(f"{file} is not a PyTorch, safetensors or GGUF file; name the model's weights or their folder.")
    try:
        return safetensors.torch.load_file(file)
    except (safetensors.SafetensorError, RuntimeError, MemoryError) as error:
        if "unknown variant" in str(error):
            raise LoadError(f"{file} holds tensors of an unknown type; use the model's unquantised release.") from error
        raise _unreadable(file, error) from error


def _map_pickle(file: Path) -> dict[str, torch.Tensor]:
    advice = "save only the model's state_dict(), or convert it to safetensors"
    _check_archive(file)
    try:
        with torch.serialization.safe_globals(SETTINGS_TYPES):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        what = f"a {culprit[1]} object" if culprit else "more than tensors"
        raise LoadError(f"{file} holds {what}, and loading that could run code; {advice}.") from error
    except Exception as error:  # a damaged archive fails in the zip reader, the unpickler or a tensor's constructor
        raise _unreadable(file, error) from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} holds a {type(content).__name__}, not named tensors; {advice}.")
    found = _state_dicts(content)
    if len(found) > 1:
        raise LoadError(f"{file} holds several sets of weights ({some(found)}); {advice}.")
    weights = next(iter(found.values()), content)
    return {str(name): value.detach() for name, value in weights.items() if isinstance(value, torch.Tensor)}


def _state_dicts(content: dict[Any, Any], depth: int = 3) -> dict[str, dict[Any, Any]]:
    """The dictionaries in `content` that hold a model's layers, by the keys that lead to them."""
    names = [str(name) for name, value in content.items() if isinstance(value, torch.Tensor)]
    if any("blocks." in name or "layers." in name for name in names):
        return {"": content}
    nested = {str(key): value for key, value in content.items() if isinstance(value, dict) and depth}
    keys = [key for key in WRAPPER_KEYS if nested.get(key)][:1] or list(nested)
    return {
        f"{key}.{path}".rstrip("."): weights
        for key in keys
        for path, weights in _state_dicts(nested[key], depth - 1).items()
    }


def _check_archive(file: Path) -> None:
    """Tell a whole ZIP file of another kind from a damaged checkpoint, which torch.load reports alike."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise _unreadable(file, error) from error
    if "constants.pkl" in names:
        raise LoadError(f"{file} is a TorchScript program, not a checkpoint; save the model's state_dict().")
    if "data.pkl" not in names:
        raise LoadError(f"{file} is a ZIP archive, not a checkpoint; if it holds a model, unpack it and name that.")


def _unreadable(file: Path, error: Exception) -> LoadError:
    if isinstance(error, MemoryError) or "Cannot allocate memory" in str(error):
        return LoadError(f"There is too little memory to map {file}; free some, or choose a smaller model.")
    return damaged(file, brief(error).split(". ")[0])
