"""The format of state files and exports: safetensors, with a version and a checksum."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

FORMAT, VERSION = "rwkv7-state", 1
SUFFIX = ".safetensors"
_DTYPES = {"float16": "F16", "float32": "F32", "uint8": "U8"}


class StateFileError(ValueError):
    """The message completes the sentence "The file …"."""


class StoredState(NamedTuple):
    fingerprint: str
    position: int
    tensors: dict[str, NDArray[Any]]  # with the names and shapes of the model's `StateLayout`

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def is_finite(self) -> bool:
        return all(map(_is_finite, self.tensors.values()))

    def copy(self) -> "StoredState":
        return self._replace(tensors={name: tensor.copy() for name, tensor in self.tensors.items()})


def dump(state: StoredState | None, log: bytes | None = None) -> bytes:
    return b"".join(pieces(state, log))


def pieces(state: StoredState | None, log: bytes | None = None) -> list[bytes | memoryview]:
    """Return a file's contents, uncopied. The library's writer would copy them while holding the interpreter lock."""
    metadata = {"format": FORMAT, "version": str(VERSION)}
    tensors: dict[str, NDArray[Any]] = {}
    if state:
        metadata |= {"fingerprint": state.fingerprint, "position": str(state.position)}
        tensors |= {name: np.ascontiguousarray(state.tensors[name]) for name in sorted(state.tensors)}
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
    """Return the state and the log, either of which a file may lack."""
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
    state = _state(tensors, metadata) if tensors else None
    return state, None if log is None else log.tobytes()


def _state(tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> StoredState:
    if any(tensor.dtype not in (np.float16, np.float32) for tensor in tensors.values()):
        raise StateFileError("does not hold a state in float16 or float32")
    try:
        return StoredState(metadata["fingerprint"], int(metadata["position"]), tensors)
    except (KeyError, ValueError):
        raise StateFileError("lacks its state's fingerprint or position") from None


def _is_finite(tensor: NDArray[Any]) -> bool:
    """As integers, infinities and NaNs are the largest values of each sign. In float16, np.isfinite is far slower."""
    limits = {f"i{tensor.itemsize}": np.inf, f"u{tensor.itemsize}": -np.inf}
    return all(tensor.view(to).max(initial=0) < tensor.dtype.type(limit).view(to) for to, limit in limits.items())


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, value)
    return f"{value:08x}"
