"""Tuned states: the WKV matrices that a model starts from in place of zeros."""

import hashlib
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from rwkv7.weights.errors import LoadError, brief
from rwkv7.weights.formats import is_pickle, map_tensors
from rwkv7.weights.shape import ModelShape

_KEY = re.compile(r"(?:^|\.)blocks\.([0-9]+)\.att\.time_state$")
_SAFETENSORS_SUFFIXES = (".st", ".safetensors")


class TunedState(NamedTuple):
    wkv: torch.Tensor  # fp32 (layers, heads, values, keys)
    digest: str


def read_tuned_states(named: Iterable[tuple[str, str]], shape: ModelShape) -> dict[str, TunedState]:
    states: dict[str, TunedState] = {}
    for name, path in named:
        if name in states:
            raise LoadError(f"Two states are named {name!r}: give each a name of its own.")
        wkv = _read(Path(path).expanduser(), shape)
        states[name] = TunedState(wkv, hashlib.sha256(wkv.numpy().data).hexdigest())
    return states


def _read(file: Path, shape: ModelShape) -> torch.Tensor:
    """The state may stand alone, or be merged into a whole checkpoint."""
    try:
        layers = {int(found[1]): tensor for key, tensor in map_tensors(file).items() if (found := _KEY.search(key))}
    except OSError as error:
        raise LoadError(f"Cannot read {file} ({brief(error)}); check the path and its permissions.") from error
    if not layers:
        raise LoadError(f"{file} holds no blocks.N.att.time_state tensors; name a tuned state's file.")
    size = (shape.heads, shape.head_size, shape.head_size)
    if sorted(layers) != list(range(shape.layers)) or any(tensor.shape != size for tensor in layers.values()):
        raise LoadError(
            f"{file} has {len(layers)} layers of {tuple(layers[min(layers)].shape)}, and this model needs "
            f"{shape.layers} of {size}; use a state that was tuned for it."
        )
    wkv = torch.stack([layers[layer].float() for layer in range(shape.layers)])
    if not wkv.isfinite().all():
        raise LoadError(f"{file} holds values that are not finite; its tuning diverged, so tune it again.")
    # The web-rwkv and Ai00 converters, which write the safetensors ones, swap the last two axes.
    return wkv if is_pickle(file) else wkv.mT.contiguous()


def check_replaceable(file: Path) -> None:
    """Refuse, before any work is done, a place where a state cannot be written or would destroy something else."""
    try:
        if file.exists() and not (file.is_file() and (file.stat().st_size == 0 or _holds_only_a_state(file))):
            raise LoadError(f"{file} exists and is not a tuned state; choose another name, or delete it first.")
        _partial(file).touch()
        _partial(file).unlink()
    except OSError as error:
        raise LoadError(f"Cannot write {file} ({brief(error)}); check the path and its permissions.") from error


def write_tuned_state(file: Path, wkv: torch.Tensor) -> None:
    """Replace `file` wholly or not at all. wkv: fp32 (layers, heads, values, keys)."""
    layers = {f"blocks.{layer}.att.time_state": state.to("cpu", copy=True) for layer, state in enumerate(wkv)}
    if file.suffix.lower() in _SAFETENSORS_SUFFIXES:
        data = safetensors.torch.save({name: state.mT.contiguous() for name, state in layers.items()})
    else:
        torch.save(layers, buffer := io.BytesIO())
        data = buffer.getvalue()
    partial = _partial(file)
    try:
        with partial.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file.resolve())
    except OSError as error:
        raise LoadError(f"Cannot write {file} ({brief(error)}).") from error
    finally:
        partial.unlink(missing_ok=True)


def _partial(file: Path) -> Path:
    return file.resolve().with_name(f".{file.name}.{os.getpid()}.partial")


def _holds_only_a_state(file: Path) -> bool:
    try:
        return all(map(_KEY.search, map_tensors(file)))
    except LoadError:
        return False
