"""The format of state files and exports: safetensors, with a version and a checksum."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rwkv7.weights.shape import ModelShape

FORMAT, VERSION = "rwkv7-state", 1
SUFFIX = ".safetensors"
_DTYPES = {"float16": "F16", "float32": "F32", "uint8": "U8"}


class StateFileError(ValueError):
    """The message completes the sentence "The file …"."""


class StoredState(NamedTuple):
    fingerprint: str
    position: int
    shifts: NDArray[Any]  # (layers, 2, width): of the time mix, then of the channel mix
    wkv: NDArray[Any]  # (layers, heads, values, keys)

    def fits(self, shape: ModelShape) -> bool:
        matrices = (shape.layers, shape.heads, shape.head_size, shape.head_size)
        return self.shifts.shape == (shape.layers, 2, shape.width) and self.wkv.shape == matrices

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.shifts).all() and np.isfinite(self.wkv).all())


def dump(state: StoredState | None, log: bytes | None = None) -> bytes:
    return b"".join(pieces(state, log))


def pieces(state: StoredState | None, log: bytes | None = None) -> list[bytes | memoryview]:
    """A file's contents, uncopied. The library's writer would copy them while holding the interpreter lock."""
    metadata = {"format": FORMAT, "version": str(VERSION)}
    tensors: dict[str, NDArray[Any]] = {}
    if state:
        metadata |= {"fingerprint": state.fingerprint, "position": str(state.position)}
        tensors |= {"shifts": np.ascontiguousarray(state.shifts), "wkv": np.ascontiguousarray(state.wkv)}
    if log is not None:
        tensors["log"] = np.frombuffer(log, np.uint8)
    header: dict[str, object] = {"__metadata__": metadata | {"crc32": _checksum(tensors)}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(tensor.data for tensor in tensors.values())]


def parse(data: bytes) -> tuple[StoredState | None, bytes | None]:
    """The state and the log, either of which a file may lack."""
    try:
        tensors = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
        raise StateFileError(f"is cut off, damaged or not safetensors ({error!s:.100})") from None
    if metadata.get("format") != FORMAT:
        raise StateFileError("is a safetensors file, but was not written by rwkv7 as a state or an export")
    if metadata.get("version") != str(VERSION):
        raise StateFileError(f"has format version {metadata.get('version')!s:.20}, which needs a newer rwkv7")
    if metadata.get("crc32") != _checksum(tensors):
        raise StateFileError("is damaged: its checksum does not match")
    log = tensors.pop("log", None)
    return _state(tensors, metadata) if tensors else None, None if log is None else log.tobytes()


def _state(tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> StoredState:
    if tensors.keys() != {"shifts", "wkv"} or any(t.dtype not in (np.float16, np.float32) for t in tensors.values()):
        raise StateFileError("does not hold a state's two tensors, shifts and wkv, in float16 or float32")
    try:
        return StoredState(metadata["fingerprint"], int(metadata["position"]), tensors["shifts"], tensors["wkv"])
    except (KeyError, ValueError):
        raise StateFileError("lacks its state's fingerprint or position") from None


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, value)
    return f"{value:08x}"
