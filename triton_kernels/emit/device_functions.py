# mypy: ignore-errors
"""Triton functions that generated kernels call."""

import triton
import triton.language as tl


@triton.jit
def divide(a, b):
    """Correctly rounded, which `/` is not for float32."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def square_root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def floor_divide(a, b):
    """For positive `b`. Triton's `//` rounds towards zero, and its analysis assumes that `a >= 0`."""
    quotient = tl.where(a < 0, -1 - a, a) // b
    return tl.where(a < 0, -1 - quotient, quotient)


@triton.jit
def floor_remainder(a, b):
    return a - floor_divide(a, b) * b


@triton.jit
def magnitudes(a, b):
    """Unsigned, so that the lowest integer has one. Triton's analysis draws no conclusions from `abs`."""
    if a.dtype.primitive_bitwidth == 64:
        return tl.abs(a).to(tl.uint64), tl.abs(b).to(tl.uint64)
    else:
        return tl.abs(a.to(tl.int32)).to(tl.uint32), tl.abs(b.to(tl.int32)).to(tl.uint32)


@triton.jit
def truncated_quotient(a, b):
    """Triton's own `//` and `%` share one result among a thread's elements, as if `a` were not negative."""
    dividend, divisor = magnitudes(a, b)
    size = (dividend // divisor).to(a.dtype)
    return tl.where((a < 0) != (b < 0), 0 - size, size)


@triton.jit
def truncated_remainder(a, b):
    dividend, divisor = magnitudes(a, b)
    size = (dividend % divisor).to(a.dtype)
    return tl.where(a < 0, 0 - size, size)


@triton.jit
def join_sum(a, b):
    return a + b


@triton.jit
def join_two_sums(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def join_prod(a, b):
    return a * b


@triton.jit
def join_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def join_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


# Float8 lives in uint8: not every GPU converts it, and those that do treat overflow unlike eager.
# These widen it through float16, in a few instructions. `ir.narrow` has the way back.
@triton.jit
def from_float8_e5m2(bits):
    return (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_float8_e4m3fn(bits):
    wide = bits.to(tl.uint16)
    half = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True)
    return tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
