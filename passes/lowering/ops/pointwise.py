"""Elementwise operators, one row each."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.values import Expr, apply, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops import special
from compilebackend.passes.lowering.ops.creation import fill_value, require_fit
from compilebackend.passes.lowering.registry import BY_NAME, Lowering, lowers, require

Formula = Callable[..., Expr]

MAX_POLYGAMMA = 20


def _whole(name: str) -> Formula:
    return lambda x: apply(name, x) if f.is_float(x) else x


def _truth(x: Expr) -> Expr:
    return x.to(torch.bool)


FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

# Operands, numbers too, are converted to the result's dtype; half precision is computed in float32.
SMOOTH: dict[str, Formula] = {
    **{f"{name} prims::{name}": functools.partial(apply, name) for name in FUNCTIONS},
    "add prims::add": lambda a, b, alpha=1: a + b * alpha,
    "sub prims::sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul prims::mul": lambda a, b: a * b,
    "div.Tensor div.Scalar true_divide": lambda a, b: a / b,
    "neg prims::neg": lambda x: -x,
    "abs prims::abs": abs,
    "reciprocal prims::reciprocal": lambda x: 1 / x,
    "maximum prims::maximum": f.maximum,
    "minimum prims::minimum": f.minimum,
    "fmax": lambda a, b: where(f.isnan(b) | (a > b), a, b),
    "fmin": lambda a, b: where(f.isnan(b) | (a < b), a, b),
    "copysign": functools.partial(apply, "copysign"),
    "addcmul": lambda x, a, b, scale: x + scale * a * b,
    "addcdiv": lambda x, a, b, scale: x + scale * a / b,
    "lerp": f.lerp,
    "logaddexp": f.logaddexp,
    "logaddexp2": functools.partial(f.logaddexp, base_two=True),
    "xlogy": lambda x, y: where(x.eq(0) & ~f.isnan(y), 0, x * f.log(y)),
    "special_xlog1py": lambda x, y: where(x.eq(0) & ~f.isnan(y), 0, x * apply("log1p", y)),
    "sinc": lambda x: where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi)),
    "digamma": special.digamma,
    "erfinv": special.erfinv,
    "special_erfcx": special.erfcx,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
    "i0 special_modified_bessel_i0": lambda x: special.bessel_i(x, 0, scaled=False),
    "special_i1 special_modified_bessel_i1": lambda x: special.bessel_i(x, 1, scaled=False),
    "special_i0e": lambda x: special.bessel_i(x, 0, scaled=True),
    "special_i1e": lambda x: special.bessel_i(x, 1, scaled=True),
    "angle": lambda x: where(f.isnan(x), x, (x < 0).to(x.dtype) * math.pi),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "relu": lambda x: where(x < 0, 0, x),
    "sigmoid": f.sigmoid,
    "silu": lambda x: x / (1 + f.exp(-x)),
    "gelu": f.gelu,
    "mish": lambda x: x * apply("tanh", apply("log1p", f.exp(x))),
    "softplus": f.softplus,
    "leaky_relu _prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, rate: where(x > 0, x * scale, apply("expm1", x * rate) * (alpha * scale)),
    "celu": lambda x, alpha: where(x > 0, x, apply("expm1", x / alpha) * alpha),
    "hardsigmoid": lambda x: f.minimum(f.maximum(x + 3, 0), 6) / 6,
    "hardswish": lambda x: x * f.minimum(f.maximum(x + 3, 0), 6) / 6,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": lambda grad, x: grad * f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x))),
    "gelu_backward": f.gelu_backward,
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "native_dropout_backward": lambda grad, keep, scale: grad * keep * scale,
}

# These jump or select, so a rounding that is skipped would show: their operands are rounded as in eager.
EXACT: dict[str, Formula] = {
    **{f"{name} prims::{name}": _whole(name) for name in ("floor", "ceil", "trunc")},
    "round.default prims::round": _whole("rint"),
    "frac": lambda x: x - apply("trunc", x),
    "sign sgn prims::sign": f.sign,
    "prims::div": lambda a, b: f.divide(a, b, None if f.is_float(a) else "trunc"),
    "remainder prims::remainder": f.remainder,
    "fmod prims::fmod": f.fmod,
    "hardshrink_backward softshrink_backward": lambda grad, x, width: where(abs(x) <= width, 0, grad),
    "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)),
    "bitwise_and prims::bitwise_and": lambda a, b: a & b,
    "bitwise_or prims::bitwise_or": lambda a, b: a | b,
    "bitwise_xor prims::bitwise_xor": lambda a, b: a ^ b,
    "bitwise_not prims::bitwise_not": lambda x: ~x,
    "bitwise_left_shift __lshift__": f.shift_left,
    "bitwise_right_shift __rshift__": f.shift_right,
}

# The operands are rounded to their common dtype, and the result is a bool.
PREDICATES: dict[str, Formula] = {
    "eq prims::eq": Expr.eq,
    "ne prims::ne": Expr.ne,
    "lt prims::lt": lambda a, b: a < b,
    "le prims::le": lambda a, b: a <= b,
    "gt prims::gt": lambda a, b: a > b,
    "ge prims::ge": lambda a, b: a >= b,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "isnan": f.isnan,
    "isinf": f.isinf,
    "isposinf": lambda x: f.isinf(x) & (x > 0),
    "isneginf": lambda x: f.isinf(x) & (x < 0),
    "prims::isfinite": lambda x: ~(f.isnan(x) | f.isinf(x)),
    "signbit prims::signbit": f.signbit,
}


def elementwise(cx: Builder, formula: Formula, dtype: torch.dtype, exact: bool, args: Any) -> Array:
    def operand(arg: Any, at: Any) -> Any:
        if arg is None or isinstance(arg, str):
            return arg
        value = cx.value(arg, dtype, at)
        converts = isinstance(arg, Array) and arg.rank and arg.dtype != dtype
        return values.rounded(value, dtype) if exact or converts else value

    return cx.result(lambda at: formula(*(operand(arg, at) for arg in args)))


def common_dtype(fakes: Sequence[Any]) -> torch.dtype:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    plain = [stand_ins.get(type(operand), operand) for operand in fakes]
    return fakes[0].dtype if len(plain) == 1 else torch.result_type(*plain)


def _row(formula: Formula, exact: bool, predicate: bool) -> Lowering:
    dtype = lambda cx: common_dtype(cx.fake_args) if predicate else cx.out.dtype
    return lambda cx, *args: elementwise(cx, formula, dtype(cx), exact, args)


for _table in (SMOOTH, EXACT, PREDICATES):
    for _names, _formula in _table.items():
        lowers(_names)(_row(_formula, _table is not SMOOTH, _table is PREDICATES))
BY_NAME["prims::fma"] = _row(lambda a, b, c: a * b + c, exact=False, predicate=False)


@lowers("round.decimals")
def round_decimals(cx: Builder, x: Array, decimals: int) -> Array:
    require(x.dtype.is_floating_point and abs(decimals) <= sys.float_info.max_10_exp, "no such decimal place")
    return elementwise(cx, functools.partial(f.round_decimals, decimals=decimals), x.dtype, True, [x])


@lowers("ldexp.Tensor")
def ldexp(cx: Builder, x: Array, exponent: Array) -> Array:
    whole = values.kind_of(exponent.dtype) != "f"
    formula = special.ldexp if whole else lambda x, n: x * apply("exp2", n)
    return elementwise(cx, formula, cx.out.dtype, False, (x, exponent))


@lowers("threshold")
def threshold(cx: Builder, x: Array, limit: Any, value: Any) -> Array:
    """Only a GPU rounds the limit to half precision."""
    limit = cx.value(limit, x.dtype)
    limit = limit if cx.device.type == "cpu" else values.rounded(limit, x.dtype)
    return elementwise(cx, lambda x, value: where(x <= limit, value, x), x.dtype, True, (x, value))


@lowers("clamp clamp_min hardtanh")
def clamp(cx: Builder, x: Array, *bounds: Any) -> Array:
    if cx.out.dtype.itemsize < 4 and not cx.out.dtype.is_floating_point:
        known = not any(isinstance(each, sizes.Poly) for each in bounds)
        require(known, "a bound that may overflow, which torch's versions treat differently")
    if cx.device.type == "cpu" or not cx.out.dtype.is_floating_point:  # a GPU compares in float32
        fitted = lambda bound: fill_value(cx, bound, cx.out.dtype)
        bounds = tuple(
            fitted(each) if isinstance(each, (int, float, sizes.Poly)) else each for each in bounds
        )
    return elementwise(cx, f.clamp, cx.out.dtype, True, (x, *bounds))


@lowers("clamp_max")
def clamp_max(cx: Builder, x: Array, high: Any) -> Array:
    return clamp(cx, x, None, high)


@lowers("pow prims::pow")
def power(cx: Builder, x: Any, exponent: Any) -> Array:
    if isinstance(exponent, (int, sizes.Poly)) and not cx.out.dtype.is_floating_point:
        require(sizes.known_nonnegative(exponent), "a negative power of integers, which eager rejects")
        require_fit(exponent, cx.out.dtype)
    return elementwise(cx, f.power, cx.out.dtype, False, (x, exponent))


@lowers("div.Tensor_mode div.Scalar_mode floor_divide")
def rounded_division(cx: Builder, a: Any, b: Any, rounding: str | None = "floor") -> Array:
    """In half precision, eager rounds neither a single divisor nor the quotient by it."""
    dtype, single = cx.out.dtype, not isinstance(b, Array) or b.numel == 1

    def element(at: Any) -> Expr:
        x, y = values.rounded(cx.value(a, dtype, at), dtype), cx.value(b, dtype, at)
        if not single or (isinstance(b, Array) and b.dtype == dtype):
            y = values.rounded(y, dtype)
        if rounding == "trunc" and f.is_float(x) and not single:
            return apply("trunc", values.rounded(x / y, dtype))
        if rounding == "floor" and not single:
            return f.floor_divide(x, y, lambda step: values.rounded(step, dtype))
        return f.divide(x, y, rounding)

    return cx.result(element)


@lowers("where.self prims::where")
def where_(cx: Builder, cond: Array, yes: Any, no: Any) -> Array:
    dtype = cx.out.dtype

    def branch(arg: Any, at: Any) -> Expr:
        value = cx.value(arg, dtype, at)
        return value if isinstance(arg, Array) and arg.dtype == dtype else values.rounded(value, dtype)

    return cx.result(lambda at: where(_truth(cond.at(at)), branch(yes, at), branch(no, at)))


@lowers("masked_fill")
def masked_fill(cx: Builder, x: Array, mask: Array, number: Any) -> Array:
    return cx.result(lambda at: where(_truth(mask.at(at)), fill_value(cx, number, x.dtype), x.at(at)))


@lowers("nan_to_num")
def nan_to_num(cx: Builder, x: Array, nan: Any, high: Any, low: Any) -> Array:
    if not x.dtype.is_floating_point:
        return x
    limit = torch.finfo(x.dtype).max
    args = (x, 0 if nan is None else nan, limit if high is None else high, -limit if low is None else low)
    formula = lambda v, nan, high, low: where(f.isnan(v), nan, where(f.isinf(v), where(v > 0, high, low), v))
    return elementwise(cx, formula, x.dtype, True, args)


@lowers("log_sigmoid_forward")
def log_sigmoid(cx: Builder, x: Array) -> list[Array]:
    return [cx.result(lambda at: f.log_sigmoid(x.at(at))), cx.result(lambda at: f.exp(-abs(x.at(at))), 1)]


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(cx: Builder, grad: Array, x: Array, saved: Array) -> Array:
    return cx.result(lambda at: grad.at(at) * f.sigmoid(-x.at(at)))


@lowers("logit_backward")
def logit_backward(cx: Builder, grad: Array, x: Array, eps: float | None) -> Array:
    """Its decomposition takes a NaN for a value that was clamped."""
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    slope = lambda grad, x: where(
        (x < low) | (x > 1 - cx.value(low, x.dtype)), outside, grad / abs(x * (1 - x))
    )
    return elementwise(cx, slope, cx.out.dtype, True, (grad, x))


@lowers("polygamma")
def polygamma(cx: Builder, order: int, x: Array) -> Array:
    dtype = cx.out.dtype
    if order in (0, 1):
        return elementwise(cx, special.trigamma if order else special.digamma, dtype, False, [x])
    require(order in range(MAX_POLYGAMMA + 1), "an order whose powers may overflow")
    require(dtype.itemsize >= 4, "a factorial that eager rounds to half precision")
    inner = torch.float64 if cx.device.type == "cpu" else dtype  # as in eager
    return elementwise(cx, lambda x: special.polygamma(order, x.to(inner), dtype), dtype, False, [x])


@lowers("special_zeta")
def zeta(cx: Builder, *args: Any) -> Array:
    require(
        cx.out.dtype == torch.float32 and cx.device.type == "cpu", "powers that lack the digits of float64"
    )

    def formula(s: Expr, q: Expr) -> Expr:
        s = f.minimum(s, torch.finfo(s.dtype).max).to(torch.float64)
        return special.zeta(s, q.to(s.dtype), torch.float32, lambda base: f.exp(-s * f.log(base)))

    return elementwise(cx, formula, torch.float32, False, args)


@lowers("nextafter")
def nextafter(cx: Builder, *args: Array) -> Array:
    require(cx.out.dtype in (torch.float32, torch.float64), "the neighbour of a half-precision number")
    return elementwise(cx, functools.partial(apply, "nextafter"), cx.out.dtype, True, args)


@lowers("frexp.Tensor")
def frexp(cx: Builder, x: Array) -> list[Array]:
    parts = lambda at: special.frexp(values.rounded(x.at(at), x.dtype))
    return [cx.result(lambda at: parts(at)[0]), cx.result(lambda at: parts(at)[1], 1)]
