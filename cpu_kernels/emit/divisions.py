"""Exact quotients and remainders in vectors of float64, where the processor or libm would take each lane."""

from __future__ import annotations

import math

import torch

from compilebackend.cpu_kernels.emit.maths import Formula
from compilebackend.passes.ir.values import Expr, apply, bitcast, const, where

_SHIFTER = const(1.5 * 2**52, torch.float64)  # the low bits of a sum with it are an integer's
_SHIFTER_BITS = 0x4338 << 48
_STEP = 2**25  # a smaller quotient multiplies half of a float64's bits exactly


def _integers(op: str, a: Expr, b: Expr) -> Formula:
    """Below 2^53, no quotient is so close to a whole number that it rounds to it."""
    if a.dtype == torch.int64:  # which few processors convert in vectors
        x, y = (bitcast(each + _SHIFTER_BITS, torch.float64) - _SHIFTER for each in (a, b))
    else:
        x, y = a.to(torch.float64), b.to(torch.float64)
    quotient = apply("trunc", x / y)
    result = quotient if op == "idiv" else x - quotient * y
    if a.dtype != torch.int64:
        return Formula(result.to(torch.int32).to(a.dtype))
    small = (((a + 2**50) | (b + 2**50)) & -(2**51)).eq(0)
    return Formula(bitcast(result + _SHIFTER, torch.int64) - _SHIFTER_BITS, small)


def _fmod32(a: Expr, b: Expr) -> Formula:
    x, y = a.to(torch.float64), b.to(torch.float64)
    rest = (x - apply("trunc", x / y) * y).to(torch.float32)
    return Formula(apply("copysign", rest, a), (abs(a) < abs(b) * 2**28) & (abs(b) < math.inf))


def _rest(x: Expr, y: Expr) -> Expr:
    """Of positive numbers. The divisor's head is rounded up, so that every difference fits."""
    head = bitcast((bitcast(y, torch.int64) | (2**27 - 1)) + 1, torch.float64)
    quotient = apply("trunc", x / y)
    rest = (x - quotient * head) + quotient * (head - y)
    return where(rest < 0, rest + y, rest)  # the quotient may have rounded up


def _fmod64(a: Expr, b: Expr) -> Formula:
    x, y = abs(a), abs(b)
    holds = (x < y * _STEP**2) & (y < 2.0**900)
    return Formula(apply("copysign", _rest(_rest(x, y * _STEP), y), a), holds)


def expand(op: str, a: Expr, b: Expr) -> Formula:
    """For "fmod", "idiv" and "irem"."""
    if op != "fmod":
        return _integers(op, a, b)
    return (_fmod32 if a.dtype == torch.float32 else _fmod64)(a, b)
