"""The dot product of bytes, in each processor's own instructions.

A lane of `codes` holds one output's weights for four neighbouring inputs. Those four inputs are repeated through a
register, so one instruction advances `LANES` outputs and no sum ever crosses lanes. All forms give the same integers.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir
from numba import types

from rwkv7.kernels.cpu.simd import I32, INTS, Tile, call, join, operation, splat, split
from rwkv7.kernels.cpu.target import LANES, TARGET

LARGEST_INPUT = 127

_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


def takes_signed_codes(bits: int) -> bool:
    """Whether codes must be stored less 128. Only `vpdpbusd` takes unsigned bytes of any size."""
    return bits == 8 and TARGET.dot != "vpdpbusd"


@operation
def dot(_, sums, codes, inputs, stride, bits):
    """Return `sums`, broadcast to (rows, vectors), plus the products of `codes`, (quads, vectors), with signed bytes.

    Row i has its 4 × quads bytes at `inputs + i * stride`, counted in 32-bit words.
    """
    emit = {"vpdpbusd": _vpdpbusd, "vpmaddubsw": _vpmaddubsw, "sdot": _sdot, "none": _portable}[TARGET.dot]
    # `vpmaddubsw` gives 16-bit sums, which are widened only when another might overflow them.
    fitting = (2**15 - 1) // (2 * LARGEST_INPUT * (2**bits.literal_value - 1))
    together = max(fitting, 1) if TARGET.dot == "vpmaddubsw" else 1

    def codegen(context, builder, signature, operands):
        totals = [total for total in split(builder, operands[0]) for _ in range(codes.vectors // sums.vectors)]
        weights, (first_row, step) = split(builder, operands[1]), operands[2:4]
        for first in range(0, codes.rows, together):
            quads = range(first, min(first + together, codes.rows))
            for row in range(sums.rows):
                start = builder.gep(first_row, [builder.mul(step, step.type(row))])
                values = [splat(builder, builder.load(builder.gep(start, [I32(quad)]))) for quad in quads]
                for vector in range(codes.vectors):
                    own = [weights[quad * codes.vectors + vector] for quad in quads]
                    index = row * codes.vectors + vector
                    totals[index] = _pinned(builder, emit(builder, totals[index], own, values, bits.literal_value))
        return join(builder, totals)

    return Tile(types.int32, sums.rows, codes.vectors)(sums, codes, inputs, types.int64, bits), codegen


Registers = Sequence[ir.Value]


def _pinned(builder: ir.IRBuilder, register: ir.Value) -> ir.Value:
    """Pass a register through an empty piece of assembly, which keeps the sums in the order that they are written in.

    Left alone, LLVM finishes one sum before it starts the next, and spills the operands that they share.
    """
    if TARGET.dot == "none":
        return register
    constraint = "=w,0" if TARGET.dot == "sdot" else "=v,0"
    return builder.asm(ir.FunctionType(INTS, [INTS]), "", constraint, [register], side_effect=True)


def _vpdpbusd(builder: ir.IRBuilder, total: ir.Value, codes: Registers, inputs: Registers, bits: int) -> ir.Value:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, codes[0], inputs[0])


def _sdot(builder: ir.IRBuilder, total: ir.Value, codes: Registers, inputs: Registers, bits: int) -> ir.Value:
    operands = builder.bitcast(codes[0], _BYTES), builder.bitcast(inputs[0], _BYTES)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, *operands)


def _vpmaddubsw(builder: ir.IRBuilder, total: ir.Value, codes: Registers, inputs: Registers, bits: int) -> ir.Value:
    def multiply(code: ir.Value, value: ir.Value) -> ir.Value:
        code, value = builder.bitcast(code, _BYTES), builder.bitcast(value, _BYTES)
        if takes_signed_codes(bits):  # the instruction wants one side unsigned, so the inputs take the codes' signs
            code, value = (call(builder, "llvm.x86.avx2.psign.b", _BYTES, x, code) for x in (code, value))
        return call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, code, value)

    pairs = reduce(builder.add, map(multiply, codes, inputs))
    return builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", INTS, pairs, _SHORTS([1] * _SHORTS.count)))


def _portable(builder: ir.IRBuilder, total: ir.Value, codes: Registers, inputs: Registers, bits: int) -> ir.Value:
    def halves(register: ir.Value, kind: ir.VectorType) -> tuple[ir.Value, ir.Value]:
        """Return the signed lower and upper half of each lane."""
        lanes, shift = builder.bitcast(register, kind), kind([kind.element.width // 2] * kind.count)
        return builder.ashr(builder.shl(lanes, shift), shift), builder.ashr(lanes, shift)

    pairs = builder.add(*map(builder.mul, halves(codes[0], _SHORTS), halves(inputs[0], _SHORTS)))
    return builder.add(total, builder.add(*halves(pairs, INTS)))
