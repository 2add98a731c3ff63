"""`Pointer`, a Numba type that indexes and adds as in C, and the operations that move tiles through it.

Loads widen to 32 bits: float16 to floats, narrow whole numbers to int32. Stores narrow again. Nothing checks bounds,
so a launcher has to check its arrays' shapes.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from rwkv7.kernels.cpu.simd import FLOATS, I32, INTS, Tile, call, emit_fma, join, operation, shuffle, splat, split
from rwkv7.kernels.cpu.target import LANES, TARGET

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


class Pointer(types.CPointer):
    pass


class _Float16(types.Type):
    """Numba has no float16 on a CPU. This one exists only in memory."""


float16 = _Float16("float16 in memory")

register_model(Pointer)(models.PointerModel)


@register_model(_Float16)
class _Float16Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Float16) -> None:
        super().__init__(manager, kind, _SHORTS.element)


def _type_sum(left, right):
    return left if isinstance(left, Pointer) and isinstance(right, types.Integer) else None


def _lower_sum(context, builder, signature, operands):
    return builder.gep(operands[0], [context.cast(builder, operands[1], signature.args[1], types.int64)])


for _add in (operator.add, operator.iadd):
    type_callable(_add)(lambda _: _type_sum)
    lower_builtin(_add, Pointer, types.Integer)(_lower_sum)


def _cast_to(dtype: types.Type) -> Any:
    @operation
    def cast(_, pointer):
        def codegen(context, builder, signature, operands):
            return builder.bitcast(operands[0], context.get_value_type(signature.return_type))

        return Pointer(dtype)(pointer), codegen

    return cast


as_float32, as_float16 = _cast_to(types.float32), _cast_to(float16)
as_int8, as_uint16, as_int32 = _cast_to(types.int8), _cast_to(types.uint16), _cast_to(types.int32)


def _register_address(builder: ir.IRBuilder, pointer: ir.Value, index: int) -> ir.Value:
    return builder.gep(builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer()), [I32(index)])


def _each(kind: ir.VectorType, value: float) -> ir.Constant:
    return kind([value] * LANES)


def _from_float16(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    if TARGET.has_float16:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    # The sign, exponent and fraction move into place, and a factor makes up for the exponents' different biases.
    bits = builder.and_(builder.shl(builder.sext(stored, INTS), _each(INTS, 13)), _each(INTS, ~0x70000000))
    finite = builder.fmul(builder.bitcast(bits, FLOATS), _each(FLOATS, 2.0**112))
    special = builder.bitcast(builder.or_(bits, _each(INTS, 0x70000000)), FLOATS)
    exponent = builder.and_(bits, _each(INTS, 0x0F800000))
    return builder.select(builder.icmp_signed("==", exponent, _each(INTS, 0x0F800000)), special, finite)


def _to_float16(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Narrow values that are NaN, or within float16's range and of its 11 significant bits."""
    if TARGET.has_float16:
        return builder.bitcast(builder.fptrunc(values, _HALVES), _SHORTS)
    # Two factors, so that subnormal numbers are rounded at float16's last place before they move to the lowest bits.
    moved = builder.fmul(builder.fmul(values, _each(FLOATS, 2.0**-125)), _each(FLOATS, 2.0**13))
    bits = builder.bitcast(moved, INTS)
    sign = builder.and_(builder.lshr(bits, _each(INTS, 16)), _each(INTS, 0x8000))
    size = builder.and_(builder.lshr(bits, _each(INTS, 13)), _each(INTS, 0x7FFF))
    return builder.trunc(builder.or_(sign, size), _SHORTS)


def _loaded_tile(pointer: Pointer, rows: int, vectors: int) -> Tile:
    return Tile(types.int32 if isinstance(pointer.dtype, types.Integer) else types.float32, rows, vectors)


def _widen(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == float16:
        return _from_float16(builder, stored)
    if dtype.bitwidth == 32:
        return stored
    return builder.sext(stored, INTS) if dtype.signed else builder.zext(stored, INTS)


@operation
def load(_, pointer, *shape):
    """Consecutive values, as a tile of one vector, of `vectors`, or of `rows, vectors`."""
    rows, vectors = (1, 1, *(size.literal_value for size in shape))[-2:]
    tile = _loaded_tile(pointer, rows, vectors)

    def codegen(context, builder, signature, operands):
        addresses = [_register_address(builder, operands[0], index) for index in range(tile.size)]
        return join(builder, [_widen(builder, builder.load(address, align=1), pointer.dtype) for address in addresses])

    return tile(pointer, types.StarArgTuple.from_types(shape)), codegen


@operation
def store(_, pointer, tile):
    def narrow(builder, register, kind):
        if pointer.dtype == float16:
            return _to_float16(builder, register)
        return register if register.type == kind else builder.trunc(register, kind)

    def codegen(context, builder, signature, operands):
        for index, register in enumerate(split(builder, operands[1])):
            address = _register_address(builder, operands[0], index)
            builder.store(narrow(builder, register, address.type.pointee), address, align=1)

    return types.void(pointer, tile), codegen


@operation
def load_column(_, pointer, rows, stride):
    """A vector for each row, filled with `pointer[row * stride]`."""
    tile = _loaded_tile(pointer, rows.literal_value, 1)

    def codegen(context, builder, signature, operands):
        first, _, step = operands
        addresses = [builder.gep(first, [builder.mul(step, step.type(row))]) for row in range(tile.rows)]
        return join(builder, [_widen(builder, splat(builder, builder.load(each)), pointer.dtype) for each in addresses])

    return tile(pointer, rows, types.int64), codegen


@operation
def store_row_products(_, pointer, tile, factors):
    """Store Σ row · `factors` for each row, side by side. The rows, a power of two, share the sums across lanes."""

    def add_neighbours(builder, left, right):
        even, odd = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        return builder.fadd(builder.shuffle_vector(left, right, even), builder.shuffle_vector(left, right, odd))

    def codegen(context, builder, signature, operands):
        registers, row = split(builder, operands[1]), split(builder, operands[2])
        sums = [builder.fmul(register, row[0]) for register in registers[:: tile.vectors]]
        for vector in range(1, tile.vectors):
            column = registers[vector :: tile.vectors]
            sums = [emit_fma(builder, x, row[vector], total) for x, total in zip(column, sums, strict=True)]
        for _ in range(LANES.bit_length() - 1):
            sums = [add_neighbours(builder, *pair) for pair in zip(sums[::2], sums[1::2] or sums, strict=True)]
        result = shuffle(builder, sums[0], range(tile.rows))
        builder.store(result, builder.bitcast(operands[0], result.type.as_pointer()), align=4)

    return types.void(pointer, tile, factors), codegen


@operation
def prefetch(_, pointer):
    """Start reading a cache line. Any address will do: this never faults."""

    def codegen(context, builder, signature, operands):
        address = builder.bitcast(operands[0], ir.IntType(8).as_pointer())
        for_reading, into_all_levels, as_data = I32(0), I32(3), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_all_levels, as_data)

    return types.void(pointer), codegen
