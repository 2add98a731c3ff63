"""A GGUF file's metadata and tensors, under their stored names.

Tensors are read, not mapped: mapped pages would count towards the process beside the model's own copy.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from rwkv7.weights.errors import LoadError, brief, damaged
from rwkv7.weights.gguf_blocks import BLOCK_TYPES
from rwkv7.weights.grouped_format import Grouped, GroupLayout

FLOAT_TYPES = {
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_WIDENED = GGMLQuantizationType.Q8_0  # what the grouped format cannot hold exactly is converted to this
_CHUNK = 2**19  # weights converted at a time, which then stay in the processor's cache
_LONGEST_ARRAY = 2**22  # many times the largest vocabulary, so that a damaged count is found quickly


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order

    @property
    def layout(self) -> GroupLayout | None:
        """The layout that `grouped()` returns. None for a tensor of floats."""
        return None if self.type in FLOAT_TYPES else BLOCK_TYPES.get(self.type, BLOCK_TYPES[_WIDENED]).layout

    @property
    def is_widened(self) -> bool:
        return self.type not in FLOAT_TYPES and self.type not in BLOCK_TYPES

    def dense(self) -> torch.Tensor:
        """Floats in their stored dtype, or quantised values in float32."""
        if self.type in FLOAT_TYPES:
            data = self._read(0, math.prod(self.shape[:-1]))
            return torch.from_numpy(data).view(FLOAT_TYPES[self.type]).view(self.shape)
        values = np.empty(self.shape, np.float32).reshape(-1, self.shape[-1])
        for rows, data in self._chunks():
            values[rows] = self._dequantize(data)
        return torch.from_numpy(values).view(self.shape)

    def grouped(self) -> Grouped:
        """A quantised matrix in the grouped format."""
        kind = _WIDENED if self.is_widened else self.type
        layout, convert = BLOCK_TYPES[kind]
        matrix = layout.empty(*self.shape)
        for rows, data in self._chunks():
            if self.is_widened:
                data = gguf.quantize(self._dequantize(data), kind)
            blocks = data.reshape(len(data), -1, gguf.GGML_QUANT_SIZES[kind][1])
            for whole, part in zip(matrix.arrays(), convert(blocks).arrays(), strict=True):
                whole[rows] = part
        return matrix

    def _chunks(self) -> Iterator[tuple[slice, NDArray[np.uint8]]]:
        """Yield ranges of rows, with their bytes."""
        rows, step = math.prod(self.shape[:-1]), max(_CHUNK // self.shape[-1], 1)
        for first in range(0, rows, step):
            yield slice(first, first + step), self._read(first, min(step, rows - first))

    def _read(self, first: int, rows: int) -> NDArray[np.uint8]:
        row_bytes = gguf.quant_shape_to_byte_shape(self.shape, self.type)[-1]
        try:
            data = np.fromfile(self.file, np.uint8, rows * row_bytes, offset=self.offset + first * row_bytes)
            return data.reshape(rows, row_bytes)
        except (OSError, ValueError) as error:
            raise LoadError(f"{self.file} changed while it was being read ({brief(error)}); try again.") from error

    def _dequantize(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        try:
            return gguf.dequantize(data, self.type)
        except NotImplementedError:
            raise _unknown_type(self.file, self.type.name) from None


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            reader = _Reader(path)
        except (EOFError, ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise _unreadable(path, error) from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise LoadError(f"{path} was written for a big-endian machine; use the model's ordinary GGUF file.")
        self._fields = reader.fields
        self.tensors = {
            tensor.name: StoredTensor(path, tensor.data_offset, tensor.tensor_type, tuple(tensor.shape[::-1].tolist()))
            for tensor in reader.tensors
        }

    def get(self, key: str, kind: type) -> Any:
        """The metadata under `key`, which has to be of that kind. None if there is none."""
        if key not in self._fields:
            return None
        try:
            value = self._fields[key].contents()
        except UnicodeDecodeError:
            value = None
        if not isinstance(value, kind):
            raise damaged(self.path, f"its {key} cannot be read")
        return value


class _Reader(gguf.GGUFReader):
    """Reads an array in one sweep, and notices the file's end. The base class spends seconds on a vocabulary."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError(f"it ends after {len(self.data):,} bytes")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        start, types = orig_offs + 12, [GGUFValueType.ARRAY, item_type]
        if count > _LONGEST_ARRAY:
            raise ValueError(f"it claims an array of {count:,} items")
        if item_type == GGUFValueType.ARRAY or self.byte_order == "S":
            return super()._get_field_parts(orig_offs, raw_type)
        if item_type == GGUFValueType.STRING:
            strings, end = self._get_strings(start, count)
            return end - orig_offs, strings, list(range(count)), types
        values = self._get(start, self.gguf_scalar_to_np[item_type], count)
        return start + values.nbytes - orig_offs, [values], [0], types

    def _get_strings(self, offset: int, count: int) -> tuple[list[memoryview], int]:
        """Return `count` strings, each stored after its length, and the offset of their end."""
        data, strings = self.data.data, []
        for _ in range(count):
            if offset + 8 > len(data):
                raise EOFError(f"it ends after {len(data):,} bytes")
            start = offset + 8
            offset = start + struct.unpack_from("<Q", data, offset)[0]
            strings.append(data[start:offset])
        return strings, offset


def _unreadable(path: Path, error: Exception) -> LoadError:
    if GGMLQuantizationType.__name__ in str(error):
        return _unknown_type(path, "a type")
    if "appears to be version" in str(error):
        return LoadError(f"{path} is in a version of GGUF that cannot be read; use a file of version 2 or 3.")
    return damaged(path, brief(error))


def _unknown_type(path: Path, kind: str) -> LoadError:
    return LoadError(
        f"{path} holds tensors of {kind} that the gguf package cannot read; "
        "run `pip install -U gguf`, or use the model's Q8_0, Q6_K or Q4_K_M file."
    )
