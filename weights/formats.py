"""Mapping the tensors of a PyTorch or safetensors file into memory, without reading them."""

import pickle
import re
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from rwkv7.weights.errors import LoadError, brief, some
from rwkv7.weights.folder import shard_names

ZIP_MAGIC = b"PK\x03\x04"
# Files that get mistaken for a checkpoint, by their first bytes.
LOOKALIKES = {
    b"GGUF": "is a GGUF file, which is not supported; use the model's .pth or safetensors release",
    b"fmgg": "is an rwkv.cpp file, which is not supported; use the model's .pth or safetensors release",
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
    b"<!doctype": "is a web page, not the weights; download the file itself, or name it as owner/repo/file",
    b"\x80\x02\x8a\x0a": "is in the format of PyTorch before 1.6; load it and save it again with torch.save",
}


def map_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint file, or of the shards that an index lists, under its stored name."""
    tensors: dict[str, torch.Tensor] = {}
    for name in shard_names(file):
        shard = _map_file(file.with_name(name))
        if repeated := tensors.keys() & shard.keys():
            raise LoadError(f"The shards of {file} hold {some(repeated)} twice; download the model again.")
        tensors |= shard
    return tensors


def is_pickle(file: Path) -> bool:
    return _first_bytes(file).startswith(ZIP_MAGIC)


def _first_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(32)
    except FileNotFoundError as error:
        raise LoadError(f"{file} is missing; check the path, or download the model again.") from error


def _map_file(file: Path) -> dict[str, torch.Tensor]:
    # Converters disagree about extensions, so the content decides.
    start = _first_bytes(file)
    if start.startswith(ZIP_MAGIC):
        return _map_pickle(file)
    for magic, complaint in LOOKALIKES.items():
        if start.lower().startswith(magic.lower()):
            raise LoadError(f"{file} {complaint}.")
    if start[8:9] != b"{":  # safetensors: eight bytes of length, then a JSON header
        raise LoadError(f"{file} is not a PyTorch or safetensors checkpoint; check the path, or download it again.")
    try:
        return safetensors.torch.load_file(file)
    except (safetensors.SafetensorError, RuntimeError, MemoryError) as error:
        raise _unreadable(file, error) from error


def _map_pickle(file: Path) -> dict[str, torch.Tensor]:
    advice = "save only the model's state_dict(), or convert it to safetensors"
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        what = f"a {culprit[1]} object" if culprit else "more than tensors"
        raise LoadError(f"{file} holds {what}, and loading that could run code; {advice}.") from error
    except Exception as error:  # a damaged archive fails in the zip reader, the unpickler or a tensor's constructor
        raise _unreadable(file, error) from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} holds a {type(content).__name__}, not named tensors; {advice}.")
    if others := [str(k) for k, v in content.items() if not (isinstance(k, str) and isinstance(v, torch.Tensor))]:
        raise LoadError(f"{file} holds entries that are not tensors ({some(others)}); {advice}.")
    return {name: tensor.detach() for name, tensor in content.items()}


def _unreadable(file: Path, error: Exception) -> LoadError:
    if isinstance(error, MemoryError) or "Cannot allocate memory" in str(error):
        return LoadError(f"There is too little memory to map {file}; free some, or choose a smaller model.")
    cause = brief(error).split(". ")[0]
    target = file.resolve() if file.is_symlink() else "it"  # the hub's cache would restore a deleted link
    return LoadError(f"{file} is cut off or damaged ({cause}); delete {target} and download it again.")
