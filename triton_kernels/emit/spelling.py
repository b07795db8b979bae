"""How Triton writes dtypes, constants and conversions."""

from __future__ import annotations

import math

import torch

from compilebackend.passes.ir import narrow
from compilebackend.passes.ir.printing import short_name
from compilebackend.passes.ir.values import NARROW_FLOATS, Expr, const

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def signature(dtype: torch.dtype) -> str:
    """The type of a parameter or of memory. Bools and float8 are bytes."""
    if dtype in _FLOAT8 or not dtype.is_signed:
        return "u8"
    kind = "bf" if dtype == torch.bfloat16 else "fp" if dtype.is_floating_point else "i"
    return f"{kind}{8 * dtype.itemsize}"


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{short_name(dtype)}"


def literal(value: Expr) -> str | None:
    """A Python number that takes the dtype of the tensor beside it, where there is one."""
    number = value.number
    if number is None or not value.dtype.is_signed or value.attr == "-0.0" or not abs(number) < 2**31:
        return None
    # A comparison makes a float32 of it first.
    exact = value.dtype != torch.float64 or const(number, torch.float32).number == number
    return value.attr if exact else None


def constant(value: Expr) -> str:
    name, number = type_name(value.dtype), value.number
    if value.attr == "-0.0":  # Triton takes it for 0
        bits = 8 * value.dtype.itemsize
        return f"tl.full((), {-(1 << bits - 1)}, tl.int{bits}).to({name}, bitcast=True)"
    return f"tl.full((), {value.attr if math.isfinite(number) else f'float({value.attr!r})'}, {name})"


def cast(text: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{text} != 0"
    if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        text += ".to(tl.int32)"  # eager wraps around, where a direct conversion would saturate
    return f"{text}.to({type_name(dtype)})"


def widened(text: str, dtype: torch.dtype) -> str:
    """From what memory holds to what computes."""
    if dtype in _FLOAT8:
        return f"from_{short_name(dtype)}({text})"
    return f"{text} != 0" if dtype == torch.bool else text + ".to(tl.float32)" * (dtype in NARROW_FLOATS)


def narrowed(text: str, dtype: torch.dtype) -> str:
    """To what memory holds, from `encoded(value, dtype)`."""
    if dtype == torch.bool or dtype in _FLOAT8:
        return f"{text}.to(tl.uint8)"
    return f"{text}.to({type_name(dtype)})" if dtype in NARROW_FLOATS else text


def encoded(value: Expr, dtype: torch.dtype) -> Expr:
    return narrow.to_bits(value, dtype) if dtype in _FLOAT8 else value
