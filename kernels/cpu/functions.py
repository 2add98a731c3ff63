"""Elementary functions of tiles, accurate to a few units of float32's last place. `exp` passes NaN on."""

import math

from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.simd import fma, from_bits, maximum, to_bits, to_float, where

# Adding this to a small float rounds it to a whole number, which is left in the sum's lowest bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000

_LN_2 = math.log(2)
_LN_2_HIGH = 355 / 512  # so few bits that its multiples are exact
_ROOT_OF_HALF_BITS = 0x3F3504F3
_LARGEST_FLOAT16 = 65504.0


@inline
def exp(x):
    """e^x = 2^n · e^r, with r small enough for a short Taylor series. It stays between e^−87 and e^88."""
    x = maximum(where(x > 88.0, 88.0, x), -87.0)
    rounded = fma(x, 1 / _LN_2, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, _LN_2_HIGH - _LN_2, fma(n, -_LN_2_HIGH, x))
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 1 / 2), r, 1.0), r, 1.0)
    return series * from_bits((to_bits(rounded) + 127) << 23)


@inline
def sigmoid(x):
    return 1.0 / (1.0 + exp(x * -1.0))


@inline
def log_ratio(s):
    """log((1 + s) / (1 − s)), for |s| up to 0.18."""
    square = s * s
    return s * fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)


@inline
def log(x):
    """log x = n · log 2 + log m, with m between √½ and √2. It takes positive normal numbers."""
    n = ((to_bits(x) + (0x40000000 - _ROOT_OF_HALF_BITS)) >> 23) - 128
    m = from_bits(to_bits(x) - (n << 23))
    return fma(to_float(n), _LN_2, log_ratio((m - 1.0) / (m + 1.0)))


@inline
def cut_to_float16(x, dither):
    """Add the dither to the 13 bits that float16 lacks, drop them, and keep within its range."""
    cut = from_bits((to_bits(x) + dither) & ~0x1FFF) + x * 0.0  # the dither can carry a NaN over into a zero
    return maximum(where(cut > _LARGEST_FLOAT16, _LARGEST_FLOAT16, cut), -_LARGEST_FLOAT16)
