"""Tuned states: the WKV matrices that a model starts from in place of zeros."""

import hashlib
import io
import logging
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from rwkv7.private_files import private_opener
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError, brief, cannot_read
from rwkv7.weights.folder import INDEX_SUFFIX
from rwkv7.weights.schema import stack_state
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.tensor_files import is_pickle, map_tensors
from rwkv7.weights.tuned_format import BASE_MODEL, NO_STATE, STATE_NAME, check_base_model

log = logging.getLogger(__name__)

_SAFETENSORS_SUFFIXES = (".st", ".safetensors")


class TunedState(NamedTuple):
    wkv: torch.Tensor  # fp32 (layers, heads, values, keys)
    digest: str


def load_tuned_states(
    named: Iterable[tuple[str, str]], checkpoint: Checkpoint, allow_mismatch: bool = False
) -> dict[str, TunedState]:
    """Read each named file, and refuse one that was tuned for other weights.

    A state that is merged into the checkpoint gets the name "", which stands for a request that names no state.
    """
    states: dict[str, TunedState] = {}
    if checkpoint.state is not None:
        log.info("The checkpoint has a tuned state merged in. Requests start from it unless they name another.")
        states[""] = _with_digest(checkpoint.state)
    for name, path in named:
        if name in states:
            raise LoadError(f"Two states are named {name!r}: give each a name of its own.")
        file = Path(path).expanduser()
        states[name] = _with_digest(_read(file, checkpoint.shape))
        try:
            record = _read_base_model(file)
        except zipfile.BadZipFile as error:
            raise LoadError(f"{file} has a damaged record of its base model; copy it or tune it again.") from error
        if record:
            check_base_model(record, BaseModelRecord.of("", checkpoint), str(file), allow_mismatch)
    return states


def _with_digest(wkv: torch.Tensor) -> TunedState:
    return TunedState(wkv, hashlib.sha256(wkv.numpy().data).hexdigest())


def _read(file: Path, shape: ModelShape) -> torch.Tensor:
    """Read a state that stands alone or is merged into a whole checkpoint."""
    try:
        wkv = stack_state(map_tensors(file), shape, str(file))
    except OSError as error:
        raise cannot_read(file, error) from error
    if wkv is None:
        raise LoadError(f"{file} {NO_STATE}.")
    # The web-rwkv and Ai00 converters, which write the safetensors ones, swap the last two axes.
    return wkv if is_pickle(file) else wkv.mT.contiguous()


def _read_base_model(file: Path) -> str | bytes | None:
    if is_pickle(file):
        with zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(f"/{BASE_MODEL}")]
            return archive.read(members[0]) if members else None
    if file.name.endswith(INDEX_SUFFIX):
        return None
    with safetensors.safe_open(file, "pt") as stream:
        return (stream.metadata() or {}).get(BASE_MODEL)


def check_replaceable(file: Path) -> None:
    """Refuse, before any work is done, a place where a state cannot be written or would destroy something else."""
    try:
        if file.exists() and not (file.is_file() and (file.stat().st_size == 0 or _holds_only_a_state(file))):
            raise LoadError(f"{file} exists and is not a tuned state; choose another name, or delete it first.")
        _partial(file).touch()
        _partial(file).unlink()
    except OSError as error:
        raise LoadError(f"Cannot write {file} ({brief(error)}); check the path and its permissions.") from error


def write_tuned_state(file: Path, wkv: torch.Tensor, base: BaseModelRecord) -> None:
    """Replace `file` wholly or not at all. wkv: fp32 (layers, heads, values, keys)."""
    layers = {f"blocks.{layer}.att.time_state": state.to("cpu", copy=True) for layer, state in enumerate(wkv)}
    if file.suffix.lower() in _SAFETENSORS_SUFFIXES:
        transposed = {name: state.mT.contiguous() for name, state in layers.items()}
        data = safetensors.torch.save(transposed, {"format": "pt", BASE_MODEL: base.to_json()})
    else:
        data = _pickled(layers, base)
    partial = _partial(file)
    try:
        with open(partial, "wb", opener=private_opener) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file.resolve())
    except OSError as error:
        raise LoadError(f"Cannot write {file} ({brief(error)}).") from error
    finally:
        partial.unlink(missing_ok=True)


def _pickled(layers: dict[str, torch.Tensor], base: BaseModelRecord) -> bytes:
    buffer = io.BytesIO()
    torch.save(layers, buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        folder = archive.namelist()[0].split("/")[0]  # PyTorch wants every member in one folder
        archive.writestr(zipfile.ZipInfo(f"{folder}/{BASE_MODEL}"), base.to_json())
    return buffer.getvalue()


def _partial(file: Path) -> Path:
    return file.resolve().with_name(f".{file.name}.{os.getpid()}.partial")


def _holds_only_a_state(file: Path) -> bool:
    try:
        names = map_tensors(file)
        return bool(names) and all(map(STATE_NAME.fullmatch, names))
    except LoadError:
        return False
