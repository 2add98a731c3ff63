"""How a launch's arguments reach its kernel: as a record of 64-bit words, whose Numba type follows from the values.

Given to the launch        In the kernel, as `args.name`
int, float                 int64, float32
array of one axis          a `Pointer`
array of more axes         a `Strided`: `a[i]` drops the first axis, down to a `Pointer`; `a.stride` is that axis's
`Constant(value)`          a literal, or an object whose attributes are literals. Each value gets its own machine code.
"""

import operator
import struct
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_builtin, lower_getattr_generic, models, register_model, type_callable

from rwkv7.kernels.cpu.pointers import Pointer, float16

_WORD = ir.IntType(64)


class Constant(NamedTuple):
    value: Hashable


class _Struct(types.Type):
    """A type whose attributes are found in `fields`."""

    fields: Mapping[str, types.Type]


class Record(_Struct):
    """The address of its fields' words."""

    def __init__(self, **fields: types.Type) -> None:
        self.fields = fields
        super().__init__(f"Record({', '.join(f'{name}: {kind}' for name, kind in fields.items())})")


class _Strided(_Struct):
    """An address, then the stride of each axis but the last, counted in elements."""

    def __init__(self, dtype: types.Type, axes: int) -> None:
        self.dtype, self.axes = dtype, axes
        self.fields = {"stride": types.int64}
        super().__init__(f"Strided({dtype}, {axes})")


class _ConstantObject(_Struct):
    def __init__(self, value: Hashable) -> None:
        numbers = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        self.fields = {name: types.literal(number) for name, number in numbers.items() if isinstance(number, int)}
        super().__init__(repr(value))


def encode(arguments: Mapping[str, Any]) -> tuple[Record, list[int]]:
    """Return the record's type and its words."""
    fields, words = {}, []
    for name, value in arguments.items():
        fields[name], encoded = _encode(value)
        words += encoded
    return Record(**fields), words


def _encode(value: Any) -> tuple[types.Type, list[int]]:
    if isinstance(value, Constant):
        return (types.literal if isinstance(value.value, int) else _ConstantObject)(value.value), [0]
    if isinstance(value, float):
        return types.float32, list(struct.unpack("i", struct.pack("f", value)))
    if isinstance(value, int):
        return types.int64, [value]
    if value.shape[-1] > 1 and value.size and value.strides[-1] != value.itemsize:
        raise ValueError("an array's last axis must be contiguous")
    dtype = float16 if value.dtype == np.float16 else from_dtype(value.dtype)
    return _array_type(dtype, value.ndim), [value.ctypes.data, *(step // value.itemsize for step in value.strides[:-1])]


def _array_type(dtype: types.Type, axes: int) -> types.Type:
    return Pointer(dtype) if axes == 1 else _Strided(dtype, axes)


def _word_count(kind: types.Type) -> int:
    return kind.axes if isinstance(kind, _Strided) else 1


def _decode(context: Any, builder: ir.IRBuilder, kind: types.Type, words: list[ir.Value]) -> ir.Value:
    if isinstance(kind, types.Literal):
        return context.get_constant(kind.literal_type, kind.literal_value)
    if isinstance(kind, _Strided):
        return cgutils.pack_array(builder, words)
    if isinstance(kind, Pointer):
        return builder.inttoptr(words[0], context.get_value_type(kind))
    if kind == types.float32:
        return builder.bitcast(builder.trunc(words[0], ir.IntType(32)), ir.FloatType())
    return words[0]


def _register_layout(kind: type, layout: Any) -> None:
    register_model(kind)(lambda manager, instance: models.PrimitiveModel(manager, instance, layout(instance)))


_register_layout(Record, lambda _: _WORD.as_pointer())
_register_layout(_Strided, lambda strided: ir.ArrayType(_WORD, strided.axes))
_register_layout(_ConstantObject, lambda _: _WORD)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _Struct

    def generic_resolve(self, kind: _Struct, name: str) -> types.Type | None:
        return kind.fields.get(name)


@lower_getattr_generic(Record)
def _read_field(context, builder, record, address, name):
    kind, place = record.fields[name], list(record.fields).index(name)
    first = sum(map(_word_count, list(record.fields.values())[:place]))
    words = [builder.load(builder.gep(address, [_WORD(first + index)])) for index in range(_word_count(kind))]
    for word in words:  # so that LLVM may keep it in a register across the kernel's stores
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return _decode(context, builder, kind, words)


@lower_getattr_generic(_ConstantObject)
def _read_constant(context, builder, constant, _, name):
    return _decode(context, builder, constant.fields[name], [])


@lower_getattr_generic(_Strided)
def _read_stride(context, builder, strided, words, name):
    return builder.extract_value(words, 1)


@type_callable(operator.getitem)
def _type_item(_):
    def result_type(array, index):
        if isinstance(array, _Strided) and isinstance(index, types.Integer):
            return _array_type(array.dtype, array.axes - 1)
        return None

    return result_type


@lower_builtin(operator.getitem, _Strided, types.Integer)
def _read_item(context, builder, signature, operands):
    address, stride, *inner_strides = cgutils.unpack_tuple(builder, operands[0])
    index = context.cast(builder, operands[1], signature.args[1], types.int64)
    first = builder.inttoptr(address, context.get_value_type(Pointer(signature.args[0].dtype)))
    item = builder.gep(first, [builder.mul(index, stride)])
    return cgutils.pack_array(builder, [builder.ptrtoint(item, _WORD), *inner_strides]) if inner_strides else item
