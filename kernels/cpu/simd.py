"""`Tile`, a Numba type for values that stay in vector registers, and its operations.

A tile is `rows` × `vectors` registers of `LANES` lanes each. Operators work lane by lane, and broadcast as in NumPy:
a number, a single row or a single vector is repeated to fit the other operand. So the step of a matrix product is

    totals = fma(load_column(inputs, rows, stride), load(weights, vectors), totals)

Each operation emits one instruction for each register, and nothing is reordered or fused unless it says so. Whole
numbers have 32 bits and wrap around; `>>` shifts in zeros.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rwkv7.kernels.cpu.target import LANES, TARGET

I32 = ir.IntType(32)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_REGISTER_TYPES = {types.float32: FLOATS, types.int32: INTS, types.boolean: ir.VectorType(ir.IntType(1), LANES)}

Emit = Callable[..., ir.Value]  # takes an IR builder and a register of each operand

# An intrinsic that sees constants as literal types, which can then decide a tile's shape.
operation = intrinsic(prefer_literal=True)


class Tile(types.Type):
    def __init__(self, dtype: types.Type, rows: int = 1, vectors: int = 1) -> None:
        self.dtype, self.rows, self.vectors = dtype, rows, vectors
        self.size = rows * vectors
        self.ir_type = ir.ArrayType(_REGISTER_TYPES[dtype], self.size)
        super().__init__(f"Tile({dtype}, {rows}, {vectors})")

    def of(self, dtype: types.Type) -> "Tile":
        return Tile(dtype, self.rows, self.vectors)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, tile.ir_type)


def split(builder: ir.IRBuilder, tile: ir.Value) -> list[ir.Value]:
    """Return a tile's registers, row by row."""
    return [builder.extract_value(tile, index) for index in range(tile.type.count)]


