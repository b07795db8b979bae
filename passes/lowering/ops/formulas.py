"""Scalar formulas that take more than a line, each following eager in the corner cases."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir.values import FALSE, Expr, Fault, apply, check, const, where
from compilebackend.passes.lowering.registry import require

MAX_EXPANDED_POWER = 4  # whole exponents up to this are products; beyond it their rounding errors add up
CUBIC_SHARPNESS = -0.75  # the free parameter of the cubic convolution kernel, as eager chooses it

exp, log, tanh, maximum, minimum = (
    functools.partial(apply, op) for op in ("exp", "log", "tanh", "max", "min")
)


def probability(x: Expr) -> Expr:
    return check(x, (x >= 0) & (x <= 1), Fault.PROBABILITY)


def position_dtype(count: Any) -> torch.dtype:
    return torch.int32 if isinstance(count, int) and count < 2**31 else torch.int64


def total(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, terms)


def is_float(x: Expr) -> bool:
    return x.dtype.is_floating_point


def isnan(x: Expr) -> Expr:
    return x.ne(x) if is_float(x) else FALSE


def isinf(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if is_float(x) else FALSE


def signbit(x: Expr) -> Expr:
    return (apply("copysign", 1, x) if is_float(x) else x) < 0


def sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def clamp(x: Expr, low: Expr | None, high: Expr | None = None) -> Expr:
    """A zero keeps its sign when it equals a bound."""
    for bound, op in ((low, "max"), (high, "min")):
        if bound is not None and bound.op == "const" and bound.number == bound.number:
            x = where(x < bound if op == "max" else x > bound, bound, x)
        elif bound is not None:
            x = apply(op, x, bound)
    return x


def _integer_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The truncated quotient and its remainder. Dividing the lowest integer by -1 wraps, and by 0 raises."""
    require(a.dtype != torch.bool, "division of booleans")
    minus_one = b.eq(-1) if a.dtype.is_signed else FALSE
    safe = check(where(b.eq(0) | minus_one, 1, b), b.ne(0), Fault.ZERO_DIVISION)
    return where(minus_one, -a, apply("idiv", a, safe)), apply("irem", a, safe)


def fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if is_float(a) else _integer_division(a, b)[1]


def _other_sign(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    return where(_other_sign(rest, b), rest + b, rest)


def floor_divide(a: Expr, b: Expr, held: Callable[[Expr], Expr] = lambda x: x) -> Expr:
    """`held` rounds each step of a division of floats."""
    if not is_float(a):
        quotient, rest = _integer_division(a, b)
        return where(_other_sign(rest, b), quotient - 1, quotient)
    # floor(a / b) is one too high where the quotient rounds up to a whole number.
    rest = fmod(a, b)
    quotient = held(held(a - rest) / b)
    quotient = where(_other_sign(rest, b), held(quotient - 1), quotient)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(quotient.eq(0), apply("copysign", 0, a / b), whole))


def divide(a: Expr, b: Expr, rounding: str | None = None) -> Expr:
    if rounding == "trunc":
        return apply("trunc", a / b) if is_float(a) else _integer_division(a, b)[0]
    return floor_divide(a, b) if rounding == "floor" else a / b


def whole_power(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else const(1, x.dtype)
    half = whole_power(x, count // 2)
    return half * half * x if count % 2 else half * half


def power(x: Expr, y: Expr) -> Expr:
    exponent = y.number
    if not is_float(x):
        require(x.dtype != torch.bool, "a power of booleans")
        return whole_power(x, exponent) if exponent is not None and exponent >= 0 else _integer_power(x, y)
    if exponent in range(-2, MAX_EXPANDED_POWER + 1):
        return whole_power(x, int(exponent)) if exponent >= 0 else 1 / whole_power(x, -int(exponent))
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return apply("exp2", y) if x.number == 2 else apply("pow", x, y)


def _integer_power(x: Expr, y: Expr) -> Expr:
    result, square = const(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result, square = where(((y >> bit) & 1).ne(0), result * square, result), square * square
    inverse = where(abs(x).eq(1), where((y & 1).ne(0), x, 1), 0)
    return where(y < 0, inverse, result)


def shift_left(x: Expr, count: Expr) -> Expr:
    last = 8 * x.dtype.itemsize - 1
    return where((count < 0) | (count > last), 0, x << (count & last))


def shift_right(x: Expr, count: Expr) -> Expr:
    last = 8 * x.dtype.itemsize - 1
    return where((count < 0) | (count > last), x >> last if x.dtype.is_signed else 0, x >> (count & last))


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _gelu_gate(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which costs less and has no cancellation."""
    scale = 2 * math.sqrt(2 / math.pi)
    return 1 / (1 + exp(x * (x * x * (-0.044715 * scale) - scale)))


def gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * _gelu_gate(x)
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        gate, slope = _gelu_gate(x), (x * x * (3 * 0.044715) + 1) * (2 * math.sqrt(2 / math.pi))
        return grad * (gate + x * (gate * (1 - gate)) * slope)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * density)


def softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", exp(x * beta)) / beta)


def log_sigmoid(x: Expr) -> Expr:
    return minimum(x, 0) - apply("log1p", exp(-abs(x)))


def logaddexp(a: Expr, b: Expr, base_two: bool = False) -> Expr:
    rest = apply("log1p", apply("exp2" if base_two else "exp", -abs(a - b)))
    return where(isinf(a) & a.eq(b), a, maximum(a, b) + rest * (1 / math.log(2) if base_two else 1))


def round_decimals(x: Expr, decimals: int) -> Expr:
    scale = 10.0 ** abs(decimals)
    return apply("rint", x * scale) / scale if decimals >= 0 else apply("rint", x / scale) * scale


def cubic_weights(t: Expr) -> list[Expr]:
    """Of the four neighbours of a position that is `t` past the second."""
    a = CUBIC_SHARPNESS
    near = lambda d: ((a + 2) * d - (a + 3)) * d * d + 1
    far = lambda d: ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def cubic_slopes(t: Expr) -> list[Expr]:
    """The derivatives of `cubic_weights`."""
    a = CUBIC_SHARPNESS
    near = lambda d: (3 * (a + 2) * d - 2 * (a + 3)) * d
    far = lambda d: (3 * a * d - 10 * a) * d + 8 * a
    return [far(t + 1), near(t), -near(1 - t), -far(2 - t)]
