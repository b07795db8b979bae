"""Conversions between float32 and the bits of the narrow floats, rounding exactly as torch's casts do.

The bits travel zero-extended in an int32. A NaN stays a NaN, though not with its payload.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from compilebackend.passes.ir.values import Expr, apply, bitcast, where
from compilebackend.torch_private.fakes import real_tensors

FRACTION_BITS, BIAS, INFINITY, MAGNITUDE = 23, 127, 0x7F800000, 0x7FFFFFFF  # of float32


class Encoding(NamedTuple):
    fraction_bits: int
    bias: int
    first_special: int  # the smallest magnitude that is not a finite number
    nan: int


ENCODINGS = {
    torch.float16: Encoding(10, 15, 0x7C00, 0x7E00),
    torch.float8_e5m2: Encoding(2, 15, 0x7C, 0x7F),
    torch.float8_e4m3fn: Encoding(3, 7, 0x7F, 0x7F),
}


@functools.cache
def overflow_bits(dtype: torch.dtype) -> int:
    """What a number that is too large becomes: for float8_e4m3fn, NaN or 448, by torch's version."""
    if dtype != torch.float8_e4m3fn:
        return ENCODINGS[dtype].first_special
    with real_tensors():
        return int(torch.tensor(1e9, dtype=torch.float32, device="cpu").to(dtype).view(torch.uint8))


def widen(bits: Expr, dtype: torch.dtype) -> Expr:
    if dtype == torch.bfloat16:
        return bitcast(bits << 16, torch.float32)
    code, width = ENCODINGS[dtype], 8 * dtype.itemsize
    magnitude = bits & ((1 << width - 1) - 1)
    aligned = magnitude << FRACTION_BITS - code.fraction_bits
    normal = where(
        magnitude < code.first_special, aligned + (BIAS - code.bias << FRACTION_BITS), aligned | INFINITY
    )
    denormal = magnitude.to(torch.float32) * 2.0 ** (1 - code.bias - code.fraction_bits)
    size = where(magnitude < 1 << code.fraction_bits, denormal, bitcast(normal, torch.float32))
    return apply("copysign", size, bitcast(bits << 32 - width, torch.float32))


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Rounds to nearest, ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def to_bits(value: Expr, dtype: torch.dtype) -> Expr:
    bits = bitcast(value, torch.int32)
    if dtype == torch.bfloat16:
        return where(value.ne(value), 0x7FC0, _drop_bits(bits, 16) & 0xFFFF)
    code, width = ENCODINGS[dtype], 8 * dtype.itemsize
    dropped = FRACTION_BITS - code.fraction_bits
    normal = _drop_bits((bits & MAGNITUDE) - (BIAS - code.bias << FRACTION_BITS), dropped)
    # The last place of this sum is worth the smallest denormal, so the addition does the rounding.
    shifted = abs(value) + 2.0 ** (1 - code.bias + dropped)
    denormal = bitcast(shifted, torch.int32) & 0xFFFF
    magnitude = where(
        abs(value) < 2.0 ** (1 - code.bias), denormal, apply("min", normal, overflow_bits(dtype))
    )
    return where(value.ne(value), code.nan, magnitude) | ((bits >> 32 - width) & (1 << width - 1))