def join(builder: ir.IRBuilder, registers: Sequence[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, registers)


def shuffle(builder: ir.IRBuilder, register: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(register, register, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Return a register with `scalar` in every lane."""
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return shuffle(builder, builder.insert_element(undefined, scalar, I32(0)), [0] * LANES)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call one of LLVM's own intrinsics."""
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _broadcast(*operands: types.Type) -> Tile:
    """Return the type that tiles and numbers are brought to. Masks count only for the shape."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    dtypes = {tile.dtype for tile in tiles} - {types.boolean} or {types.boolean}
    rows, vectors = max(tile.rows for tile in tiles), max(tile.vectors for tile in tiles)
    if len(dtypes) > 1 or any(tile.rows not in (1, rows) or tile.vectors not in (1, vectors) for tile in tiles):
        raise TypeError(f"{operands} do not broadcast")
    return Tile(dtypes.pop(), rows, vectors)


def _lanewise(emit: Emit) -> Callable[..., ir.Value]:
    """Return Numba's `codegen` for an operation that applies `emit` to each register of its broadcast operands."""

    def codegen(context, builder, signature, operands):
        common = _broadcast(*signature.args)

        def spread(operand, kind):
            if not isinstance(kind, Tile):
                return [splat(builder, context.cast(builder, operand, kind, common.dtype))] * common.size
            places = (divmod(index, common.vectors) for index in range(common.size))
            registers = split(builder, operand)
            return [registers[row % kind.rows * kind.vectors + vector % kind.vectors] for row, vector in places]

        spreads = map(spread, operands, signature.args)
        return join(builder, [emit(builder, *registers) for registers in zip(*spreads, strict=True)])

    return codegen


def _define_operator(name: str, on_floats: Any, on_ints: Any, *, compares: bool = False) -> None:
    def emit(builder, left, right):
        return (on_floats if left.type == FLOATS else on_ints)(builder, left, right)

    def result_type(left, right):
        if isinstance(left, Tile) or isinstance(right, Tile):
            common = _broadcast(left, right)
            return common.of(types.boolean) if compares else common
        return None

    for function in (f"__{name}__",) if compares else (f"__{name}__", f"__i{name}__"):
        type_callable(getattr(operator, function))(lambda _: result_type)
        for kinds in ((Tile, Tile), (Tile, types.Number), (types.Number, Tile)):
            lower_builtin(getattr(operator, function), *kinds)(_lanewise(emit))


def _define_comparison(name: str, symbol: str) -> None:
    on_floats = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered  # only != holds for NaN
    _define_operator(
        name,
        lambda builder, *pair: on_floats(builder, symbol, *pair),
        lambda builder, *pair: builder.icmp_signed(symbol, *pair),
        compares=True,
    )


_define_operator("add", ir.IRBuilder.fadd, ir.IRBuilder.add)
_define_operator("sub", ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define_operator("mul", ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define_operator("truediv", ir.IRBuilder.fdiv, None)
_define_operator("and", None, ir.IRBuilder.and_)
_define_operator("or", None, ir.IRBuilder.or_)
_define_operator("xor", None, ir.IRBuilder.xor)
_define_operator("lshift", None, ir.IRBuilder.shl)
_define_operator("rshift", None, ir.IRBuilder.lshr)
_define_comparison("lt", "<")
_define_comparison("gt", ">")
_define_comparison("ge", ">=")
_define_comparison("ne", "!=")


def _constant(tile: Tile, lanes: Callable[[int], list[Any]]) -> Callable[..., ir.Value]:
    """Return the `codegen` of a tile whose register `index` holds `lanes(index)`."""
    return lambda *_: tile.ir_type([tile.ir_type.element(lanes(index)) for index in range(tile.size)])


@operation
def zeros(_, rows, vectors):
    tile = Tile(types.float32, rows.literal_value, vectors.literal_value)
    return tile(rows, vectors), _constant(tile, lambda _: [0.0] * LANES)


@operation
def arange(_, vectors):
    """One row of 0, 1, 2 … through all its lanes."""
    tile = Tile(types.int32, 1, vectors.literal_value)
    return tile(vectors), _constant(tile, lambda vector: [vector * LANES + lane for lane in range(LANES)])


@operation
def row_numbers(_, rows):
    """A vector for each row, with the row's number in every lane."""
    tile = Tile(types.int32, rows.literal_value)
    return tile(rows), _constant(tile, lambda row: [row] * LANES)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    if TARGET.has_fma:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


@operation
def fma(_, a, b, c):
    """a · b + c, rounded once where the processor can."""
    return _broadcast(a, b, c)(a, b, c), _lanewise(emit_fma)


@operation
def where(_, mask, a, b):
    return _broadcast(mask, a, b)(mask, a, b), _lanewise(ir.IRBuilder.select)


def _maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    compare = builder.fcmp_ordered if a.type == FLOATS else builder.icmp_signed
    return builder.select(compare("<", a, b), b, a)


@operation
def maximum(_, a, b):
    """The larger, and `a` if either is NaN."""
    return _broadcast(a, b)(a, b), _lanewise(_maximum)


@operation
def sqrt(_, tile):
    return tile(tile), _lanewise(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x))


@operation
def to_float(_, tile):
    """Whole numbers as floats of the same value."""
    return tile.of(types.float32)(tile), _lanewise(lambda builder, x: builder.sitofp(x, FLOATS))


@operation
def to_bits(_, tile):
    return tile.of(types.int32)(tile), _lanewise(lambda builder, x: builder.bitcast(x, INTS))


@operation
def from_bits(_, tile):
    return tile.of(types.float32)(tile), _lanewise(lambda builder, x: builder.bitcast(x, FLOATS))


def _reduction(tile: Tile, emit: Emit) -> tuple[Any, Callable[..., ir.Value]]:
    """Combine all lanes of each row. The result fills a vector, so that it broadcasts over its row again."""

    def codegen(context, builder, signature, operands):
        registers = split(builder, operands[0])
        rows = [registers[start : start + tile.vectors] for start in range(0, tile.size, tile.vectors)]
        results = [reduce(lambda a, b: emit(builder, a, b), row) for row in rows]
        for bit in range(LANES.bit_length() - 1):
            partners = [lane ^ 1 << bit for lane in range(LANES)]
            results = [emit(builder, result, shuffle(builder, result, partners)) for result in results]
        return join(builder, results)

    return Tile(tile.dtype, tile.rows)(tile), codegen


@operation
def row_sum(_, tile):
    return _reduction(tile, ir.IRBuilder.fadd if tile.dtype == types.float32 else ir.IRBuilder.add)


@operation
def row_max(_, tile):
    return _reduction(tile, _maximum)


@operation
def scalar(_, tile):
    """The first lane, as a number."""

    def codegen(context, builder, signature, operands):
        return builder.extract_element(builder.extract_value(operands[0], 0), I32(0))

    return tile.dtype(tile), codegen


@operation
def bitmask(_, mask):
    """A bit for each of up to 64 lanes, the first lane's lowest."""

    def codegen(context, builder, signature, operands):
        result = ir.IntType(64)(0)
        for index, register in enumerate(split(builder, operands[0])):
            bits = builder.zext(builder.bitcast(register, ir.IntType(LANES)), result.type)
            result = builder.or_(result, builder.shl(bits, result.type(index * LANES)))
        return result

    return types.int64(mask), codegen


@operation
def lowest_bit(_, bits):
    """The place of the lowest bit that is set in a number other than zero."""

    def codegen(context, builder, signature, operands):
        return builder.cttz(operands[0], cgutils.true_bit)

    return types.int64(types.int64), codegen
