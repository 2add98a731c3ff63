"""Reading a tuned state from the bytes that a client has sent, in bounded time and memory.

Even `torch.load(weights_only=True)` calls constructors that a pickle names, and a few bytes can make it allocate
gigabytes. So a .pth file's pickle is only looked through here, for the places of its tensors.
"""

import io
import json
import pickletools
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.errors import LoadError, brief
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.tuned_format import BASE_MODEL, NO_STATE, NOT_FINITE, check_base_model, layers_of

_MAX_HEADER = 2**18  # bytes of a pickle, a safetensors header or a record; 61 layers take 12 KB
_MAX_MEMBERS = 4096
_MAX_DIMENSIONS = 8  # a pickle can give one long size to thousands of tensors, at a few bytes each
_ZIP_MAGIC, _ZIP_ENTRY = b"PK\x03\x04", b"PK\x01\x02"
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGES = {
    "torch DoubleStorage": "F64",
    "torch FloatStorage": "F32",
    "torch HalfStorage": "F16",
    "torch BFloat16Storage": "BF16",
}
_TENSOR, _PARAMETER = "torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_parameter"
_GLOBALS = {*_STORAGES, _TENSOR, _PARAMETER, "collections OrderedDict"}
_LITERALS = {"BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE", "NEWTRUE", "NEWFALSE"}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_ADVICE = "save only its time_state tensors, with torch.save or as safetensors"


class _Stored(NamedTuple):
    """Where a tensor's values are. Nothing is read until its shape has been checked."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], bytes]
    offset: int = 0  # in elements, as are the strides
    strides: tuple[int, ...] | None = None

    def load(self) -> NDArray[np.float32]:
        dtype = np.dtype(_DTYPES[self.dtype])
        values = np.frombuffer(self.read(), dtype)
        if not all(type(step) is int and 0 <= step <= len(values) for step in (self.offset, *(self.strides or ()))):
            raise ValueError("a tensor lies outside its storage")
        strides = self.strides and tuple(stride * dtype.itemsize for stride in self.strides)
        tensor: NDArray[Any] = np.ndarray(self.shape, dtype, values, self.offset * dtype.itemsize, strides)
        if self.dtype == "BF16":  # the upper half of a float32
            return (tensor.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore"):
            return tensor.astype(np.float32)


def largest_file(shape: ModelShape) -> int:
    """Return the most bytes that a state's file may have: its values in float64, and a mebibyte."""
    return 8 * shape.layers * shape.width * shape.head_size + 2**20


def read_upload(
    data: bytes, shape: ModelShape, loaded: BaseModelRecord, origin: str, allow_mismatch: bool
) -> NDArray[np.float32]:
    """Check a .pth or safetensors file, and return its state as (layers, heads, values, keys)."""
    if len(data) > largest_file(shape):
        raise LoadError(f"{origin} is larger than this model's limit of {largest_file(shape)} bytes; {_ADVICE}.")
    is_pickle = data.startswith(_ZIP_MAGIC)
    try:
        tensors, record = _open_archive(data, origin) if is_pickle else _open_safetensors(data, origin)
        layers = [layer.load() for layer in layers_of(tensors, shape, origin)]
    except LoadError:
        raise
    except Exception as error:  # damage can show in the ZIP reader, in the pickle's stack, or in an array's bounds
        raise LoadError(f"{origin} is cut off or damaged ({brief(error)}); send it again.") from error
    if not layers:
        raise LoadError(f"{origin} {NO_STATE}.")
    wkv = np.stack(layers)
    if not np.isfinite(wkv).all():
        raise LoadError(f"{origin} {NOT_FINITE}.")
    if record:
        check_base_model(record, loaded, origin, allow_mismatch)
    # The web-rwkv and Ai00 converters, which write the safetensors ones, swap the last two axes.
    return np.ascontiguousarray(wkv if is_pickle else wkv.swapaxes(2, 3))


def _open_safetensors(data: bytes, origin: str) -> tuple[dict[str, _Stored], str | bytes | None]:
    header_size = int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or header_size > _MAX_HEADER:
        raise LoadError(f"{origin} is not a tuned state's .pth or safetensors file; send it alone, not in a web form.")
    tensors = {
        name: _Stored(tuple(tensor["shape"]), tensor["dtype"], partial(bytes, tensor["data"]))
        for name, tensor in safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    }
    metadata = json.loads(data[8 : 8 + header_size]).get("__metadata__") or {}
    return tensors, metadata.get(BASE_MODEL)


def _open_archive(data: bytes, origin: str) -> tuple[dict[str, _Stored], str | bytes | None]:
    if data.count(_ZIP_ENTRY) > _MAX_MEMBERS:  # opening the archive makes an object for each
        raise LoadError(f"{origin} has too many members for a tuned state; {_ADVICE}.")
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members or any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
        raise LoadError(f"{origin} is a ZIP archive that torch.save did not write; unpack it, and send the state.")
    if any(members[name].file_size > _MAX_HEADER for name in ("data.pkl", BASE_MODEL) if name in members):
        raise LoadError(f"{origin} holds more than a tuned state; {_ADVICE}.")

    def read(name: str) -> bytes:
        return archive.read(members[name])

    tensors: dict[str, _Stored] = {}
    for name, value in _dictionary_items(read("data.pkl"), origin):
        match value:
            case (function, (tensor, *_)) if function == _PARAMETER:
                value = tensor
        match value:
            case (function, ((_, str(kind), str(key), *_), offset, size, strides, *_)) if function == _TENSOR:
                if name in tensors:
                    raise LoadError(f"{origin} holds several sets of tensors; {_ADVICE}.")
                if len(size) > _MAX_DIMENSIONS or not all(type(length) is int for length in size):
                    raise ValueError("a tensor has no size")
                tensors[name] = _Stored(size, _STORAGES[kind], partial(read, f"data/{key}"), offset, strides)
    return tensors, read(BASE_MODEL) if BASE_MODEL in members else None


def _dictionary_items(pickle: bytes, origin: str) -> list[tuple[str, Any]]:
    """Return the named items of all dictionaries in a pickle. A call stays a pair of its function and its arguments."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, Any] = {}
    items: list[tuple[str, Any]] = []

    def take(start: int) -> tuple[Any, ...]:
        taken = tuple(stack[start:])
        del stack[start:]
        return taken

    for opcode, argument, _ in pickletools.genops(pickle):
        match opcode.name:
            case "GLOBAL" if argument not in _GLOBALS:
                raise LoadError(f"{origin} holds a {str(argument).replace(' ', '.'):.100} object; {_ADVICE}.")
            case name if name in _LITERALS or name in ("GLOBAL", "EMPTY_DICT", "EMPTY_LIST"):
                stack.append(argument)
            case name if name in _TUPLE_LENGTHS:
                stack.append(take(len(stack) - _TUPLE_LENGTHS[name]))
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(take(marks.pop()))
            case "REDUCE":
                stack.append(take(-2))
            case "SETITEM" | "SETITEMS":
                taken = take(-2 if opcode.name == "SETITEM" else marks.pop())
                items += [item for item in zip(taken[::2], taken[1::2], strict=True) if isinstance(item[0], str)]
            case "APPEND" | "APPENDS" | "BUILD":
                take(marks.pop() if opcode.name == "APPENDS" else -1)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "PROTO" | "BINPERSID" | "STOP":
                pass
            case _:
                raise LoadError(f"{origin} holds more than tensors, or has another pickle protocol than 2; {_ADVICE}.")
    return items
